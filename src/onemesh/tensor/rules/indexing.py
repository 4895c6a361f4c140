"""Reading and writing at indices. An index into the sharded dim is served by the rank that holds its target.

Sharded indices mostly point into their own rank's shard, as a graph's edges do, and then nothing moves.
Whether they do is checked, never assumed.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from onemesh._torch import dispatch_modes
from onemesh.tensor import collectives, lazy_tensors, redistribute
from onemesh.tensor.axis import Axis
from onemesh.tensor.context import context
from onemesh.tensor.owners import Held, Kind, Owners, Placement
from onemesh.tensor.plans import Operand, match, same
from onemesh.tensor.rules.table import Answer, Function, composite, rule, writes
from onemesh.tensor.rules.views import as_item, sliced
from onemesh.tensor.sharded import from_local, is_sharded

Tensor = torch.Tensor
Indices = Sequence[Tensor | None]

ALL = slice(None)


def _is_basic(entry: Any) -> bool:
    return entry is None or entry is ... or isinstance(entry, slice) or _is_integer(entry)


def _is_integer(entry: Any) -> bool:
    return isinstance(entry, int | np.integer) and not isinstance(entry, bool)


def _spelled_out(entries: list[Any], ndim: int) -> list[Any]:
    """With an entry for every dim, in place of `...` or at the end."""
    used = sum(_dims_of(entry) for entry in entries if entry is not None and entry is not ...)
    dots = [at for at, entry in enumerate(entries) if entry is ...]
    if used > ndim or dots[1:]:
        raise IndexError
    at = dots[0] if dots else len(entries)
    return [*entries[:at], *[ALL] * (ndim - used), *entries[at + 1 :]]


def _dims_of(entry: Any) -> int:
    return entry.ndim if isinstance(entry, Tensor) and entry.dtype == torch.bool else 1


@rule("__getitem__")
def getitem(func: Function, x: Operand, index: Any, /) -> Answer:
    entries = list(index) if isinstance(index, tuple) else [index]
    if not all(map(_is_basic, entries)):
        return _get
    entries = _spelled_out(entries, x.ndim)
    at = [at for at, entry in enumerate(entries) if entry is not None][x.dim]
    picked = range(x.owners.size)[entries[at]]
    found = sliced(x, picked if isinstance(picked, range) else range(picked, picked + 1))
    if found is None or (isinstance(picked, range) and picked.step < 0):
        return None
    if not isinstance(picked, range):
        row = (*entries[:at], slice(picked, picked + 1), *entries[at + 1 :])
        return lambda _, x, index: as_item(x[row])
    local = (*entries[:at], found[0], *entries[at + 1 :])
    dim = sum(not _is_integer(entry) for entry in entries[:at])
    return same(x, lambda shard, _: shard[local], Placement(dim, found[1].owners))


def _parsed(x: Tensor, index: Any) -> tuple[Tensor, list[Tensor | None]] | None:
    """The view that the slices and integers give, and for each of its dims the index tensor, or None."""
    entries: list[Any] = []
    for entry in index if isinstance(index, tuple) else [index]:
        if isinstance(entry, list | tuple | range | np.ndarray):
            numbers = isinstance(entry, np.ndarray) or all(isinstance(one, int | np.generic) for one in entry)
            if not numbers or not len(entry):
                return None
            entry = torch.tensor(np.asarray(entry), device="cpu")
        if isinstance(entry, Tensor):
            if entry.dtype not in (torch.bool, torch.int32, torch.int64) or (
                not entry.ndim and entry.dtype == torch.bool
            ):
                return None
            entry = entry if entry.ndim else operator.index(entry)
        elif not _is_basic(entry):
            return None
        entries.append(entry)
    try:
        entries = _spelled_out(entries, x.ndim)
    except IndexError:
        return None
    basic = [
        one
        for entry in entries
        for one in ([ALL] * _dims_of(entry) if isinstance(entry, Tensor) else [entry])
    ]
    view = x if all(isinstance(entry, slice) and entry == ALL for entry in basic) else x[tuple(basic)]
    return view, [entry if isinstance(entry, Tensor) else None for entry in entries if not _is_integer(entry)]


def _numbered(x: Tensor, indices: Indices) -> list[Tensor | None] | None:
    """The indices, with each boolean mask replaced by its `nonzero`."""
    found: list[Tensor | None] = []
    for entry in indices:
        if entry is None or entry.dtype != torch.bool:
            found.append(entry)
        elif entry.shape == x.shape[len(found) : len(found) + entry.ndim]:
            found += entry.nonzero(as_tuple=True)
        else:
            return None
    return found


def as_index(indices: Indices) -> tuple[Any, ...]:
    return tuple(ALL if entry is None else entry for entry in indices)


def _compact(indices: Tensor, keep: int) -> Tensor:
    """Without the copies that `expand` has made along other dims than `keep`."""
    sizes = zip(indices.shape, lazy_tensors.plain_of(indices).stride(), strict=True)
    expanded = [dim != keep and not stride and size > 1 for dim, (size, stride) in enumerate(sizes)]
    return indices[tuple(slice(1) if flag else ALL for flag in expanded)] if any(expanded) else indices


def _points_elsewhere(indices: Any, target: Owners) -> bool:
    """Whether some of the sharded `indices` point at what another owner holds."""
    layout = indices._layout
    if (known := lazy_tensors.points_into(indices)) is not None and known.key == target.key:
        return collectives.recomputed_to_here(False)
    with dispatch_modes.uncounted(), torch.no_grad():
        found = collectives.all_reduce_object(
            layout.axis, bool(_is_elsewhere(indices._local, layout, target).any()), any
        )
    if not found:
        lazy_tensors.mark_indices(indices, target)
    return collectives.recomputed_to_here(found)


def _is_elsewhere(local: Tensor, layout: Any, target: Owners) -> Any:
    mine = _compact(redistribute.whole(local), layout.dim)
    mine = mine.where(mine >= 0, mine + target.size)
    held = layout.axis.held(target)
    if layout.axis.base is layout.axis and held.start is not None:
        return (mine < held.start) | (mine >= held.start + held.count)
    ends, holders = np.append(0, target.ends), np.concatenate([[-1], target.holders, [-1]])
    runs = torch.searchsorted(collectives.index(ends, mine), mine.long().contiguous(), right=True)
    own = collectives.index(layout.owners.at(layout.held.indices), mine)
    return collectives.index(holders, mine)[runs].ne(own.view(-1, *[1] * (mine.ndim - layout.dim - 1)))


def _beside_targets(indices: Any, axis: Axis, target: Owners) -> Any:
    """`indices`, sharded so that each lies with its target; None if that does not go by one of their dims."""
    if axis.below_autograd:
        return None
    if is_sharded(indices, axis):
        if not dispatch_modes.has_values(lazy_tensors.plain_of(indices)):
            return None
        if not _points_elsewhere(indices, target):
            return indices
        if (
            axis.base is not axis and indices._layout.owners.kind is not Kind.JOINED
        ):  # whose owners are a guess
            context.part.require_apart(target)
    whole = redistribute.whole(_compact(indices, indices._layout.dim) if is_sharded(indices) else indices)
    whole = whole.expand(indices.shape)
    values = lazy_tensors.values_of(whole)
    if values is None or not values.size or values.min() < -target.size or values.max() >= target.size:
        return None
    holders = target.at(values % target.size)
    for dim in sorted(range(holders.ndim), key=lambda dim: indices.shape[dim] == 1):
        line = np.moveaxis(holders, dim, 0).reshape(holders.shape[dim], -1)
        if (line == line[:, :1]).all():
            some = axis.base is not axis and not np.isin(target.holders, holders).all()
            picks = target.kind is Kind.ITEM or (some and target.kind is Kind.ROWS)
            kind = Kind.PICKED if picks else target.kind
            each = np.broadcast_to(line[:, 0], indices.shape[dim])
            placement = Placement(dim, Owners.of_each(each, kind))
            return redistribute.shard(_compact(whole, dim), axis, placement).expand(indices.shape)
    return None


def _in_shard(indices: Tensor, held: Held, keep: int) -> Tensor:
    """The places in this rank's shard of indices that it holds."""
    few = _compact(indices := redistribute.whole(indices), keep)
    few = few.where(few >= 0, few + held.owners.size)
    if held.start is not None:
        return (few - held.start).expand(indices.shape)
    return torch.searchsorted(collectives.index(held.indices, few), few.long().contiguous()).expand(
        indices.shape
    )


