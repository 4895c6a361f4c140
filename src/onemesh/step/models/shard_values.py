"""The collectives on sharded parameters, their gradients and their optimizer state, outside a forward.

DTensor's own do not serve: they move an offloaded shard to the GPU, hang when one rank calls alone, and take
the gradient of a gathered tensor for the true one, where backward has a partial sum.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from onemesh._torch import local_parts, wrappers
from onemesh._torch.local_parts import local
from onemesh._torch.patches import Original, Patches
from onemesh.errors import UnimplementedError
from onemesh.step.current.step import Step
from onemesh.step.gradients.buckets import is_split
from onemesh.step.models.tensor_plan import Cut
from onemesh.step.models.weight_functions import linear_map
from onemesh.tensor.collectives import AllGather

Tensor = torch.Tensor

_KIND = "reading all of a sharded tensor"


class ShardValues:
    """The DTensors on one Run's mesh of weights."""

    def __init__(self, step: Step, patches: Patches) -> None:
        self._step, self._mesh, self._device_mesh = step, step.mesh, step.mesh.weights
        self._axes = self._device_mesh.mesh_dim_names or ()
        clip_grad, name = wrappers.total_norm_owner()
        patches.wrap(clip_grad, name, self._total_norm)
        patches.wrap(torch.nn.utils, "get_total_norm", self._total_norm)

    def owns(self, x: Any) -> bool:
        return type(x) is DTensor and x.device_mesh == self._device_mesh

    def is_like(self, x: Any, shard: Any) -> bool:
        """Whether both have one shape and the same placements."""
        return x is shard or (self.owns(x) and x.placements == shard.placements and x.shape == shard.shape)

    def like(self, x: Tensor, shard: Tensor) -> Tensor:
        """`x`, which is whole or sharded, with the placements of `shard`."""
        if self.is_like(x, shard):
            return x
        mine = local_parts.take((self.whole(x) if self.owns(x) else x).expand(shard.shape), shard)
        return local_parts.around(local(shard).new_empty(mine.shape, dtype=x.dtype).copy_(mine), shard)

    def whole(self, x: Tensor) -> Tensor:
        """`x.full_tensor()`. All ranks call it."""
        self._barrier()
        return linear_map(x, self._all_gather, lambda gradient: self.like(self._summed(gradient, x), x))

    def reduced(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """A sum or a norm of all of `x`, as the same `function` of the ranks' own. All ranks call it."""
        self._barrier()
        job, mine, first = self._mesh.job, to_local(x), self._first_holder(x)
        numbers = linear_map(
            function(mine) if mine.numel() else mine.sum(),
            lambda number: job.stack(number if job.rank == first else torch.zeros_like(number), _KIND),
            lambda gradient: self._summed(gradient, x)[first],
        )
        return function(numbers)

    def _total_norm(
        self,
        norm: Original,
        tensors: Tensor | Iterable[Tensor],
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Any:
        """torch's `get_total_norm` would take a collective for each shard. This takes one in all."""
        tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        if not any(map(self.owns, tensors)):
            return norm(tensors, norm_type, error_if_nonfinite, foreach)
        if not 0 < float(norm_type) <= math.inf:
            wholes = [self.whole(x) if self.owns(x) else x for x in tensors]
            return norm(wholes, norm_type, error_if_nonfinite)
        self._require_all_ranks()
        job = self._mesh.job
        with wrappers.functions_off(), torch.no_grad():
            mine = [local(x) for x in tensors if job.rank == (self._first_holder(x) if self.owns(x) else 0)]
            own = norm([x for x in mine if x.numel()], norm_type, False, foreach)
            own = own.to(tensors[0].device, torch.float64)
            dtype = functools.reduce(torch.promote_types, {x.dtype for x in tensors}).to_real()
        return norm([job.stack(own, "the norm of sharded tensors")], norm_type, error_if_nonfinite).to(dtype)

    def _all_gather(self, x: DTensor) -> Tensor:
        """Along `shards`, and then along `tensor`. DTensor would misread the order of a strided shard."""
        mesh, values = self._mesh, local(x).detach()
        placements: dict[str, Any] = dict(zip(self._axes, x.placements, strict=True))
        split, dim = (getattr(placements.get(axis), "dim", None) for axis in ("tensor", "shards"))
        if dim is not None:
            length = x.shape[dim] // (mesh.tensor.size if dim == split else 1)
            shape = list(values.shape)
            shape[dim] = -(-length // mesh.shards.size)
            padded = values.new_zeros(shape)
            padded.narrow(dim, 0, values.shape[dim]).copy_(values)
            values = torch.cat(mesh.shards.stack(padded, _KIND).unbind(), dim).narrow(dim, 0, length)
        if split is None:
            return values.clone(memory_format=torch.contiguous_format)
        cut = Cut(split, getattr(placements["tensor"], "split_factor", 1))
        placement = cut.placement(x.shape[split], mesh.tensor.size)
        return AllGather(self._step.tensor_axis, placement, checked=False)(values)

    def _summed(self, gradient: Tensor, x: Any) -> Tensor:
        """A partial gradient, summed as FSDP2 sums that of `x`: along `tensor` only if that splits `x`."""
        if not self._step.passes.running:  # `autograd.grad` asks for that of this rank's own value
            return gradient
        mesh, gradient = self._mesh, gradient.clone(memory_format=torch.contiguous_format)
        for group in [mesh.job] if mesh.tensor.size == 1 or is_split(x) else [mesh.rows, mesh.context]:
            group.sum(gradient, f"backward of {_KIND}")
        return gradient

    def _first_holder(self, x: Any) -> int:
        """The lowest of the ranks that hold the same values of `x` as this one."""
        mesh = self._mesh
        offsets = {
            "replicas": mesh.replicas.rank * mesh.shards.size * mesh.tensor.size,
            "shards": mesh.shards.rank * mesh.tensor.size,
            "tensor": mesh.tensor.rank,
        }
        placements = zip(self._axes, x.placements, strict=True)
        return mesh.job.rank - sum(offsets[axis] for axis, one in placements if one.is_replicate())

    def _require_all_ranks(self) -> None:
        if self._mesh.job.size == 1:
            return
        self._step.active.forbid_in_turn(_KIND)
        if self._step.alone:
            raise UnimplementedError(
                "a sharded tensor cannot be read under `run.alone()`, since one rank holds only part of it",
                hint="take `x.full_tensor()` on all ranks before the block",
            )

    def _barrier(self) -> None:
        """On the host, so that a rank that comes here alone is named at once."""
        self._require_all_ranks()
        self._mesh.job.barrier(_KIND)


def to_local(x: Tensor) -> Tensor:
    """`x.to_local()`, whose gradient stays on the device of the local tensor."""
    return linear_map(x, lambda x: local(x).detach(), lambda mine: local_parts.around(mine.contiguous(), x))


def from_local(mine: Tensor, shard: Tensor) -> Tensor:
    """`DTensor.from_local` with the placements of `shard`, which leaves `mine` on its device."""
    return linear_map(mine, lambda mine: local_parts.around(mine.detach(), shard), local)
