"""`loss.backward()` and `run.backward(loss)`: after either, `.grad` holds what one device would hold."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from onemesh._torch import autograd, compiler, functions
from onemesh._torch.patches import Patches
from onemesh._util.callsite import user_line
from onemesh._util.seeds import now_and_then
from onemesh._util.shards import is_shard
from onemesh.errors import Error, InvalidArgumentError, RankError, UnimplementedError
from onemesh.job.devices import Precision
from onemesh.step.collectives.skipped import different_batches
from onemesh.step.collectives.weights import Weight, Weights
from onemesh.step.current.events import Loss
from onemesh.step.current.step import Step
from onemesh.step.gradients import buckets
from onemesh.step.gradients.accumulation import Gradients
from onemesh.step.gradients.parameters import Parameters
from onemesh.step.gradients.scaler import Scaler
from onemesh.step.gradients.weighing import OwnRows, Weighing, WholeBatch
from onemesh.tensor import gradients as partial
from onemesh.tensor import leaves
from onemesh.tensor.axis import Axis
from onemesh.tensor.context import context
from onemesh.tensor.microbatch import changed
from onemesh.tensor.random import stream
from onemesh.tensor.sharded import Sharded, is_sharded

Tensor = torch.Tensor

_MARKS = 4093


@dataclass
class _Request:
    """A pass, as autograd's engine is asked for it. `run.backward` adds a `weight`, and gets the `mean`."""

    engine: Callable[..., Any] = lambda *args, **kwargs: None
    roots: Sequence[Any] = ()
    seeds: Sequence[Tensor | None] = ()
    retain: bool = False
    inputs: Sequence[Any] = ()
    loss: Tensor | None = None
    explicit: bool = False
    weight: Weight | None = None
    mean: Any = None


