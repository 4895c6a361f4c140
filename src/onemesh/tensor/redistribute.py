"""Change a tensor's placement, as `DTensor.redistribute` does: gather, slice, all-to-all or sum."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from onemesh.tensor import collectives
from onemesh.tensor.axis import Axis
from onemesh.tensor.collectives import AllGather, AllReduce, AllToAll, take
from onemesh.tensor.context import context
from onemesh.tensor.owners import Held, Kind, Owners, Placement
from onemesh.tensor.sharded import (
    Partial,
    Replicated,
    Sharded,
    from_local,
    is_sharded,
    layout_of,
    tensors_in,
    unwrap,
    wrap,
)

Tensor = torch.Tensor


def resolve(x: Any) -> Tensor:
    """`x` with nothing pending: a replicated tensor becomes plain, and a kernel's writes are taken over.

    A tensor that has outlived its microbatch is from then on sharded by rank, and no longer by row.
    """
    if type(x) is not Sharded:
        return x  # type: ignore[no-any-return]
    if (axis := x._layout.axis) is None:
        if x._layout.lazy is not None:
            x._layout.lazy.make(x, None)
        elif x._layout.copy is not None:
            x._layout.copy.refresh()
        elif type(x._layout) is Partial:
            return AllReduce(x._layout.over)(whole(x._local))
        return x._local
    if context.exposed:
        for exposure in getattr(unwrap(x)[0].untyped_storage(), "exposures", ()):
            exposure.collect(x)
    if axis.base is not axis and (context.part is None or context.part.axis is not axis):
        if axis.size == 1:
            x._layout = Replicated(list(map(int, x._layout.shape)))
            return x._local
        x._layout = layout_of(axis.base, x.shape, Placement(x._layout.dim, axis.on_base(x._layout.owners)))
    return x


def whole(x: Tensor) -> Tensor:
    """As `DTensor.full_tensor`: all of `x`, as a plain tensor on every rank. It is differentiable."""
    y: Any = resolve(x)
    if type(y) is not Sharded:
        return y  # type: ignore[no-any-return]
    return AllGather(y._layout.axis, y._layout.placement)(whole(y._local))


def local_as(x: Any, axis: Axis, placement: Placement | None) -> Tensor:
    """As `x.redistribute(...).to_local()` along one axis. A `placement` of None means replicated."""
    x = resolve(x)
    if is_sharded(x) and x._layout.axis is not axis and x._layout.axis.base is axis.base:
        x = whole(x)  # one of the two belongs to a microbatch
    if not is_sharded(x, axis):
        if placement is None:
            return x  # type: ignore[no-any-return]
        mine = take(x, placement.dim, axis.held(placement.owners))
        # aten's kernels take some tensors to be dense, such as the statistics that a forward has saved.
        return mine.contiguous() if axis.below_autograd else mine
    source: Placement = x._layout.placement
    if placement is not None and source.owners.key == placement.owners.key and source.dim == placement.dim:
        return x._local  # type: ignore[no-any-return]
    if placement is not None and _stays(source, placement):
        shape = layout_of(axis, x.shape, placement).local_shape
        return x._local if x._layout.held.mine else x._local.view(shape)  # type: ignore[no-any-return]
    if axis.base is not axis:
        joined = (
            placement is not None and placement.owners.kind is Kind.JOINED and placement.dim == source.dim
        )
        context.part.require_apart(placement.owners if placement and joined else source.owners)
    if placement is None:
        return whole(x)
    if source.dim == placement.dim and axis.on_base(source.owners).key == axis.on_base(placement.owners).key:
        return x._local  # type: ignore[no-any-return]
    return AllToAll(axis, source, placement)(whole(x._local))


def _stays(source: Placement, target: Placement) -> bool:
    """Whether one owner holds all of both, so that nothing moves. A microbatch keeps `x[0]` from `x[:1]`."""
    if (source.owners.kind is Kind.ITEM) != (target.owners.kind is Kind.ITEM) and context.part is not None:
        return False
    return (
        len(target.owners.holders) == 1 and source.owners.holders.tolist() == target.owners.holders.tolist()
    )


def shard(x: Tensor, axis: Axis, placement: Placement) -> Tensor:
    """`x` in that placement. A shard of a whole tensor is a copy, so that the whole can be freed."""
    x = resolve(x)
    if is_sharded(x) and x._layout.axis.depth < axis.depth:  # type: ignore[attr-defined]
        return wrap(shard(x._local, axis, placement), x._layout)  # type: ignore[attr-defined]
    local = local_as(x, axis, placement)
    return from_local(local if is_sharded(x, axis) else local.clone(), axis, placement)


def conform(x: Any, layouts: Sequence[Any]) -> Tensor:
    """This rank's plain shard of `x`, cut as another tensor with these `layouts` is."""
    for layout in layouts:
        if layout.axis is not None:
            x = resolve(x)
            own = x._layout.axis if is_sharded(x) else None
            if own is not None and own.depth < layout.axis.depth:
                x = whole(x)
            elif own is not None and own.base is layout.axis.base and own is not layout.axis:
                layout = layout_of(layout.axis.base, layout.shape, _on_base(layout))
            x = local_as(x, layout.axis, layout.placement)
    return whole(x)


