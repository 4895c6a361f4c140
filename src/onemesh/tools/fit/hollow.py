"""Tensors without values: plain CPU tensors over addresses that nothing writes, and that so take no memory.

torch's `FakeTensor` is a subclass, which changes what is to be measured: optimizers give up their `foreach`
kernels, `Module.to` replaces parameters, and a real tensor cannot lose its values in place. Here a mark
on the storage says that it has none, so views, `.data` and C++ code such as DDP's behave as ever.
"""

import mmap
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from onemesh.tools.virtual_gpu.labels import storage_of

_MAPPED_FROM = 64 << 10
_FLAGS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
_empty = torch.empty  # a Run puts a slower one in its place


class Blank(NamedTuple):
    """What is said of a storage without values.

    Attributes:
        value: What a script that reads it is told; None for the stand-in.
        healthy: The value holds in any run without inf or NaN.
    """

    value: Any = None
    healthy: bool = False


UNKNOWN = Blank()


def span(shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> int:
    """The bytes of the storage that a tensor needs."""
    if 0 in shape:
        return 0
    return (1 + sum((length - 1) * step for length, step in zip(shape, stride, strict=True))) * dtype.itemsize


def make(shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, nbytes: int) -> torch.Tensor:
    """A tensor over `nbytes` that were never written. Call it beneath the modes."""
    if nbytes < _MAPPED_FROM:
        tensor = torch.empty_strided(shape, stride, dtype=dtype, device="cpu")
        return tensor.zero_() if nbytes <= 8 else tensor  # `torch.tensor([scalar])` reads past all modes
    storage = torch.frombuffer(mmap.mmap(-1, nbytes, _FLAGS), dtype=torch.uint8).untyped_storage()
    return _empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, stride)


def blank_of(tensor: torch.Tensor) -> Blank | None:
    """What is said of a tensor without values; None if it has them."""
    return getattr(storage_of(tensor), "_onemesh_blank", None)


def forget(tensor: torch.Tensor, blank: Blank | None = UNKNOWN) -> torch.Tensor:
    """From now on, the tensor and its views have no values. With None, they have them again."""
    if (storage := storage_of(tensor)) is not None:
        storage._onemesh_blank = blank
    return tensor


def is_whole(dtype: torch.dtype) -> bool:
    """Whether a dtype holds whole numbers or truth values."""
    return not (dtype.is_floating_point or dtype.is_complex)
