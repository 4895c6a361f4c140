"""From the ranks' partial gradients of one batch to the `.grad` that the optimizer reads.

What `.grad` holds already is summed and unscaled, so it is set aside. Each backward pass (one, or one per
microbatch) adds its gradient, times the weight from `weighing.py`. During the last, `buckets.py` starts to
all-reduce. `finish` waits for that, divides by the total weight, and does what autograd does with a new
gradient: it calls the script's hooks, and adds it to the old one.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from onemesh._torch import autograd
from onemesh._util.callsite import user_line
from onemesh._util.shards import is_shard, local
from onemesh.errors import Error, InvalidArgumentError, RankError
from onemesh.job.devices import Precision
from onemesh.step.collectives.mean_weights import Weight, Weights
from onemesh.step.collectives.skipped import different_batches
from onemesh.step.current.batch import Batch
from onemesh.step.current.step import Step
from onemesh.step.gradients import buckets
from onemesh.step.gradients.microbatches import Microbatches
from onemesh.step.gradients.parameters import Parameters
from onemesh.step.gradients.scaler import Scaler
from onemesh.step.gradients.weighing import OwnRows, WholeBatch, is_zero, value_of
from onemesh.tensor import leaves
from onemesh.tensor.axis import Axis
from onemesh.tensor.context import context
from onemesh.tensor.random import stream

Tensor = torch.Tensor

_MODULUS = 4093  # the sum of 4096 ranks' checksums is exact in float32


class BatchGradient:
    """The gradient of one batch, from its first backward pass to the end of its last.

    Args:
        batch: That of the loss.
        graph: What the first pass will meet.
        given: Its `weight=`.
        explicit: Whether it comes from `run.backward`.

    Attributes:
        axes: Those of the mesh along which the passes carry partial sums.
    """

    def __init__(
        self,
        step: Step,
        parameters: Parameters,
        scaler: Scaler,
        weights: Weights,
        batch: Batch | None,
        graph: leaves.Graph,
        given: Weight | None,
        explicit: bool,
    ) -> None:
        self._step, self._parameters, self._scaler, self._weights = step, parameters, scaler, weights
        self._batch, self._fp16 = batch, step.precision is Precision.FP16
        self._scale = scaler.scale if self._fp16 else 1.0
        self._trained = parameters.trained(step.mesh.gradients)
        self.sharded_models = [] if step.alone else parameters.shards
        # Whether all ranks have the same loss. If not, each has its own, and they are averaged.
        self._same_loss = step.exact and (step.part is not None or any(a.name == "rows" for a in graph.axes))
        self.axes = [] if step.alone else [axis for axis in context.axes if self._same_loss or axis.depth]
        # Where no rank's own values can be in the loss, all find the same gradient of an input, and keep it.
        same = step.exact and (step.totals_are_whole or not explicit) and all(a.depth for a in graph.axes)
        self._copies = step.mesh.rows.size if same and not self._same_loss else 1
        self._weighing: OwnRows | WholeBatch
        if self._same_loss:
            self._weighing = Microbatches(step, parameters) if step.part else WholeBatch(step)
        else:
            self._weighing = OwnRows(step, batch, given, self._fp16 or torch.float16 in self._trained.dtypes)
        self._reduction = buckets.Reduction(step, self._trained)
        self._inputs: dict[int, tuple[Tensor, list[Axis]]] = {}  # other leaves, with the axes that shard them
        self._leaves: list[Tensor] = []
        self._earlier: dict[int, Tensor] = {}
        self._alike = self._has_hooks = False
        self._set_aside(self._trained.all)

    @contextlib.contextmanager
    def adding(
        self, roots: Sequence[Any], graph: leaves.Graph, loss: Tensor | None, given: Weight | None
    ) -> Iterator[Weight]:
        """The block in which autograd runs one pass. It gives the factor for the seeds."""
        part, weight = self._step.part, self._weighing.weigh(loss, given)
        self._include_leaves(graph)
        # With weight 0 the gradient may be NaN. Unless other ranks wait for it, it is dropped.
        drops = is_zero(weight) and not self.sharded_models and (self._same_loss or not graph.axes)
        if not (drops or self._same_loss) and (is_zero(weight) or isinstance(weight, Tensor)):
            self._weights.note_zero(weight == 0)
        self._alike = self._same_loss and not context.irregular  # whether all ranks have the same graph
        if (part is None or part.is_last) and not drops and self._can_overlap(graph):
            self._reduction.overlap(in_order=not self._alike)
        kept = (
            [(leaf, leaf.grad) for leaf in leaves.walk_graph(roots, everything=True).leaves] if drops else []
        )
        for leaf, _ in kept:
            leaf.grad = None
        with _without_scripts_hooks(self._leaves) as has_hooks:
            self._has_hooks = has_hooks
            yield weight / self._weighing.nominal * self._scale
        for leaf, before in kept:
            leaf.grad = leaf.grad.zero_() if before is None and leaf.grad is not None else before

    def arrived(self, parameter: Tensor) -> None:
        """Autograd has written the gradient of a parameter, or of FSDP2's unsharded copy of one."""
        self._reduction.arrived(vars(parameter).get("shard_id") or id(parameter))

    @torch.no_grad()
    def finish(self, loss: Tensor | None, has_roots: bool) -> Tensor | None:
        """Complete `.grad` after the last pass, whose `loss` that is. Returns the loss of the whole batch."""
        step, inputs = self._step, [leaf for leaf, _ in self._inputs.values()]
        if not step.alone:
            self._parameters.refuse_unplaced(leaf for leaf in inputs if leaf.grad is not None)
        totals = self._all_reduce()
        if inputs or (self.axes and not self._alike):
            buckets.sum_inputs(list(self._inputs.values()), self.axes, alike=not context.irregular)
        factor, mean = self._weighing.conclude(totals)
        _multiply(self._reduction.gradients(), factor / self._scale)
        _multiply((x.grad for x in inputs if x.grad is not None), factor * self._copies / self._scale)
        zeros = self._weights.take_zeros()
        if not has_roots and all(p.grad is None for p in self._trained.all):
            raise no_gradient()
        if self._fp16:
            reached = [p for p in self._trained.all if p.grad is not None]
            overflow = self._finite().logical_not().float()
            if self.sharded_models:
                step.mesh.gradients.sum(overflow, "backward")
        elif zeros:
            spoiled = ~self._finite() & (mean.isfinite() if isinstance(mean, Tensor) else math.isfinite(mean))
            for line, was_zero in zeros.items():
                step.deferred.check(spoiled & was_zero, functools.partial(_refuse_nan, where=line))
        self._accumulate()
        if self._fp16:
            self._scaler.update(reached, bool(overflow))
        own = value_of(loss)
        if own is None or (self._same_loss and step.part is None):
            return own
        return mean.to(own.dtype) if isinstance(mean, Tensor) else own.new_full((), mean)

    def discard(self) -> None:
        """Put back what was in `.grad` before this batch."""
        for leaf in self._leaves:
            leaf.grad = self._earlier.get(id(leaf))

    def _can_overlap(self, graph: leaves.Graph) -> bool:
        """Where ranks' graphs may differ, a bucket must meet no other collective and no later gradient."""
        if self.sharded_models:
            return False
        return self._alike or not (context.collectives > self._same_loss or may_reenter(graph))

    def _set_aside(self, tensors: list[Tensor]) -> None:
        self._leaves += tensors
        for leaf in tensors:
            if (earlier := leaf.grad) is not None:
                self._earlier[id(leaf)], leaf.grad = earlier, None

    def _include_leaves(self, graph: leaves.Graph) -> None:
        """Take on the leaves that are no parameters, such as an input that requires grad."""
        for leaf in graph.leaves:
            if is_shard(leaf):  # the script itself has used it, as in a penalty, so no hook will tell of it
                self._reduction.arrived(id(leaf))
            elif not self._parameters.owns(leaf):
                leaves.add(leaf)
        for alive, axes in list(leaves.free.values()):
            if (x := alive()) is not None and id(x) not in self._inputs and x.is_leaf and not is_shard(x):
                self._inputs[id(x)] = x, axes
                self._set_aside([x])

    def _all_reduce(self) -> list[Any]:
        """Sum the gradients, and return the weighing's totals.

        Checksums of the batch and of the random state are summed with them, and show a rank that is out of
        step.
        """
        step, batch = self._step, self._step.batch if self._step.exact else self._batch
        name = batch.name if batch else 0
        checksums = [name % _MODULUS, stream.position() % _MODULUS if step.exact and batch else 0]
        mine = [*self._weighing.terms, *checksums]
        *totals, batches, draws = self._reduction.finish(mine, self._alike, self._weighing.has_rows)
        expected = [one * step.mesh.gradients.size for one in checksums]
        if isinstance(batches, Tensor):
            check = functools.partial(_require_in_step, step, name, expected, user_line())
            step.deferred.check(torch.stack([batches, draws]), check)
        else:
            _require_in_step(step, name, expected, None, [batches, draws])
        return totals

    def _finite(self) -> Tensor:
        """Whether this rank's part of the parameters' gradients is free of inf and NaN."""
        parts = (local(gradient) for gradient in self._reduction.gradients())
        values = (x.coalesce().values() if x.is_sparse else x for x in parts)
        norm = torch.nn.utils.get_total_norm([x for x in values if x.numel()], math.inf)
        return norm.isfinite().to(self._step.device.device)

    def _accumulate(self) -> None:
        """Give the new gradients to the script's hooks, and add them to those that were set aside."""
        for shard in self._trained.shards:
            if (
                new := shard.grad
            ) is not None and new.dtype != shard.dtype:  # FSDP2 summed it with wider ones
                shard.grad = new.to(shard.dtype)
        hooked: list[Any] = [x for x in self._leaves if x.grad is not None] if self._has_hooks else []
        for leaf in hooked:
            for hook in _of_script(autograd.gradient_hooks(leaf)):
                if (changed := hook(leaf.grad)) is not None:
                    leaf.grad = changed
        # A view of a bucket is contiguous, but fused optimizers need the strides of the parameter.
        for leaf in itertools.filterfalse(Tensor.is_contiguous, self._reduction.bucketed):
            if leaf.grad is not None and id(leaf) not in self._earlier:
                leaf.grad = torch.empty_like(leaf).copy_(leaf.grad)
        for leaf in self._leaves if self._earlier else ():
            if (earlier := self._earlier.get(id(leaf))) is None:
                continue
            if (new := leaf.grad) is None:
                leaf.grad = earlier
            else:
                leaf.grad = new + earlier if earlier.is_sparse or earlier.requires_grad else earlier.add_(new)
        for leaf in hooked:
            for hook in _of_script(autograd.accumulation_hooks(leaf)):
                hook(leaf)