def _beside(x: Any, axis: Axis, placement: Placement, ndim: int) -> Any:
    """The local part of `x` that broadcasts with this rank's shard of a tensor of `ndim` dims."""
    if not isinstance(x, Tensor):
        return x
    dim = placement.dim - ndim
    spans = x.ndim >= -dim and (x.shape[dim] != 1 or placement.owners.size == 1)
    if spans and x.shape[dim] != placement.owners.size:
        raise RuntimeError(
            f"shape mismatch: {list(map(int, x.shape))} has not {placement.owners.size} entries on dim {dim}"
        )
    return redistribute.local_as(x, axis, Placement(dim % x.ndim, placement.owners) if spans else None)


class _Access(NamedTuple):
    """`x[indices]` as this rank's `shard[indices]`, which has `ndim` dims and lies as `placement` says."""

    axis: Axis
    shard: Tensor
    indices: list[Tensor | None]
    placement: Placement
    ndim: int

    def result(self, local: Tensor) -> Tensor:
        redistribute.note_idle(self.axis.held(self.placement.owners), local)
        return from_local(local, self.axis, self.placement)

    def values(self, values: Any) -> Any:
        mine = _beside(values, self.axis, self.placement, self.ndim)
        redistribute.note_idle(self.axis.held(self.placement.owners), mine)
        return mine


