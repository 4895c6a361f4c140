"""Functions whose results depend on values for their sizes or their order. Each rank keeps its own elements.

The ranks tell each other only how many they have, so the results are sharded unevenly.
"""

import math
from typing import Any

import numpy as np
import torch

from onemesh._torch import compiler
from onemesh.tensor import collectives, lazy_tensors, redistribute
from onemesh.tensor.owners import Kind, Numbers, Owners, Placement
from onemesh.tensor.plans import Operand, along, same
from onemesh.tensor.rules.pointwise import each
from onemesh.tensor.rules.table import Answer, Function, composite, rule, writes
from onemesh.tensor.sharded import from_local, is_sharded

Tensor = torch.Tensor

_MOST_KEYS = 1 << 12


def _counted(
    layout: Any, groups: Tensor, count: int, places: Tensor, weights: Tensor | None = None
) -> Numbers:
    """For each of `count` groups and of this rank's runs: how many `places` in the shard lie in both."""
    runs, total = len(layout.held.runs), len(places) if weights is None else int(weights.sum())
    if count * runs <= 1:
        return np.full((count, runs), total)
    run = collectives.index(np.repeat(np.arange(runs), layout.held.lengths), places)[places]
    ones = torch.ones_like(run) if weights is None else weights.long()
    ends = np.minimum(
        run.new_zeros(count * runs).scatter_add_(0, groups * runs + run, ones).cumsum(0).tolist(), total
    )
    return np.diff(ends[:-1], prepend=0, append=total).reshape(count, runs)


def _owners(layout: Any, tables: list[Numbers], starts: list[int] | None = None) -> Owners:
    """The map of a dim that holds, group by group, what each run has. Rank r's begin at `starts[r]`."""
    starts = starts or [0] * len(tables)
    groups = max(start + len(table) for start, table in zip(starts, tables, strict=True))
    counts = np.zeros((groups, len(layout.owners.holders)), np.int64)
    for rank, (start, table) in enumerate(zip(starts, tables, strict=True)):
        runs = np.flatnonzero(layout.held.ranks == rank)
        counts[start : start + len(table), runs] = np.resize(table, (len(table), len(runs)))
    kind = Kind.JOINED if layout.owners.kind is Kind.JOINED else Kind.PICKED
    return Owners.of(counts.ravel(), np.tile(layout.owners.holders, groups), kind)


def _global(layout: Any, places: Tensor) -> Tensor:
    """The indices of the whole that lie at some places of the shard."""
    held = layout.held
    return places + held.start if held.start is not None else collectives.index(held.indices, places)[places]


@composite("nonzero argwhere")
def nonzero(func: Function, /, input: Any, *, as_tuple: bool = False) -> Any:
    """Each rank finds its own, and adds its offset. The result is sharded as the counts fall."""
    layout = input._layout
    found = list(redistribute.whole(input._local).nonzero().unbind(1))
    groups = torch.zeros_like(found[0])
    for size, column in zip(layout.shape[: layout.dim], found, strict=False):
        groups = groups * size + column
    table = _counted(layout, groups, math.prod(layout.shape[: layout.dim]), found[layout.dim])
    placement = Placement(0, _owners(layout, collectives.exchange(layout.axis, table)))
    found[layout.dim] = _global(layout, found[layout.dim])
    if not as_tuple:
        return from_local(torch.stack(found, 1), layout.axis, placement)
    columns = tuple(from_local(column, layout.axis, placement) for column in found)
    lazy_tensors.mark_indices(columns[layout.dim], layout.owners)
    return columns


@rule("where")
def where(func: Function, /, *args: Any, **kwargs: Any) -> Answer:
    if len(args) + len(kwargs) == 1:
        return lambda _, /, condition: condition.nonzero(as_tuple=True)
    return each(func, *args, **kwargs)


@composite("masked_select")
def masked_select(func: Function, /, input: Tensor, mask: Tensor) -> Any:
    x, mask = torch.broadcast_tensors(input, mask)
    return x[mask] if mask.dtype == torch.bool else NotImplemented