def may_reenter(graph: leaves.Graph) -> bool:
    """Whether a pass may run another inside it, as a reentrant checkpoint does."""
    return any("checkpoint" in type(node).__name__.lower() for node in graph.nodes)


def _is_ours(hook: Any) -> bool:
    """Whether a leaf's hook may be called with the partial gradient that autograd has."""
    owner = type(getattr(hook, "__self__", None))
    return hasattr(hook, "sees_true") or owner.__module__.startswith("onemesh.")


def _of_script(hooks: dict[int, Any]) -> list[Any]:
    return [hook for hook in hooks.values() if not _is_ours(hook)]


@contextlib.contextmanager
def _without_scripts_hooks(tensors: list[Tensor]) -> Iterator[bool]:
    """A block in which autograd calls none of the script's hooks on these leaves. Says if there are any."""
    held = [(hooks, dict(hooks)) for hooks in autograd.hooks_of(tensors) if _of_script(hooks)]
    for hooks, before in held:
        hooks.clear()
        hooks.update({number: hook for number, hook in before.items() if _is_ours(hook)})
    try:
        yield bool(held)
    finally:
        for hooks, before in held:
            hooks.clear()
            hooks.update(before)


def _multiply(gradients: Iterable[Tensor], factor: Weight) -> None:
    if not isinstance(factor, Tensor) and factor == 1:
        return
    factors: dict[tuple[torch.device, torch.dtype], Tensor] = {}
    for values in map(local, gradients):
        if not isinstance(factor, Tensor):
            values.mul_(factor)
            continue
        # A GPU would round a 0-dim factor to the gradient's dtype. One with dims takes part in promotion.
        kind = values.device, torch.promote_types(values.dtype, torch.float32)
        if kind not in factors:
            factors[kind] = factor.to(*kind)
        values.mul_(factors[kind] if values.is_sparse else factors[kind].view([1] * values.dim()))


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
