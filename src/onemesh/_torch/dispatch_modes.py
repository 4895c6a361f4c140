"""See every operator that a thread runs, and read operators' schemas."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from onemesh._torch import compiler

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_PLAIN = torch.Tensor.__torch_dispatch__


class Observer(TorchDispatchMode):
    """Hands `handler(op, args, kwargs)` each operator on plain tensors, between `start` and `stop`.

    It lies beneath all other modes, so that a script's own may begin and end at any time. `torch.compile`
    compiles as if it were not there.
    """

    supports_higher_order_operators = True

    def __init__(self, handler: Handler) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler = compiler.uncompiled(handler)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's own way imports dynamo, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(op, torch._ops.OpOverload) or compiler.is_tracing():
            return op(*args, **(kwargs or {}))
        if any(kind is not FakeTensor and kind.__torch_dispatch__ is not _PLAIN for kind in types):
            return NotImplemented  # the subclass comes back with the operators that it runs on its insides
        if torch.is_inference_mode_enabled() and describe(op).composite:  # elsewhere autograd takes it apart
            self.start()
            try:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **(kwargs or {}))
            finally:
                self.stop()
        return self._handler(op, args, kwargs or {})

    def start(self) -> None:
        self._restack([self])

    def stop(self) -> None:
        self._restack([])

    def _restack(self, beneath: list[Any]) -> None:
        # torch's own modes, which have a key, lie beneath all others wherever they are pushed.
        above = [
            torch._C._pop_torch_dispatch_stack(None) for mode in _modes() if not hasattr(mode, "_mode_key")
        ]
        for mode in [*beneath, *(mode for mode in reversed(above) if mode is not self)]:
            torch._C._push_on_torch_dispatch_stack(mode)


def _modes() -> list[Any]:
    return [torch._C._get_dispatch_stack_at(place) for place in range(torch._C._len_torch_dispatch_stack())]


def uncounted() -> contextlib.AbstractContextManager[Any]:
    """A block whose operators selective checkpointing does not count: a recomputation may run others."""
    return _without_checkpoints_modes() if torch._C._len_torch_dispatch_stack() else _NOTHING


_NOTHING = contextlib.nullcontext()


@contextlib.contextmanager
def _without_checkpoints_modes() -> Iterator[None]:
    modes = [mode for mode in _modes() if not hasattr(mode, "_mode_key")]

    def restack(old: list[Any], new: list[Any]) -> None:
        for _ in old:
            torch._C._pop_torch_dispatch_stack(None)
        for mode in new:
            torch._C._push_on_torch_dispatch_stack(mode)

    kept = [mode for mode in modes if type(mode).__module__ != "torch.utils.checkpoint"]
    restack(modes, kept)
    try:
        yield
    finally:
        restack(kept, modes)


class Operator(NamedTuple):
    """What a schema says.

    Attributes:
        name: Without its overload and its mark of working in place; of aten's, without the namespace.
        arguments: The default of each, in order.
        positional: How many of them are not keyword-only.
        written: The arguments whose values it changes.
        reshapes: Whether it changes a tensor's shape in place.
    """

    name: str
    arguments: dict[str, Any]
    positional: int
    written: tuple[str, ...]
    pointwise: bool
    view: bool
    reshapes: bool
    draws: bool
    composite: bool


@functools.cache
def describe(op: Any) -> Operator:
    schema, tags = op._schema, op.tags
    name, reshapes = schema.name.removeprefix("aten::"), torch.Tag.inplace_view in tags
    written = (each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write)
    return Operator(
        name if name.endswith("__") else name.removesuffix("_"),
        {each.name: each.default_value for each in schema.arguments},
        sum(not each.kwarg_only for each in schema.arguments),
        () if reshapes else tuple(written),
        torch.Tag.pointwise in tags,
        op.is_view or reshapes,
        reshapes,
        torch.Tag.nondeterministic_seeded in tags,
        op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        and not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU),
    )


def arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that a call gives, by name."""
    return dict(zip(describe(op).arguments, args, strict=False)) | kwargs


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    """The tensor that autograd knows `view` to be a view of."""
    return view._base


def has_values(tensor: torch.Tensor) -> bool:
    """False for a tensor that only stands for one, as under `FakeTensorMode`."""
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor has memory of its own, and does not wrap others, as a DTensor or `vmap`'s does."""
    wraps = hasattr(tensor, "__tensor_flatten__") or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return not (wraps or tensor.is_nested) and torch._C._has_storage(tensor)


def full_name(op: Any) -> str:
    """An operator's name with its overload, such as `random_.from`."""
    return str(op.name()).removeprefix("aten::")
