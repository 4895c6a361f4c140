"""What each backward pass weighs in the loss of its batch."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from onemesh._util.callsite import user_line
from onemesh.errors import RankError
from onemesh.step.collectives.weights import Weight
from onemesh.step.current.batch import Batch, Part
from onemesh.step.current.step import Step
from onemesh.tensor.microbatch import changed
from onemesh.tensor.random import stream
from onemesh.tensor.tallies import Divisor, Tally

Tensor = torch.Tensor

_SAY = "say what each part's loss weighs, as `run.backward(loss, weight=count)`, or write it as a mean; or "


def _number(loss: Tensor) -> Any:
    """As a float, or where the host would have to wait, as a 0-dim tensor."""
    return loss.item() if loss.device.type == "cpu" else loss.detach().reshape(()).double()


def _times(value: Any, weight: Weight) -> Any:
    """A value whose weight is 0 may be NaN."""
    if isinstance(weight, Tensor):
        return torch.where(weight != 0, value * weight, 0)
    return value * weight if weight else 0.0


def _ratio(a: Any, b: Any, otherwise: Any) -> Any:
    if isinstance(b, Tensor):
        return torch.where(b > 0, a / b, otherwise)
    return a / b if b else otherwise


class Weighing:
    """The passes of one batch. Each adds `weight / nominal` times its gradient; `conclude` then corrects all.

    Attributes:
        figures: Three numbers that ride with the last bucket, and so are summed over the ranks for free.
    """

    nominal: Weight = 1.0

    def __init__(self, step: Step) -> None:
        self._step = step
        self.figures: list[Any] = [0.0, 0.0, 0.0]

    def weigh(self, loss: Tensor | None, given: Weight | None, tally: Tally | None) -> Weight:
        """Count one more pass, and return its weight."""
        raise NotImplementedError

    def check(self) -> None:
        """After the last `weigh`, raise if the passes do not add up to the batch's loss."""

    def conclude(self, summed: Sequence[Any]) -> tuple[Weight, Any]:
        """The factor that the summed gradients need, and the batch's loss."""
        raise NotImplementedError

    def _add(self, *figures: Any) -> None:
        self.figures = [old + new for old, new in zip(self.figures, figures, strict=True)]


class OwnRows(Weighing):
    """Each rank's loss is a mean over its own items: under `exact=False`, or where no sharded tensor is in it."""

    def __init__(self, step: Step, batch: Batch | None, given: Weight | None, narrow: bool) -> None:
        """In float16, which is `narrow`, the nominal weight must be near the total."""
        super().__init__(step)
        self.batch = None if step.exact else batch
        self._whole = self.batch.global_rows if self.batch else step.mesh.rows.size
        self.nominal = 1.0 if step.exact else float(self._whole)
        if given is not None and narrow:
            estimate = torch.zeros((), dtype=torch.float64, device=step.device.device)
            estimate += given * (step.part.count if step.part else 1) * (self.rows > 0)
            total = step.mesh.rows.sum(estimate, "backward")
            self.nominal = torch.where(total > 0, total, 1)

    @property
    def rows(self) -> float:
        part = self._step.part
        return float(
            (part.rows if self.batch else part.share) if part else self.batch.rows if self.batch else 1
        )

    def weigh(self, loss: Tensor | None, given: Weight | None, tally: Tally | None) -> Weight:
        rows, copies = self.rows, self._step.mesh.gradients.size // self._step.mesh.rows.size
        weight, value = given if given is not None and rows else rows, 0.0 if loss is None else _number(loss)
        self._add(
            weight / copies,
            _times(value, weight / self.nominal / copies),
            _times(value, rows / self._whole / copies),
        )
        return weight

    def conclude(self, summed: Sequence[Any]) -> tuple[Weight, Any]:
        total, weighted, by_rows = summed
        factor = _ratio(self.nominal if isinstance(total, Tensor) else float(self.nominal), total, 0.0)
        return factor, _ratio(weighted * self.nominal, total, by_rows)


