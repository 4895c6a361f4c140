"""How far a tensor is from the reference's, and how much of that is rounding."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from onemesh.tensor.sharded import unwrap

_MARGIN = 8


class Piece(NamedTuple):
    """A tensor, and the rows of the global batch that it was computed from: 0 if those are all."""

    values: torch.Tensor
    start: int = 0
    rows: int = 0


def is_beyond_rounding(error: float, limit: float, noise: float) -> bool:
    """`limit` is rounding in any model, and `noise` is what nudged weights do to this value in this one."""
    return error > max(limit, _MARGIN * noise)


def distance(mine: torch.Tensor, theirs: torch.Tensor, scale: float | None = None) -> float:
    """The norm of the difference over `scale` (default: the norm of `theirs`). Equal NaNs count as equal."""
    if mine.shape != theirs.shape:
        return math.inf
    mine, theirs = _real(mine), _real(theirs)
    if not torch.equal(finite := mine.isfinite(), theirs.isfinite()):
        return math.inf
    gap = torch.where(finite, mine - theirs, 0).norm().item()
    scale = norm(theirs) if scale is None else scale
    return gap / scale if scale else math.inf if gap else 0.0


def norm(tensor: torch.Tensor) -> float:
    """The norm of the values that are neither infinite nor a mask's stand-in for that."""
    values = _real(tensor)
    return float(torch.where(values.abs() < 1e30, values, 0).norm())


def gradient_scale(gradient: torch.Tensor, total: float) -> float:
    """The scale for a gradient's distance, from the norm of all of them.

    One that is zero in theory, as that of a bias before a norm, is all rounding.
    """
    return max(norm(gradient), total / 100)


def dot(one: torch.Tensor, other: torch.Tensor) -> float:
    """The sum of the products of two tensors' values."""
    return float((_real(one) * _real(other)).nan_to_num(0, 0, 0).sum())


def factor(mine: torch.Tensor, theirs: torch.Tensor) -> float | None:
    """The plain factor by which `mine` differs from `theirs`, if there is one."""
    if mine.shape != theirs.shape or not (square := norm(theirs) ** 2):
        return None
    found = dot(mine, theirs) / square
    is_plain = found and abs(found - 1) > 1e-3 and distance(_real(mine), _real(theirs) * found) < 1e-3
    return found if is_plain else None


def nudged(values: torch.Tensor, eps: float, direction: int) -> torch.Tensor:
    """`values` with their last bits changed, for arithmetic whose precision is `eps`, or float32's."""
    if not direction:
        return values
    eps = max(eps, torch.finfo(torch.float32).eps)
    signs = torch.randint(2, values.shape, generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
    return values + values * signs * (direction * min(16 * eps, max(eps, 2e-6)))


def _real(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().cpu()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


def match(mine: Piece, theirs: list[Piece], columns: int | None) -> float | None:
    """The distance from one rank's values, of which only so many `columns` may have been kept.

    Of a sharded tensor this rank compares its shard, so a check adds no collective. The result is
    None if `mine` comes of some rows, and no dim can be read as those.
    """
    values, layouts = unwrap(mine.values)
    shape, places = list(map(int, mine.values.shape)), []
    if columns is not None and shape:
        shape[-1] = columns = min(shape[-1], columns)
    for layout in (layout for layout in layouts if layout.axis is not None):
        indices = torch.from_numpy(layout.held.indices)
        if columns is not None and layout.dim == len(shape) - 1:
            columns = len(indices := indices[indices < columns])
        places.append((layout.dim, indices))
    values = values.detach()[..., :columns] if shape else values
    errors = []
    for expected in _candidates(shape, mine, theirs):
        for dim, indices in places:
            expected = expected.index_select(dim, indices)
        errors.append(distance(values, expected))
    return min(errors, default=None if mine.rows or not theirs else math.inf)


def _candidates(shape: list[int], mine: Piece, theirs: list[Piece]) -> Iterator[torch.Tensor]:
    """What one rank has, of that shape, for the rows of `mine`."""
    yield from (piece.values for piece in theirs if list(piece.values.shape) == shape)
    theirs = [piece for piece in theirs if piece.rows and piece.values.dim() == len(shape)]
    for dim in range(len(shape)) if mine.rows else ():
        each, rest = divmod(shape[dim], mine.rows)
        stretches = [
            piece.values.narrow(dim, (start - piece.start) * each, (stop - start) * each)
            for piece in theirs
            if list(piece.values.shape) == [*shape[:dim], piece.rows * each, *shape[dim + 1 :]]
            and (start := max(mine.start, piece.start))
            < (stop := min(mine.start + mine.rows, piece.start + piece.rows))
        ]
        if stretches and not rest and sum(stretch.shape[dim] for stretch in stretches) == shape[dim]:
            yield torch.cat(stretches, dim)
