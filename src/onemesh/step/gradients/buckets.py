"""All-reduce the gradients of replicated tensors, in buckets that start while backward still runs."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from onemesh._torch import foreach
from onemesh._util.shards import local
from onemesh.job.comm.group import Group
from onemesh.step.current.step import Step
from onemesh.step.gradients.parameters import Bucket, Trained, in_buckets
from onemesh.tensor.axis import Axis

Tensor = torch.Tensor


class Reduction:
    """The all-reduces of one batch's gradients, as by DDP's reducer. Each `.grad` ends as a view of a bucket.

    Attributes:
        bucketed: The parameters in the buckets. On one rank there are none.
    """

    def __init__(self, step: Step, trained: Trained) -> None:
        self._step, self._group, self._trained = step, step.mesh.gradients, trained
        self._by_model = [one for one in reversed(trained.buckets) if one] if self._group.size > 1 else []
        self.bucketed = trained.dense if self._by_model else []
        self._used: set[int] = set()  # the ids of parameters that have got a gradient
        self._early: list[Bucket] = []  # those that may start during backward
        self._bucket_of: dict[int, int] = {}
        self._missing: list[int] = []  # for each early bucket, how many gradients it still waits for
        self._in_order = False
        self._started: dict[int, tuple[Bucket, Sequence[Tensor], Callable[[], None]]] = {}
        self._flats: list[Tensor] = []

    def overlap(self, in_order: bool) -> None:
        """Let buckets start during the coming pass. The last of each model waits for `finish`.

        Each starts once it is full. If the ranks' graphs may differ, they must also start `in_order`, and
        several models have no order that all ranks know.
        """
        if not (in_order and len(self._by_model) > 1):
            self._early = [bucket for buckets in self._by_model for bucket in buckets[:-1]]
            self._bucket_of = {id(p): number for number, bucket in enumerate(self._early) for p in bucket}
            self._missing, self._in_order = list(map(len, self._early)), in_order

    def arrived(self, parameter_id: int) -> None:
        """Note that a parameter has got a gradient."""
        self._used.add(parameter_id)
        if (number := self._bucket_of.pop(parameter_id, None)) is None:
            return
        self._missing[number] -= 1
        for ready in range(len(self._started), len(self._early)) if self._in_order else [number]:
            if self._missing[ready]:
                return
            self._start(self._early[ready], None)
            for parameter in self._early[ready]:  # what a reentrant checkpoint adds later stays apart
                parameter.grad = None

    def finish(self, scalars: list[Any], alike: bool, has_rows: bool) -> Sequence[Any]:
        """Complete all sums, and set `.grad` to None where no rank has used the parameter.

        Args:
            scalars: Numbers to sum over the ranks. They travel in the last bucket, and so cost no call.
            alike: Whether all ranks are known to have used the same parameters.
            has_rows: Whether this rank's use of a parameter counts. That of a filler does not.

        Returns:
            The sums of `scalars`: floats on the CPU, and else 0-dim tensors, so that the host need not wait.
        """
        trained, group, mesh = self._trained, self._group, self._step.mesh
        sent = {id(p) for bucket, _, _ in self._started.values() for p in bucket}
        used = [p.grad is not None or id(p) in sent for p in (*trained.dense, *trained.sparse)]
        used += [id(p) in self._used for p in trained.shards]  # FSDP2 has given the others zeros
        used = used if has_rows else [False] * len(used)
        totals = self._sum_buckets(self._as_vector(scalars, used), alike)
        for parameter in trained.sparse if group.size > 1 else ():
            _sum_sparse(group, parameter)
        if not all(used):
            users = used if alike or group.size == 1 else totals[len(scalars) :].tolist()
            for parameter in itertools.compress(trained.all, [not count for count in users]):
                parameter.grad = None
        if mesh.tensor.size > 1:  # FSDP2 has summed them along the other axes alone
            copies = [local(p.grad) for p in trained.shards if p.grad is not None and not is_split(p)]
            in_buckets(copies, lambda flat: mesh.tensor.sum(flat, "backward"))
        sums = totals[: len(scalars)]
        return sums.tolist() if group.device.type == "cpu" else sums.double().unbind()

    def gradients(self) -> Iterator[Tensor]:
        """After `finish`: the memory of all parameters' gradients, in as few tensors as possible."""
        yield from self._flats
        for parameter in self._trained.all[len(self.bucketed) :]:
            if parameter.grad is not None:
                yield parameter.grad

    def _as_vector(self, scalars: list[Any], flags: list[bool]) -> Tensor:
        on_host = self._group.device.type == "cpu"
        known = [0.0 if isinstance(x, Tensor) and not on_host else float(x) for x in scalars]
        wide = not self._by_model or torch.float64 in self._trained.dtypes
        vector = torch.from_numpy(np.array(known + flags, np.float64 if wide else np.float32))
        if not on_host:
            vector = self._step.device.tensor_to_device(vector)
            for index, scalar in enumerate(scalars):
                if isinstance(scalar, Tensor):
                    vector[index] = scalar
        return vector

    def _sum_buckets(self, tail: Tensor, alike: bool) -> Tensor:
        """Start the buckets that are left, and wait for all. Returns the sum of `tail`."""
        early = [bucket for bucket, _, _ in self._started.values()]
        rest = [bucket for buckets in self._by_model for bucket in buckets if id(bucket) not in self._started]
        if alike or len(self._trained.buckets) > 1:  # then it pays to leave out those that no rank has filled
            filled = [any(p.grad is not None for p in bucket) for bucket in rest]
            filled = filled if alike else self._group.fold(filled, _any_by_column, "backward")
            rest = list(itertools.compress(rest, filled))
        rides = bool(rest) and rest[-1][0].dtype == tail.dtype
        for bucket in rest:
            self._start(bucket, tail if rides and bucket is rest[-1] else None)
        if not rides:
            self._group.sum(tail, "backward")
        late: list[Any] = [(p, p.grad) for bucket in early for p in bucket if p.grad is not None]
        for bucket, views, wait in self._started.values():
            wait()
            for parameter, view in zip(bucket, views, strict=True):
                parameter.grad = view
        for parameter, gradient in late:
            parameter.grad += self._group.sum(gradient.to_dense().contiguous(), "backward")
        if rides:
            last = self._flats[-1]
            self._flats[-1], tail = last.split_with_sizes([last.numel() - tail.numel(), tail.numel()])
        return tail

    @torch.no_grad()
    def _start(self, bucket: Bucket, tail: Tensor | None) -> None:
        pieces: list[Any] = [parameter.grad for parameter in bucket]
        for index, gradient in enumerate(pieces):
            if gradient is None:
                like = bucket[index]
                pieces[index] = torch.zeros(like.shape, dtype=like.dtype, device=self._group.device)
            elif gradient.is_sparse:
                pieces[index] = gradient.to_dense()
        self._flats.append(flat := foreach.flatten(pieces if tail is None else [*pieces, tail]))
        wait = self._group.start_sum(flat, "backward")
        self._started[id(bucket)] = bucket, foreach.unflatten(flat, pieces), wait


