"""`loss.backward()` and `run.backward(loss)`: after either, `.grad` holds what one device would hold."""

import math
from collections import deque
from typing import Any

import torch

from onemesh._torch import autograd
from onemesh._torch.patches import Patches
from onemesh._util.seeds import now_and_then
from onemesh._util.shards import is_shard
from onemesh.errors import InvalidArgumentError, UnimplementedError
from onemesh.job.devices import Precision
from onemesh.step.collectives import skipped
from onemesh.step.collectives.weights import Weight, Weights
from onemesh.step.current.batch import Batch
from onemesh.step.current.events import Loss
from onemesh.step.current.step import Step
from onemesh.step.gradients import engine
from onemesh.step.gradients.engine import Pass
from onemesh.step.gradients.parameters import Parameters
from onemesh.step.gradients.scaler import Scaler
from onemesh.step.gradients.summing import Summing, no_gradient
from onemesh.step.gradients.weighing import is_zero, value_of
from onemesh.tensor import leaves
from onemesh.tensor.context import context
from onemesh.tensor.sharded import is_sharded

Tensor = torch.Tensor


class Backward:
    """Decides what each backward pass needs, and refuses those that cannot be one device's.

    Attributes:
        dropped: Whether the last batch's gradient was abandoned.
    """

    def __init__(self, step: Step, weights: Weights, undo: Patches) -> None:
        self._step, self._weights = step, weights
        self.parameters = Parameters(self._arrived, undo)
        self.scaler = Scaler(step.notices)
        self.dropped = False
        self._summing: Summing | None = None
        self._asked: list[Pass] | None = None
        self._given: deque[tuple[int, Batch]] = deque(maxlen=8)  # with autograd's clock at the time
        skipped.explain_reads(step)
        engine.intercept(undo, self._intercepted)
        if not step.exact:
            step.events.batch_given.listen(lambda batch, _: self._given.append((autograd.clock(), batch)))

    @property
    def unfinished(self) -> bool:
        """Whether some microbatches of a batch have had their backward, and some have not."""
        return self._summing is not None

    def abandon(self) -> None:
        """Drop the gradient of a batch that will not be completed."""
        if self._summing is not None:
            self._summing.discard()
            self._summing, self.dropped = None, True

    def __call__(self, loss: Tensor, weight: Any, inputs: Any, retain_graph: bool) -> Tensor:
        """`run.backward`."""
        step, asked = self._step, list[Pass]()
        _require_scalar(loss)
        loss = loss.sum() if is_sharded(loss) else loss
        weight = None if weight is None else self._weights.read(weight)
        if loss.requires_grad:
            self._asked = asked
            try:  # torch checks the arguments, and knows the engine
                torch.autograd.backward(loss, retain_graph=retain_graph, inputs=inputs)
            finally:
                self._asked = None
        elif step.part is None and (step.mesh.job.size == 1 or (step.exact and step.batch)):
            raise no_gradient()
        # Without a gradient here, other ranks' own rows or other microbatches may have reached a parameter.
        mean: Tensor = self._run(asked[0] if asked else Pass(), loss, weight, explicit=True)
        return mean

    def _intercepted(self, asked: Pass) -> None:
        if self._asked is None:
            self._run(asked, asked.loss, None, explicit=False)
        else:
            self._asked.append(asked)

    def _run(self, asked: Pass, loss: Tensor | None, weight: Weight | None, explicit: bool) -> Any:
        step, part = self._step, self._step.part
        needs = "weigh each microbatch" if part else "scale the loss" * (step.precision is Precision.FP16)
        shards = not step.alone and bool(self.parameters.shards)
        if step.alone and any(axis.size > 1 for axis in leaves.survey(asked.roots).axes):
            context.require_all_ranks()
        if step.mesh.job.size == 1 and not (needs or shards or is_zero(weight)):
            return self._on_one_rank(asked, loss, weight, explicit)
        found = leaves.survey(asked.roots, everything=not step.exact or context.irregular or shards)
        if found.axes == {step.own_axis}:  # no sharded tensor has told of the leaves behind it
            found = leaves.survey(asked.roots, everything=True)
        if not (explicit or found.axes or self._reaches_models(found)):  # it is none of the ranks' business
            return asked.run()
        if asked.create:
            raise UnimplementedError(
                "`backward(create_graph=True)` would have to differentiate the sum over the ranks",
                hint="take such gradients with `torch.autograd.grad(loss, parameters, create_graph=True)`",
            )
        if needs and not explicit:
            raise InvalidArgumentError(
                f"a plain `backward()` cannot {needs}{'' if part else ' under fp16'}",
                hint="call `run.backward(loss)`",
            )
        if part is not None:
            if part.backwards:
                step.forbid_in_part("a second run.backward")
            if part.number and self._summing is None:
                raise skipped_part()
            part.backwards += 1
        step.pace.backward_begins()
        try:
            if self._summing is None:
                helpers = self.parameters, self.scaler, self._weights
                self._summing = Summing(step, *helpers, self._batch_of(found), found, weight, explicit)
            mean = self._summing.add(asked, found, loss, weight)
        except BaseException:
            self.abandon()
            self.dropped = False
            raise
        if part is None or part.is_last:
            self._summing = None
            self._count(mean, weight)
        return mean

    def _batch_of(self, found: leaves.Survey) -> Batch | None:
        """Under `exact=False` a loss weighs the rows of its forward, though the next batch was fetched."""
        step = self._step
        if step.exact or step.part or step.current.chosen:
            return step.batch
        if batch := step.passes.batch_under(found.nodes):
            return batch
        first = min(map(autograd.birth, found.nodes), default=math.inf)
        if any(batch is step.batch and clock > first for clock, batch in self._given):
            return next((batch for clock, batch in reversed(self._given) if clock <= first), step.batch)
        return step.batch

    def _on_one_rank(self, asked: Pass, loss: Tensor | None, weight: Weight | None, explicit: bool) -> Any:
        step = self._step
        if not step.alone and now_and_then(step.passes.done + 1):  # it shows the faults that many would
            found = leaves.survey(asked.roots, everything=True).leaves
            if explicit or any(map(self.parameters.owns, found)):
                self.parameters.refuse_unplaced(found)
        asked.run()
        self._count(mean := value_of(loss), weight)
        return mean

    def _count(self, mean: Tensor | None, weight: Weight | None) -> None:
        step = self._step
        step.passes.done += not step.alone
        self.dropped = False
        if step.batch is not None:
            step.batch.trained = True
        step.events.loss_reduced(Loss(mean, weight))

    def _reaches_models(self, found: leaves.Survey) -> bool:
        return any(self.parameters.owns(x) or is_shard(x) for x in found.leaves) or engine.may_nest(found)

    def _arrived(self, parameter: Tensor) -> None:
        if self._summing is not None:
            self._summing.arrived(parameter)


def skipped_part() -> InvalidArgumentError:
    return InvalidArgumentError(
        "run.backward was called on some microbatches of this batch, but not on all",
        hint="call it once per part; a part with nothing to learn from takes `weight=0`",
    )


def _require_scalar(loss: Any) -> None:
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        came = f"{loss.dtype} tensor {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise InvalidArgumentError(
            f"run.backward takes a loss of one floating-point element, not a {came}",
            hint="pass a mean, as in `run.backward(losses.mean())`, without `.item()`",
        )
