"""Find a script's models as it calls them, place them as `run.model` would, and shard what enters them.

A *model* is a module with weights that is part of no other.
"""

import gc
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules import module as hooks
from torch.utils.weak import WeakIdKeyDictionary

from onemesh._torch import autograd, compiler, functions
from onemesh._torch.patches import Original, Patches
from onemesh._util import pytree
from onemesh._util.shards import is_shard
from onemesh.errors import UnimplementedError
from onemesh.step.current.step import Step
from onemesh.step.data.batch_sharding import BatchSharder
from onemesh.step.gradients.parameters import Parameters
from onemesh.step.models import find_blocks, module_copies, recompute
from onemesh.tensor.context import context
from onemesh.tensor.lazy_tensors import version_of
from onemesh.tensor.owners import Kind
from onemesh.tensor.sharded import is_sharded
from onemesh.tools.spread.batches import Batches, rows_of
from onemesh.tools.spread.startup_report import StartupReport

if TYPE_CHECKING:
    from onemesh.tools.spread.in_place_sharding import Sharding

Tensor = torch.Tensor

_MOST_MODELS = 64  # each slows every later backward, and a script may make a new one in each step


@dataclass
class _Found:
    """A model, and the ids of its parameters when `Models` had counted so many `changes` to modules."""

    model: weakref.ref[nn.Module]
    parameters: list[int]
    changes: int
    is_placed: bool = False


class _Entry(NamedTuple):
    """An outermost call: its `(args, kwargs)`, each (whole, shard, version), and the sizes before it."""

    inputs: Any
    cut: list[tuple[Tensor, Tensor, int | None]]
    sizes: dict[int, Any]


class Models:
    """Keeps track of all modules, and places each model that is called.

    A parameter that is never placed gets the right gradient too, but by an all-reduce of its own.
    """

    def __init__(
        self, step: Step, parameters: Parameters, sharding: "Sharding | None", recomputes: bool
    ) -> None:
        self._step, self._parameters = step, parameters
        self._sharding, self._recomputes = sharding, recomputes
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._found = WeakIdKeyDictionary()  # by module
        self._changes = 0
        self.in_forward = False

    def install(self, patches: Patches) -> None:
        """A script for one device may train a parameter that is in no module, which a Run would refuse."""
        patches.set(self._parameters, refuse_unplaced=lambda tensors: None)
        patches.callback(hooks.register_module_module_registration_hook(self._changed).remove)
        patches.callback(hooks.register_module_parameter_registration_hook(self._changed).remove)
        patches.wrap(nn.Module, "__setstate__", self._copied)

    def around(self, module: nn.Module) -> nn.Module:
        """The model that a module is part of. It is placed, and again whenever its parameters change."""
        found: _Found | None = self._found.get(module)
        model = found.model() if found else None
        if found is None or model is None or not self._is_current(found, model):
            model = self._search(module)
            found = _Found(weakref.ref(model), list(map(id, model.parameters())), self._changes)
            for member in model.modules():
                self._found[member] = found
        found.changes = self._changes
        if not found.is_placed or (self._sharding is not None and model in self._sharding.released):
            found.is_placed = self._place(model)
            if found.is_placed:
                self._step.events.model_placed(model)
        return model

    def alive(self) -> list[nn.Module]:
        """All models, oldest first."""
        modules = [one for one in self._modules.values() if not _only_wraps(one)]
        inner = {id(child) for module in modules for child in module.children()}
        return [module for module in modules if id(module) not in inner and _has_weights(module)]

    def _changed(self, module: nn.Module, *_: object) -> None:
        if not (torch.compiler.is_compiling() or self._step.passes.running):
            self._modules[id(module)] = module
            self._changes += not self.in_forward

    def _copied(self, original: Original, module: nn.Module, state: Any) -> None:
        """A module that is copied or unpickled passes torch's registration hooks by."""
        original(module, state)
        self._changed(module)

    def _is_current(self, found: _Found, model: nn.Module) -> bool:
        return found.changes == self._changes or found.parameters == list(map(id, model.parameters()))

    def _search(self, module: nn.Module) -> nn.Module:
        if not any(child is module for one in self._modules.values() for child in one.children()):
            return module
        gc.collect()  # or a dead one would be found on some ranks
        return next((one for one in self.alive() if any(part is module for part in one.modules())), module)

    def _place(self, model: nn.Module) -> bool:
        """`run.model` without a move. False if it is too early: a layer is lazy, or not on the device."""
        _refuse_device_map(model)
        weights, parameters, sharding = list(model.parameters()), self._parameters, self._sharding
        if any(map(nn.parameter.is_lazy, weights)):
            return False
        on_device = all(p.device.type == self._step.device.device.type for p in weights)
        if not (on_device if sharding is None else sharding.takes(model, on_device)):
            return on_device
        inside = set(map(id, model.modules()))
        for number in {parameters.number(model), *map(parameters.owner, weights)}:
            if number is not None and number < len(parameters.placed):  # placed before, or a part of it was
                earlier = parameters.placed[number].module()
                if earlier is None or id(earlier) in inside:
                    parameters.release(number)
        with module_copies.noted(model):
            blocks = find_blocks.find(model, True, tied=True) if self._recomputes else {}
            if blocks := {n: one for n, one in blocks.items() if not vars(one).get("gradient_checkpointing")}:
                recompute.attach(model, blocks)
            if sharding is not None:
                parameters.register(model, sharding.place(model))
            elif len(parameters.placed) < _MOST_MODELS:
                parameters.register(model, None)
        return True


