"""Who must send which block of a tensor to whom, to turn one layout into another. It calls no rank."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from onemesh.global_tensor.layouts import Box, Layout, Shape
from onemesh.global_tensor.placements import Placement
from onemesh.global_tensor.sbp import Sbp, broadcast, partial_sum

Index = tuple[slice, ...]


class Block(NamedTuple):
    """A block that `sender` has at `source` in its piece, and that is put or added at `target` in ours."""

    sender: int
    source: Index
    target: Index
    add: bool


class Route(NamedTuple):
    """This rank's work in a conversion.

    Attributes:
        sends: Each receiver, with its block of our piece.
        blocks: What our new piece is made of, in order.
        ranks: All ranks of both placements; none if this rank is in neither, or if nobody sends anything.
    """

    sends: list[tuple[int, Index]]
    blocks: list[Block]
    ranks: tuple[int, ...]


@functools.lru_cache(maxsize=4096)
def route(source: Layout, target: Layout) -> Route:
    """What this rank sends and receives, between any two placements and for pieces of any size.

    Every rank adds up partial sums in one order, so copies are equal bit for bit. No rank is sent what
    it already has.
    """
    rank, origin, coordinates = source.mesh.job.rank, source.mesh.placement, target.mesh.placement.coordinates
    sends, blocks, remote = [], [], False
    for term, box, holders in _distinct_pieces(source):
        # Along the target's partial dims, just one rank may count this piece: if possible, one that has it.
        home = next((coordinates[each] for each in holders if each in coordinates), (0,) * len(target.sbp))
        counted, add = _along(home, target.sbp, partial_sum), any(term) or partial_sum in target.sbp
        for turn, (receiver, wanted) in enumerate(zip(coordinates, target.boxes, strict=True)):
            common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(box, wanted, strict=True))
            if _along(coordinates[receiver], target.sbp, partial_sum) != counted or any(
                start >= stop for start, stop in common
            ):
                continue
            sender = _nearest(holders, receiver, origin, turn)
            remote |= sender != receiver
            if receiver == rank:
                blocks.append(Block(sender, _within(common, box), _within(common, wanted), add))
            elif sender == rank:
                sends.append((receiver, _within(common, box)))
    if (
        len(blocks) == 2
        and blocks[0].sender == rank
        and blocks[1].add
        and blocks[0].target == blocks[1].target
    ):
        # Two terms commute exactly, and the first needs no buffer to arrive in.
        blocks = [blocks[1]._replace(add=blocks[0].add), blocks[0]._replace(add=True)]
    ranks = tuple({*origin.members, *coordinates})
    return Route(sends, blocks, ranks if remote and rank in ranks else ())


def _distinct_pieces(layout: Layout) -> list[tuple[Shape, Box, list[int]]]:
    """Each piece but for its copies: its term of the partial sum, its box, and the ranks that have it."""
    pieces: dict[Shape, tuple[Shape, Box, list[int]]] = {}
    for (rank, coordinate), box in zip(layout.mesh.placement.coordinates.items(), layout.boxes, strict=True):
        if not (layout.first_wins and any(_along(coordinate, layout.sbp, broadcast))):
            name = tuple(i for i, entry in zip(coordinate, layout.sbp, strict=True) if entry is not broadcast)
            pieces.setdefault(name, (_along(coordinate, layout.sbp, partial_sum), box, []))[2].append(rank)
    return sorted(pieces.values())


def _along(coordinate: Shape, sbp: Sequence[Sbp], kind: Sbp) -> Shape:
    return tuple(index for index, entry in zip(coordinate, sbp, strict=True) if entry is kind)


def _nearest(holders: list[int], receiver: int, grid: Placement, turn: int) -> int:
    """The holder that sends to `receiver`: itself, else one in its row or column, else each in turn."""
    if len(holders) == 1 or receiver not in grid.coordinates:
        return holders[turn % len(holders)]
    return min(holders, key=lambda holder: math.dist(grid.coordinates[holder], grid.coordinates[receiver]))


def _within(box: Box, outer: Box) -> Index:
    return tuple(slice(a - origin, b - origin) for (a, b), (origin, _) in zip(box, outer, strict=True))