def _access(x: Any, indices: Indices, values: Any = None) -> _Access | None:
    """How this rank serves its share of `x[indices]`; None if the tensors must be gathered."""
    given = {dim: entry for dim, entry in enumerate(indices) if entry is not None}
    sharded: list[Any] = [one for one in (x, *given.values(), values) if is_sharded(one)]
    if not sharded or not given:
        return None
    axis = min((one._layout.axis for one in sharded), key=lambda axis: (axis.depth, axis.base is axis))
    shape = torch.broadcast_shapes(*(entry.shape for entry in given.values()))
    dims, rest = list(given), [dim for dim in range(x.ndim) if dim not in given]
    first, ndim = dims[0] if dims[-1] - dims[0] < len(dims) else 0, len(rest) + len(shape)
    layout = x._layout if is_sharded(x, axis) else None
    if layout is not None and layout.dim in rest:
        at = rest.index(layout.dim)
        whole = [None if entry is None else redistribute.local_as(entry, axis, None) for entry in indices]
        return _Access(axis, x._local, whole, Placement(at + len(shape) * (at >= first), layout.owners), ndim)
    if layout is not None:
        lead: Any = _beside_targets(given[layout.dim], axis, layout.owners)
        given[layout.dim] = lead
    else:
        lead = max((one for one in given.values() if is_sharded(one, axis)), key=Tensor.numel, default=None)
    if lead is not None:
        dim, owners = lead._layout.dim + len(shape) - lead.ndim, lead._layout.owners
    elif layout is None and is_sharded(values, axis):
        dim, owners = values._layout.dim + ndim - values.ndim - first, values._layout.owners
    else:
        return None
    if lead is not None and owners.size == 1 and shape[dim] > 1:
        owners = owners.merged(1, shape[dim])
        given = {
            at: entry.expand(*entry.shape[: dim - len(shape)], shape[dim], *shape[dim + 1 :])
            if entry is lead
            else entry
            for at, entry in given.items()
        }
    if not 0 <= dim < len(shape) or shape[dim] != owners.size:
        return None
    mine = {at: _beside(entry, axis, Placement(dim, owners), len(shape)) for at, entry in given.items()}
    if layout is not None:
        mine[layout.dim] = _in_shard(mine[layout.dim], layout.held, lead._layout.dim)
    return _Access(
        axis,
        x._local if layout else x,
        list(map(mine.get, range(len(indices)))),
        Placement(first + dim, owners),
        ndim,
    )


def _get(func: Function, x: Tensor, index: Any, /) -> Any:
    if (parsed := _parsed(x, index)) is None:
        return NotImplemented
    view, indices = parsed
    if all(entry is None for entry in indices):
        return view
    if view is not x:
        return view[as_index(indices)]
    numbered = _numbered(x, indices)
    access = numbered and _access(x, numbered)
    return access.result(access.shard[as_index(access.indices)]) if access else NotImplemented


