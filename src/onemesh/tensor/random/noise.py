"""Random numbers that depend on a key and on each element's global coordinates, and on nothing else.

Any piece of a tensor can thus be drawn alone, at the cost of that piece. Each index of each dim is hashed
once, into two 32-bit words. An element adds up the words of its coordinates, and mixes the two sums.
Dims are numbered from the last, and index 0 adds nothing, so leading dims of size 1 change no number.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from onemesh._util.seeds import key

__all__ = ["Piece", "Source", "integers", "key", "normal", "uniform"]

Device = torch.device | str
Numbers = NDArray[np.int64]

GOLDEN, STRIDE = 0x9E3779B97F4A7C15, 0xD1B54A32D192ED03
MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
# The streams of hashes: 0 is the last dim's, 1 that of the one before, and so on.
BASE, SALT = 129, 256
_MASK = (1 << 64) - 1


class Grid(NamedTuple):
    """The numbers `((bits >> shift) | odd) * step + middle`, which take no rounding."""

    shift: int
    odd: int
    step: float
    middle: float

    def points(self, bits: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        bits = bits.bitwise_right_shift_(self.shift)
        points = (bits.bitwise_or_(1) if self.odd else bits).to(dtype).mul_(self.step)
        return points.add_(self.middle) if self.middle else points


class Source(Protocol):
    """Where the bits of one draw come from."""

    def bits(self, shape: Sequence[int], device: Device, salt: int = 0) -> torch.Tensor:
        """An int32 per element. The high bits are the good ones. Each `salt` gives others."""

    def below(self, threshold: int, shape: Sequence[int], device: Device) -> torch.Tensor:
        """Whether each element's `bits` are less than `threshold`, as ones and zeros of any dtype."""

    def grid(self, grid: "Grid", shape: Sequence[int], dtype: torch.dtype, device: Device) -> torch.Tensor:
        """Each element's `bits` as a point of `grid`."""


@dataclass(frozen=True)
class Piece:
    """The key of one draw, and where a piece lies in it: for each dim its first index, or all its indices."""

    key: int
    offsets: Sequence[int | Numbers] = ()

    @classmethod
    def of(cls, key: int, offsets: Sequence[int | Numbers]) -> "Piece":
        """With indices that follow each other given as their first."""
        return cls(
            key, [at if isinstance(at, int) or (np.diff(at) != 1).any() else int(at[0]) for at in offsets]
        )

    def bits(self, shape: Sequence[int], device: Device, salt: int = 0) -> torch.Tensor:
        sizes = list(shape) or [1]
        words = torch.from_numpy(self._words(sizes, salt)).to(device, non_blocking=True)
        total, *dims = words.split([1, *sizes], 1)
        total = total.squeeze(1)
        for count, dim in enumerate(dims[:-1]):
            total = total.unsqueeze(-1) + dim.view(2, *[1] * count, dim.shape[1])
        low, high = (total[lane].unsqueeze(-1) + dims[-1][lane] for lane in (0, 1))
        mixed: torch.Tensor = low.mul_(high).bitwise_xor_(high).mul_(high)
        return mixed.view(tuple(shape))

    def below(self, threshold: int, shape: Sequence[int], device: Device) -> torch.Tensor:
        return self.bits(shape, device).lt_(threshold)

    def grid(self, grid: Grid, shape: Sequence[int], dtype: torch.dtype, device: Device) -> torch.Tensor:
        return grid.points(self.bits(shape, device), dtype)

    def _words(self, shape: list[int], salt: int) -> NDArray[np.int32]:
        """Two rows: the words that all elements have, and then those of every index of every dim."""
        starts = [*self.offsets, *[0] * len(shape)]
        indices = [
            np.arange(at, at + n) if isinstance(at, int) else at for at, n in zip(starts, shape, strict=False)
        ]
        streams = [stream + salt * SALT for stream in (BASE, *reversed(range(len(shape))))]
        words = np.concatenate(_hashes(self.key, streams, [np.ones(1, np.int64), *indices]))
        words[0, 1] |= 1  # the others are even, so every element's sum is odd, and multiplying loses nothing
        return np.ascontiguousarray(words.T)


def scramble(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The last step of SplitMix64."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(MULTIPLIERS[0])
    x = (x ^ (x >> np.uint64(27))) * np.uint64(MULTIPLIERS[1])
    return x ^ (x >> np.uint64(31))


def _hashes(seed: int, streams: list[int], indices: list[Numbers]) -> list[NDArray[np.int32]]:
    """SplitMix64 of each index in its stream, as pairs of words. Index 0 gives 0."""
    lengths, index = [len(each) for each in indices], np.concatenate(indices).astype(np.uint64)
    starts = np.array([(seed + stream * STRIDE) & _MASK for stream in streams], np.uint64)
    x = scramble(np.repeat(starts, lengths) + index * np.uint64(GOLDEN))
    x = (x & np.uint64(_MASK ^ 1 << 32)) * (index != 0)
    words, at = x.view(np.int32).reshape(-1, 2), 0
    return [words[at : (at := at + length)] for length in lengths]


def _wide_bits(source: Source, shape: Sequence[int], device: Device) -> torch.Tensor:
    """53 bits per element, as a signed int64 that starts with those of `bits`."""
    high, low = source.bits(shape, device), source.bits(shape, device, 1)
    return (high.long() << 21).bitwise_or_((low >> 11).bitwise_and_((1 << 21) - 1))


def uniform(source: Source, shape: Sequence[int], dtype: torch.dtype, device: Device) -> torch.Tensor:
    """Uniform numbers in [0, 1)."""
    if dtype == torch.float64:
        return _wide_bits(source, shape, device).double().mul_(2.0**-53).add_(0.5)
    digits = 1 - round(math.log2(torch.finfo(dtype).eps))
    return source.grid(Grid(32 - digits, 0, 2.0**-digits, 0.5), shape, dtype, device)


def normal(source: Source, shape: Sequence[int], dtype: torch.dtype, device: Device) -> torch.Tensor:
    """Standard normal numbers, by the inverse of their distribution function."""
    if dtype == torch.float64:
        inside = _wide_bits(source, shape, device).bitwise_or_(1).double().mul_(2.0**-52)
    else:
        inside = source.grid(Grid(7, 1, 2.0**-24, 0), shape, torch.float32, device)
    return inside.erfinv_().mul_(math.sqrt(2)).to(dtype)


def threshold(p: float) -> int:
    """What `bits` are below with probability `p`."""
    return min(round(p * 2**32), 2**32 - 1) - 2**31


def integers(source: Source, low: int, high: int, shape: Sequence[int], device: Device) -> torch.Tensor:
    """int64 numbers in [low, high)."""
    words = _wide_bits(source, shape, device).add_(1 << 52)
    if high - low <= 1 << 32:
        return words.remainder_(high - low).add_(low)
    words = (words << 11).bitwise_xor_(source.bits(shape, device, 2).long() >> 21)
    if high - low < 1 << 63:
        return words.remainder_(high - low).add_(low)
    return words if low < 0 else words.bitwise_and_((1 << 63) - 1)
