"""The backward passes of one batch: weigh each, run it, and in the end sum the gradients."""

import dataclasses
import functools
import math
from typing import Any

import torch

from onemesh._util.callsite import user_line
from onemesh._util.shards import is_shard
from onemesh.errors import Error, InvalidArgumentError, RankError
from onemesh.job.devices import Precision
from onemesh.step.collectives.skipped import different_batches
from onemesh.step.collectives.weights import Weight, Weights
from onemesh.step.current.batch import Batch
from onemesh.step.current.step import Step
from onemesh.step.gradients import buckets
from onemesh.step.gradients.accumulation import Gradients
from onemesh.step.gradients.engine import Pass, may_nest
from onemesh.step.gradients.microbatches import Microbatches
from onemesh.step.gradients.parameters import Parameters
from onemesh.step.gradients.scaler import Scaler
from onemesh.step.gradients.weighing import OwnRows, Weighing, WholeBatch, is_zero, value_of
from onemesh.tensor import gradients as partial
from onemesh.tensor import leaves
from onemesh.tensor.context import context
from onemesh.tensor.random import stream

Tensor = torch.Tensor

_MARKS = 4093  # the sum of 4096 ranks' marks is exact in float32


class Summing:
    """Lasts from a batch's first pass to the end of its last.

    Args:
        batch: That of the loss.
        found: What the first pass will meet.
        given: Its `weight=`.
        explicit: Whether it comes from `run.backward`.
    """

    def __init__(
        self,
        step: Step,
        parameters: Parameters,
        scaler: Scaler,
        weights: Weights,
        batch: Batch | None,
        found: leaves.Survey,
        given: Weight | None,
        explicit: bool,
    ) -> None:
        self._step, self._parameters, self._scaler, self._weights = step, parameters, scaler, weights
        self._shards = [] if step.alone else parameters.shards
        self._scale = scaler.scale if step.precision is Precision.FP16 else 1.0
        # Whether all ranks have the same loss. If not, each has its own, and they are averaged.
        self._whole = step.exact and (step.part is not None or any(a.name == "rows" for a in found.axes))
        self._axes = [] if step.alone else [axis for axis in context.axes if self._whole or axis.depth]
        # Where no rank's own values can be in the loss, all find the same gradient of a leaf, and keep it.
        same = step.exact and (step.totals_are_whole or not explicit) and all(a.depth for a in found.axes)
        self._copies = step.mesh.rows.size if same and not self._whole else 1
        self._batch = batch
        self._weighing = self._weighing_for(given)
        self._counts = False  # whether this rank has had rows
        self._reduction: buckets.Reduction | None = None
        self._gradients = Gradients(step, parameters.placed)

    def _weighing_for(self, given: Weight | None) -> Weighing:
        step = self._step
        if self._whole:
            return Microbatches(step, self._parameters) if step.part else WholeBatch(step)
        narrow = step.precision is Precision.FP16 or any(
            torch.float16 in placed.dtypes for placed in self._parameters.placed
        )
        return OwnRows(step, self._batch, given, narrow)

    def discard(self) -> None:
        """Put back what was in `.grad` before this batch."""
        self._gradients.discard()

    def arrived(self, parameter: Tensor) -> None:
        """Hear that a parameter has got a gradient."""
        if shard := parameter.__dict__.get("shard_id"):
            self._gradients.used.add(shard)
        elif self._reduction is not None:
            self._reduction.arrived(parameter)

    def add(self, asked: Pass, found: leaves.Survey, loss: Tensor | None, given: Weight | None) -> Any:
        """Run one more pass. The last gives the batch's loss, and the others their own."""
        part, gradients, weighing, whole = self._step.part, self._gradients, self._weighing, self._whole
        for placed in self._parameters.placed if self._step.mesh.gradients.size > 1 else ():
            placed.verify(self._step.mesh.gradients)
        last, weight = part is None or part.is_last, weighing.weigh(loss, given)
        self._include_free(found)
        self._counts |= not isinstance(weighing, OwnRows) or weighing.rows > 0
        # With weight 0 the gradient may be NaN. Unless other ranks wait for it, it is dropped.
        drops = is_zero(weight) and not self._shards and (whole or not found.axes)
        if not (drops or whole) and (is_zero(weight) or isinstance(weight, Tensor)):
            self._weights.note_zero(weight == 0)
        alike = whole and not context.irregular
        if last:
            self._reduction = gradients.reduction("end" if drops else self._start(alike, found))
        kept = [(x, x.grad) for x in leaves.survey(asked.roots, True).leaves] if drops else []
        for leaf, _ in kept:
            leaf.grad = None
        with gradients.hooks_held():
            self._autograd(asked, found, weight / weighing.nominal * self._scale)
        for leaf, before in kept:
            new = leaf.grad
            leaf.grad = new.zero_() if before is None and new is not None else before
        own = value_of(loss)
        if not last:
            return own
        with torch.no_grad():
            mean = self._finish(alike, bool(asked.roots))
        if own is None or (whole and part is None):
            return own
        return mean.to(own.dtype) if isinstance(mean, Tensor) else own.new_full((), mean)

    def _start(self, alike: bool, found: leaves.Survey) -> buckets.Start:
        """Where the ranks' graphs may differ, a bucket must meet no other call and no later gradient."""
        if self._shards or alike:
            return "end" if self._shards else "full"
        return "end" if context.collectives > self._whole or may_nest(found) else "in turn"

    def _include_free(self, found: leaves.Survey) -> None:
        for leaf in found.leaves:
            if is_shard(leaf):  # one that the script itself used, as in a penalty, tells no hook of it
                self._gradients.used.add(id(leaf))
            elif not self._parameters.owns(leaf):
                leaves.add(leaf)
        free = [(x, axes) for alive, axes in list(leaves.free.values()) if (x := alive()) is not None]
        self._gradients.include_free([(x, axes) for x, axes in free if x.is_leaf and not is_shard(x)])

    def _autograd(self, asked: Pass, found: leaves.Survey, factor: Weight) -> None:
        inputs = self._parameters.stand_ins(list(partial.plain_of(asked.inputs))) if asked.inputs else ()
        for each in self._shards:
            each.begin_backward(found)
        self._step.passes.running = True
        try:
            dataclasses.replace(asked, inputs=inputs).run(self._axes, factor)
        finally:
            self._step.passes.running = False
        for each in self._shards:
            each.end_backward()

    def _finish(self, alike: bool, ran: bool) -> Any:
        step, gradients, axes = self._step, self._gradients, self._axes
        if not step.alone:
            self._parameters.refuse_unplaced(x for x, _ in gradients.free.values() if x.grad is not None)
        figures = self._reduce(alike)
        if gradients.free or (axes and not alike):
            gradients.reduce_free(axes, not (axes and context.irregular))
        factor, mean = self._weighing.conclude(figures)
        gradients.rescale(factor / self._scale, factor * self._copies / self._scale)
        fp16, zeros = step.precision is Precision.FP16, self._weights.take_zeros()
        reached = [p for p in gradients.parameters if p.grad is not None] if fp16 or not ran else []
        if not (reached or ran):
            raise no_gradient()
        if fp16:
            overflow = gradients.finite().logical_not().float()
            if self._shards:
                step.mesh.gradients.sum(overflow, "backward")
        elif zeros:
            finite = mean.isfinite() if isinstance(mean, Tensor) else math.isfinite(mean)
            spoiled = ~gradients.finite() & finite
            for line, was_zero in zeros.items():
                step.deferred.check(spoiled & was_zero, functools.partial(_refuse_nan, where=line))
        gradients.merge()
        if fp16:
            self._scaler.judge(reached, bool(overflow))
        return mean

    def _reduce(self, alike: bool) -> Any:
        """Sum the gradients and the weighing's figures. Marks ride along, which show a rank out of step."""
        step, batch = self._step, self._step.batch if self._step.exact else self._batch
        assert self._reduction is not None
        name = batch.name if batch else 0
        marks = [name % _MARKS, stream.position() % _MARKS if step.exact and batch else 0]
        mine = [*self._weighing.figures, *marks]
        *figures, batches, draws = self._gradients.reduce(self._reduction, mine, alike, self._counts)
        expected = [mark * step.mesh.gradients.size for mark in marks]
        if isinstance(batches, Tensor):
            check = functools.partial(_require_in_step, step, name, expected, user_line())
            step.deferred.check(torch.stack([batches, draws]), check)
        else:
            _require_in_step(step, name, expected, None, [batches, draws])
        return figures


def no_gradient() -> Error:
    return InvalidArgumentError(
        "run.backward needs a loss that requires grad, but this one does not",
        hint="compute it outside `torch.no_grad()`, from parameters that are not frozen",
    )


def _require_in_step(
    step: Step, name: int, expected: list[int], where: str | None, found: list[float]
) -> None:
    if found[0] != expected[0]:
        raise different_batches(step, step.mesh.gradients, "call backward", name, where)
    if found[1] != expected[1]:
        raise RankError(
            "all ranks must draw the same random numbers in a step, but some have drawn more, or from "
            "another seed",
            hint="put what one rank draws by itself under `with run.alone():`, and give `torch.manual_seed` "
            "the same seed on all ranks",
            where=where,
        )


def _refuse_nan(spoiled: bool, where: str | None) -> None:
    if spoiled:
        raise InvalidArgumentError(
            "the loss is finite but its gradient is not, as when a rank of weight 0 divides 0 by 0",
            hint="divide after summing: `run.sum((losses * mask).sum()) / run.sum(mask.sum())`",
            where=where,
        )