@composite("__setitem__")
def setitem(func: Function, x: Any, index: Any, values: Any, /) -> Any:
    if not isinstance(values, Tensor | int | float | complex):
        return NotImplemented
    if is_sharded(x) and x.ndim == 1 and _is_integer(index) and -len(x) <= index < len(x):
        index = slice(index, index + 1 or None)  # a single number would be gathered
    if (parsed := _parsed(x, index)) is None:
        return NotImplemented
    view, indices = parsed
    if isinstance(values, Tensor):
        while values.ndim > view.ndim and len(values) == 1 and all(entry is None for entry in indices):
            values = values.reshape(values.shape[1:])
    if all(entry is None for entry in indices):
        view.copy_(values) if isinstance(values, Tensor) else view.fill_(values)
    elif view is not x:
        view[as_index(indices)] = values
    elif put(Tensor.index_put_, x, indices, values) is NotImplemented:
        return NotImplemented
    return None


@composite("index_put index_put_")
def put(func: Function, x: Any, /, indices: Indices, values: Any, accumulate: bool = False) -> Any:
    given = [(dim, entry) for dim, entry in enumerate(indices) if entry is not None]
    (dim, mask), single = given[0], not isinstance(values, Tensor) or not values.ndim
    fills_in = mask.dtype == torch.bool and len(given) == 1 and single and not accumulate
    if fills_in and is_sharded(x) and writes(func) and mask.shape == x.shape[dim : dim + mask.ndim]:
        return x.masked_fill_(mask.to(x.device)[(..., *[None] * (x.ndim - dim - mask.ndim))], values)
    numbered = _numbered(x, indices) if is_sharded(x) or accumulate else None
    access = numbered and _access(x, numbered, values)
    if not access:
        return NotImplemented

    def write(shard: Tensor, in_place: bool) -> Tensor:
        shard, mine = shard if in_place else shard.clone(), access.values(values)
        if not accumulate:
            shard[as_index(access.indices)] = mine
            return shard
        skips = any(entry is None for entry in access.indices)  # only aten's operator takes those
        add: Any = torch.ops.aten.index_put_.default if skips else Tensor.index_put_
        return add(shard, tuple(access.indices), mine, accumulate)  # type: ignore[no-any-return]

    return _written(func, x, access.axis, write, accumulate)


def _written(func: Function, x: Any, axis: Axis, write: Function, adds: bool) -> Any:
    """Call `write(shard, in_place)`. If it `adds` into a replicated `x`, the ranks' terms are summed."""
    if is_sharded(x, axis):
        result = write(x._local, writes(func))
        return x if writes(func) else from_local(result, axis, x._layout.placement)
    if not adds:
        return NotImplemented
    # In a microbatch, a sum for each of its joined items, such as a node's degree, is none over the rows.
    known = (context.sizes[size][1] for size in x.shape[:1] if size in context.sizes)
    by_item = any(owners.kind is Kind.JOINED for owners in known)
    total = redistribute.total(write(torch.zeros_like(x), True), axis.base if by_item else axis)
    return x.add_(total) if writes(func) else x + total


@composite("index_select")
def index_select(func: Function, /, input: Any, dim: int, index: Tensor) -> Any:
    if (
        index.ndim != 1
        or not -input.ndim <= dim < input.ndim
        or index.dtype not in (torch.int32, torch.int64)
    ):
        return NotImplemented
    access = _access(input, [*[None] * (dim % input.ndim), index])
    return access.result(func(access.shard, dim, access.indices[-1])) if access else NotImplemented


@composite("index_add index_add_ index_copy index_copy_ index_fill index_fill_ index_reduce index_reduce_")
def at_indices(
    func: Function, x: Any, /, dim: int, index: Tensor, source: Any, *args: Any, **kwargs: Any
) -> Any:
    name, fills_in = func.__name__.removesuffix("_"), "fill" in func.__name__
    if index.ndim != 1 or not -x.ndim <= dim < x.ndim or not (is_sharded(x) or name == "index_add"):
        return NotImplemented
    if not fills_in and source.shape != (*x.shape[: dim % x.ndim], len(index), *x.shape[dim % x.ndim + 1 :]):
        return NotImplemented
    access = _access(x, [*[None] * (dim % x.ndim), index], source)
    if access is None:
        return NotImplemented

    def write(shard: Tensor, in_place: bool) -> Any:
        return getattr(shard, name + "_" * in_place)(
            dim, access.indices[-1], access.values(source), *args, **kwargs
        )

    return _written(func, x, access.axis, write, name == "index_add")


