"""The weight of a rank's mean: how many items it stands for."""

import math
import numbers
from typing import Any

import torch

from onemesh._util.callsite import user_line
from onemesh.errors import InvalidArgumentError
from onemesh.job.deferred import Deferred

Weight = float | torch.Tensor


class Weights:
    """Checks the `weight=` of `run.mean` and `run.backward`, and keeps the call sites at which one was 0."""

    def __init__(self, deferred: Deferred) -> None:
        self._deferred = deferred
        self._zeros: dict[str | None, bool | torch.Tensor] = {}

    def read(self, weight: Any) -> Weight:
        """`weight` as a float, or as a 0-dim float64 tensor if it lives on a GPU."""
        if isinstance(weight, torch.Tensor) and weight.numel() == 1:
            if weight.device.type == "cpu":
                return _valid(float(weight.detach()), None)
            value, where = weight.detach().reshape(()).double(), user_line()
            self._deferred.check(value, lambda number: _valid(number, where))
            return value
        if not isinstance(weight, numbers.Real):
            shape = f" {list(shape)}" if (shape := getattr(weight, "shape", None)) else ""
            raise InvalidArgumentError(
                f"weight must be one number, not a {type(weight).__name__}{shape}",
                hint="pass the number of items that this rank's mean is over, such as `mask.sum()`",
            )
        return _valid(float(weight), None)

    def note_zero(self, was_zero: bool | torch.Tensor) -> None:
        line = user_line()
        self._zeros[line] = was_zero | self._zeros.get(line, False)

    def take_zeros(self) -> dict[str | None, bool | torch.Tensor]:
        """The call sites noted since the last call, each with whether some rank's weight was 0 there."""
        zeros, self._zeros = self._zeros, {}
        return zeros


def _valid(weight: float, where: str | None) -> float:
    if not 0 <= weight < math.inf:
        raise InvalidArgumentError(
            f"weight must be finite and at least 0, not {weight:g}",
            hint="weight counts the items that this rank's mean is over; to scale a loss, multiply the loss",
            where=where,
        )
    return weight
