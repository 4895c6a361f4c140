"""How tensors are cut, and which rank wrote each cell. Tensors that are cut alike share one grid.

A model has thousands of tensors and few grids, so nothing here grows with tensors times ranks.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

Index = tuple[int, ...]
Block = tuple[Index, Index]
"""A start and a shape."""


class Grid:
    """`cuts` has the cells' lengths along each dim, and `ranks` their writers, in row-major order.

    A [5, 3] tensor with `Shard(0)` on two ranks has `cuts=[[3, 2], [3]]` and `ranks=[0, 1]`.
    """

    def __init__(self, cuts: list[list[int]], ranks: list[int]) -> None:
        self.cuts, self.ranks = cuts, ranks
        self.shape = tuple(map(sum, cuts))
        self._starts = [[0, *itertools.accumulate(lengths)][:-1] for lengths in cuts]
        if len(ranks) != math.prod(map(len, cuts)) or any(0 in lengths for lengths in cuts):
            raise ValueError("a grid's cells and ranks do not match")

    @classmethod
    def of(cls, shape: Index, writers: dict[Block, int]) -> "Grid | None":
        """The grid whose cells these blocks are, if they cover `shape` exactly once."""
        if not is_grid(shape, writers):
            return None
        along = (sorted({(at[dim], lengths[dim]) for at, lengths in writers}) for dim in range(len(shape)))
        cuts = [[length for _, length in each] for each in along]
        return cls(cuts, [writers[block] for block in sorted(writers)])

    def cell(self, number: int) -> Block:
        """The block that a cell covers."""
        start, shape = [], []
        for starts, lengths in zip(self._starts[::-1], self.cuts[::-1], strict=True):
            number, at = divmod(number, len(lengths))
            start.append(starts[at])
            shape.append(lengths[at])
        return tuple(start[::-1]), tuple(shape[::-1])

    def overlapping(self, start: Index, shape: Sequence[int]) -> list[int]:
        """The numbers of the cells that a block overlaps."""
        numbers = [0]
        for starts, at, length in zip(self._starts, start, shape, strict=True):
            span = range(bisect.bisect_right(starts, at) - 1, bisect.bisect_left(starts, at + length))
            numbers = [number * len(starts) + each for number in numbers for each in span]
        return numbers

    @functools.cached_property
    def by_rank(self) -> dict[int, list[int]]:
        """The numbers of the cells that each rank wrote."""
        found: dict[int, list[int]] = {}
        for number, rank in enumerate(self.ranks):
            found.setdefault(rank, []).append(number)
        return found


class RankBlocks(NamedTuple):
    """The blocks that one rank wrote: each distinct list of them once, and for each tensor its number."""

    lists: list[tuple[Block, ...]]
    numbers: bytes

    @classmethod
    def of(cls, blocks: Sequence[tuple[Block, ...]]) -> "RankBlocks":
        known: dict[tuple[Block, ...], int] = {}
        numbers = np.array([known.setdefault(each, len(known)) for each in blocks], np.int32)
        return cls(list(known), numbers.tobytes())


def assemble(shapes: Sequence[Index], shares: Sequence[RankBlocks]) -> Iterator[Grid | None]:
    """From all ranks' shares, each tensor's grid; None where they are no grid. Equal ones are one object."""
    columns = np.stack([np.frombuffer(each.numbers, np.int32) for each in shares], axis=1)
    known: dict[tuple[Index, bytes], Grid | None] = {}
    for shape, column in zip(shapes, columns, strict=True):
        key = shape, column.tobytes()
        if key not in known:
            # A tensor on a part of the job's mesh has copies that its placements do not show.
            numbered = reversed(list(enumerate(column.tolist())))
            writers = {block: rank for rank, number in numbered for block in shares[rank].lists[number]}
            known[key] = Grid.of(shape, writers)
        yield known[key]


def tiles(extents: Iterable[tuple[int, int]], total: int) -> bool:
    """Whether starts and lengths cover 0 to `total` exactly once."""
    end = 0
    for start, length in sorted(extents):
        if start != end or length == 0:
            return False
        end += length
    return end == total


def is_grid(shape: Index, blocks: Collection[Block]) -> bool:
    """Whether starts and shapes are the cells of a grid that covers `shape` exactly once."""
    if 0 in shape:
        return not blocks
    if any(len(start) != len(shape) or len(lengths) != len(shape) for start, lengths in blocks):
        return False
    cuts = [{(start[dim], lengths[dim]) for start, lengths in blocks} for dim in range(len(shape))]
    complete = len(blocks) == len({start for start, _ in blocks}) == math.prod(map(len, cuts))
    return complete and all(map(tiles, cuts, shape))