def _labels(x: Operand, dim: int, *others: Any) -> list[Any]:
    """Those of a gather or scatter along `dim`. An index may be shorter than `x`, which is no broadcast."""
    tensors = [one for one in (x, *others) if isinstance(one, Operand)]
    if {one.ndim for one in tensors} != {x.ndim}:
        raise ValueError
    return [
        at if at != dim and len({one.shape[at] for one in tensors}) == 1 else f"!{at}" for at in range(x.ndim)
    ]


@rule("gather")
def gather(
    func: Function, /, input: Operand, dim: int, index: Operand, *, sparse_grad: bool = False
) -> Answer:
    at = input.wrap(dim)
    labels = _labels(input, at, index)
    if input.placement and input.dim == at and not (index.placement and index.dim != at):
        return _gather_along
    own = [*labels[:at], "index", *labels[at + 1 :]]
    return match({input: labels, index: own}, own)


def _gather_along(func: Function, /, input: Any, dim: int, index: Any, **options: Any) -> Any:
    """`gather` along the sharded dim: locally if each index points into its own rank's shard."""
    layout, dim = input._layout, dim % input.ndim
    axis, held = layout.axis, layout.held
    if (
        is_sharded(index, axis)
        and not axis.below_autograd
        and dispatch_modes.has_values(lazy_tensors.plain_of(index))
        and not _points_elsewhere(index, layout.owners)
    ):
        local = func(input._local, dim, _in_shard(index._local, held, dim), **options)
        redistribute.note_idle(index._layout.held, local)
        return from_local(local, axis, index._layout.placement)
    if not (held.everyone and held.in_order and axis.base is axis):
        return NotImplemented
    # Each rank gives the elements that it holds, and zeros for the others. The last has those beyond the end.
    places = redistribute.local_as(index, axis, None) - held.start
    mine = ((places >= 0) | (axis.rank == 0)) & ((places < held.count) | (axis.rank == axis.size - 1))
    found = func(input._local, dim, places.where(mine, 0), **options)
    return redistribute.total(found.masked_fill(~mine, 0), axis)


@composite("take_along_dim")
def take_along_dim(func: Function, /, input: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    if dim is None or input.ndim != indices.ndim or not input.numel():
        return NotImplemented
    ours, theirs = list(input.shape), list(indices.shape)
    ours[dim] = theirs[dim] = 1
    ours, theirs = (list(torch.broadcast_shapes(ours, theirs)) for _ in "ab")
    ours[dim], theirs[dim] = input.shape[dim], indices.shape[dim]
    return input.expand(ours).gather(dim, indices.expand(theirs) % ours[dim])


@rule("scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_")
def scatter(
    func: Function, /, input: Operand, dim: int, index: Operand, src: Any = None, *args: Any, **kwargs: Any
) -> Answer:
    at = input.wrap(dim)
    labels = _labels(input, at, index, src)
    along = [
        one for one in (input, index, src) if isinstance(one, Operand) and one.placement and one.dim == at
    ]
    if along and (input.placement is None or input in along):
        fits = src is not None and (not isinstance(src, Operand) or src.shape == index.shape)
        return _scatter_along if fits else None
    return match(dict.fromkeys((input, index, src), labels), labels, writes=input if writes(func) else None)


def _scatter_along(
    func: Function, /, input: Any, dim: int, index: Any, src: Any, *args: Any, **kwargs: Any
) -> Any:
    name, dim = func.__name__.removesuffix("_"), dim % input.ndim
    axis = min(
        (one._layout.axis for one in (input, index, src) if is_sharded(one)), key=lambda axis: axis.depth
    )
    if is_sharded(input, axis):
        index = _beside_targets(index, axis, input._layout.owners)
        if index is None or index._layout.dim != dim:
            return NotImplemented
        placement, places = index._layout.placement, _in_shard(index._local, input._layout.held, dim)
    elif name == "scatter_add":
        placement = next(
            one._layout.placement for one in (index, src) if is_sharded(one, axis) and one._layout.dim == dim
        )
        places = redistribute.local_as(index, axis, placement)
    else:
        return NotImplemented
    mine = redistribute.local_as(src, axis, placement) if isinstance(src, Tensor) else src
    redistribute.note_idle(axis.held(placement.owners), mine)
    return _written(
        func,
        input,
        axis,
        lambda shard, in_place: getattr(shard, name + "_" * in_place)(dim, places, mine, *args, **kwargs),
        True,
    )
