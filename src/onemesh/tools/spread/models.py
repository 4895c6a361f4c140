"""Find a script's models as it calls them, and cut the tensors that enter the outermost."""

import gc
import weakref
from dataclasses import dataclass
from typing import Any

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
from onemesh.step.data.cutting import Cutting
from onemesh.tensor.context import context
from onemesh.tensor.fills import version_of
from onemesh.tensor.owners import Kind
from onemesh.tensor.sharded import is_sharded
from onemesh.tools.spread.batches import Batches, rows_of
from onemesh.tools.spread.placing import Placing
from onemesh.tools.spread.telling import Telling

Tensor = torch.Tensor


@dataclass
class _Found:
    """The model that a module is part of, and that model's parameters when `changes` were so many."""

    model: weakref.ref[nn.Module]
    parameters: list[int]
    changes: int


class Models:
    """Meets every call of a module. A *model* is a module with weights that is part of no other."""

    def __init__(
        self, step: Step, batches: Batches, placing: Placing, telling: Telling, undo: Patches
    ) -> None:
        self._step, self._batches, self._placing, self._telling = step, batches, placing, telling
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._found = WeakIdKeyDictionary()
        self._changes, self._inside = 0, False
        for register in (
            hooks.register_module_module_registration_hook,
            hooks.register_module_parameter_registration_hook,
        ):
            undo.callback(register(self._changed).remove)
        undo.wrap(nn.Module, "__setstate__", self._copied)
        original, enter = nn.Module.__call__, compiler.uncompiled(self._enter)
        leave, tally = compiler.uncompiled(self._leave), compiler.uncompiled(telling.tally)

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(module, *args, **kwargs)
            if entry := not self._inside and enter(module, (args, kwargs)):
                args, kwargs = entry[0]
            try:
                if telling.watches:
                    tally(module, args)
                return original(module, *args, **kwargs)
            finally:
                if entry:
                    leave(*entry[1:])

        compiler.pass_through(call)
        undo.set(nn.Module, __call__=call)

    def _changed(self, module: nn.Module, *_: object) -> None:
        if not (torch.compiler.is_compiling() or self._step.passes.running):
            self._modules[id(module)] = module
            self._changes += not self._inside

    def _copied(self, original: Original, module: nn.Module, state: Any) -> None:
        original(module, state)
        self._changed(module)

    def _models(self) -> list[nn.Module]:
        """Those that are alive, oldest first."""
        modules = [one for one in self._modules.values() if not _only_wraps(one)]
        inner = {id(child) for module in modules for child in module.children()}
        return [module for module in modules if id(module) not in inner and _has_weights(module)]

    def _model_of(self, module: nn.Module) -> nn.Module:
        """It is placed, and again whenever its parameters have changed."""
        found: _Found | None = self._found.get(module)
        if (
            found is not None
            and (model := found.model()) is not None
            and (found.changes == self._changes or found.parameters == list(map(id, model.parameters())))
        ):
            self._placing.keep_placed(model, changed=False)
            found.changes = self._changes
            return model
        model = module
        if any(child is module for one in self._modules.values() for child in one.children()):
            gc.collect()  # or a dead one would be found on some ranks
            around = (one for one in self._models() if any(member is module for member in one.modules()))
            model = next(around, module)
        self._placing.keep_placed(model, changed=True)
        found = _Found(weakref.ref(model), list(map(id, model.parameters())), self._changes)
        for member in model.modules():
            self._found[member] = found
        return model

    def _enter(self, module: nn.Module, inputs: Any) -> Any:
        """The inputs for an outermost call, and the arguments of `_leave`. None for any other call."""
        module, batches = compiler.unwrap(module), self._batches
        if (
            _only_wraps(module)
            or autograd.in_backward()
            or not (batches.on_all_ranks() and _has_weights(module))
        ):
            return None
        traces = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        if traces and any(map(is_shard, module.parameters())):
            raise UnimplementedError(
                "`torch.jit.trace` cannot take a model that `--shard` has sharded",
                hint="trace a new model that has loaded this one's `state_dict()`",
            )
        if traces or functions.transforming():
            return None
        model, sizes, pairs = self._model_of(module), context.sizes, list[tuple[Tensor, Tensor]]()
        batches.begun, axis = True, self._step.rows_axis
        tensors = pytree.tensors(inputs)
        lead: Any = next((x for x in tensors if is_sharded(x, axis)), None)
        rows = rows_of(inputs) if lead is None else lead._layout.owners.size
        # A recomputation would not be cut, and must be as the first run was.
        cuts = not (autograd.packs_saved_tensors() or autograd.in_custom_forward())
        if lead is not None:
            if cuts and not lead._layout.dim and lead._layout.owners.kind is Kind.ROWS:
                inputs, pairs = batches.cut(inputs, lead._layout.owners)
        elif cuts and rows > 1 and _looks_batched(tensors[0], module is model):
            batches.begin(rows)
            inputs, pairs = batches.cut(inputs, axis.even(rows))
        sharded = [x for x in pytree.tensors(inputs) if is_sharded(x, axis)]
        if sharded:
            mine = _sizes_of(sharded)
            batches.expect(mine | {size: one for size, one in sizes.items() if size not in mine})
        self._telling.called(module, model, rows, bool(sharded), self._models)
        self._inside = True
        return inputs, [(whole, x, version_of(x)) for whole, x in pairs], sizes

    def _leave(self, cut: list[tuple[Tensor, Tensor, int | None]], sizes: dict[int, Any]) -> None:
        self._inside = False
        if not torch.is_grad_enabled():  # else a recomputation must find them
            self._batches.expect(sizes)
        for whole, x, version in cut:
            if version_of(x) != version:  # the model has written to its input
                whole.copy_(x)


def _only_wraps(module: nn.Module) -> bool:
    return compiler.unwrap(module) is not module or isinstance(module, nn.DataParallel)


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _looks_batched(x: Tensor, enters_model: bool) -> bool:
    """A vector is one sample's features, or for a part of a model its positions."""
    return x.ndim > 1 or (enters_model and not x.is_floating_point())


def _sizes_of(sharded: list[Any]) -> dict[int, Any]:
    cutting = Cutting(sharded[0]._layout.axis, sharded[0]._layout.owners)
    for x in sharded:
        cutting.note(x._layout.placement, x.shape)
    return cutting.sizes
