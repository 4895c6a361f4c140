"""Fake tensors, which have a shape but no values, and what a script is told when it reads one.

They are plain CPU tensors over addresses that nothing writes, and that so take no memory. torch's
`FakeTensor` is a subclass, which changes what is to be measured: optimizers give up their `foreach` kernels,
`Module.to` replaces parameters, and a real tensor cannot become fake in place. Here a mark on the storage
says that it is fake, so views, `.data` and C++ code such as DDP's behave as ever.
"""

import math
import mmap
from typing import Any, NamedTuple

import numpy as np
import torch

from onemesh._torch.patches import Patches
from onemesh._util import pytree
from onemesh.tools.fit import call_sites
from onemesh.tools.virtual_gpu.labels import no_torch_function, storage_of, tensors_in

# The bytes up to which a tensor can have values, for floats and for whole numbers.
LARGEST = (64 << 20, 256 << 20)
_MAPPED_FROM, _MOST_LISTED = 64 << 10, 1 << 24
_FLAGS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
# Their result has the stand-in of their operand.
_KEEPERS = frozenset("_to_copy clone copy_ any all sum max min amax amin cat stack count_nonzero".split())  # noqa: SIM905
_empty = torch.empty  # a Run puts a slower one in its place


class Fake(NamedTuple):
    """The mark of a fake storage.

    Attributes:
        value: What a script that reads it is told; None for the run's stand-in.
        certain: The value holds in any run without inf or NaN, as that of `loss.isnan()` does.
    """

    value: Any = None
    certain: bool = False


UNKNOWN = Fake()
FakeOperands = list[tuple[torch.Tensor, Fake]]


class TensorMeta(NamedTuple):
    """A dense tensor that is yet to be made, and the bytes of the storage that it needs."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorMeta":
        shape, stride = tuple(tensor.shape), tensor.stride()
        last = sum((length - 1) * step for length, step in zip(shape, stride, strict=True))
        return cls(shape, stride, tensor.dtype, 0 if 0 in shape else (last + 1) * tensor.itemsize)

    @classmethod
    def contiguous(cls, shape: Any, dtype: torch.dtype) -> "TensorMeta":
        return cls.of(_empty(shape, dtype=dtype, device="meta"))

    def make(self, fake: Fake = UNKNOWN) -> torch.Tensor:
        """A fake tensor like this. Call it beneath the modes."""
        shape, stride, dtype, nbytes = self
        if nbytes < _MAPPED_FROM:
            tensor = torch.empty_strided(shape, stride, dtype=dtype, device="cpu")
            if nbytes <= 8:
                tensor.zero_()  # `torch.tensor([scalar])` reads it past all modes
        else:
            storage = torch.frombuffer(mmap.mmap(-1, nbytes, _FLAGS), dtype=torch.uint8).untyped_storage()
            tensor = _empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, stride)
        return set_fake(tensor, fake)


def fake_of(tensor: torch.Tensor) -> Fake | None:
    """The mark of a fake tensor; None for one with values."""
    return getattr(storage_of(tensor), "_onemesh_fake", None)


def set_fake(tensor: torch.Tensor, fake: Fake | None = UNKNOWN) -> torch.Tensor:
    """From now on, the tensor and its views are fake. With None, they have values again."""
    if (storage := storage_of(tensor)) is not None:
        storage._onemesh_fake = fake
    return tensor


def is_whole(dtype: torch.dtype) -> bool:
    """Whether a dtype holds whole numbers or truth values."""
    return not (dtype.is_floating_point or dtype.is_complex)


class StandIns:
    """The values that a script reads from fake tensors.

    Attributes:
        number: The answer where a number is read. A second run with another shows if it mattered.
        branches: The lines that have read a truth value, each with the answer.
        numbers: The lines that have read a number.
    """

    def __init__(self, number: int) -> None:
        self.number = number
        self.branches: dict[str, bool] = {}
        self.numbers: dict[str, None] = {}

    def read(self, dtype: torch.dtype, fake: Fake) -> Any:
        """The value of each element of a fake tensor. Notes the line that reads it."""
        value = self._value(dtype, fake)
        if not fake.certain and not call_sites.called_by_onemesh():
            where = str(call_sites.here())
            if dtype == torch.bool:
                self.branches.setdefault(where, value)
            else:
                self.numbers[where] = None
        return value

    def derive(
        self, operator: Any, name: str, args: Any, kwargs: Any, fakes: FakeOperands, dtype: torch.dtype
    ) -> Fake:
        """The mark of a result. A comparison is made on the stand-ins, so `loss > 100` is False."""
        if name in _KEEPERS and fakes and (last := fakes[-1][1]).value is not None:
            if last.certain or dtype == torch.bool:
                return last
        elif dtype == torch.bool and torch.Tag.pointwise in operator.tags and "out" not in kwargs and fakes:
            certain = all(fake.certain for _, fake in fakes) or _asks_if_finite(name, args)
            return Fake(bool(operator(*pytree.map_tensors(self._scalar, args), **kwargs)), certain)
        return UNKNOWN

    def _value(self, dtype: torch.dtype, fake: Fake) -> Any:
        if dtype == torch.bool:
            return bool(fake.value)
        value = self.number if fake.value is None else fake.value
        return int(value) if is_whole(dtype) else float(value)

    def _scalar(self, tensor: torch.Tensor) -> torch.Tensor:
        fake = fake_of(tensor)
        if fake is None and tensor.numel():
            return tensor.as_strided((), ()).clone()
        return torch.full((), self._value(tensor.dtype, fake or UNKNOWN), dtype=tensor.dtype, device="cpu")

    def install(self, patches: Patches) -> None:
        """These read a tensor's memory without an operator, and so pass no dispatch mode."""

        def tolist(original: Any, tensor: torch.Tensor) -> Any:
            with no_torch_function():
                if (fake := fake_of(tensor)) is None:
                    return original(tensor)
                return np.full(tensor.shape, self.read(tensor.dtype, fake)).tolist()

        def numpy(original: Any, tensor: torch.Tensor, **options: Any) -> Any:
            array = original(tensor, **options)
            with no_torch_function():
                if (fake := fake_of(tensor)) is None:
                    return array
                value = array.dtype.type(self.read(tensor.dtype, fake))
            if array.size < _MOST_LISTED:
                return np.full_like(array, value)
            return np.broadcast_to(value, array.shape)

        def text(original: Any, tensor: torch.Tensor, indent: int) -> Any:
            with no_torch_function(), torch.utils._python_dispatch._disable_current_modes():
                return "..." if fake_of(tensor) else original(tensor, indent)

        patches.wrap(torch.Tensor, "tolist", tolist)
        patches.wrap(torch.Tensor, "numpy", numpy)
        patches.wrap(torch._tensor_str, "_tensor_str", text)


def _asks_if_finite(name: str, args: Any) -> bool:
    """`isnan` and `isinf`, and the comparisons that `isfinite` is made of."""
    if name in ("isnan", "isinf", "isposinf", "isneginf"):
        return True
    if name not in ("eq", "ne"):
        return False
    return args[0] is args[1] if len(tensors_in(args)) == 2 else not math.isfinite(abs(args[1]))
