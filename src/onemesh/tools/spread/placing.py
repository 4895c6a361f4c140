"""Give a model to the Run, and leave it where and what the script made it."""

from typing import TYPE_CHECKING

from torch import nn

from onemesh._torch.patches import Patches
from onemesh.errors import UnimplementedError
from onemesh.step.current.step import Step
from onemesh.step.gradients.parameters import Parameters
from onemesh.step.models import recompute, shard_units
from onemesh.tools.spread import additions

if TYPE_CHECKING:
    from onemesh.tools.spread.sharding import Sharding


class Placing:
    """`run.model`, for a script that moves its models itself and may have made their optimizers.

    A parameter that is never placed gets the right gradient too, but by a sum of its own.
    """

    def __init__(
        self, step: Step, parameters: Parameters, sharding: "Sharding | None", recomputes: bool, undo: Patches
    ) -> None:
        self._step, self._parameters, self._sharding, self._recomputes = step, parameters, sharding, recomputes
        undo.set(parameters, refuse_unplaced=lambda tensors: None)

    def holds(self, model: nn.Module) -> bool:
        """Whether a model is still as `place` left it."""
        return "_released" not in vars(model)

    def place(self, model: nn.Module) -> None:
        _refuse_device_map(model)
        vars(model).pop("_released", None)
        weights, sharding = list(model.parameters()), self._sharding
        if any(map(nn.parameter.is_lazy, weights)):
            return
        here = all(p.device.type == self._step.device.device.type for p in weights)
        shards = sharding is not None and sharding.takes(model, here)
        if not (shards or here):
            return
        with additions.noted(model):
            if self._recomputes and (blocks := shard_units.find(model, True, tied=True)):
                recompute.attach(model, blocks)
            if sharding is not None and shards:
                self._parameters.register(model, sharding.place(model))
            elif not all(map(self._parameters.owns, weights)):
                self._parameters.register(model, None)
        self._step.events.model_placed(model)


def _refuse_device_map(model: nn.Module) -> None:
    for module in model.modules():
        places = {str(place) for place in vars(module).get("hf_device_map", {}).values()}
        if len(places) > 1 or "disk" in places:
            raise UnimplementedError(
                f"onemesh spread shows the script one device, but the `device_map` of {type(module).__name__} "
                f"puts it on {' and '.join(sorted(places))}",
                hint="leave out `device_map`, and pass `--shard` or `--offload`",
            )
