"""FSDP2 has no public way to reach its parameters, to set a dtype for each, or to put off a collective."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed import _composable_state

from onemesh._torch.patches import Original, Patches


class Member:
    """One `FSDPParam`, which alone knows a parameter's module, and its sharded and unsharded forms.

    Attributes:
        module: The module that has it, under `name`.
        half: The dtype in which to gather it, if it is float32.
    """

    def __init__(self, inner: Any, path: str) -> None:
        self._inner, self._path = inner, path
        self.module: nn.Module = inner._module_info.module
        self.name: str = inner._module_info.param_name
        self.half: torch.dtype | None = None

    def __str__(self) -> str:
        return f"the {self.name} of a {type(self.module).__name__}" + (self._path and f" in {self._path}")

    @property
    def shard(self) -> nn.Parameter:
        return self._inner.sharded_param  # type: ignore[no-any-return]

    @property
    def whole(self) -> nn.Parameter | None:
        """What autograd meets in the shard's place. It has values only while the unit is gathered."""
        return getattr(self._inner, "_unsharded_param", None)

    @property
    def padded(self) -> torch.Tensor:
        """The shard's memory, equally long on all ranks. FSDP2 gathers it, so a write must go here."""
        return self._inner._sharded_param_data  # type: ignore[no-any-return]

    @property
    def is_cast(self) -> bool:
        """Whether it is gathered in another dtype than the shard's."""
        return self.whole is not None and self.whole.dtype != self.shard.dtype

    @property
    def is_replaced(self) -> bool:
        """Whether the script has put another parameter on the module."""
        present = self.module._parameters.get(self.name)
        return present is not self.shard and (present is None or present is not self.whole)

    def replace_shard(self, parameter: nn.Parameter) -> None:
        """Put another DTensor around the shard's memory in its place. Gradients get that one's layout."""
        self._inner._setattr_on_modules(parameter)
        self._inner.reset_sharded_param()

    def take_hooks(self, parameter: torch.Tensor) -> None:
        """Give the shard what `register_hook` gave the parameter that it replaces. FSDP2 drops those."""
        if parameter._backward_hooks:
            self.shard._backward_hooks = parameter._backward_hooks

    def divert(self, receive: Callable[[nn.Parameter | None], None]) -> None:
        """Leave the shard on its module, since a split or half-precision copy must not show as it is.

        `receive` gets the gathered parameter, and None when that is freed.
        """
        self._inner._setattr_on_modules = lambda tensor: receive(None if tensor is self.shard else tensor)

    def disown(self) -> None:
        """Leave the module, which has another parameter by now. FSDP2 would put its own back."""
        vars(self._inner).pop("_setattr_on_modules", None)
        self.module = nn.Module()
        self.module.register_parameter(self.name, self.shard)
        self.shard.requires_grad_(False)
        self._inner._module_info = type(self._inner._module_info)(self.module, self.name)


