"""Bring a module to the device with rank 0's values, making those of a `meta` module first."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from onemesh._torch import autograd, compiler
from onemesh._util.shards import is_shard, local
from onemesh.errors import InvalidArgumentError
from onemesh.job.devices import Device
from onemesh.step.current.step import Step
from onemesh.step.models import adapters, replicas
from onemesh.step.models.meta_tape import Status, Tape, is_unset, unset
from onemesh.tensor.sharded import tensors_in

_RESETS = ("reset_parameters", "_reset_parameters")
# Their `reset_parameters` and `_init_weights` are known to give what their `__init__` gives.
_LIBRARIES = ("torch.nn.", "transformers.", "peft.")
_REGISTRIES = frozenset(vars(nn.Module()))
_BUILD_LATER = (
    'build it under `torch.device("meta")` after `om.Run()`, and pass it to `run.model` before any model runs'
)
_CURES = {
    Status.EMPTY: "set it in `__init__` or in a `reset_parameters` method",
    Status.UNSEEN: _BUILD_LATER,
    Status.LOST: 'make the data that it comes from on the CPU, as with `torch.tensor(data, device="cpu")`',
}


class _Place(NamedTuple):
    """Where a meta tensor was."""

    path: str
    owner: nn.Module
    name: str
    status: Status

    def is_unset(self) -> bool:
        return any(is_unset(local(x)) for x in tensors_in(getattr(self.owner, self.name, None)))


def to_device(
    step: Step,
    tape: Tape,
    root: nn.Module,
    done: Callable[[nn.Module], None] | None = None,
    units: tuple[nn.Module, ...] = (),
) -> None:
    """Place all of `root`. Each of `units` is passed to `done` as soon as it is complete.

    `done` shards it, so a model never needs more than one whole block on the device.
    """
    adapters.refuse_unless_lora(root)
    maker = _Maker(step, tape, root)
    with step.current.using(None):
        for module, above in _inside_out(root, (), set()):
            maker.make(module, above)
            if module is root or any(module is unit for unit in units):
                maker.finish(module)
                if done is not None:
                    done(module)
    if maker.unset:
        _require_values_at_first_forward(root, maker.unset)


def _require_values_at_first_forward(root: nn.Module, places: list[_Place]) -> None:
    """Until then, the script may load them. It may call any part of the model first."""

    def check(path: str, *_: object) -> None:
        inside = [place for place in places if not path or place.path.startswith(f"{path}.")]
        for place in inside:
            if place.is_unset():
                why = (
                    "was built before onemesh could watch"
                    if place.status is Status.UNSEEN
                    else "has no value"
                )
                raise InvalidArgumentError(
                    f"{place.path} was on the meta device, and {why}",
                    hint=f"{_CURES[place.status]}; or load it first, with `run.load_weights`",
                )
        for inner in [each for each in handles if not path or f"{each}.".startswith(f"{path}.")]:
            handles.pop(inner).remove()

    around = {
        ".".join(parts[:end]) for parts in (p.path.split(".") for p in places) for end in range(len(parts))
    }
    handles = {
        path: root.get_submodule(path).register_forward_pre_hook(
            compiler.uncompiled(functools.partial(check, path)), prepend=True
        )
        for path in around
    }


def _inside_out(
    module: nn.Module, above: tuple[nn.Module, ...], seen: set[int]
) -> Iterator[tuple[nn.Module, tuple[nn.Module, ...]]]:
    """Modules in the order in which their constructors end, each with those around it, innermost first."""
    seen.add(id(module))
    for child in module.children():
        if id(child) not in seen:
            yield from _inside_out(child, (module, *above), seen)
    yield module, above


class _Maker:
    """Gives meta tensors the values that the tape knows, and others those of `reset_parameters`."""

    def __init__(self, step: Step, tape: Tape, root: nn.Module) -> None:
        self._step, self._tape, self._adapters = step, tape, adapters.configs_of(root)
        self._names = {id(module): name for name, module in root.named_modules()}
        self._metas = [x for x in (*root.parameters(), *root.buffers()) if x.is_meta]
        # By the id of its meta tensor. A twin must go when its block has been sharded.
        self._twins: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._doubts: dict[int, Status] = {}
        self._unchecked: list[tuple[_Place, torch.Tensor, tuple[nn.Module, ...]]] = []
        self._new: set[int] = set()  # modules that were reset
        self.unset: list[_Place] = []
        tape.begin(self._metas)

    @torch.no_grad()
    def make(self, module: nn.Module, above: tuple[nn.Module, ...]) -> None:
        if not self._metas:
            return
        own = [
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        ]
        blank = {
            name for name, x in own if x.is_meta and self._tape.status(x) in (Status.EMPTY, Status.UNSEEN)
        }
        for name, tensor in own:
            if tensor.is_meta:
                setattr(module, name, self._twin(tensor))
                if id(tensor) in self._doubts:
                    self._unchecked.append((self._place(module, name, tensor), tensor, above))
        self._make_attributes(module)
        inner = [child for child in module.children() if any(True for _ in child.parameters())]
        if blank or (inner and all(id(child) in self._new for child in inner)):
            self._reset(module, above, [getattr(module, name) for name, _ in own if name not in blank])
        if self._adapters:
            adapters.reset(module, self._adapters, self._new)

    def finish(self, module: nn.Module) -> None:
        for place, meta, above in self._unchecked:
            if place.status is Status.UNSEEN and not place.is_unset():
                _doubt_reset(place, meta, above)
        places = [place for place, _, _ in self._unchecked if place.is_unset()]
        self._unchecked.clear()
        _move(self._step.device, module)
        replicas.copy_from_main(self._step.mesh.job, [*module.parameters(), *module.buffers()], "model")
        self.unset += places
        for tensor in (getattr(place.owner, place.name) for place in places):
            if tensor.dtype == torch.bool:  # a copy has made its mark a plain True
                unset(tensor)

    def _reset(self, module: nn.Module, above: tuple[nn.Module, ...], kept: list[torch.Tensor]) -> None:
        self._new.add(id(module))
        values = [tensor.clone() for tensor in kept]
        for reset in _RESETS:
            getattr(module, reset, lambda: None)()
        model: Any = next((each for each in (module, *above) if hasattr(each, "_init_weights")), None)
        if model is not None:
            model._init_weights(module)
        for tensor, value in zip(kept, values, strict=True):
            tensor.copy_(value)

    def _make_attributes(self, module: nn.Module) -> None:
        """Tensors that are neither parameters nor buffers, also in a list, tuple or dict."""

        def made(name: str, x: Any) -> Any:
            if not (isinstance(x, torch.Tensor) and x.is_meta):
                return x
            self._metas.append(x)  # so that no other tensor gets its id
            twin = self._twin(x)
            # A weight that is computed in each forward, as by `weight_norm`, has a `grad_fn`.
            if self._doubts.get(id(x), Status.EMPTY) is not Status.EMPTY and x.is_leaf and is_unset(twin):
                self.unset.append(self._place(module, name, x))
            return twin

        for name, value in [*vars(module).items()]:
            if name in _REGISTRIES:
                continue
            members = (
                value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
            )
            if any(isinstance(x, torch.Tensor) and x.is_meta for x in members):
                if type(value) is dict:
                    value.update({key: made(name, x) for key, x in value.items()})
                else:
                    twins = [made(name, x) for x in members]
                    vars(module)[name] = type(value)(twins) if members is value else twins[0]

    def _place(self, module: nn.Module, name: str, meta: torch.Tensor) -> _Place:
        return _Place(f"{self._names[id(module)]}.{name}".lstrip("."), module, name, self._doubts[id(meta)])

    def _twin(self, tensor: torch.Tensor) -> torch.Tensor:
        if (twin := self._twins.get(id(tensor))) is not None:
            return twin
        status = self._tape.status(tensor)
        if status is Status.KNOWN:
            twin, doubtful = self._tape.replay(tensor)
            if doubtful:
                self._doubts[id(tensor)] = Status.EMPTY
        else:
            twin = unset(torch.empty_like(tensor, device=self._step.device.device))
            self._doubts[id(tensor)] = status
        twin = nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin.detach()
        vars(twin).update(vars(tensor))
        self._twins[id(tensor)] = twin
        return twin


@torch.no_grad()
def _doubt_reset(place: _Place, meta: torch.Tensor, above: tuple[nn.Module, ...]) -> None:
    """Take back what `reset_parameters` gave an unseen tensor, unless `__init__` gives the same."""
    tensor = getattr(place.owner, place.name)
    reset_again = any(hasattr(outer, name) for outer in above for name in (*_RESETS, "_init_weights"))
    if not reset_again and autograd.writes(meta) >= autograd.writes(tensor):  # `unset` was one write
        raise InvalidArgumentError(
            f"{place.path} was given a value on the meta device before onemesh could watch, so it is lost",
            hint=_BUILD_LATER,
        )
    kinds = {kind for each in (place.owner, *above) for kind in type(each).__mro__[:-1]}
    if not all(kind.__module__.startswith(_LIBRARIES) for kind in kinds if "__init__" in vars(kind)):
        unset(tensor)


def _move(device: Device, module: nn.Module) -> None:
    """Move all but shards, which may rest on the host."""
    if not any(map(is_shard, module.parameters())):
        device.module_to_device(module)
        return
    for child in module.children():
        _move(device, child)
    own = {name: p for name, p in module.named_parameters(recurse=False) if not is_shard(p)}
    for name, parameter in zip(own, device.module_to_device(nn.ParameterList(own.values())), strict=True):
        setattr(module, name, parameter)
    for name, buffer in module.named_buffers(recurse=False):
        setattr(module, name, buffer.to(device.device))
