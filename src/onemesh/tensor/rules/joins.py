"""Functions that join tensors. Along the sharded dim each piece keeps its owners, so nothing moves."""

from collections.abc import Sequence
from typing import Any

import torch

from onemesh.tensor import redistribute
from onemesh.tensor.context import context
from onemesh.tensor.owners import Kind, Owners, Placement
from onemesh.tensor.plans import Operand, Plan, match
from onemesh.tensor.rules.table import Answer, Function, composite, rule
from onemesh.tensor.sharded import from_local, is_sharded

Tensor = torch.Tensor


def _items_of_several(tensors: Sequence[Operand]) -> bool:
    owners = [x.owners for x in tensors if x.placement]
    return all(one.kind is Kind.ITEM for one in owners) and len({int(one.holders[0]) for one in owners}) > 1


@rule("cat concat concatenate")
def cat(func: Function, /, tensors: Sequence[Operand], dim: int = 0) -> Plan | None:
    given = [x for x in tensors if x.shape != (0,) or x.placement]  # a cache starts as an empty vector
    lead = max((x for x in given if x.placement), key=lambda x: x.numel)
    at = lead.wrap(dim)
    if len({(*x.shape[:at], x.ndim, *x.shape[at + 1 :]) for x in given}) > 1:
        return None
    if lead.dim != at and not _items_of_several(given):
        labels = [f"!{dim}" if dim == at else dim for dim in range(lead.ndim)]
        return match(dict.fromkeys(given, labels), labels)
    placements = [Placement(at, _owners_along(x, at, given)) for x in given]
    joined = Owners.joined([placement.owners for placement in placements])
    if len(joined.holders) == 1 and all(x.owners.kind is Kind.ITEM for x in given if x.placement):
        joined = joined.as_kind(Kind.ITEM)
    return Plan(dict(zip(given, placements, strict=True)), [Placement(at, joined)])


def _owners_along(x: Operand, dim: int, tensors: Sequence[Operand]) -> Owners:
    """The owners of a piece in `cat`. A replicated one is split if it is long, else joins its neighbour."""
    size = x.shape[dim]
    if x.placement and (x.dim == dim or x.owners.kind is Kind.ITEM):
        return x.owners if x.dim == dim else Owners.item(size, int(x.owners.holders[0]))
    near = min((one for one in tensors if one.placement), key=lambda one: abs(one.number - x.number))
    if near.dim == dim and near.owners.size == size:
        return near.owners
    if (known := context.sizes.get(size)) and known[0] is x.axis:  # as a loop for each node of some graphs
        return known[1]
    if size >= max(x.axis.size, 4) and near.owners.kind is not Kind.ITEM:
        return x.axis.even(size)
    return Owners.of([size], [near.owners.holders[-(near.number < x.number)]], near.owners.kind)


@rule("stack")
def stack(func: Function, /, tensors: Sequence[Operand], dim: int = 0) -> Answer:
    at, labels = tensors[0].wrap(dim, 1), list(range(tensors[0].ndim))
    if len({x.shape for x in tensors}) > 1:
        return None
    if all(x.owners.kind is Kind.ITEM for x in tensors if x.placement):
        return _stack_items
    return match(dict.fromkeys(tensors, labels), [*labels[:at], "!new", *labels[at:]])


def _stack_items(func: Function, /, tensors: Sequence[Any], dim: int = 0) -> Any:
    return _by_owner(
        tensors, tensors[0].shape, dim % (tensors[0].ndim + 1), lambda mine: torch.stack(mine, dim)
    )


@composite("pad_sequence")
def pad_sequence(
    func: Function, /, sequences: Any, batch_first: bool = False, *args: Any, **kwargs: Any
) -> Any:
    items = all(x._layout.owners.kind is Kind.ITEM for x in sequences if is_sharded(x))
    if not items or len({x.shape[1:] for x in sequences}) > 1 or not all(x.ndim for x in sequences):
        return NotImplemented
    shape, dim = (max(map(len, sequences)), *sequences[0].shape[1:]), int(not batch_first)

    def padded(mine: list[Tensor]) -> Tensor:
        longest = func([*mine, mine[0].new_empty(shape)], batch_first, *args, **kwargs)
        return longest.narrow(dim, 0, len(mine))  # type: ignore[no-any-return]

    return _by_owner(sequences, shape, dim, padded)


def _by_owner(items: Sequence[Any], shape: Sequence[int], dim: int, join: Function) -> Any:
    """Rows' own tensors as one, with an index for each on `dim`. Whole ones go to their neighbour's owner."""
    axis = min((x._layout.axis for x in items if is_sharded(x)), key=lambda axis: axis.depth)
    holder, holders = next(int(x._layout.owners.holders[0]) for x in items if is_sharded(x, axis)), []
    for x in items:
        holders.append(holder := int(x._layout.owners.holders[0]) if is_sharded(x, axis) else holder)
    if len({x.dtype for x in items}) > 1:
        return NotImplemented
    plain = [x._local if is_sharded(x, axis) else x for x in items]
    mine = [x for x, holder in zip(plain, holders, strict=True) if axis.rank_of(holder) == axis.rank]
    like = torch.empty(
        0, dtype=items[0].dtype, device="meta", requires_grad=any(x.requires_grad for x in items)
    )
    nothing = redistribute.zeros_after(plain, [like], [[*shape[:dim], 0, *shape[dim:]]])
    context.irregular |= nothing[0].requires_grad
    local = torch.cat([join(mine), *nothing], dim) if mine else nothing[0]
    return from_local(local, axis, Placement(dim, Owners.of_each(holders)))


@composite("hstack vstack")
def side_by_side(func: Function, /, tensors: Sequence[Tensor]) -> Any:
    if func.__name__ == "vstack":
        return (
            torch.cat([x[None] if x.ndim == 1 else x for x in tensors])
            if all(x.ndim for x in tensors)
            else NotImplemented
        )
    return (
        torch.cat(list(tensors), int(tensors[0].ndim > 1)) if all(x.ndim for x in tensors) else NotImplemented
    )


@composite("atleast_1d")
def atleast_1d(func: Function, /, input: Any) -> Any:
    return input if is_sharded(input) else NotImplemented


@composite("diff")
def diff(
    func: Function, /, input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None
) -> Any:
    if n < 1 or input.dtype == torch.bool or not input.ndim or input.shape[dim] <= n:
        return NotImplemented
    pieces = [piece for piece in (prepend, input, append) if piece is not None]
    x = torch.cat(pieces, dim) if pieces[1:] else input
    for _ in range(n):
        size = int(x.shape[dim]) - 1
        x = x.narrow(dim, 1, size) - x.narrow(dim, 0, size)
    return x
