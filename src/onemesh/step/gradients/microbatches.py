"""Weigh the microbatches of a batch by what their losses divided by, and refuse what the cut would change.

A part's gradient is multiplied by its divisor, and the sum of all is divided by the uncut batch's.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from onemesh._util.callsite import place
from onemesh.step.collectives.mean_weights import Weight
from onemesh.step.current.step import Step
from onemesh.step.gradients.parameters import Parameters
from onemesh.step.gradients.weighing import WholeBatch, number, ratio
from onemesh.tensor.aliases import shares_memory
from onemesh.tensor.context import context
from onemesh.tensor.microbatch import Part, changed
from onemesh.tensor.random import stream
from onemesh.tensor.sharded import Replicated, Sharded, is_sharded, wrap
from onemesh.tensor.sums_and_means import TINY, Constant, Divisor, Reduction, hides_rows

Tensor = torch.Tensor

_SAY = "if the loss is a mean, say over how many, as `run.backward(loss, weight=count)`; or "
_SPELL = "write a count as `x.size(0)` or `mask.sum()`, and a constant as a literal or an attribute; " + _SAY


class _PartLoss(NamedTuple):
    """One part's loss. It weighs what its `divisor` gives, and without one is added up."""

    value: Any
    rows: int
    divisor: Divisor | None
    reduction: Reduction
    given: bool


class Microbatches(WholeBatch):
    """The weighing for the microbatches of a batch. Every rank has the same loss of each part."""

    def __init__(self, step: Step, parameters: Parameters) -> None:
        super().__init__(step)
        self._parameters = parameters
        self._buffers: list[dict[str, Any]] | None = None
        self._losses: list[_PartLoss] = []
        self._draws = stream.position()
        self._numbers: dict[tuple[str, int], set[float]] = {}
        self._by_rows: Any = 0.0
        self._weighs_rows: bool | None = None
        self._total: Weight = 1.0

    def weigh(self, loss: Tensor | None, given: Weight | None) -> Weight:
        current = self._step.part
        assert current is not None and current.tensors is not None and loss is not None
        part, value = current.tensors, number(loss)
        reduction = part.reduction_of(loss) or _untallied(part, loss, given is None)
        if part.strict:
            reduction = self._checked(part, reduction.of_all_rows(), given is not None)
        if given is not None:
            divisor: Divisor | None = Divisor(given)
        elif part.strict:
            divisor = reduction.divisors[0] if reduction.kind == "mean" else None
        else:
            divisor = self._of_own_batch(part, reduction)
        weight = given if given is not None else 1.0 if divisor is None else _used(divisor)
        if divisor is not None and not self._losses:  # it keeps the gradients near their final size
            size: Any = abs(weight)
            self.nominal = ratio(size, (size > TINY) * 1.0, 1.0) * current.count
        self._losses.append(_PartLoss(value, current.rows, divisor, reduction, given is not None))
        self._by_rows = self._by_rows + value * current.share
        self._add(loss, weight)
        if current.is_last:
            self._total = _total(self._losses, part.strict, min(torch.finfo(loss.dtype).eps * 8, 1e-6))
        return weight

    def conclude(self, summed: Sequence[Any]) -> tuple[Weight, Any]:
        super().conclude(summed)
        return ratio(self.nominal, self._total, 0.0), ratio(self._sum, self._total, self._by_rows)

    def _of_own_batch(self, part: Part, reduction: Reduction) -> Divisor:
        """Under `parts=`: the loss's one divisor, or else the rows. The first part decides which."""
        if reduction.kind == "zero":
            return Divisor(0)
        counts = reduction.divisors if reduction.kind == "mean" else ()
        if self._weighs_rows is None:
            kinds = {(one.by_row, float(one.count)) for one in counts} if counts[1:] else counts
            self._weighs_rows = len(kinds) != 1
        if not (self._weighs_rows or counts):
            raise changed("the loss is a mean in some parts, and not in others", more=_SAY)
        return Divisor(len(part.rows)) if self._weighs_rows else reduction.divisors[0]

    def _checked(self, part: Part, reduction: Reduction, given: bool) -> Reduction:
        """Raise if this part shows that the cut changes the step."""
        if reduction.kind == "mixed":
            raise changed(f"in this loss {reduction.what}", reduction.where)
        doubt = part.doubt
        if doubt and (doubt.kind == "mixed" or (doubt.kind == "unknown" and reduction.kind == "mean")):
            raise changed(doubt.what, doubt.where)
        for unknown in () if given else (reduction, doubt):
            if unknown and unknown.kind == "unknown":
                raise changed(f"the weight of this loss is unknown: {unknown.what}", unknown.where, _SAY)
        if reduction.kind == "inverse" or reduction.guard:
            raise changed("this loss is no sum or mean over the rows")
        if stream.position() != self._draws:
            raise changed("its parts have made different numbers of random draws")
        doubtful = doubt.constants if doubt and reduction.kind != "mean" else ()
        for line, numbers in part.numbers.items():
            first = self._numbers.setdefault(line, numbers)
            weighed = numbers <= {one.value for one in doubtful}  # it may be what the loss divides by
            if not (first <= numbers or numbers <= first or (weighed and given)):
                what = "a number that differs among the parts is used on their rows"
                raise changed(what, place(*line), _SPELL * weighed)
        self._refuse_statistics(part)
        return (
            dataclasses.replace(reduction, constants=(*reduction.constants, *doubtful))
            if doubtful
            else reduction
        )

    def _refuse_statistics(self, part: Part) -> None:
        """Raise if the part has written its rows into a buffer, or put a function of them in its place."""
        if self._buffers is None:
            self._buffers = [table for _, table in self._parameters.buffer_tables()]
        for buffer in (buffer for table in self._buffers if table for buffer in table.values()):
            if type(buffer) is Sharded:
                updated = bool(part.reduction_of(buffer)) or is_sharded(buffer, part.axis)
            else:
                dense = bool(part.written) and type(buffer) is Tensor and buffer.layout == torch.strided
                updated = dense and any(buffer.untyped_storage() is one for one in part.written)
            if updated and buffer.is_floating_point():
                named = (pair for model in self._parameters.live() for pair in model.named_buffers())
                for name in (name for name, one in named if one is buffer):
                    raise changed(f"the buffer {name} is updated from the rows of each one")


