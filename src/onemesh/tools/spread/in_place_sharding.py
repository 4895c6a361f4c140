"""`--shard` and `--offload`, for models that the script builds whole and moves itself.

A parameter that goes to the GPU becomes a shard at once, but FSDP2 takes a model only when it is called.
Until then the script may convert, resize, copy and wrap it. To do so later, it is taken back from FSDP2.
"""

import contextlib
import functools
import gc
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from onemesh._torch import changeable, dispatch_modes, fsdp, local_parts
from onemesh._torch.changeable import Convert, become
from onemesh._torch.patches import Original, Patches
from onemesh._util.shards import is_shard
from onemesh.errors import UnimplementedError
from onemesh.step.current.step import Step
from onemesh.step.gradients.parameters import Parameters
from onemesh.step.models import find_blocks, module_copies, shard_aliases
from onemesh.step.models.fsdp_order import Shards
from onemesh.step.models.meta_tape import Tape
from onemesh.step.models.sharding import Sharder
from onemesh.tools.spread.shared_weights import HostMemory

Tensor = torch.Tensor


class Sharding(Sharder):
    """Shards parameters in place, so that an optimizer which was made earlier still has them.

    Attributes:
        released: The models that were taken back from FSDP2.
    """

    def __init__(
        self, step: Step, parameters: Parameters, memory: HostMemory, offload: bool, patches: Patches
    ) -> None:
        super().__init__(step, parameters, patches)
        self._memory, self._offload, self.released = memory, offload, WeakIdKeyDictionary()
        self._busy = False  # in `place`, whose own conversions and new parameters are left alone
        self._models = WeakIdKeyDictionary()  # by parameter, the model under which FSDP2 has it
        self._fitted = WeakIdKeyDictionary()  # the optimizers whose state is laid out as their parameters
        changeable.make_changeable(patches)
        changeable.wrap_conversions(patches, self._convert)
        patches.callback(register_module_parameter_registration_hook(self._registered).remove)
        patches.wrap(Optimizer, "load_state_dict", self._load_optimizer)
        patches.callback(step.events.optimizer_steps.listen(self._fit_state))

    def takes(self, model: nn.Module, on_device: bool) -> bool:
        """Whether a model can be sharded now. Those inside it are taken back from FSDP2 for that."""
        weights = list(model.parameters())
        if not (on_device or (self._offload and any(map(self.values.owns, weights)))):
            return False
        for name, parameter in model.named_parameters():
            if not changeable.can_change(parameter):
                raise UnimplementedError(
                    f"`--shard` takes plain parameters, but {name} is a {type(parameter).__name__}",
                    hint="leave out `--shard`; or do without 4-bit or 8-bit weights and lazy layers",
                )
        others = {id(other): other for p in weights if (other := self._model_of(p)) is not None}
        inside = set(map(id, model.modules()))
        if not others.keys() <= inside:  # it shares layers with another, which gathers them
            return False
        self._release(model)
        return True

    def place(self, model: nn.Module) -> Shards:
        """Hand a model to FSDP2."""
        gradients = [(p, p.grad) for p in model.parameters() if p.grad is not None]
        self._memory.settle()
        self._busy = True
        try:
            with torch.inference_mode(False), torch.no_grad(), _moving_aliases(model):
                self._placed, tape = weakref.ref(model), Tape(self._step.device)
                shards = self.shard(tape, model, find_blocks.find(model, True), None, self._offload)
                shards.initialise()
        finally:
            self._busy = False
        for parameter, gradient in gradients:
            parameter.grad = gradient
        self._fitted.clear()
        del self.released[model]
        return shards

    def _half(self) -> torch.dtype | None:
        """The dtype of the script's autocast, in which to gather. Else backward keeps every weight's cast."""
        if torch.is_autocast_enabled(self._step.device.device.type):
            return torch.get_autocast_dtype(self._step.device.device.type)
        state = sys.modules.get("accelerate.state")  # its autocast begins inside the model
        precision = state.AcceleratorState().mixed_precision if state and state.is_initialized() else ""
        return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)

    def _add(self, shards: Shards, module: Any, *args: Any) -> None:
        new = [p for p in module.parameters() if p.dim() and self._model_of(p) is None]
        super()._add(shards, module, *args)
        for parameter in new:
            del parameter.replaced_by_run
            self._models[parameter] = self._placed

    def _model_of(self, parameter: Tensor) -> nn.Module | None:
        model: nn.Module | None = self._models[parameter]() if parameter in self._models else None
        return model

    def _release(self, model: nn.Module) -> None:
        """Take a model back from FSDP2. Its parameters stay shards."""
        self._parameters.reshard()
        inside = set(map(id, model.modules()))
        for parameter in [p for p, owner in self._models.items() if owner() is None or id(owner()) in inside]:
            del self._models[parameter]
        for module in model.modules():
            module_copies.remove(module)
            fsdp.forget(module)
        self.released[model] = True

    def _registered(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        """A new parameter is shared on the host, or sharded if it was made on the GPU."""
        if not (self._busy or self.values.owns(parameter)):
            self._memory.written(parameter)
            if parameter.is_cuda:
                self._convert(parameter, lambda x: x)

    @torch.no_grad()
    def _convert(self, parameter: nn.Parameter, convert: Convert) -> bool:
        """Convert a parameter as `Module.to` would, but only this rank's shard if the GPU is in it."""
        if self._busy or not (changeable.can_change(parameter) and parameter.dim()):
            return False
        owned, gradient = self.values.owns(parameter), parameter.grad
        like = convert(local_parts.local(parameter).new_empty([0] * parameter.dim()))
        if not (owned or like.is_cuda):
            self._memory.written(parameter)
            return False
        device = torch.device("cpu") if self._offload else like.device
        if owned and (like.dtype, device) == (parameter.dtype, parameter.device):
            return True
        if (model := self._model_of(parameter)) is not None:
            self._release(model)
        layout = parameter if owned else self._meta_shard(parameter)
        mine = local_parts.local(parameter) if owned else local_parts.take(parameter.detach(), layout)
        become(parameter, local_parts.around(convert(mine).to(device, copy=True), layout))
        if gradient is not None:
            parameter.grad = gradient.to(parameter.dtype)
        return True

    def _meta_shard(self, whole: Tensor) -> Tensor:
        """A DTensor on `meta` with the placements that FSDP2 gives a weight."""
        mesh = self._mesh.weights
        placements = [Shard(0) if axis == "shards" else Replicate() for axis in mesh.mesh_dim_names or ()]
        return local_parts.laid_out(torch.empty(0, device="meta"), mesh, placements, whole.shape)

    def _laid_out(self, state: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
        """An optimizer's state for a parameter, sharded as that is."""
        if not self.values.owns(parameter):
            return state
        fitting = {
            name: x for name, x in state.items() if isinstance(x, Tensor) and x.shape == parameter.shape
        }
        return state | {name: self.values.like(x, parameter) for name, x in fitting.items()}

    def _fit_state(self, optimizer: Optimizer) -> None:
        """Shard the state that an optimizer has made before its parameters were sharded, as Adagrad does."""
        if optimizer not in self._fitted:
            self._fitted[optimizer] = True
            for parameter, state in optimizer.state.items():
                state.update(self._laid_out(state, parameter))

    def _load_optimizer(self, original: Original, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        """Shard a loaded state first. torch would move all of each tensor to the GPU."""
        numbers = (number for group in state_dict["param_groups"] for number in group["params"])
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        state = dict(state_dict["state"])
        for number, parameter in zip(numbers, parameters, strict=False):
            if number in state:
                state[number] = self._laid_out(state[number], parameter)
        original(optimizer, {**state_dict, "state": state})


@contextlib.contextmanager
def _moving_aliases(model: nn.Module) -> Iterator[None]:
    """A block in which the weights get new memory, while the script may hold a `state_dict()` or a `.data`.

    An alias that is sharded alike follows its weight. Any other raises at its next use.
    """
    weights = [p for p in model.parameters() if p.dim()]
    shards = [(p, shard_aliases.others(p)) for p in weights if is_shard(p)]
    stale = _sharing([p for p in weights if not (is_shard(p) or changeable.is_only_user(p))])
    yield
    for parameter, aliases in shards:
        fitting = [x for x in aliases if x.placements == parameter.placements]  # type: ignore[attr-defined]
        shard_aliases.move(fitting, local_parts.local(parameter))
        stale += [x for x in aliases if not any(x is one for one in fitting)]
    for x in stale:
        x.__class__ = _refusing(type(x))


def _sharing(weights: list[nn.Parameter]) -> list[Tensor]:
    """All tensors that share memory with these weights."""
    storages = {id(storage): storage for storage in map(Tensor.untyped_storage, weights)}
    tensors = (x for x in gc.get_objects() if type(x) is Tensor) if storages else ()
    return [x for x in tensors if dispatch_modes.has_storage(x) and id(x.untyped_storage()) in storages]


@functools.cache
def _refusing(kind: type) -> Any:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise UnimplementedError(
            "this tensor shared its memory with a weight that `--shard` has moved, so it is out of date",
            hint="take `state_dict()`, `.data` or `detach()` after the model's first call, or clone it",
        )

    return type(kind.__name__, (kind,), {"__slots__": (), "__torch_function__": classmethod(refuse)})
