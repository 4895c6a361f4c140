"""Keyed draws on a GPU in one pass, where Triton is installed and its kernel has proved itself."""

import functools
import importlib.util
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from onemesh._util.callsite import warn_here
from onemesh.tensor.random import noise
from onemesh.tensor.random.noise import Device, Grid, Piece

MOST_DIMS = 6
_TILE, _WIDEST, _MOST_LISTED = 4096, 128, 1 << 18


def _encode(piece: Piece, dims: int) -> list[Any]:
    """The key, and each dim's offset, counted from the last."""
    return [piece.key, *[*[*piece.offsets, *[0] * dims][:dims][::-1], *[0] * MOST_DIMS][:MOST_DIMS]]


@dataclass(frozen=True)
class Fused:
    """A piece whose numbers the kernel makes."""

    piece: Piece

    def bits(self, shape: Sequence[int], device: Device, salt: int = 0) -> torch.Tensor:
        out = torch.empty(tuple(shape), dtype=torch.int32, device=device)
        return self._launch("bits", out, salt=salt * noise.SALT)

    def below(self, threshold: int, shape: Sequence[int], device: Device) -> torch.Tensor:
        mask = torch.empty(tuple(shape), dtype=torch.bool, device=device)
        return self._launch("below", mask, mask, threshold=threshold)

    def grid(self, grid: Grid, shape: Sequence[int], dtype: torch.dtype, device: Device) -> torch.Tensor:
        return self._launch("grid", torch.empty(tuple(shape), dtype=dtype, device=device), grid=grid)

    def dropout(self, x: torch.Tensor, p: float) -> tuple[torch.Tensor, torch.Tensor]:
        """What `native_dropout` gives, for a contiguous `x`."""
        out, mask = torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)
        scaled = Grid(0, 0, 1 / (1 - p), 0)
        return self._launch("dropout", out, mask, x, threshold=noise.threshold(1 - p), grid=scaled), mask

    def _launch(
        self,
        kind: str,
        out: torch.Tensor,
        mask: torch.Tensor | None = None,
        source: torch.Tensor | None = None,
        salt: int = 0,
        threshold: int = 0,
        grid: Grid = Grid(0, 0, 1, 0),  # noqa: B008
    ) -> torch.Tensor:
        sizes = [*out.shape[::-1], *[1] * MOST_DIMS][:MOST_DIMS]
        lines, width = math.prod(sizes[1:]), min(1 << (sizes[0] - 1).bit_length(), _WIDEST)
        height = min(_TILE // width, 1024)
        if out.numel():
            key, first, *offsets = _encode(self.piece, out.dim())
            listed, kernels = sizes[0] * (sizes[0] <= _MOST_LISTED), _kernels()
            words = torch.empty(lines + listed, dtype=torch.int64, device=out.device)
            kernels.hash_lines[-(-max(lines, listed) // _WIDEST),](
                words, key, first, *offsets, *sizes[1:], lines, listed, salt, max(out.dim(), 1), _WIDEST
            )
            kernels.fill[-(-lines // height) * -(-sizes[0] // width),](
                *(out, mask, source, words, key, first, sizes[0], lines, salt),
                *(threshold, grid.shift, grid.odd, float(grid.step), float(grid.middle)),
                *(kind, bool(listed), height, width),
            )
        return out


def fits(piece: Piece, shape: Sequence[int], device: torch.device) -> bool:
    """Whether the kernel serves a draw. It runs on the current GPU, and counts lines in 32 bits."""
    small = len(shape) <= MOST_DIMS and math.prod(shape[:-1]) < 2**31 - _TILE
    here = device.index == torch.cuda.current_device()
    return all(isinstance(at, int) for at in piece.offsets) and small and here and works(device)


@functools.cache
def _kernels() -> Any:
    from onemesh.tensor.random import triton_noise

    return triton_noise


@functools.cache
def works(device: torch.device) -> bool:
    """Whether the kernel gives the CPU's numbers on `device`. If it is there and does not, that is said."""
    if importlib.util.find_spec("triton") is None:
        return False
    try:
        piece, x = Piece(2**62 + 5, (0, 2**41 + 3, 7)), torch.ones(3, 8, 130, device=device)
        expected = piece.below(noise.threshold(0.75), x.shape, "cpu").bool()
        out, mask = Fused(piece).dropout(x, 0.25)
        right = torch.equal(mask.cpu(), expected) and torch.equal(out.cpu() > 0, expected)
        reason = "" if right else "its numbers are not the CPU's"
    except Exception as error:  # such as no C compiler, which Triton needs
        reason = f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"
    if reason:
        message = f"onemesh's Triton kernel does not work on {device} ({reason})"
        warn_here(f"{message}, so random numbers are the same, but take several kernels each", UserWarning)
    return not reason