class Backward:
    """Weighs a loss, runs autograd, and reduces the gradients."""

    def __init__(self, step: Step, weights: Weights, undo: Patches) -> None:
        self._step, self._weights = step, weights
        self.parameters = Parameters(self._arrived, undo)
        self.scaler = Scaler(step.notices)
        self.dropped = False  # whether the last batch's gradient was abandoned
        self._batch: tuple[Gradients, Weighing] | None = None
        self._reduction: buckets.Reduction | None = None
        self._request: _Request | None = None
        self._counts = False  # whether this rank has had rows in the batch
        autograd.wrap_engine(undo, compiler.except_while_tracing(self._engine))

    @property
    def unfinished(self) -> bool:
        """Whether some microbatches of a batch have had their backward, and some have not."""
        return self._batch is not None

    def __call__(self, loss: Tensor, weight: Any, inputs: Any, retain_graph: bool) -> Tensor:
        """`run.backward`."""
        _require_scalar(loss)
        request = _Request(
            loss=loss, explicit=True, weight=None if weight is None else self._weights.read(weight)
        )
        if loss.requires_grad:
            self._request = request
            try:
                torch.autograd.backward(loss, retain_graph=retain_graph, inputs=inputs)
            finally:
                self._request = None
        elif (
            self._step.exact and self._step.part is None and self._step.batch
        ) or self._step.mesh.job.size == 1:
            raise _no_gradient()
        else:  # this rank's own rows have reached no parameter, but other ranks' may have
            self._run(request)
        return request.mean  # type: ignore[no-any-return]

    def _engine(
        self,
        engine: Any,
        roots: Any,
        seeds: Any,
        retain: bool,
        create: bool,
        inputs: Any = (),
        *rest: Any,
        **options: Any,
    ) -> Any:
        step, unused = self._step, rest[0] if rest else options["allow_unreachable"]
        has_shards = context.axes or context.part or any(type(x) is Sharded for x in (*roots, *inputs))
        if functions.transforming() or (
            not has_shards and (autograd.in_backward() or not options["accumulate_grad"])
        ):
            return engine(roots, seeds, retain, create, inputs, *rest, **options)
        if not options["accumulate_grad"]:
            return partial.grad(engine, roots, seeds, retain, create, inputs, unused)
        if autograd.in_backward() or context.unmapped:
            return partial.nested(engine, roots, seeds, retain, create, inputs)
        request, self._request = self._request or _Request(), None
        request.engine, request.roots, request.seeds, request.retain, request.inputs = (
            engine,
            roots,
            seeds,
            retain,
            inputs,
        )
        if (
            request.loss is None
            and len(roots) == 1
            and isinstance(roots[0], Tensor)
            and roots[0].numel() == 1
        ):
            request.loss = None if is_sharded(roots[0]) else roots[0]
        weightless = isinstance(request.weight, float) and not request.weight
        ordinary = step.part is None and step.precision is not Precision.FP16 and not weightless
        if step.alone and any(axis.size > 1 for axis in leaves.survey(roots).axes):
            context.require_company()
        if ordinary and step.mesh.job.size == 1 and not (self.parameters.shards and not step.alone):
            self._on_one_rank(request, create)
        elif create:
            raise UnimplementedError(
                "`backward(create_graph=True)` would have to differentiate the sum over the ranks",
                hint="take such gradients with `torch.autograd.grad(loss, parameters, create_graph=True)`",
            )
        else:
            self._run(request)
        return ()

    def _on_one_rank(self, request: _Request, create: bool) -> None:
        step = self._step
        if not step.alone and now_and_then(
            step.passes.done + 1
        ):  # so that one rank shows the faults that many would
            found = leaves.survey(request.roots, everything=True)
            if request.explicit or any(map(self.parameters.owns, found.leaves)):
                self._refuse_unplaced(found.leaves)
        with partial.in_pass((), request.roots):
            roots, inputs = partial.plain_of(request.roots), partial.plain_of(request.inputs)
            request.engine(
                roots,
                partial.seeds(request.roots, request.seeds),
                request.retain,
                create,
                inputs,
                True,
                accumulate_grad=True,
            )
        loss = request.loss
        request.mean = None if loss is None else partial.plain_of([loss])[0].detach().reshape(())
        self._count(request)

    def _count(self, request: _Request) -> None:
        step = self._step
        step.passes.done += not step.alone
        self.dropped = False
        if step.batch is not None:
            step.batch.trained = True
        step.events.loss_reduced(Loss(request.mean, request.weight))

    def _run(self, request: _Request) -> None:
        step, part = self._step, self._step.part
        shards = [] if step.alone else self.parameters.shards
        found = leaves.survey(request.roots, everything=not step.exact or context.irregular or bool(shards))
        on_rows = any(axis.name == "rows" for axis in found.axes)
        if not (
            request.explicit or found.axes or self._reaches_models(found)
        ):  # it is none of the ranks' business
            request.engine(
                partial.plain_of(request.roots),
                request.seeds,
                request.retain,
                False,
                partial.plain_of(request.inputs),
                True,
                accumulate_grad=True,
            )
            return
        if not request.explicit and (part is not None or step.precision is Precision.FP16):
            needs = "weigh each microbatch" if part else "scale the loss under fp16"
            raise InvalidArgumentError(
                f"a plain `backward()` cannot {needs}", hint="call `run.backward(loss)`"
            )
        if part is not None:
            if part.backwards:
                step.forbid_in_part("a second run.backward")
            part.backwards += 1
        step.pace.backward_begins()
        whole = step.exact and (on_rows or part is not None)
        try:
            self._pass(request, found, whole, shards)
        except BaseException:
            self.abandon()
            self.dropped = False
            raise

    def _reaches_models(self, found: leaves.Survey) -> bool:
        """A custom Function may run a backward of its own, as a reentrant checkpoint does."""
        owned = any(self.parameters.owns(leaf) or is_shard(leaf) for leaf in found.leaves)
        return owned or any("checkpoint" in type(node).__name__.lower() for node in found.nodes)

    def abandon(self) -> None:
        """Drop the gradient of a batch that will not be completed."""
        if self._batch is not None:
            self._batch[0].discard()
            self.dropped = True
        self._batch = self._reduction = None

    def _pass(self, request: _Request, found: leaves.Survey, whole: bool, shards: Sequence[Any]) -> None:
        step, part = self._step, self._step.part
        last, loss = part is None or part.is_last, request.loss
        tally = loss._layout.tally if type(loss) is Sharded else None
        loss = None if loss is None else partial.plain_of([loss])[0].detach()
        if self._batch is None:
            self._batch, self._counts = self._begin(request, found, whole), False
        gradients, weighing = self._batch
        weight = weighing.weigh(loss, request.weight, tally)
        if last:
            weighing.check()
        if part is not None and part.tensors is not None and part.tensors.strict:
            self._refuse_statistics(part.tensors)
        self._include_free(gradients, found)
        self._counts |= whole or not isinstance(weighing, OwnRows) or weighing.rows > 0
        alike = whole and not context.irregular
        weightless = isinstance(weight, float) and not weight
        # With weight 0 the loss may be NaN, and so may its gradient. Unless other ranks wait for it, it is dropped.
        drops = weightless and not shards and (whole or not found.axes)
        if not (drops or whole) and (weightless or isinstance(weight, Tensor)):
            self._weights.note_zero(weight == 0)
        if last:
            quiet = context.collectives <= whole and not (drops or shards)
            self._reduction = gradients.reduction(
                "full" if alike and not (drops or shards) else "in turn" if quiet else "end"
            )
        axes = [] if step.alone else [axis for axis in context.axes if whole or axis.depth]
        kept = [(leaf, leaf.grad) for leaf in leaves.survey(request.roots, True).leaves] if drops else []
        for leaf, _ in kept:
            leaf.grad = None
        if shards:  # a shard that the script itself used, as in a penalty, tells no hook of it
            gradients.used.update(id(leaf) for leaf in found.leaves if is_shard(leaf))
        scale = self.scaler.scale if step.precision is Precision.FP16 else 1.0
        with gradients.hooks_held():
            self._autograd(request, found, shards, axes, weight / weighing.nominal * scale)
        for leaf, before in kept:
            leaf.grad = leaf.grad.zero_() if before is None and leaf.grad is not None else before
        if not last:
            request.mean = loss
            return
        with torch.no_grad():
            mean = self._finish(request, axes, alike, scale)
        if loss is not None and whole and part is None:
            request.mean = loss.reshape(())
        elif loss is not None:
            request.mean = mean.to(loss.dtype) if isinstance(mean, Tensor) else loss.new_full((), mean)
        self._batch = self._reduction = None
        self._count(request)

    def _begin(self, request: _Request, found: leaves.Survey, whole: bool) -> tuple[Gradients, Weighing]:
        step = self._step
        gradients = Gradients(step, self.parameters.placed)
        for placed in self.parameters.placed if step.mesh.gradients.size > 1 else ():
            placed.verify(step.mesh.gradients)
        if whole:
            return gradients, WholeBatch(step)
        batch = (
            step.batch
            if step.part or step.current.chosen
            else step.passes.batch_under(found.nodes) or step.batch
        )
        narrow = step.precision is Precision.FP16 or any(
            torch.float16 in m.dtypes for m in self.parameters.placed
        )
        return gradients, OwnRows(step, batch, request.weight, narrow)

    def _include_free(self, gradients: Gradients, found: leaves.Survey) -> None:
        owns = self.parameters.owns
        met = [leaf for leaf in found.leaves if not owns(leaf) and not is_shard(leaf)]
        for leaf in met:
            leaves.add(leaf)
        free = [(leaf, axes) for alive, axes in list(leaves.free.values()) if (leaf := alive()) is not None]
        gradients.include_free([(leaf, axes) for leaf, axes in free if leaf.is_leaf and not is_shard(leaf)])

    def _autograd(
        self, request: _Request, found: leaves.Survey, shards: Sequence[Any], axes: list[Axis], factor: Weight
    ) -> None:
        step = self._step
        inputs = self.parameters.stand_ins(list(partial.plain_of(request.inputs)))
        for each in shards:
            each.begin_backward(found)
        step.passes.running = True
        try:
            with partial.in_pass(axes, request.roots):
                seeds = partial.seeds(request.roots, request.seeds)
                if isinstance(factor, Tensor) or factor != 1:
                    seeds = tuple(None if seed is None else (seed * factor).to(seed.dtype) for seed in seeds)
                request.engine(
                    partial.plain_of(request.roots),
                    seeds,
                    request.retain,
                    False,
                    tuple(inputs),
                    True,
                    accumulate_grad=True,
                )
        finally:
            step.passes.running = False
        for each in shards:
            each.end_backward()

    def _refuse_unplaced(self, tensors: Sequence[Tensor]) -> None:
        for leaf in tensors:
            if isinstance(leaf, nn.Parameter) and not self.parameters.owns(leaf) and not self._step.alone:
                raise self._unplaced(leaf)

    def _unplaced(self, parameter: Tensor) -> Error:
        for model in self.parameters.live():
            for name, member in model.named_parameters():
                if member is parameter:
                    return InvalidArgumentError(
                        f"{name} was added to the {type(model).__name__} after run.model",
                        hint="call `run.model(model)` again after adding or replacing parameters",
                    )
        return InvalidArgumentError(
            f"the loss depends on a parameter {list(parameter.shape)} that belongs to no placed model",
            hint="pass its module to `run.model`, or freeze it with `requires_grad_(False)`",
        )

    def _refuse_statistics(self, part: Any) -> None:
        """Raise if a microbatch has updated a buffer from its rows."""
        if part.written or now_and_then(self._step.passes.done + 1):
            for name, buffer in (pair for model in self.parameters.live() for pair in model.named_buffers()):
                tally = getattr(buffer._layout, "tally", None) if type(buffer) is Sharded else None
                if buffer.is_floating_point() and (
                    id(buffer) in part.written or (tally and tally.part is part)
                ):
                    raise changed(f"the buffer {name} is updated from the rows of each one")

    def _arrived(self, parameter: Tensor) -> None:
        if self._batch is not None and (shard := parameter.__dict__.get("shard_id")):
            self._batch[0].used.add(shard)
        elif self._reduction is not None:
            self._reduction.arrived(parameter)

    def _finish(self, request: _Request, axes: list[Axis], alike: bool, scale: float) -> Any:
        step, ranks = self._step, self._step.mesh.gradients.size
        assert self._batch is not None and self._reduction is not None
        gradients, weighing = self._batch
        self._refuse_unplaced([leaf for leaf, _ in gradients.free.values() if leaf.grad is not None])
        batch = weighing.batch if isinstance(weighing, OwnRows) and not step.exact else step.batch
        name = batch.name if batch else 0
        marks = [name % _MARKS, stream.position() % _MARKS if step.exact and batch else 0]
        *figures, batches, draws = gradients.reduce(
            self._reduction, [*weighing.figures, *marks], alike, self._counts
        )
        if isinstance(batches, Tensor):
            check = functools.partial(
                _require_in_step, step, name, [mark * ranks for mark in marks], user_line()
            )
            step.deferred.check(torch.stack([batches, draws]), check)
        else:
            _require_in_step(step, name, [mark * ranks for mark in marks], None, [batches, draws])
        if gradients.free or (axes and not alike):
            gradients.reduce_free(axes, alike or not axes or not context.irregular)
        factor, mean = weighing.conclude(figures)
        # Where no sharded tensor was in the loss, all ranks have found the same gradient of such a leaf.
        copies = step.mesh.rows.size if isinstance(weighing, OwnRows) and step.totals_are_whole else 1
        gradients.rescale(factor / scale, factor * copies / scale)
        reached = []
        if step.precision is Precision.FP16 or not request.roots:
            reached = [p for p in gradients.parameters if p.grad is not None]
        if not reached and not request.roots:
            raise _no_gradient()
        overflow, zeros = False, self._weights.take_zeros()
        if step.precision is Precision.FP16:
            spoiled = gradients.finite().logical_not().float()
            if self.parameters.shards:
                step.mesh.gradients.sum(spoiled, "backward")
            overflow = bool(spoiled)
        elif zeros:
            spoiled = ~gradients.finite() & (
                mean.isfinite() if isinstance(mean, Tensor) else math.isfinite(mean)
            )
            for line, was_zero in zeros.items():
                step.deferred.check(spoiled & was_zero, functools.partial(_refuse_nan, where=line))
        gradients.merge()
        if step.precision is Precision.FP16:
            self.scaler.judge(reached, overflow)
        return mean


