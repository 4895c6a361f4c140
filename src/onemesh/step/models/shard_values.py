"""Read and write all of a sharded tensor. Each read is a call that all ranks must make."""

import functools
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from onemesh._torch import local_parts, wrappers
from onemesh._torch.local_parts import local
from onemesh._torch.patches import Original
from onemesh.errors import UnimplementedError
from onemesh.step.current.step import Step
from onemesh.step.gradients.accumulation import is_split
from onemesh.step.models.tensor_plan import Cut
from onemesh.tensor.collectives import AllGather

_KIND = "reading all of a sharded tensor"


class ShardValues:
    """The DTensors on one Run's mesh of weights."""

    def __init__(self, step: Step) -> None:
        self._step, self._mesh, self._layout = step, step.mesh, step.mesh.weights
        self._axes, self.device = self._layout.mesh_dim_names or (), step.device.device

    def alike(self) -> AbstractContextManager[None]:
        """A block whose draws are the same on all ranks."""
        return self._step.keys.shared()

    def owns(self, x: Any) -> bool:
        return type(x) is DTensor and x.device_mesh == self._layout

    def is_beside(self, x: Any, lead: Any) -> bool:
        """Whether this rank holds the same places of both."""
        return x is lead or (self.owns(x) and x.placements == lead.placements and x.shape == lead.shape)

    def whole(self, x: torch.Tensor) -> torch.Tensor:
        """All of `x`. Its gradient is summed over the rows."""
        self._meet()
        return _Whole.apply(x, self)  # type: ignore[no-any-return]

    def like(self, x: torch.Tensor, lead: torch.Tensor) -> torch.Tensor:
        """`x`, which is whole or sharded, in the layout of `lead`."""
        if self.is_beside(x, lead):
            return x
        mine = local_parts.take((self.whole(x) if self.owns(x) else x).expand(lead.shape), lead)
        return local_parts.around(local(lead).new_empty(mine.shape, dtype=x.dtype).copy_(mine), lead)

    def mine(self, x: torch.Tensor) -> torch.Tensor:
        """This rank's values of `x`, for autograd."""
        return _Mine.apply(x)  # type: ignore[no-any-return]

    def around(self, mine: torch.Tensor, lead: torch.Tensor) -> torch.Tensor:
        """The reverse of `mine`. DTensor's own would move a shard that rests on the host."""
        return _Around.apply(mine, lead.detach())  # type: ignore[no-any-return]

    def reduced(self, function: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        """A sum or a norm of all of `x`, as the same `function` of the ranks' own."""
        self._meet()
        mine = self.mine(x)
        return function(_Stack.apply(function(mine) if mine.numel() else mine.sum(), x.detach(), self))

    def total_norm(
        self,
        norm: Original,
        tensors: torch.Tensor | Iterable[torch.Tensor],
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Any:
        """`get_total_norm` of shards and plain tensors, with one call to the ranks."""
        tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
        if not any(map(self.owns, tensors)):
            return norm(tensors, norm_type, error_if_nonfinite, foreach)
        if not 0 < float(norm_type) <= math.inf:
            return norm(
                [self.whole(x) if self.owns(x) else x for x in tensors], norm_type, error_if_nonfinite
            )
        self._require_all()
        job = self._mesh.job
        with wrappers.functions_off(), torch.no_grad():
            mine = [local(x) for x in tensors if job.rank == (self._first(x) if self.owns(x) else 0)]
            own = norm([x for x in mine if x.numel()], norm_type, False, foreach)
            own = own.to(tensors[0].device, torch.float64)
            dtype = functools.reduce(torch.promote_types, {x.dtype for x in tensors}).to_real()
        return norm([job.stack(own, "the norm of sharded tensors")], norm_type, error_if_nonfinite).to(dtype)

    def _gathered(self, x: DTensor) -> torch.Tensor:
        """DTensor's own gather takes a dealt dim for one whose axes are in another order."""
        mesh, values = self._mesh, local(x).detach()
        cuts: dict[str, Any] = dict(zip(self._axes, x.placements, strict=True))
        across, dim = getattr(cuts.get("tensor"), "dim", None), getattr(cuts["shards"], "dim", None)
        if dim is not None:
            length = x.shape[dim] // (mesh.tensor.size if dim == across else 1)
            shape = list(values.shape)
            shape[dim] = -(-length // mesh.shards.size)
            padded = values.new_zeros(shape)
            padded.narrow(dim, 0, values.shape[dim]).copy_(values)
            values = torch.cat(mesh.shards.stack(padded, _KIND).unbind(), dim).narrow(dim, 0, length)
        if across is None:
            return values.clone(memory_format=torch.contiguous_format)
        placement = Cut(across, getattr(cuts["tensor"], "split_factor", 1)).placement(
            x.shape[across], mesh.tensor.size
        )
        return AllGather(self._step.tensor_axis, placement, checked=False)(values)

    def _first(self, x: Any) -> int:
        """The lowest of the ranks that hold the same values of `x` as this one."""
        mesh = self._mesh
        offsets = {
            "replicas": mesh.replicas.rank * mesh.shards.size * mesh.tensor.size,
            "shards": mesh.shards.rank * mesh.tensor.size,
            "tensor": mesh.tensor.rank,
        }
        cuts = zip(self._axes, x.placements, strict=True)
        return mesh.job.rank - sum(offsets[axis] for axis, placement in cuts if placement.is_replicate())

    def _require_all(self) -> None:
        if self._mesh.job.size == 1:
            return
        self._step.active.forbid_in_turn(_KIND)
        if self._step.alone:
            raise UnimplementedError(
                "a sharded tensor cannot be read under `run.alone()`, since one rank holds only part of it",
                hint="take `x.full_tensor()` on all ranks before the block",
            )

    def _meet(self) -> None:
        """On the host, so that a rank that comes here alone is named at once."""
        self._require_all()
        self._mesh.job.barrier(_KIND)

    def _summed(self, gradient: torch.Tensor, x: Any) -> torch.Tensor:
        """A partial gradient, summed as by FSDP2: over the rows, and along `tensor` if that splits `x`."""
        if not self._step.passes.running:  # `autograd.grad` asks for that of this rank's own value
            return gradient
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        splits = "tensor" in self._axes and is_split(x)
        return (self._mesh.job if splits else self._mesh.rows).sum(gradient, f"backward of {_KIND}")


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: DTensor, values: ShardValues) -> torch.Tensor:
        with wrappers.functions_off():
            ctx.values, ctx.lead = values, x
            return values._gathered(x)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        with wrappers.functions_off():
            return ctx.values.like(ctx.values._summed(gradient, ctx.lead), ctx.lead), None


class _Mine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: DTensor) -> torch.Tensor:
        ctx.lead = x
        return local(x).detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return local_parts.around(gradient.contiguous(), ctx.lead)


class _Around(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mine: torch.Tensor, lead: DTensor) -> torch.Tensor:
        return local_parts.around(mine.detach(), lead)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return local(gradient), None


class _Stack(torch.autograd.Function):
    """A number from each rank; 0 from those that are not the first to hold their part of `x`."""

    @staticmethod
    def forward(ctx: Any, number: torch.Tensor, x: DTensor, values: ShardValues) -> torch.Tensor:
        ctx.x, ctx.values, job = x, values, values._mesh.job
        return job.stack(number if job.rank == values._first(x) else torch.zeros_like(number), _KIND)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return ctx.values._summed(gradient, ctx.x)[ctx.values._first(ctx.x)], None, None
