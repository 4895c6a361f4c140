"""Bring a module to the device with rank 0's values. Those of a `meta` module are made first, block by block.

A meta tensor gets its values from a replay of the calls that wrote to it, or else from `reset_parameters`.
New memory is filled with NaN, so one that neither has set shows, and is named at the first forward.
"""

import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from onemesh._torch import autograd, compiler, wrappers
from onemesh._util.shards import is_shard, local
from onemesh._util.strides import is_expanded
from onemesh.errors import InvalidArgumentError
from onemesh.job.devices import Device
from onemesh.step.current.step import Step
from onemesh.step.models import adapters, replication
from onemesh.step.models.meta_tape import (
    Call,
    Status,
    Storage,
    Tape,
    View,
    fills_storage,
    is_recordable,
    tensors_of,
)
from onemesh.tensor.sharded import tensors_in

Tensor = torch.Tensor

_UNSET_BYTE = 0xA5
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
    """Where a meta tensor was, whose values the tape did not know in full."""

    path: str
    owner: nn.Module
    name: str
    status: Status

    def is_unset(self) -> bool:
        return any(_is_unset(local(x)) for x in tensors_in(getattr(self.owner, self.name, None)))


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
    materializer = _Materializer(step, tape, root)
    with step.current.using(None):
        for module, above in _inside_out(root, (), set()):
            materializer.make(module, above)
            if module is root or any(module is unit for unit in units):
                materializer.finish(module)
                if done is not None:
                    done(module)
    if materializer.unset:
        _require_values_at_first_forward(root, materializer.unset)


def _require_values_at_first_forward(root: nn.Module, places: list[_Place]) -> None:
    """Until then, the script may load them. It may call any part of the model first."""

    def check(path: str, *_: object) -> None:
        inside = [place for place in places if not path or place.path.startswith(f"{path}.")]
        for place in inside:
            if place.is_unset():
                unseen = place.status is Status.UNSEEN
                why = "was built before onemesh could watch" if unseen else "has no value"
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