def _on_base(layout: Any) -> Placement:
    return Placement(layout.dim, layout.axis.on_base(layout.owners))


def total(term: Tensor, axis: Axis, owners: Owners | None = None) -> Tensor:
    """All-reduce each rank's partial sum. In a microbatch, `owners` says which rows it was taken over."""
    if axis.below_autograd:
        return wrap(term, Partial(term.shape, axis))
    result = AllReduce(axis)(whole(term))
    return result if axis.base is axis else context.part.summed(result, owners)


def anywhere(flag: Tensor, axis: Axis) -> bool:
    """Whether some rank's `flag` is true. The host waits for it."""
    return any(collectives.exchange(axis, bool(whole(flag))))


def note_idle(held: Held, result: Any) -> None:
    """Note that the ranks' graphs may now differ, if some rank has an empty shard of a trained tensor."""
    if not held.everyone and torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(result)):
        context.irregular = True


def zeros_after(
    inputs: Iterable[Tensor], like: Sequence[Tensor], shapes: Sequence[Sequence[int]]
) -> list[Tensor]:
    """Zeros of `shapes`, which a rank with empty shards gives in place of results `like` these.

    Their `grad_fn` leads to the `inputs`, so that this rank's backward makes the same collectives as the
    others'.
    """
    plain = [unwrap(x)[0] for x in inputs]
    device = next(x.device for x in (*like, *plain) if not x.is_meta)
    kinds = [(tuple(shape), x.dtype, device, x.requires_grad) for x, shape in zip(like, shapes, strict=True)]
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in like)):
        return [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, _, _ in kinds]
    return list(_Zeros.apply(kinds, *(x for x in plain if x.requires_grad))[1:])


class _Zeros(torch.autograd.Function):
    """The autograd node behind `zeros_after`. Its inputs get no gradient, or an empty one."""

    @staticmethod
    def forward(ctx: Any, kinds: Any, *inputs: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.kinds = [(x.shape, x.dtype, x.device, True) for x in inputs]
        results = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device, _ in kinds]
        ctx.mark_non_differentiable(*(x for x, kind in zip(results, kinds, strict=True) if not kind[3]))
        ctx.save_for_backward(link := torch.zeros((), device="cpu"))
        return link, *results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        (link,) = ctx.saved_tensors
        if torch.is_grad_enabled():
            return None, *_Zeros.apply(ctx.kinds, link, *(x for x in gradients if x is not None))[1:]
        return None, *(None if s.numel() else torch.zeros(s, dtype=t, device=d) for s, t, d, _ in ctx.kinds)