class Unit:
    """A module's `FSDPParamGroup`, which would hang where the ranks' forwards or graphs differ.

    It gathers and reduces when a rank's own forward and backward say so. A unit that is `held` stays
    gathered instead, and starts no collective until `reduce`.

    Args:
        busy: Whether the model is running. At other times a held unit may be freed.
        gathered: Called after each gather.
        freeing: Called before what was gathered is freed.
        before_backward: Called whenever backward reaches an output of the unit.
    """

    def __init__(
        self,
        module: Any,
        path: str,
        busy: Callable[[], bool],
        gathered: Callable[["Unit"], None],
        freeing: Callable[["Unit"], None],
        before_backward: Callable[[], None],
    ) -> None:
        """FSDP2 has no hooks on its gathers, frees and reductions, so one group's methods are wrapped."""
        self.module, self.path, self.held = module, path, False
        self._state = state = module._get_fsdp_state()
        groups = (
            state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        )
        self._group: Any = next(iter(groups), None)  # None if the module has no parameters of its own
        self.members = [Member(inner, path) for inner in self._group.fsdp_params] if self._group else []
        self._due = False  # whether the other ranks expect this one's gradients

        def to_unsharded(method: Original) -> None:
            method()
            gathered(self)

        def to_sharded(method: Original) -> None:
            if self.is_whole:
                freeing(self)
            method()

        def pre_backward(method: Original, *args: Any) -> None:
            before_backward()
            if not self.held:
                self._due = True
                method(*args)

        replacements: dict[str, Any] = {
            "_init_mp_dtypes": self._choose_dtypes,
            "_to_unsharded": to_unsharded,
            "_to_sharded": to_sharded,
            "reshard": lambda method: None if self.held and busy() else method(),
            "_record_post_forward": lambda method: None if self.held else method(),
            "wait_for_unshard": _outside_inference_mode,
            "pre_backward": pre_backward,
            "post_backward": self._post_backward,
        }
        group, patches = self._group, Patches()  # they go with the group
        for name, replacement in replacements.items() if group else ():
            patches.wrap(group, name, replacement)

    @property
    def is_whole(self) -> bool:
        return self._group is not None and bool(self._group.is_unsharded)

    def initialise(self) -> None:
        """Make this FSDP2's root, unless a unit around it is. Else the first block to be called would be."""
        self._state._lazy_init()

    def gather(self) -> None:
        if self._group is not None:
            self._group.unshard()
            self._group.wait_for_unshard()

    def show(self, whole: bool) -> None:
        """Put a gathered unit's parameters on their modules, whole or as shards. `reshard` would free."""
        for member in self.members if self.is_whole else ():
            member._inner._setattr_on_modules(member.whole if whole else member.shard)

    def _choose_dtypes(self, _: Original) -> None:
        """`MixedPrecisionPolicy` has one dtype for a whole unit, but autocast casts only some weights."""
        for member in self.members:
            inner, dtype = member._inner, member.shard.dtype
            inner.orig_dtype, inner.reduce_dtype = dtype, None
            inner.param_dtype = member.half if dtype == torch.float32 else None

    def _post_backward(self, method: Original, *args: Any) -> None:
        """FSDP2 stays in its backward state, in which a reentrant checkpoint's forward would get no hooks."""
        if self.held:
            return
        if self._due:
            self._complete()
        self._due = False
        method(*args)
        self._state._training_state = type(self._state._training_state).IDLE

    def _complete(self) -> None:
        """FSDP2 reduces the gradients that exist, which must be the same on all ranks, and of one dtype."""
        trained = [
            (m.shard, whole) for m in self.members if (whole := m.whole) is not None and whole.requires_grad
        ]
        if not trained:
            return
        dtype = functools.reduce(torch.promote_types, {shard.dtype for shard, _ in trained})
        self._group._orig_dtype, self._group._reduce_dtype = dtype, torch.promote_types(dtype, torch.float32)
        for shard, whole in trained:
            if whole.dtype != dtype:
                whole.grad_dtype = None
            if shard.dtype != dtype:
                shard.grad_dtype = None
            gradient = whole.grad
            if gradient is None:
                whole.grad = torch.zeros(whole.shape, dtype=dtype, device=whole.device)
            elif gradient.dtype != dtype or gradient.is_sparse:
                whole.grad = gradient.to_dense().to(dtype)


def _outside_inference_mode(method: Original) -> None:
    """The first gather makes the whole parameters for good, and training must be able to use them."""
    with torch.inference_mode(False), torch.no_grad():
        method()


def reduce(units: Iterable[Unit]) -> None:
    """Let go of held units, and reduce their gradients. Only FSDP2's callback at backward's end does that."""
    models = {}
    for unit in units:
        unit.held, unit._due = False, True
        models[id(unit._state._state_ctx)] = unit._state
    for state in models.values():
        state._root_post_backward_final_callback()


def keep_identity(module: nn.Module, kind: type) -> None:
    """Give the class that FSDP2 has swapped in the name of `kind`, by which libraries look a model up."""
    sharded: Any = type(module)
    module.__class__ = _renamed(sharded, kind)


@functools.cache
def _renamed(sharded: Any, kind: type) -> Any:
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, sharded.__bases__, {"__deepcopy__": sharded.__deepcopy__, **names})


def hide_from_transformers(module: nn.Module) -> None:
    """transformers turns LayerDrop off in a module that bears FSDP2's mark."""
    vars(module).pop("_is_fsdp_managed_module", None)


def forget(module: nn.Module) -> None:
    """Let `fully_shard` take a module again, once its attributes and hooks are gone. FSDP2 has no undo."""
    _composable_state._module_state_mapping.pop(module, None)
