"""The loss scale of fp16, and the steps that an overflow cancels."""

from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from onemesh.job.notices import Notices

_FIRST_SCALE = 2.0**16
_LEAST_SCALE = 2.0**-14
_GROWTH_INTERVAL = 2000
_PATIENCE = 1000


class Scaler:
    """Halves the scale at an overflow, and doubles it after many passes without one, as GradScaler does."""

    def __init__(self, notices: Notices) -> None:
        self.scale, self._clean, self._notices = _FIRST_SCALE, 0, notices
        self._spoiled = WeakTensorKeyDictionary()  # parameter -> backward passes since its overflow

    def update(self, parameters: list[torch.Tensor], overflow: bool) -> None:
        """Take a backward pass's outcome, and clear the gradients that must not reach an optimizer."""
        if overflow:
            self.scale, self._clean = max(self.scale / 2, _LEAST_SCALE), 0
        else:
            self._clean += 1
            if self._clean == _GROWTH_INTERVAL:
                self.scale, self._clean = self.scale * 2, 0
        if not (overflow or self._spoiled):
            return
        for parameter in parameters:
            if overflow or parameter in self._spoiled:
                parameter.grad = None
                self._spoiled[parameter] = self._spoiled.get(parameter, 0) + 1
                if self._spoiled[parameter] == _PATIENCE:
                    self._notices.warn(
                        "spoiled",
                        f"a parameter has had no gradient for {_PATIENCE} backward passes: after an fp16 "
                        "overflow it gets none until a torch.optim.Optimizer that holds it steps.",
                    )

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Make an optimizer's step do nothing if any of its parameters met an overflow."""
        if self._spoiled:
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            if [self._spoiled.pop(parameter) for parameter in parameters if parameter in self._spoiled]:
                for parameter in parameters:
                    parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "clean": self._clean}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale, self._clean = state["scale"], state["clean"]