class WholeBatch(Weighing):
    """Every rank has the same loss: that of the batch, or of one of its microbatches."""

    def __init__(self, step: Step) -> None:
        super().__init__(step)
        self._terms: list[Sequence[Divisor] | None] = []  # of each part: its divisors, or None for a sum
        self._sum, self._by_rows = 0.0, 0.0
        self._draws: set[int] = set()
        self._rough = False

    def weigh(self, loss: Tensor | None, given: Weight | None, tally: Tally | None) -> Weight:
        part, value = self._step.part, 0.0 if loss is None else _number(loss)
        self._rough = loss is not None and (loss.element_size() < 4 or self._step.precision.value != "fp32")
        divisors = (
            [Divisor(0.0 if isinstance(given, float) and not given else 1.0)]
            if part is None
            else self._divisors(part, given, tally)
        )
        weight = 1.0 if divisors is None else _as_weight(divisors[0].of(divisors[0].count))
        if part is not None and not self._terms and divisors is not None:
            self.nominal = _ratio(weight * part.count, (weight > 0) * 1.0, 1.0)
        self._terms.append(divisors)
        self._sum, self._by_rows = (
            self._sum + _times(value, weight),
            self._by_rows + value * (part.share if part else 1),
        )
        self.figures[0] = self._sum / self.nominal / self._step.mesh.gradients.size
        return weight

    def _divisors(self, part: Part, given: Weight | None, tally: Tally | None) -> Sequence[Divisor] | None:
        assert part.tensors is not None
        strict = part.tensors.strict
        tally = tally if tally is not None and tally.part is part.tensors else None
        found = tally.divisors if tally is not None and tally.kind == "mean" else ()
        if not strict:
            sure = len(found) == 1 and found[0].doubt is None and part.tensors.doubt is None
            return [Divisor(given)] if given is not None else found if sure else [Divisor(part.rows)]
        self._draws.add(stream.position())
        if len(self._draws) > 1:
            raise changed("its parts have made different numbers of random draws")
        if tally is not None and tally.kind == "mixed":
            raise changed(f"in this loss {tally.what}", tally.where)
        _require_compatible(found, part.rows)
        if given is not None:
            return [Divisor(given), *(one._replace(doubt=None) for one in found if found[1:])]
        doubt = part.tensors.doubt or tally
        if doubt is None or doubt.kind == "unknown":
            what = doubt.what if doubt else "it is no sum or mean over the rows that onemesh could follow"
            raise changed(f"the weight of this loss is unknown: {what}", doubt and doubt.where, _SAY)
        return found or None

    def check(self) -> None:
        means = [divisors for divisors in self._terms if divisors is not None]
        counted = [
            divisors for divisors in means if isinstance(divisors[0].count, Tensor) or divisors[0].count
        ]
        if counted and len(means) < len(self._terms):
            raise changed("the loss is a sum in some parts, and a mean in others", more=_SAY)
        if self._step.part and self._step.part.tensors and self._step.part.tensors.strict:
            rows = [[float(one.of(one.count)) for one in each] for each in means if each[1:]]
            ratios = [[count / sum(row) for count in row] for row in rows if any(row)]
            if any(len(r) != len(ratios[0]) or not all(map(math.isclose, r, ratios[0])) for r in ratios):
                raise changed("this loss adds means that are over different counts")
        self._total: Weight = 1.0
        if means and len(means) == len(self._terms):
            firsts = [divisors[0] for divisors in means]
            self._total = _as_weight(firsts[0].of(sum(one.count for one in firsts)))
            if firsts[1:] and all(one.doubt for one in firsts) and len({one.count for one in firsts}) == 1:
                if len({one.doubt for one in firsts}) == 1:
                    where = firsts[0].doubt and firsts[0].doubt[0]
                    raise changed(
                        f"the divisor {firsts[0].count} may be a count of each part, or a constant",
                        where,
                        _SAY,
                    )
                self._total = float(firsts[0].count)  # it has not followed the rows

    def conclude(self, summed: Sequence[Any]) -> tuple[Weight, Any]:
        own, mean = self._sum / self.nominal, summed[0]
        differs = abs(own - mean) > (2e-2 if self._rough else 1e-4) * abs(mean) + 1e-12
        if isinstance(differs, Tensor):
            self._step.deferred.check(differs, functools.partial(_refuse_own_losses, user_line()))
        else:
            _refuse_own_losses(None, differs)
        return _ratio(self.nominal, self._total, 0.0), _ratio(self._sum, self._total, self._by_rows)


def _as_weight(count: Any) -> Weight:
    return _number(count) * 1.0 if isinstance(count, Tensor) else float(count)


def _require_compatible(divisors: Sequence[Divisor], rows: int) -> None:
    """So that two means fail on any number of ranks, also where a batch is one part."""
    counts = [float(one.count) for one in divisors] if divisors[1:] else []
    if (
        any(counts)
        and any(count % rows for count in counts)
        and any(max(counts) % (count or math.inf) for count in counts)
    ):
        raise changed("this loss adds means that are over different counts")


def _refuse_own_losses(where: str | None, differs: bool) -> None:
    if differs:
        raise RankError(
            "all ranks must compute the same loss of the whole batch, but theirs differ",
            hint="let nothing in a step depend on `run.rank`, a clock, or a generator that the ranks seed "
            "differently; to train on each rank's own rows, as under DDP, use `om.Run(exact=False)`",
            where=where,
        )