def _require_scalar(loss: Any) -> None:
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        came = f"{loss.dtype} tensor {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise InvalidArgumentError(
            f"run.backward takes a loss of one floating-point element, not a {came}",
            hint="pass a mean, as in `run.backward(losses.mean())`, without `.item()`",
        )


def _no_gradient() -> Error:
    return InvalidArgumentError(
        "run.backward needs a loss that requires grad, but this one does not",
        hint="compute it outside `torch.no_grad()`, from parameters that are not frozen",
    )


def _require_in_step(
    step: Step, name: int, expected: list[int], where: str | None, found: list[float]
) -> None:
    if found[0] != expected[0]:
        raise different_batches(step, step.mesh.gradients, "backward", name, where)
    if found[1] != expected[1]:
        raise RankError(
            "all ranks must draw the same random numbers in a step, but some have drawn more, or from another seed",
            hint="put what one rank draws by itself under `with run.alone():`, and give `torch.manual_seed` the "
            "same seed on all ranks",
            where=where,
        )


def _refuse_nan(spoiled: bool, where: str | None) -> None:
    if spoiled:
        raise InvalidArgumentError(
            "the loss is finite but its gradient is not, as when a rank of weight 0 divides 0 by 0",
            hint="divide after summing: `run.sum((losses * mask).sum()) / run.sum(mask.sum())`",
            where=where,
        )
