"""Sum replicated gradients over the ranks, in buckets that start while backward still runs."""

import operator
from collections.abc import Callable
from typing import Any, Literal

import torch

from onemesh._torch import foreach
from onemesh._util import bucket_plan
from onemesh._util.bucket_plan import Bucket
from onemesh.job.comm.group import Group

Load = tuple[Bucket, list[Any]]
# When a bucket may start: once it is `full`, if all ranks' graphs are alike; `in turn`; or at the `end`.
Start = Literal["full", "in turn", "end"]

gradient_of = operator.attrgetter("grad")


class Reduction:
    """One backward pass's buckets. The last of each model waits for the end, and one carries figures."""

    def __init__(self, group: Group, models: list[list[Load]], start: Start) -> None:
        self._group, self._in_turn = group, start == "in turn"
        self._loads = [load for loads in models for load in loads]
        early = [] if start == "end" else [load for loads in models for load in loads[:-1]]
        self._early = early
        self._bucket_of = {id(p): number for number, (_, members) in enumerate(early) for p in members}
        self._missing = [{id(p) for p in members} for _, members in early]
        self._started: dict[int, tuple[torch.Tensor, list[Any], Any, Callable[[], None]]] = {}

    def arrived(self, parameter: torch.Tensor) -> None:
        """Note that a parameter has its gradient."""
        if (number := self._bucket_of.pop(id(parameter), None)) is None:
            return
        self._missing[number].discard(id(parameter))
        for ready in range(len(self._started), len(self._early)) if self._in_turn else [number]:
            if self._missing[ready]:
                return
            self._start(self._early[ready], None)
            for member in self._early[ready][1]:  # what a reentrant checkpoint adds later stays apart
                member.grad = None

    def sent(self) -> set[int]:
        """The ids of the parameters whose gradients are on their way."""
        return {id(member) for _, members, _, _ in self._started.values() for member in members}

    def finish(
        self, tail: torch.Tensor, used: Callable[[list[bool]], list[bool]]
    ) -> tuple[list[torch.Tensor], torch.Tensor]:
        """Wait for all sums. Returns the flat buffers, which `.grad`s are views of, and the summed tail.

        `used` says which buckets some rank has filled, from those that this one has.
        """
        early = list(self._started.values())
        rest = [load for load in self._loads if id(load) not in self._started]
        filled = used([any(p is not None and p.grad is not None for p in members) for _, members in rest])
        rest = [load for load, needed in zip(rest, filled, strict=True) if needed]
        rides = bool(rest) and rest[-1][0].dtype == tail.dtype
        for load in rest:
            self._start(load, tail if rides and load is rest[-1] else None)
        if not rides:
            self._group.sum(tail, "backward")
        late = [(p, p.grad) for _, members, _, _ in early for p in members if p.grad is not None]
        for _, members, views, wait in self._started.values():
            wait()
            for member, view in zip(members, views, strict=True):
                if member is not None:
                    member.grad = view
        for member, gradient in late:
            member.grad += self._group.sum(gradient.to_dense().contiguous(), "backward")
        flats = [flat for flat, *_ in self._started.values()]
        if rides:
            flats[-1], tail = flats[-1].split_with_sizes([flats[-1].numel() - tail.numel(), tail.numel()])
        return flats, tail

    @torch.no_grad()
    def _start(self, load: Load, tail: torch.Tensor | None) -> None:
        bucket, members = load
        pieces: list[Any] = [None if member is None else member.grad for member in members]
        for place, gradient in enumerate(pieces):
            if gradient is None:
                shape = bucket.sizes[place] if (member := members[place]) is None else member.shape
                pieces[place] = torch.zeros(shape, dtype=bucket.dtype, device=self._group.device)
            elif gradient.is_sparse:
                pieces[place] = gradient.to_dense()
        flat = foreach.flatten(pieces if tail is None else [*pieces, tail])
        wait = self._group.start_sum(flat, "backward")
        self._started[id(load)] = flat, members, foreach.unflatten(flat, pieces), wait


def sum_in_place(group: Group, tensors: list[torch.Tensor]) -> None:
    """Sum some tensors over the ranks, a bucket at a time."""
    entries = [(place, x.numel(), x.dtype) for place, x in enumerate(tensors) if x.numel()]
    for bucket in bucket_plan.plan(entries):
        members = [tensors[place] for place in bucket.members]
        flat = group.sum(torch.cat([x.reshape(-1) for x in members]), "backward")
        for member, total in zip(members, flat.split(bucket.sizes), strict=True):
            member.copy_(total.view(member.shape))


def sum_sparse(group: Group, parameter: torch.Tensor) -> None:
    """Sum the gradient of a sparse embedding. The back ends have no sparse sum to count on."""
    gradient = parameter.grad
    if gradient is not None and gradient.is_sparse:
        gradient = gradient.coalesce()
    counts = group.exchange(
        0 if gradient is None else len(gradient.values()) if gradient.is_sparse else -1, "backward"
    )
    if -1 in counts:  # the weight is used densely too
        dense = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
        parameter.grad = group.sum(dense.contiguous(), "backward")
        return
    indices = torch.zeros(max(1, *counts), dtype=torch.int64, device=parameter.device)
    values = parameter.new_zeros((len(indices), *parameter.shape[1:]))
    if gradient is not None:
        indices[: counts[group.rank]], values[: counts[group.rank]] = gradient.indices()[0], gradient.values()
    indices, values = (
        torch.cat([piece[:count] for piece, count in zip(group.stack(mine, "backward"), counts, strict=True)])
        for mine in (indices, values)
    )
    parameter.grad = torch.sparse_coo_tensor(indices[None], values, parameter.shape, check_invariants=False)