def of_grad(roots: Sequence[Any], gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    """What `autograd.grad` gives. In a microbatch, only the rows' gradients of a sum are the batch's."""
    part = context.part
    if part is None or not part.checks:
        return gradients
    reductions = [reduction for root in roots if (reduction := part.reduction_of(root))]
    if any(map(is_sharded, gradients)) and any(one.kind not in ("sum", "row") for one in reductions):
        more = "take the gradient of a sum over the rows; or "
        raise changed("`autograd.grad` is taken of a value that depends on their size", more=more)
    if not (reductions or any(map(is_sharded, roots))):
        return gradients
    reduction = part.mixed("a gradient over all the rows is used")
    return tuple(
        wrap(x, Replicated(x.shape, reduction=reduction)) if type(x) is Tensor else x for x in gradients
    )


def _untallied(part: Part, loss: Tensor, needed: bool) -> Reduction:
    """For a loss in which no sum over the rows was seen. A part with no targets often gives a plain 0."""
    if needed and not hides_rows(loss) and not loss:
        return Reduction(part, "zero")
    return Reduction(part, "unknown", what="it is no sum or mean over the rows that onemesh could follow")


def _used(divisor: Divisor) -> Weight:
    """What a part has divided by."""
    value = number(divisor.of(divisor.count))
    return value.where(value != 0, TINY) if isinstance(value, Tensor) else value or TINY


def _uncut(divisors: Sequence[Divisor]) -> Weight:
    """What the uncut batch would have divided by."""
    floors = [one.floor for one in divisors if one.floor is not None]
    offset = max((one.offset for one in divisors), key=abs)
    whole = Divisor(sum(number(one.count) for one in divisors), offset, max(floors, default=None))
    total = number(whole.of(whole.count))
    return ratio(total, (total != 0) * 1.0, TINY * len(divisors))  # type: ignore[no-any-return]


def _total(terms: list[_PartLoss], strict: bool, rounding: float) -> Weight:
    """What the sum of the weighted losses must be divided by."""
    if len({term.divisor is None for term in terms}) > 1:  # as in `if count: ... else: loss = 0 * x.sum()`
        means = [term for term in terms if term.divisor is not None]
        if not any(float(term.value) for term in terms if term.divisor is None):
            terms = means
        elif not any(float(term.value) or float(term.divisor.count) for term in means if term.divisor):
            terms = [term for term in terms if term.divisor is None]
        else:
            raise changed("the loss is a sum in some parts, and a mean in others", more=_SAY)
    divisors = [term.divisor for term in terms if term.divisor is not None]
    if strict and terms:
        _require_in_step([term for term in terms if term.reduction.divisors], max(rounding, 1e-9))
        _require_constant([term for term in terms if not term.given and term.reduction.kind != "zero"])
    if all(term.given for term in terms):
        return sum((one.count for one in divisors), 0.0)
    return _uncut(divisors) if divisors else 1.0


def _require_in_step(terms: list[_PartLoss], tolerance: float) -> None:
    """Raise unless one factor for each part turns all of its divisors into the uncut batch's."""
    found = [(term, term.reduction.divisors[0]) for term in terms if not term.given]
    if len({round(one.count / term.rows, 9) for term, one in found if one.by_row}) > 1:
        more = "leave the padding out, by a mask; or "
        raise changed(
            "this loss is a mean over padding, of which the parts have different lengths", more=more
        )
    if not all(math.isclose(one.offset, found[0][1].offset, abs_tol=1e-12) for _, one in found):
        raise changed("this loss divides by a count to which each part adds another number", more=_SAY)
    # A term without rows is counted once only if the parts' divisors add up to the uncut batch's.
    adds_up = any(term.reduction.extra and (one.offset or one.floor is not None) for term, one in found)
    if not (adds_up or any(term.reduction.divisors[1:] for term in terms)):
        return
    other_counts = changed("this loss adds means that are over different counts")
    if not terms[1:]:
        if not _look_alike(terms[0]):
            raise other_counts
        return
    kept = [
        term
        for term in terms
        if float(term.value) or any(float(one.count) for one in term.reduction.divisors)
    ]
    if len({len(term.reduction.divisors) for term in kept}) > 1:
        raise other_counts
    columns = list(zip(*(term.reduction.divisors for term in kept), strict=True))
    shares = [[float(_used(one) / _uncut(column)) for one in column] for column in columns]
    for share in shares[1:]:
        if not all(abs(a - b) <= tolerance for a, b in zip(share, shares[0], strict=True)):
            raise other_counts
    if adds_up and shares and abs(sum(shares[0]) - 1) > tolerance:
        raise changed("this loss adds a term without rows to a mean whose count was clamped or raised")


def _look_alike(term: _PartLoss) -> bool:
    """Where a batch is one part: whether its counts would grow in step, if fewer ranks had to cut it."""
    counts = [count for one in term.reduction.divisors if (count := float(one.count))]
    if all(count.is_integer() for count in counts):
        return math.gcd(*map(int, counts)) >= min([term.rows, *counts]) or not counts
    return all(math.isclose(share := max(counts) / count, round(share), rel_tol=1e-6) for count in counts)


def _require_constant(terms: list[_PartLoss]) -> None:
    """Raise unless each number that scales the losses, and is no known count, is the same in all parts."""
    lines: dict[str | None, list[list[Constant]]] = {}
    for number_of_part, term in enumerate(terms if terms[1:] else ()):
        for one in term.reduction.constants:
            lines.setdefault(one.where, [[] for _ in terms])[number_of_part].append(one)
    for where, by_part in lines.items():
        first, *others = filter(None, by_part)
        anew = [
            [one for one in constants if one.doubt == "always" or not any(_is(one, old) for old in first)]
            for constants in others
        ]
        if all(by_part) and all(any(one.doubt for one in each) for each in (first, *anew)):
            what = "a number that scales this loss may be a count of each part, or a constant"
            raise changed(what, where, _SPELL)
        for one in (one for each in anew for one in each if not one.own):
            close = 1e-6 if isinstance(one.value, Tensor) else 1e-12
            if not any(math.isclose(float(one.value), float(old.value), rel_tol=close) for old in first):
                what = "a factor or a term of this loss differs among the parts, and is no known count"
                raise changed(what, where, _SPELL)


def _is(a: Constant, b: Constant) -> bool:
    """Whether two parts have used the very same object or memory, which then cannot be a count of each."""
    x, y = a.value, b.value
    if isinstance(x, Tensor) and isinstance(y, Tensor) and shares_memory(x, y):
        return x.storage_offset() == y.storage_offset()
    return x is y
