"""Give a model to the Run, and leave it where and what the script made it."""

from typing import TYPE_CHECKING

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from onemesh._torch.patches import Patches
from onemesh.errors import UnimplementedError
from onemesh.step.current.step import Step
from onemesh.step.gradients.parameters import Parameters
from onemesh.step.models import recompute, shard_units
from onemesh.tools.spread import additions

if TYPE_CHECKING:
    from onemesh.tools.spread.sharding import Sharding

_MOST_MODELS = 64  # each slows every later backward, and a script may make a new one in each step


class Placing:
    """`run.model`, for a script that moves its models itself and may have made their optimizers.

    A parameter that is never placed gets the right gradient too, but by a sum of its own.
    """

    def __init__(
        self, step: Step, parameters: Parameters, sharding: "Sharding | None", recomputes: bool, undo: Patches
    ) -> None:
        self._step, self._parameters, self._sharding, self._recomputes = (
            step,
            parameters,
            sharding,
            recomputes,
        )
        self._done = WeakIdKeyDictionary()
        undo.set(parameters, refuse_unplaced=lambda tensors: None)

    def keep_placed(self, model: nn.Module, changed: bool) -> None:
        """Place a model, unless that was done and it has not `changed`."""
        sharding = self._sharding
        if changed or model not in self._done or (sharding is not None and model in sharding.released):
            self._done.pop(model, None)
            if self._place(model):
                self._done[model] = True
                self._step.events.model_placed(model)

    def _place(self, model: nn.Module) -> bool:
        """False if it is not ready: a layer is lazy, or is not on the rank's device."""
        _refuse_device_map(model)
        weights, parameters, sharding = list(model.parameters()), self._parameters, self._sharding
        if any(map(nn.parameter.is_lazy, weights)):
            return False
        here = all(p.device.type == self._step.device.device.type for p in weights)
        if sharding is not None and not sharding.takes(model, here):
            return here
        if sharding is None and not here:
            return False
        inside = set(map(id, model.modules()))
        for number in {parameters.number(model), *map(parameters.owner, weights)} - {
            None,
            len(parameters.placed),
        }:
            earlier = parameters.placed[number].module()  # type: ignore[index]
            if earlier is None or id(earlier) in inside:
                parameters.release(number)  # type: ignore[arg-type]
        with additions.noted(model):
            blocks = shard_units.find(model, True, tied=True) if self._recomputes else {}
            if blocks := {n: one for n, one in blocks.items() if not vars(one).get("gradient_checkpointing")}:
                recompute.attach(model, blocks)
            if sharding is not None:
                parameters.register(model, sharding.place(model))
            elif len(parameters.placed) < _MOST_MODELS:
                parameters.register(model, None)
        return True


def _refuse_device_map(model: nn.Module) -> None:
    for module in model.modules():
        places = {str(place) for place in vars(module).get("hf_device_map", {}).values()}
        if len(places) > 1 or "disk" in places:
            raise UnimplementedError(
                f"onemesh spread shows the script one device, but the `device_map` of "
                f"{type(module).__name__} puts it on {' and '.join(sorted(places))}",
                hint="leave out `device_map`, and pass `--shard` or `--offload`",
            )
