"""`loss.backward()` and `run.backward(loss)`: after either, `.grad` holds what one device would hold.

Every call of autograd's engine comes here first. A pass that needs no other rank runs as it is. Any other
starts from this rank's share of the loss's gradient, and so leaves a partial sum in each `.grad`, which
`summing.py` completes. Optimizers need no wrapper: a global hook checks each step.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from onemesh._torch import autograd, compiler, functions
from onemesh._torch.patches import Original, Patches
from onemesh._util.seeds import now_and_then
from onemesh._util.shards import is_global, is_shard
from onemesh.errors import InvalidArgumentError, UnimplementedError
from onemesh.job.devices import Precision
from onemesh.step.collectives import skipped
from onemesh.step.collectives.mean_weights import Weight, Weights
from onemesh.step.current.batch import Batch
from onemesh.step.current.step import Step
from onemesh.step.current.step_events import Loss
from onemesh.step.gradients import microbatches
from onemesh.step.gradients.parameters import Parameters
from onemesh.step.gradients.scaler import Scaler
from onemesh.step.gradients.summing import BatchGradient, may_reenter, no_gradient
from onemesh.step.gradients.weighing import is_zero, value_of
from onemesh.tensor import gradients as partial
from onemesh.tensor import leaves
from onemesh.tensor.axis import Axis
from onemesh.tensor.context import context
from onemesh.tensor.sharded import Sharded, is_sharded

Tensor = torch.Tensor


@dataclass
class _EngineCall:
    """The arguments of `torch.autograd.backward`, as the engine gets them. Without `roots` nothing runs."""

    engine: Callable[..., Any] = lambda *args, **kwargs: None
    roots: Sequence[Any] = ()
    seeds: Sequence[Tensor | None] = ()
    retain_graph: bool = False
    create_graph: bool = False
    inputs: Sequence[Any] = ()

    @property
    def loss(self) -> Tensor | None:
        """Its root, if that is one number."""
        root = self.roots[0] if len(self.roots) == 1 else None
        return root if isinstance(root, Tensor) and root.numel() == 1 and not is_sharded(root) else None

    def run(self, axes: Sequence[Axis] = (), factor: Weight = 1.0) -> None:
        """Add `factor` times the gradients to `.grad`. Along `axes` they are partial sums."""
        with partial.in_pass(axes, self.roots):
            seeds = partial.seeds(self.roots, self.seeds)
            if isinstance(factor, Tensor) or factor != 1:
                seeds = tuple(None if seed is None else (seed * factor).to(seed.dtype) for seed in seeds)
            roots, inputs = partial.plain_of(self.roots), partial.plain_of(self.inputs)
            self.engine(
                roots, seeds, self.retain_graph, self.create_graph, inputs, True, accumulate_grad=True
            )


class Backward:
    """Runs the backward passes of one Run, and refuses those that cannot give one device's result."""

    def __init__(self, step: Step, weights: Weights, patches: Patches) -> None:
        self._step, self._weights = step, weights
        self.parameters = Parameters(self._arrived, patches)
        self.scaler = Scaler(step.notices)
        self._gradient: BatchGradient | None = None  # from a batch's first pass to the end of its last
        self._abandoned = False
        self._captured: list[_EngineCall] | None = None  # while `run.backward` has torch check its arguments
        self._batches: deque[tuple[int, Batch]] = deque(maxlen=8)  # with autograd's clock when each came
        self._checked_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        skipped.explain_reads(step)
        autograd.wrap_engine(patches, compiler.except_while_tracing(self._engine_called))
        patches.enter_context(register_optimizer_step_pre_hook(compiler.uncompiled(self._before_step)))
        patches.enter_context(register_optimizer_step_post_hook(compiler.uncompiled(self._after_step)))
        if not step.exact:
            step.events.batch_given.listen(lambda batch, _: self._batches.append((autograd.clock(), batch)))

    def __call__(self, loss: Tensor, weight: Any, inputs: Any, retain_graph: bool) -> Tensor:
        """`run.backward`."""
        step, captured = self._step, list[_EngineCall]()
        _require_scalar(loss)
        loss = loss.sum() if is_sharded(loss) else loss
        weight = None if weight is None else self._weights.read(weight)
        if loss.requires_grad:
            self._captured = captured
            try:
                torch.autograd.backward(loss, retain_graph=retain_graph, inputs=inputs)
            finally:
                self._captured = None
        elif step.part is None and (step.mesh.job.size == 1 or (step.exact and step.batch)):
            raise no_gradient()
        # Without a gradient here, other ranks' own rows or other microbatches may have reached a parameter.
        mean: Tensor = self._run(captured[0] if captured else _EngineCall(), loss, weight, explicit=True)
        return mean

    def abandon(self) -> None:
        """Drop the gradient of a batch whose loop over microbatches was left early."""
        if self._gradient is not None:
            self._gradient.discard()
            self._gradient, self._abandoned = None, True

    def _engine_called(self, engine: Original, *args: Any, **options: Any) -> Any:
        """torch has no hook at the start of `backward` or `autograd.grad`, where the seeds must be scaled."""
        roots, seeds, retain, create, inputs, *rest = args
        has_shards = context.axes or context.part or any(type(x) is Sharded for x in (*roots, *inputs))
        accumulates = options["accumulate_grad"]
        is_local = autograd.in_backward() or not (accumulates or context.collectives)
        if functions.transforming() or (is_local and not has_shards):
            return engine(*args, **options)
        if not accumulates:
            unused = rest[0] if rest else options["allow_unreachable"]
            return microbatches.of_grad(
                roots, partial.grad(engine, roots, seeds, retain, create, inputs, unused)
            )
        if autograd.in_backward() or context.unmapped:
            return partial.nested(engine, *args[:5])
        call = _EngineCall(engine, roots, seeds, retain, create, inputs)
        if self._captured is None:
            self._run(call, call.loss, None, explicit=False)
        else:
            self._captured.append(call)
        return ()

    def _run(self, call: _EngineCall, loss: Tensor | None, weight: Weight | None, explicit: bool) -> Any:
        """Run a pass, which is `explicit` if it comes from `run.backward`. Returns what that returns."""
        step, part = self._step, self._step.part
        shards = not step.alone and bool(self.parameters.shards)
        if step.alone and any(axis.size > 1 for axis in leaves.walk_graph(call.roots).axes):
            context.require_all_ranks()
        scales = part is not None or step.precision is Precision.FP16 or is_zero(weight)
        if step.mesh.job.size == 1 and not (scales or shards):
            return self._run_on_one_rank(call, loss, weight, explicit)
        graph = leaves.walk_graph(call.roots, everything=not step.exact or context.irregular or shards)
        if graph.axes == {step.own_axis}:  # no sharded tensor has told of the leaves behind it
            graph = leaves.walk_graph(call.roots, everything=True)
        if any(map(is_global, graph.leaves)):
            return self._run_on_global_tensors(call, graph, loss, weight, explicit and scales)
        if not (explicit or graph.axes or self._reaches_models(graph)):  # it is none of the ranks' business
            return call.run()
        self._admit(call, explicit)
        step.pace.backward_begins()
        try:
            if self._gradient is None:
                helpers = self.parameters, self.scaler, self._weights
                self._gradient = BatchGradient(step, *helpers, self._batch_of(graph), graph, weight, explicit)
            with self._gradient.adding(call.roots, graph, loss, weight) as factor:
                self._run_on_shards(call, graph, self._gradient, factor)
            if part is not None and not part.is_last:
                return value_of(loss)
            mean = self._gradient.finish(loss, has_roots=bool(call.roots))
        except BaseException:
            self.abandon()
            self._abandoned = False
            raise
        self._gradient = None
        self._completed(mean, weight)
        return mean

    def _admit(self, call: _EngineCall, explicit: bool) -> None:
        """Raise unless the pass can be summed over the ranks, and count it for its microbatch."""
        step, part = self._step, self._step.part
        if call.create_graph:
            raise UnimplementedError(
                "`backward(create_graph=True)` would have to differentiate the sum over the ranks",
                hint="take such gradients with `torch.autograd.grad(loss, parameters, create_graph=True)`",
            )
        if not explicit and (part is not None or step.precision is Precision.FP16):
            task = "scale the loss under fp16" if part is None else "weigh each microbatch"
            raise InvalidArgumentError(
                f"a plain `backward()` cannot {task}", hint="call `run.backward(loss)`"
            )
        if part is not None:
            if part.backwards:
                step.forbid_in_part("a second run.backward")
            if part.number and self._gradient is None:
                raise skipped_part()
            part.backwards += 1

    def _run_on_shards(
        self, call: _EngineCall, graph: leaves.Graph, gradient: BatchGradient, factor: Weight
    ) -> None:
        if call.inputs:
            call.inputs = self.parameters.with_unsharded(partial.plain_of(call.inputs))
        for model in gradient.sharded_models:
            model.begin_backward(graph)
        self._step.passes.running = True
        try:
            call.run(gradient.axes, factor)
        finally:
            self._step.passes.running = False
        for model in gradient.sharded_models:
            model.end_backward()

    def _run_on_one_rank(
        self, call: _EngineCall, loss: Tensor | None, weight: Weight | None, explicit: bool
    ) -> Any:
        step = self._step
        if not step.alone and now_and_then(step.passes.done + 1):  # it shows the faults that many would
            reached = leaves.walk_graph(call.roots, everything=True).leaves
            if explicit or any(map(self.parameters.owns, reached)):
                self.parameters.refuse_unplaced(reached)
        call.run()
        self._completed(mean := value_of(loss), weight)
        return mean

    def _run_on_global_tensors(
        self, call: _EngineCall, graph: leaves.Graph, loss: Tensor | None, weight: Weight | None, scales: bool
    ) -> Any:
        """They sum their own gradients, which must therefore be neither shares nor scaled."""
        placed = (self.parameters.owns(x) or (is_shard(x) and not is_global(x)) for x in graph.leaves)
        if scales or graph.axes or any(placed):
            raise UnimplementedError(
                "a Run cannot weigh, scale or sum the gradient of a global tensor",
                hint="compute the loss from global tensors alone, and call `loss.backward()`; for a "
                "microbatch, first multiply it by that one's share of the rows",
            )
        call.run()
        self._completed(mean := None if loss is None else loss.detach(), weight)
        return mean

    def _reaches_models(self, graph: leaves.Graph) -> bool:
        return any(self.parameters.owns(x) or is_shard(x) for x in graph.leaves) or may_reenter(graph)

    def _batch_of(self, graph: leaves.Graph) -> Batch | None:
        """Under `exact=False` a loss weighs the rows of its forward, though the next batch was fetched."""
        step = self._step
        if step.exact or step.part or step.current.chosen:
            return step.batch
        if batch := step.passes.batch_under(graph.nodes):
            return batch
        first = min(map(autograd.birth, graph.nodes), default=math.inf)
        if any(batch is step.batch and clock > first for clock, batch in self._batches):
            return next((batch for clock, batch in reversed(self._batches) if clock <= first), step.batch)
        return step.batch

    def _arrived(self, parameter: Tensor) -> None:
        if self._gradient is not None:
            self._gradient.arrived(parameter)

    def _completed(self, mean: Tensor | None, weight: Weight | None) -> None:
        step = self._step
        step.passes.done += not step.alone
        self._abandoned = False
        if step.batch is not None:
            step.batch.trained = True
        step.events.loss_reduced(Loss(mean, weight))

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        step = self._step
        step.events.optimizer_steps(optimizer)
        if (self._gradient is not None or self._abandoned) and not step.passes.running:
            raise InvalidArgumentError(
                "an optimizer stepped before the last microbatch, on a part of the gradient",
                hint="let the loop over `run.microbatches` run to its end, and step after it",
            )
        self.scaler.before_step(optimizer)
        self.parameters.reshard()
        if optimizer not in self._checked_optimizers and not step.alone:
            self._checked_optimizers.add(optimizer)
            self._check(optimizer)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._step.events.optimizer_stepped(optimizer)

    def _check(self, optimizer: Optimizer) -> None:
        """At an optimizer's first step, look at its tensors that belong to no placed model."""
        step, owns = self._step, self.parameters.owns
        others = [p for group in optimizer.param_groups for p in group["params"] if not owns(p)]
        if any(getattr(p, "replaced_by_run", False) for p in others):
            raise InvalidArgumentError(
                "this optimizer holds parameters that run.model has since replaced, so it would train "
                "nothing",
                hint="make the optimizer after `run.model`",
            )
        if (
            not step.exact
            and step.passes.done
            and any(p.grad is not None and not is_shard(p) for p in others)
        ):
            step.notices.warn(
                "unplaced",
                "this optimizer updates a tensor that belongs to no placed model, so each rank has only its "
                "own part of the gradient. Make it an nn.Parameter of a module, and pass that to "
                "`run.model`.",
            )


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