@composite("masked_scatter masked_scatter_")
def masked_scatter(func: Function, x: Any, /, mask: Tensor, source: Tensor) -> Any:
    """As image patches go between text tokens. A mask that is alike along the last dim picks vectors."""
    if not is_sharded(x) or mask.dtype != torch.bool or source.dtype != x.dtype:
        return NotImplemented
    if torch.broadcast_shapes(x.shape, mask.shape) != x.shape:
        return NotImplemented
    layout = x._layout
    mask = redistribute.shard(mask.expand(x.shape), layout.axis, layout.placement)
    width = int(x.shape[-1]) if layout.dim < x.ndim - 1 else 1
    if width > 1 and redistribute.anywhere((mask._local != mask._local[..., :1]).any(), layout.axis):  # type: ignore[attr-defined]
        width = 1
    picked: Any = (mask[..., 0] if width > 1 else mask).nonzero(as_tuple=True)[0]
    count = int(picked.shape[0])
    if not count or source.numel() < count * width or source.numel() % width:
        return NotImplemented
    mine = redistribute.local_as(source.reshape(-1, width)[:count], layout.axis, picked._layout.placement)
    result = func(x._local, mask._local, mine)  # type: ignore[attr-defined]
    redistribute.note_idle(picked._layout.held, result)
    return x if writes(func) else from_local(result, layout.axis, layout.placement)


@rule("repeat_interleave")
def repeat_interleave(
    func: Function, /, input: Operand, repeats: Any = None, dim: int | None = None, **size: Any
) -> Answer:
    if repeats is None:
        return None
    if dim is None:
        return lambda _, /, input, repeats, dim=None, **size: input.flatten().repeat_interleave(repeats, 0)
    if isinstance(repeats, Operand) and repeats.numel == 1:
        return lambda _, /, input, repeats, dim, **size: input.repeat_interleave(int(repeats), dim)
    if input.placement and input.wrap(dim) != input.dim:
        return same(input)
    if isinstance(repeats, Operand):
        return _repeated if repeats.shape == (input.shape[dim],) else None
    placement = Placement(input.dim, input.owners.merged(1, repeats))
    return (
        same(input, lambda shard, *_, **__: shard.repeat_interleave(repeats, dim), placement)
        if repeats > 0
        else None
    )


def _repeated(func: Function, /, input: Any, repeats: Any, dim: int, **size: Any) -> Tensor:
    layout = (input if is_sharded(input) else repeats)._layout
    dim %= input.ndim
    times = redistribute.whole(redistribute.local_as(repeats, layout.axis, Placement(0, layout.owners)))
    mine = redistribute.local_as(input, layout.axis, Placement(dim, layout.owners))
    places = torch.arange(len(times), device=times.device)
    table = _counted(layout, torch.zeros_like(places), 1, places, times)
    owners = _owners(layout, collectives.exchange(layout.axis, table))
    result = mine.index_select(
        dim, places.repeat_interleave(times, output_size=int(table.sum())).to(mine.device)
    )
    redistribute.note_idle(layout.axis.held(owners), result)
    return from_local(result, layout.axis, Placement(dim, owners))


@rule("sort argsort")
def sort(
    func: Function, /, input: Operand, dim: int = -1, descending: bool = False, *, stable: Any = None
) -> Answer:
    keys = input.ndim == 1 and input.wrap(dim) == 0 and not descending and input.owners.kind is not Kind.ITEM
    return _by_key if keys and input.numel else along(input, [dim])


def _by_key(func: Function, /, input: Any, *args: Any, **kwargs: Any) -> Any:
    """A sort of small integers, such as each token's expert, which leaves every element with its owner."""
    layout = input._layout
    if input.is_floating_point() or input.dtype == torch.bool or compiler.is_tracing():
        return NotImplemented
    keys = redistribute.whole(input._local)
    values, order = keys.sort(stable=True)
    ends: Any = values[[0, -1]].tolist() if len(keys) else (None, None)
    least, most = ends
    table: Numbers | None = np.zeros((0, 0), np.int64)
    if len(keys):
        table = (
            _counted(layout, values.long() - least, most - least + 1, order)
            if most - least < _MOST_KEYS
            else None
        )
    starts, tables = zip(*collectives.exchange(layout.axis, (least, table)), strict=True)
    known = [start for start in starts if start is not None]
    if any(table is None for table in tables) or max(known) - min(known) > _MOST_KEYS:
        return NotImplemented
    placement = Placement(
        0, _owners(layout, list(tables), [0 if at is None else at - min(known) for at in starts])
    )
    indices = from_local(_global(layout, order), layout.axis, placement)
    lazy_tensors.mark_indices(indices, layout.owners)
    if func.__name__ == "argsort":
        return indices
    return torch.return_types.sort((from_local(values, layout.axis, placement), indices))