def _any_by_column(lists: list[list[bool]]) -> list[bool]:
    return list(map(any, zip(*lists, strict=True)))


def is_split(shard: Any) -> bool:
    """Whether the `tensor` axis splits a sharded parameter."""
    return not shard.placements[shard.device_mesh.mesh_dim_names.index("tensor")].is_replicate()


def sum_inputs(leaves: list[tuple[Tensor, list[Axis]]], axes: Sequence[Axis], alike: bool) -> None:
    """Sum the gradients of leaves that are no parameters, along those of `axes` that do not shard them."""
    reached = [leaf.grad is not None for leaf, _ in leaves]
    for axis in () if alike else axes:
        # A leaf that a function of `local_map` has made for itself is a rank's own, and its shape tells.
        shapes = [None if axis in own else leaf.shape for leaf, own in leaves]
        columns = zip(*axis.group.exchange(list(zip(shapes, reached, strict=True)), "backward"), strict=False)
        shared = [
            (leaf, any(flag for _, flag in column))
            for leaf, column in zip(leaves, columns, strict=False)
            if len({shape for shape, _ in column}) == 1
        ]
        leaves, reached = [leaf for leaf, _ in shared], [flag for _, flag in shared]
    for leaf, own in itertools.compress(leaves, reached):
        gradient = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
        for axis in (axis for axis in axes if axis not in own):
            gradient = gradient.to_dense().clone(memory_format=torch.contiguous_format)
            axis.group.sum(gradient, "backward")
        leaf.grad = gradient


def _sum_sparse(group: Group, parameter: Tensor) -> None:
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
