"""What every rank knows about a global tensor: mesh, sbp, shape, strides, dtype, and who holds what."""

import functools
import math
from collections.abc import Sequence

import torch

from onemesh._torch import dtensor
from onemesh.global_tensor.meshes import Mesh
from onemesh.global_tensor.placements import Placement
from onemesh.global_tensor.sbp import Sbp, broadcast, to_dtensor

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]
"""A block of a tensor: its start and stop in each dim."""


class Layout:
    """A `DTensorSpec` with this rank's piece worked out. It hashes by identity, so use `layout_of`.

    Attributes:
        boxes: The block that each of `placement.members` holds.
        custom_boxes: The same if the caller gave them, and None if dims are cut as by `torch.chunk`.
        first_wins: Whether the copies along a broadcast dim may differ, so that only the first counts.
        is_member: Whether the placement has this rank.
        offsets: Where this rank's piece starts in each dim.
        piece_shape: Its shape; `(0,)` outside the placement.
        piece_stride: Its strides when it is dense, with its dims in the order of the whole.
    """

    def __init__(
        self,
        mesh: Mesh,
        sbp: tuple[Sbp, ...],
        shape: Sequence[int],
        dtype: torch.dtype,
        stride: Shape,
        custom_boxes: tuple[Box, ...] | None,
        first_wins: bool,
    ) -> None:
        self.mesh, self.sbp, self.shape, self.dtype, self.stride = mesh, sbp, tuple(shape), dtype, stride
        self.custom_boxes, self.first_wins = custom_boxes, first_wins
        self.boxes = custom_boxes or _chunks(mesh.placement, sbp, self.shape)
        self.is_member = mesh.index is not None
        box = ((0, 0),) if mesh.index is None else self.boxes[mesh.index]
        self.offsets, self.piece_shape = tuple(start for start, _ in box), sizes(box)
        self.piece_stride = dense_stride(self.piece_shape, stride if self.is_member else None)
        self.numel, self.is_whole = math.prod(shape), all(entry is broadcast for entry in sbp)
        self.spec = dtensor.spec(mesh.device_mesh, map(to_dtensor, sbp), shape, stride, dtype)

    def contiguous(self, sbp: tuple[Sbp, ...], mesh: Mesh | None = None) -> "Layout":
        """A contiguous layout of this shape and dtype, as `to_global` returns."""
        return layout_of(mesh or self.mesh, sbp, self.shape, self.dtype)

    def with_sbp(self, sbp: tuple[Sbp, ...]) -> "Layout":
        """This layout with the same strides and another sbp."""
        return self if sbp == self.sbp else layout_of(self.mesh, sbp, self.shape, self.dtype, self.stride)

    def empty_piece(self) -> torch.Tensor:
        """Uninitialised memory for this rank's piece."""
        shape, stride = self.piece_shape, self.piece_stride
        return torch.empty_strided(shape, stride, dtype=self.dtype, device=self.mesh.device)

    def meta(self) -> torch.Tensor:
        """A meta tensor like the whole value."""
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")

    def conform(self, piece: torch.Tensor) -> torch.Tensor:
        """`piece` with its dims in the whole's order, so that any view of the whole is one of the piece."""
        if piece.stride() == self.piece_stride or same_strides(
            piece.shape, piece.stride(), self.piece_stride
        ):
            return piece
        return piece.new_empty_strided(self.piece_shape, self.piece_stride).copy_(piece)


@functools.lru_cache(maxsize=8192)
def layout_of(
    mesh: Mesh,
    sbp: tuple[Sbp, ...],
    shape: Sequence[int],
    dtype: torch.dtype,
    stride: Shape | None = None,
    *,
    boxes: tuple[Box, ...] | None = None,
    first_wins: bool = False,
) -> Layout:
    """The layout with these parts; contiguous unless `stride` is given."""
    if stride is None and boxes is None and not first_wins:  # so that both spellings give one object
        return layout_of(mesh, sbp, shape, dtype, dense_stride(shape))
    return Layout(mesh, sbp, shape, dtype, stride or dense_stride(shape), boxes, first_wins)


def whole_layout(mesh: Mesh, x: torch.Tensor) -> Layout:
    """The layout of a plain tensor that every member holds."""
    return layout_of(mesh, mesh.whole, x.shape, x.dtype, x.stride())


def _chunks(placement: Placement, sbp: tuple[Sbp, ...], shape: Shape) -> tuple[Box, ...]:
    """Each member's box. Dims are cut as `torch.chunk` and DTensor do: 5 rows on 4 ranks are 2, 2, 1, 0."""
    boxes = []
    for coordinate in placement.coordinates.values():
        box = [(0, size) for size in shape]
        for entry, index, count in zip(sbp, coordinate, placement.shape, strict=True):
            if entry.dim is not None:
                start, stop = box[entry.dim]
                step = -((start - stop) // count)
                box[entry.dim] = (min(start + index * step, stop), min(start + (index + 1) * step, stop))
        boxes.append(tuple(box))
    return tuple(boxes)


def sizes(box: Box) -> Shape:
    """The shape of a box."""
    return tuple(stop - start for start, stop in box)


def dense_stride(shape: Sequence[int], like: Sequence[int] | None = None) -> Shape:
    """Strides without gaps, with the dims in the order that the strides `like` have."""
    order = list(reversed(range(len(shape))))
    if like is not None:
        order.sort(key=like.__getitem__)
    stride, step = [0] * len(shape), 1
    for dim in order:
        stride[dim], step = step, step * max(shape[dim], 1)
    return tuple(stride)


def same_strides(shape: Sequence[int], stride: Shape, other: Shape) -> bool:
    """Whether two strides put each element of `shape` in the same place."""
    return 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, stride, other, strict=True))
