"""The shuffled order of a data set of any size."""

import math
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
import torch

from onemesh._util.seeds import key
from onemesh.tensor.random.noise import scramble

# Up to here the order is `torch.randperm`'s, which takes 4 bytes a row.
MOST_HELD = 10_000_000
_BLOCK, _ROUNDS = 4096, 8

Words = npt.NDArray[np.uint64]


def shuffled(length: int, seed: int, start: int, held: bool) -> Iterator[int]:
    """A permutation of `range(length)`, from place `start` on. Unless it is `held`, it takes no memory."""
    if held:
        dtype = torch.int32 if length <= MOST_HELD else torch.int64
        generator = torch.Generator().manual_seed(seed)
        order = torch.randperm(length, generator=generator, dtype=dtype, device="cpu")
    for begin in range(start, length, _BLOCK):
        end = min(begin + _BLOCK, length)
        block = order[begin:end] if held else permute(np.arange(begin, end, dtype=np.uint64), length, seed)
        yield from block.tolist()


def permute(places: Words, length: int, seed: int) -> Words:
    """What a keyed bijection of `range(length)` makes of `places`.

    It is a Feistel network on the smallest square that holds them. What lands beyond `length` goes
    through it again, which keeps it a bijection.
    """
    side = np.uint64(math.isqrt(length - 1) + 1)
    keys = [np.uint64(key(seed, "round", number)) for number in range(_ROUNDS)]
    result, open_ = places.copy(), np.arange(len(places))
    while len(open_):
        left, right = np.divmod(result[open_], side)
        for one in keys:
            left, right = right, (left + scramble(right + one) % side) % side
        result[open_] = left * side + right
        open_ = open_[result[open_] >= length]
    return result
