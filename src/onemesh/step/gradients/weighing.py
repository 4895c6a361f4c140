"""What each backward pass weighs in the loss of its batch.

A batch's total weight is known only after its last pass. So `weigh` gives each pass a weight, the pass adds
`weight / nominal` times its gradient, and `conclude` gives the factor that corrects the sum, and the batch's
loss. `conclude` gets the ranks' sums of `terms`. There are always three of those, so that ranks which take
different kinds of pass by mistake still send buckets of one size.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from onemesh._util.callsite import user_line
from onemesh.errors import RankError
from onemesh.job.devices import Precision
from onemesh.step.collectives.mean_weights import Weight
from onemesh.step.current.batch import Batch
from onemesh.step.current.step import Step
from onemesh.tensor.redistribute import resolve

Tensor = torch.Tensor


def value_of(loss: Tensor | None) -> Tensor | None:
    """The loss as a plain, detached 0-dim tensor."""
    return None if loss is None else resolve(loss).detach().reshape(())


def number(x: Any) -> Any:
    """As a float, or where the host would have to wait, as a 0-dim tensor."""
    if not isinstance(x, Tensor):
        return float(x or 0)
    x = resolve(x).detach()
    return float(x) if x.device.type == "cpu" else x.reshape(()).double()


def is_zero(weight: Weight | None) -> bool:
    """Whether the host knows the weight to be 0, without waiting for a GPU."""
    return isinstance(weight, float) and not weight


def _times(value: Any, weight: Weight) -> Any:
    """`value * weight`, which is 0 for a weight of 0 even if the value is NaN."""
    if isinstance(weight, Tensor):
        return torch.where(weight != 0, value * weight, 0)
    return value * weight if weight else 0.0


def ratio(a: Any, b: Any, otherwise: Any) -> Any:
    """`a / b`, or `otherwise` where `b` is 0."""
    if isinstance(b, Tensor):
        return torch.where(b != 0, a / b, otherwise)
    return a / b if b else otherwise


class OwnRows:
    """Each rank's loss is a mean over its own items: under `exact=False`, or where no batch is in it."""

    def __init__(self, step: Step, batch: Batch | None, given: Weight | None, narrow: bool) -> None:
        """In float16, which is `narrow`, the nominal weight must be near the total."""
        self._step, self._batch = step, None if step.exact else batch
        self.terms: list[Any] = [0.0, 0.0, 0.0]
        self.has_rows = False  # false on a rank that has had only fillers
        self._whole = self._batch.global_rows if self._batch else step.mesh.rows.size
        self.nominal: Weight = 1.0 if step.exact else float(self._whole)
        if given is not None and narrow:
            estimate = torch.zeros((), dtype=torch.float64, device=step.device.device)
            estimate += given * (step.part.count if step.part else 1) * (self.rows > 0)
            total = step.mesh.rows.sum(estimate, "backward")
            self.nominal = torch.where(total > 0, total, 1)

    @property
    def rows(self) -> float:
        if part := self._step.part:
            return float(part.rows if self._batch else part.share)
        return float(self._batch.rows if self._batch else 1)

    def weigh(self, loss: Tensor | None, given: Weight | None) -> Weight:
        rows, copies, value = self.rows, self._step.mesh.job.size // self._step.mesh.rows.size, number(loss)
        weight = given if given is not None and rows else rows
        mine = weight, _times(value, weight / self.nominal), _times(value, rows / self._whole)
        self.terms = [old + new / copies for old, new in zip(self.terms, mine, strict=True)]
        self.has_rows |= rows > 0
        return weight

    def conclude(self, summed: Sequence[Any]) -> tuple[Weight, Any]:
        total, weighted, by_rows = summed
        factor = ratio(self.nominal if isinstance(total, Tensor) else float(self.nominal), total, 0.0)
        return factor, ratio(weighted * self.nominal, total, by_rows)


class WholeBatch:
    """Every rank has the same loss, that of the batch. The ranks check that they do."""

    nominal: Weight = 1.0
    has_rows = True

    def __init__(self, step: Step) -> None:
        self._step = step
        self.terms: list[Any] = [0.0, 0.0, 0.0]
        self._sum: Any = 0.0
        self._tolerance = 1e-4

    def weigh(self, loss: Tensor | None, given: Weight | None) -> Weight:
        weight = 0.0 if is_zero(given) else 1.0
        self._add(loss, weight)
        return weight

    def _add(self, loss: Tensor | None, weight: Weight) -> None:
        if self._step.precision is not Precision.FP32 or (loss is not None and loss.element_size() < 4):
            self._tolerance = 2e-2
        self._sum = self._sum + _times(number(loss), weight)
        self.terms[0] = self._sum / self.nominal / self._step.mesh.gradients.size

    def conclude(self, summed: Sequence[Any]) -> tuple[Weight, Any]:
        if self._step.mesh.gradients.size > 1:
            own, mean = self._sum / self.nominal, summed[0]
            # Near 0, a loss is the difference of larger terms, whose last bits a GPU may vary.
            differs = abs(own - mean) > self._tolerance * (abs(mean) + 1e-2)
            if isinstance(differs, Tensor):
                self._step.deferred.check(differs, functools.partial(_refuse_own_losses, user_line()))
            else:
                _refuse_own_losses(None, differs)
        return 1.0, self._sum


def _refuse_own_losses(where: str | None, differs: bool) -> None:
    if differs:
        raise RankError(
            "all ranks must compute the same loss of the whole batch, but theirs differ",
            hint="let nothing in a step depend on `run.rank`, a clock, or a generator that the ranks seed "
            "differently; to train on each rank's own rows, as under DDP, use `om.Run(exact=False)`",
            where=where,
        )
