"""The gradient of one global batch, gathered over one or several backward passes and then reduced."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from onemesh._torch import autograd
from onemesh._util.shards import is_shard, local
from onemesh.step.collectives.weights import Weight
from onemesh.step.current.step import Step
from onemesh.step.gradients import buckets
from onemesh.step.gradients.buckets import gradient_of
from onemesh.step.gradients.parameters import Placed, gradient_hooks, is_ours
from onemesh.tensor.axis import Axis

Tensor = torch.Tensor

_GONE = torch.empty(0, device="cpu")


class Gradients:
    """Keeps a batch's gradients apart from those already in `.grad`, which are reduced and unscaled.

    Attributes:
        parameters: The models' trained ones, in an order that all ranks share.
        free: By id, the leaves that are no parameters, such as an input, with the axes that shard them.
        used: The ids of the shards that have got a gradient.
    """

    def __init__(self, step: Step, models: Sequence[Placed]) -> None:
        self._step = step
        self._models = [(placed, placed.refresh()) for placed in models]
        self.parameters = [
            p for placed, members in self._models for at in placed.trained if (p := members[at]) is not None
        ]
        self.free: dict[int, tuple[Tensor, list[Axis]]] = {}
        self.used: set[int] = set()
        self._earlier: dict[int, Tensor] = {}
        self._flats: list[Tensor] = []
        self._others: list[Any] = []  # the parameters in no bucket
        self._hooked = self._wide = False
        self._set_aside(self.parameters)

    def include_free(self, leaves: Sequence[tuple[Tensor, list[Axis]]]) -> None:
        new = {id(leaf): (leaf, axes) for leaf, axes in leaves if id(leaf) not in self.free}
        self.free |= new
        self._set_aside([leaf for leaf, _ in new.values()])

    @property
    def _leaves(self) -> list[Tensor]:
        return [*self.parameters, *(leaf for leaf, _ in self.free.values())]

    @contextlib.contextmanager
    def hooks_held(self) -> Iterator[None]:
        """A block in which the script's hooks on the leaves are silent. `merge` calls them."""
        held = [
            (hooks, dict(hooks))
            for hooks in autograd.hooks_of(self._leaves)
            if not all(map(is_ours, hooks.values()))
        ]
        for hooks, all_of_them in held:
            hooks.clear()
            hooks.update({name: hook for name, hook in all_of_them.items() if is_ours(hook)})
        self._hooked = bool(held)
        try:
            yield
        finally:
            for hooks, all_of_them in held:
                hooks.clear()
                hooks.update(all_of_them)

    def reduction(self, start: buckets.Start) -> buckets.Reduction:
        """The buckets of the last pass."""
        group = self._step.mesh.gradients
        models = [
            [(bucket, list(map(members.__getitem__, bucket.members))) for bucket in placed.buckets]
            for placed, members in reversed(self._models)
            if group.size > 1 and placed.buckets
        ]
        self._others = [
            members[at]
            for placed, members in self._models
            for at in (placed.trained if group.size == 1 else placed.apart)
        ]
        self._others = [p for p in self._others if p is not None]
        self._wide = not models or any(torch.float64 in placed.dtypes for placed, _ in self._models)
        return buckets.Reduction(group, models, "end" if start == "in turn" and models[1:] else start)

    def reduce(self, reduction: buckets.Reduction, figures: list[Any], alike: bool, counts: bool) -> Any:
        """Sum over the ranks, and clear what no rank used. Returns the summed `figures`.

        Args:
            alike: Whether all ranks have used the same parameters.
            counts: Whether this rank's use of one counts. That of a filler does not.
        """
        group = self._step.mesh.gradients
        # A dropped model keeps its places, since each rank collects it at another time.
        parameters = [members[at] for placed, members in self._models for at in placed.trained]
        parameters = [_GONE if p is None else p for p in parameters]
        flags = [gradient is not None for gradient in map(gradient_of, parameters)]
        if (sent := reduction.sent()) or (self._step.mesh.job.size > 1 and self._others):
            flags = [
                id(p) in self.used if is_shard(p) else flag or id(p) in sent
                for p, flag in zip(parameters, flags, strict=True)
            ]
        flags = flags if counts else [False] * len(flags)
        on_host = group.device.type == "cpu"
        known = [0.0 if isinstance(f, Tensor) and not on_host else float(f) for f in figures]
        tail = torch.from_numpy(np.array(known + flags, np.float64 if self._wide else np.float32))
        if not on_host:
            tail = self._step.device.tensor_to_device(tail)
            for place, figure in enumerate(figures):
                if isinstance(figure, Tensor):
                    tail[place] = figure

        def anywhere(filled: list[bool]) -> list[bool]:
            if alike or len(self._models) == 1:
                return filled if alike else [True] * len(filled)
            return group.fold(filled, lambda lists: list(map(any, zip(*lists, strict=True))), "backward")

        self._flats, tail = reduction.finish(tail, anywhere)
        for placed, members in self._models if group.size > 1 else ():
            for place in placed.sparse:
                buckets.sum_sparse(group, members[place])
        if not all(flags):
            users = flags if alike or group.size == 1 else tail[len(figures) :].tolist()
            for parameter in itertools.compress(parameters, [not count for count in users]):
                parameter.grad = None
        if self._step.mesh.tensor.size > 1:  # FSDP2 has summed them over the rows alone
            copies = [p for p in self._others if is_shard(p) and p.grad is not None and not is_split(p)]
            buckets.sum_in_place(self._step.mesh.tensor, [local(p.grad) for p in copies])
        return tail[: len(figures)].tolist() if on_host else tail[: len(figures)].double().unbind()

    def reduce_free(self, axes: Sequence[Axis], alike: bool) -> None:
        """Sum the gradients of the other leaves along those of `axes` that they are whole on."""
        leaves = list(self.free.values())
        reached = [leaf.grad is not None for leaf, _ in leaves]
        for axis in axes if not alike else ():
            # A leaf that a function of `local_map` has made for itself is a rank's own, and its shape tells.
            mine = [
                (None if axis in own else leaf.shape, flag)
                for (leaf, own), flag in zip(leaves, reached, strict=True)
            ]
            columns = zip(leaves, zip(*axis.group.exchange(mine, "backward"), strict=False), strict=False)
            shared = [(one, each) for one, each in columns if len({shape for shape, _ in each}) == 1]
            leaves, reached = (
                [one for one, _ in shared],
                [any(flag for _, flag in each) for _, each in shared],
            )
        for leaf, own in itertools.compress(leaves, reached):
            gradient = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
            for axis in (axis for axis in axes if axis not in own):
                gradient = axis.group.sum(
                    gradient.to_dense().clone(memory_format=torch.contiguous_format), "backward"
                )
            leaf.grad = gradient

    def rescale(self, factor: Weight, of_free: Weight) -> None:
        _multiply([*self._flats, *map(gradient_of, self._others)], factor)
        _multiply([leaf.grad for leaf, _ in self.free.values()], of_free)

    def finite(self) -> Tensor:
        """Whether this rank's part of the parameters' gradients is free of inf and NaN."""
        values = self._flats + [local(p.grad) for p in self._others if p.grad is not None]
        values = [
            value.coalesce().values() if value.is_sparse else value for value in values if value.numel()
        ]
        norm = torch.nn.utils.get_total_norm([value for value in values if value.numel()], math.inf)
        return norm.isfinite().to(self._step.device.device)

    def merge(self) -> None:
        """Add the new gradients to those that were there, in the layout of their parameters."""
        for tensor in self._others:
            if (new := tensor.grad) is not None and new.dtype != tensor.dtype:  # summed with wider ones
                tensor.grad = new.to(tensor.dtype)
        leaves = self._leaves if self._hooked else filter(is_shard, self._others)
        hooked: list[Any] = [leaf for leaf in leaves if leaf.grad is not None]
        for tensor in hooked:
            hooks = gradient_hooks(tensor) if is_shard(tensor) else autograd.gradient_hooks(tensor)
            for hook in [hook for hook in hooks.values() if not is_ours(hook)]:
                if (changed := hook(tensor.grad)) is not None:
                    tensor.grad = changed
        for placed, members in self._models if self._flats else ():
            for tensor in map(members.__getitem__, placed.strided):
                if tensor is not None and tensor.grad is not None and id(tensor) not in self._earlier:
                    tensor.grad = torch.empty_like(tensor).copy_(tensor.grad)
        for tensor in self._leaves if self._earlier else ():
            if (earlier := self._earlier.get(id(tensor))) is None:
                continue
            if (new := tensor.grad) is None:
                tensor.grad = earlier
            else:
                tensor.grad = (
                    new + earlier if earlier.is_sparse or earlier.requires_grad else earlier.add_(new)
                )
        for tensor in hooked:
            for hook in [hook for hook in autograd.accumulation_hooks(tensor).values() if not is_ours(hook)]:
                hook(tensor)

    def discard(self) -> None:
        """Put back what was in `.grad` before this batch."""
        for tensor in self._leaves:
            tensor.grad = self._earlier.get(id(tensor))

    def _set_aside(self, tensors: list[Any]) -> None:
        for tensor, earlier in zip(tensors, list(map(gradient_of, tensors)), strict=True):
            if earlier is not None:
                self._earlier[id(tensor)], tensor.grad = earlier, None


def is_split(shard: Any) -> bool:
    """Whether the `tensor` axis splits a sharded parameter."""
    return not shard.placements[shard.device_mesh.mesh_dim_names.index("tensor")].is_replicate()


def _multiply(gradients: list[torch.Tensor | None], factor: Weight) -> None:
    if not isinstance(factor, torch.Tensor) and factor == 1:
        return
    factors: dict[tuple[torch.device, torch.dtype], torch.Tensor] = {}
    for values in (local(gradient) for gradient in gradients if gradient is not None):
        if not isinstance(factor, torch.Tensor):
            values.mul_(factor)
            continue
        # A GPU would round a 0-dim factor to the gradient's dtype. One with dims takes part in promotion.
        kind = values.device, torch.promote_types(values.dtype, torch.float32)
        if kind not in factors:
            factors[kind] = factor.to(*kind)
        values.mul_(factors[kind] if values.is_sparse else factors[kind].view([1] * values.dim()))