class Calls:
    """Shards the inputs of each outermost call of a module with weights."""

    def __init__(self, step: Step, batches: Batches, models: Models, report: StartupReport) -> None:
        self._step, self._batches, self._models, self._report = step, batches, models, report

    def install(self, patches: Patches) -> None:
        original, models, report = nn.Module.__call__, self._models, self._report
        enter, leave = compiler.uncompiled(self._enter), compiler.uncompiled(self._leave)
        note = compiler.uncompiled(report.layer_called)

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            """A global forward pre-hook can neither see keyword arguments nor replace them."""
            if torch.compiler.is_compiling():
                return original(module, *args, **kwargs)
            if entry := None if models.in_forward else enter(module, (args, kwargs)):
                args, kwargs = entry.inputs
            try:
                if report.active:
                    note(module, args)
                return original(module, *args, **kwargs)
            finally:
                if entry:
                    leave(entry)

        compiler.pass_through(call)
        patches.set(nn.Module, __call__=call)

    def _enter(self, module: nn.Module, inputs: Any) -> _Entry | None:
        module, batches, models = compiler.unwrap(module), self._batches, self._models
        if not self._is_candidate(module):
            return None
        model, sizes, axis = models.around(module), context.sizes, self._step.rows_axis
        batches.begun, tensors, pairs = True, pytree.tensors(inputs), list[tuple[Tensor, Tensor]]()
        first: Any = next((x for x in tensors if is_sharded(x, axis)), None)
        rows = rows_of(inputs) if first is None else first._layout.owners.size
        # A recomputation would not be cut, and must be as the first run was.
        cuts = not (autograd.packs_saved_tensors() or autograd.in_custom_forward())
        if first is not None:  # the batch has begun, and whole tensors beside it follow its rows
            if cuts and not first._layout.dim and first._layout.owners.kind is Kind.ROWS:
                inputs, pairs = batches.cut(inputs, first._layout.owners)
        elif cuts and rows > 1 and _looks_batched(tensors[0], module is model):
            batches.begin(rows)
            inputs, pairs = batches.cut(inputs, axis.even(rows))
        if sharded := [x for x in pytree.tensors(inputs) if is_sharded(x, axis)]:
            mine = _sizes_of(sharded)
            batches.expect(mine | {size: one for size, one in sizes.items() if size not in mine})
        self._report.model_called(
            module, lambda: [model, *(one for one in models.alive() if one is not model)], rows, bool(sharded)
        )
        models.in_forward = True
        return _Entry(inputs, [(whole, x, version_of(x)) for whole, x in pairs], sizes)

    def _leave(self, entry: _Entry) -> None:
        self._models.in_forward = False
        if not torch.is_grad_enabled():  # else a recomputation must find them
            self._batches.expect(entry.sizes)
        for whole, x, version in entry.cut:
            if version_of(x) != version:  # the model has written to its input
                whole.copy_(x)

    def _is_candidate(self, module: nn.Module) -> bool:
        """Whether all ranks call a module with weights, in a forward that no tracer or `vmap` runs."""
        if _only_wraps(module) or autograd.in_backward():
            return False
        if not (self._batches.on_all_ranks() and _has_weights(module)):
            return False
        traces = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        if traces and any(map(is_shard, module.parameters())):
            raise UnimplementedError(
                "`torch.jit.trace` cannot take a model that `--shard` has sharded",
                hint="trace a new model that has loaded this one's `state_dict()`",
            )
        return not (traces or functions.transforming())


def _only_wraps(module: nn.Module) -> bool:
    return compiler.unwrap(module) is not module or isinstance(module, nn.DataParallel)


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _looks_batched(x: Tensor, enters_model: bool) -> bool:
    """Whether dim 0 is likely the rows. A vector is one sample's features, or for a part its positions."""
    return x.ndim > 1 or (enters_model and not x.is_floating_point())


def _sizes_of(sharded: list[Any]) -> dict[int, Any]:
    """The sharded dims of some tensors, by their sizes."""
    cutting = BatchSharder(sharded[0]._layout.axis, sharded[0]._layout.owners)
    for x in sharded:
        cutting.note(x._layout.placement, x.shape)
    return cutting.sizes


def _refuse_device_map(model: nn.Module) -> None:
    for module in model.modules():
        places = {str(place) for place in vars(module).get("hf_device_map", {}).values()}
        if len(places) > 1 or "disk" in places:
            raise UnimplementedError(
                f"onemesh spread shows the script one device, but the `device_map` of "
                f"{type(module).__name__} puts it on {' and '.join(sorted(places))}",
                hint="leave out `device_map`, and pass `--shard` or `--offload`",
            )