class _Materializer:
    """Gives meta tensors the values that the tape knows, and others those of `reset_parameters`."""

    def __init__(self, step: Step, tape: Tape, root: nn.Module) -> None:
        self._step, self._tape, self._adapters = step, tape, adapters.configs_of(root)
        self._names = {id(module): name for name, module in root.named_modules()}
        self._metas = [x for x in tensors_of(root) if x.is_meta]
        # By the id of each meta tensor. The real one must be freed when its block has been sharded.
        self._made: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._doubts: dict[int, Status] = {}
        self._unchecked: list[tuple[_Place, Tensor, tuple[nn.Module, ...]]] = []
        self._new: set[int] = set()  # modules that were reset
        self.unset: list[_Place] = []
        self._replay = _Replay(tape, step.device.device, self._metas)

    @torch.no_grad()
    def make(self, module: nn.Module, above: tuple[nn.Module, ...]) -> None:
        """Replace a module's own meta tensors. Its children have theirs already."""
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
                setattr(module, name, self._real(tensor))
                if id(tensor) in self._doubts:
                    self._unchecked.append((self._place(module, name, tensor), tensor, above))
        self._make_attributes(module)
        inner = [child for child in module.children() if any(True for _ in child.parameters())]
        if blank or (inner and all(id(child) in self._new for child in inner)):
            self._reset(module, above, [getattr(module, name) for name, _ in own if name not in blank])
        if self._adapters:
            adapters.reset(module, self._adapters, self._new)

    def finish(self, module: nn.Module) -> None:
        """Move a complete block to the device, and give it rank 0's values."""
        for place, meta, above in self._unchecked:
            if place.status is Status.UNSEEN and not place.is_unset():
                _distrust_reset(place, meta, above)
        places = [place for place, _, _ in self._unchecked if place.is_unset()]
        self._unchecked.clear()
        _move(self._step.device, module)
        replication.broadcast(self._step.mesh.job, tensors_of(module), "model")
        self.unset += places
        for tensor in (getattr(place.owner, place.name) for place in places):
            if tensor.dtype == torch.bool:  # a copy has made its mark a plain True
                _fill_unset(tensor)

    def _reset(self, module: nn.Module, above: tuple[nn.Module, ...], kept: list[Tensor]) -> None:
        """Call `reset_parameters` and its kin. The tensors that are `kept` have their values already."""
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
            if not (isinstance(x, Tensor) and x.is_meta):
                return x
            self._metas.append(x)  # so that no other tensor gets its id
            real = self._real(x)
            # A weight that is computed in each forward, as by `weight_norm`, has a `grad_fn`.
            if self._doubts.get(id(x), Status.EMPTY) is not Status.EMPTY and x.is_leaf and _is_unset(real):
                self.unset.append(self._place(module, name, x))
            return real

        for name, value in [*vars(module).items()]:
            if name in _REGISTRIES:
                continue
            members = (
                value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
            )
            if any(isinstance(x, Tensor) and x.is_meta for x in members):
                if type(value) is dict:
                    value.update({key: made(name, x) for key, x in value.items()})
                else:
                    reals = [made(name, x) for x in members]
                    vars(module)[name] = type(value)(reals) if members is value else reals[0]

    def _place(self, module: nn.Module, name: str, meta: Tensor) -> _Place:
        return _Place(f"{self._names[id(module)]}.{name}".lstrip("."), module, name, self._doubts[id(meta)])

    def _real(self, tensor: Tensor) -> Tensor:
        if (real := self._made.get(id(tensor))) is not None:
            return real
        status = self._tape.status(tensor)
        if status is Status.KNOWN:
            real, doubtful = self._replay.values_of(tensor)
            if doubtful:
                self._doubts[id(tensor)] = Status.EMPTY
        else:
            real = _fill_unset(torch.empty_like(tensor, device=self._step.device.device))
            self._doubts[id(tensor)] = status
        real = nn.Parameter(real, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else real.detach()
        vars(real).update(vars(tensor))
        self._made[id(tensor)] = real
        return real


class _Replay:
    """Runs a tape's calls on the device, for the meta tensors of one model."""

    def __init__(self, tape: Tape, device: torch.device, tensors: list[Tensor]) -> None:
        self._tape, self._device = tape, device
        # Earlier draws are another model's.
        self._first = min((tape.view(x).storage.first for x in tensors if is_recordable(x)), default=0)

    @torch.no_grad()
    def values_of(self, tensor: Tensor) -> tuple[Tensor, bool]:
        """A known tensor's values, and whether some of them may come from `torch.empty`."""
        view, memory = self._tape.view(tensor), dict[Storage, Tensor]()
        assert view.storage.last is not None
        for call in (calls := _history(view.storage.last)):
            self._run(call, memory)
        values, doubtful = self._tensor(view, memory), any(call.status is Status.EMPTY for call in calls)
        return values if fills_storage(tensor) else values.clone(), doubtful

    def _run(self, call: Call, memory: dict[Storage, Tensor]) -> None:
        with contextlib.ExitStack() as stack:
            if draws := call.draws:
                # The draws before it move the generator on, also those that were overwritten.
                before = itertools.takewhile(lambda each: each is not call, draws.pending)
                for earlier in list(before) if call.rng_state is None else ():
                    if earlier.rng_state is None and earlier.number >= self._first:
                        scratch: dict[Storage, Tensor] = {}
                        for each in _history(earlier):
                            self._run(each, scratch)
                stack.enter_context(draws.replaying(call, self._tape.is_current(draws)))
            if call.status is Status.EMPTY:  # `_tensor` makes such memory where it is first used
                return
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(call.default_dtype)
            results = self._call(call, memory)
        for view, result in zip(call.results, tensors_in(results), strict=False):
            if view is not None:
                self._tensor(view, memory).copy_(result)

    def _call(self, call: Call, memory: dict[Storage, Tensor]) -> Any:
        generator = call.draws.generator if call.draws else None
        device, used = self._device if generator is None else generator.device, []

        def real(value: Any) -> Any:
            if isinstance(value, torch.device):
                return device
            if isinstance(value, Tensor):
                return value.to(device)
            used.append((home := self._tensor(value, memory), home.to(device)))
            return used[-1][1]

        args, kwargs = wrappers.map_only((View, Tensor, torch.device), real, call.arguments)
        with torch.autocast(device.type, enabled=False):
            result = call.function(*args, **kwargs)
        for home, moved in used:  # a generator on the CPU draws there
            if moved is not home and not is_expanded(home):
                home.copy_(moved)
        return result

    def _tensor(self, view: View, memory: dict[Storage, Tensor]) -> Tensor:
        if view.storage not in memory:
            length = view.storage.nbytes // view.dtype.itemsize
            memory[view.storage] = _fill_unset(torch.empty(length, dtype=view.dtype, device=self._device))
        flat = memory[view.storage]
        return (flat if flat.dtype == view.dtype else flat.view(view.dtype)).as_strided(*view.layout)


def _history(last: Call) -> list[Call]:
    """The calls that `last` depends on, and itself, in their order."""
    found, todo = {last}, [last]
    while todo:
        new = set(todo.pop().needs) - found
        found |= new
        todo += new
    return sorted(found, key=lambda call: call.number)


def _fill_unset(tensor: Tensor) -> Tensor:
    """Fill a tensor with a value that no initialisation gives."""
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.fill_(math.nan)
    if tensor.element_size() > 1:
        return tensor.fill_(torch.iinfo(tensor.dtype).min)
    tensor.view(torch.uint8).fill_(_UNSET_BYTE)
    return tensor


def _is_unset(tensor: Tensor) -> bool:
    """Whether some of that value is left."""
    if tensor.is_meta or not tensor.numel():
        return tensor.is_meta
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    if tensor.element_size() > 1:
        return bool((tensor == torch.iinfo(tensor.dtype).min).any())
    marked = tensor.view(torch.uint8) == _UNSET_BYTE
    return bool(marked.any() if tensor.dtype == torch.bool else marked.all())


@torch.no_grad()
def _distrust_reset(place: _Place, meta: Tensor, above: tuple[nn.Module, ...]) -> None:
    """Take back what `reset_parameters` gave an unseen tensor, unless `__init__` gives the same."""
    tensor = getattr(place.owner, place.name)
    reset_again = any(hasattr(outer, name) for outer in above for name in (*_RESETS, "_init_weights"))
    if not reset_again and autograd.writes(meta) >= autograd.writes(tensor):  # `_fill_unset` was one write
        raise InvalidArgumentError(
            f"{place.path} was given a value on the meta device before onemesh could watch, so it is lost",
            hint=_BUILD_LATER,
        )
    kinds = {kind for each in (place.owner, *above) for kind in type(each).__mro__[:-1]}
    if not all(kind.__module__.startswith(_LIBRARIES) for kind in kinds if "__init__" in vars(kind)):
        _fill_unset(tensor)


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
