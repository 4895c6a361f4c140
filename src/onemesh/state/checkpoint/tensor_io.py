"""Move blocks of tensors between memory and safetensors files.

The safetensors library writes a file from tensors that are all in host memory at once, and only on a disk.
Here ranks stream from their devices to any store, and read straight into the live tensors.
"""

import cmath
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
import xxhash

from onemesh._torch import local_parts
from onemesh._torch.host_memory import is_dense, memory_of
from onemesh.job.monitor import progress
from onemesh.state.checkpoint.pieces import Index, Piece, Stored
from onemesh.state.checkpoint.values import dtype_name
from onemesh.state.storage.place import Place, Reading, Wanted
from onemesh.tensor.sharded import Sharded

# The most host memory that a copy to or from a device takes, unless one row is larger.
_SLAB = 32 << 20
SMALL = 64 << 10
# Under this length, a system call for each run costs more than to read the bytes between the runs.
_SHORT_RUN = 512
# Hashed while it is still in the processor's cache from the write.
_CHUNK = 1 << 20
_SUMMED = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128)

CODES = {
    "bool": "BOOL",
    "uint8": "U8",
    "uint16": "U16",
    "uint32": "U32",
    "uint64": "U64",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
}


def header(
    tensors: Mapping[str, tuple[torch.dtype, Sequence[int]]], metadata: dict[str, str]
) -> tuple[bytes, dict[str, int], int]:
    """A safetensors header, the offset in the file of each tensor (in file order), and the file's size."""
    table: dict[str, object] = {"__metadata__": metadata}
    starts, end = {}, 0
    # Widest first, so that each tensor is aligned although the format allows no gaps.
    for name, (dtype, shape) in sorted(tensors.items(), key=lambda item: -item[1][0].itemsize):
        starts[name], end = end, end + math.prod(shape) * dtype.itemsize
        code = CODES.get(dtype_name(dtype))
        shown = list(shape) if code else [*shape, dtype.itemsize]
        table[name] = {"dtype": code or "U8", "shape": shown, "data_offsets": [starts[name], end]}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    data = len(text).to_bytes(8, "little") + text
    return data, {name: len(data) + start for name, start in starts.items()}, len(data) + end


def slabs(shape: Index, dtype: torch.dtype) -> Iterator[tuple[Index, Index]]:
    """The starts and shapes of consecutive runs of rows that cover a tensor."""
    if not shape:
        yield (), ()
        return
    rows = max(1, _SLAB // (math.prod(shape[1:]) * dtype.itemsize))
    for first in range(0, shape[0], rows):
        yield (first, *[0] * (len(shape) - 1)), (min(rows, shape[0] - first), *shape[1:])


def host_slabs(view: torch.Tensor) -> Iterator[torch.Tensor]:
    """`view` as consecutive runs of rows, each dense in host memory."""
    if is_dense(view):
        yield view
        return
    for slab in view.split(max(1, _SLAB * len(view) // view.nbytes)) if view.ndim else (view,):
        yield slab.resolve_conj().resolve_neg().contiguous().cpu()


def chunks(view: torch.Tensor) -> Iterator[tuple[torch.Tensor, memoryview]]:
    """`view` in row-major order as short runs in host memory, each with its bytes."""
    for slab in host_slabs(view):
        for each in slab.view(-1).split(_CHUNK // slab.element_size()) if slab.nbytes > _CHUNK else (slab,):
            progress.made()
            yield each, memory_of(each)


def is_finite(chunk: torch.Tensor) -> bool:
    """Whether a host tensor has no NaN or infinity. A sum is many times faster to find, but may overflow."""
    if chunk.dtype not in _SUMMED:
        return True
    return cmath.isfinite(chunk.sum().item()) or bool(chunk.isfinite().all())


def runs(whole: Sequence[int], start: Sequence[int], shape: Sequence[int]) -> tuple[list[int], int]:
    """Where a block's unbroken runs of elements begin in a row-major array of shape `whole`; their length."""
    cut = max((dim for dim in range(len(shape)) if shape[dim] != whole[dim]), default=0)
    strides = [math.prod(whole[dim + 1 :]) for dim in range(len(whole))]
    first = sum(index * stride for index, stride in zip(start, strides, strict=True))
    if cut == 0:
        return [first], math.prod(shape)
    begins = np.array(first)
    for dim in range(cut):
        begins = begins[..., None] + np.arange(shape[dim]) * strides[dim]
    return begins.ravel().tolist(), math.prod(shape[cut:])


class Reader:
    """Fills live tensors, of any layout, from the pieces in a folder's files."""

    def __init__(self, folder: Place) -> None:
        self.folder, self._reading = folder, folder.reading()

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *exception: object) -> None:
        self._reading.close()

    def checksums(self, file: str, stretches: Sequence[tuple[int, int]]) -> list[str]:
        """The checksums of ascending offsets and lengths in a file."""
        digests = [xxhash.xxh3_64() for _ in stretches]
        for index, chunk in self._reading.scan(file, stretches):
            digests[index].update(chunk)
        return [digest.hexdigest() for digest in digests]

    def is_finite(self, stored: Stored) -> bool:
        """Whether a stored tensor has no NaN or infinity."""
        for start, shape in slabs(stored.shape, stored.dtype) if stored.pieces else ():
            slab = torch.empty(shape, dtype=stored.dtype, device="cpu")
            self.fill_block(slab, start, stored)
            if not is_finite(slab):
                return False
        return True

    def expect(self, tensors: Iterable[Stored]) -> None:
        """Say which will be read. The small ones, such as an optimizer's counters, are then one request."""
        small = (each for each in tensors if len(each.pieces) == 1 and each.nbytes() <= SMALL)
        self._reading.expect((p.file, p.offset, each.nbytes()) for each in small for p in each.pieces)

    def fill(self, tensor: torch.Tensor, stored: Stored) -> None:
        """Overwrite this rank's part of `tensor`, reading only that part."""
        if type(tensor) is Sharded:
            self.fill(whole := torch.empty(stored.shape, dtype=tensor.dtype, device=tensor.device), stored)
            tensor.detach().copy_(whole)
            return
        neutral = local_parts.neutral(tensor)
        for start, view in local_parts.parts(tensor):
            if neutral is None:
                self.fill_block(view, start, stored)
            else:
                view.fill_(neutral)
        local_parts.after_write(tensor)

    def fill_block(self, view: torch.Tensor, start: Index, stored: Stored) -> None:
        """Overwrite `view` with the block of its shape that begins at `start`."""
        batch = _Batch(self._reading)
        for piece in stored.near(start, view.shape):
            if piece.start == start and piece.shape == view.shape:
                batch.add(view, stored.dtype, piece, [0] * view.ndim)
                break
            lows = list(map(max, start, piece.start))
            ends = zip(start, view.shape, piece.start, piece.shape, strict=True)
            highs = [min(a + m, b + n) for a, m, b, n in ends]
            if all(low < high for low, high in zip(lows, highs, strict=True)):
                index = tuple(slice(lo - at, hi - at) for lo, hi, at in zip(lows, highs, start, strict=True))
                within = [low - at for low, at in zip(lows, piece.start, strict=True)]
                batch.add(view[index], stored.dtype, piece, within)
        batch.read()


class _Batch:
    """Reads that are asked for together, and the copies that follow them."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._wanted: list[Wanted] = []
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._staged = 0

    def add(self, target: torch.Tensor, dtype: torch.dtype, piece: Piece, start: list[int]) -> None:
        shape, size = tuple(target.shape), dtype.itemsize
        cut = max((dim for dim in range(len(shape)) if shape[dim] != piece.shape[dim]), default=0)
        whole_rows = cut > 0 and math.prod(shape[cut:]) * size < _SHORT_RUN
        if not whole_rows and target.dtype == dtype and is_dense(target):
            self._want(target, piece, start)
        elif not shape:
            self._copies.append(
                (target, self._want(torch.empty((), dtype=dtype, device="cpu"), piece, start))
            )
        else:
            row = piece.shape[1:] if whole_rows else shape[1:]
            corner = [0] * len(row) if whole_rows else start[1:]
            inner = [slice(a - c, a - c + n) for a, c, n in zip(start[1:], corner, shape[1:], strict=True)]
            rows = max(1, _SLAB // (math.prod(row) * size))
            for index, slab in enumerate(target.split(rows)):
                if self._staged + len(slab) * math.prod(row) * size > _SLAB:
                    self.read()
                staged = torch.empty((len(slab), *row), dtype=dtype, device="cpu")
                self._want(staged, piece, [start[0] + index * rows, *corner])
                self._copies.append((slab, staged[(slice(None), *inner)]))
                self._staged += staged.nbytes

    def read(self) -> None:
        self._reading.fill(self._wanted)
        for target, staged in self._copies:
            target.copy_(staged)
        self._wanted, self._copies, self._staged = [], [], 0

    def _want(self, target: torch.Tensor, piece: Piece, start: list[int]) -> torch.Tensor:
        begins, length = runs(piece.shape, start, target.shape)
        memory, size = memory_of(target), target.element_size()
        step = length * size
        self._wanted += (
            Wanted(piece.file, piece.offset + begin * size, memory[index * step : (index + 1) * step])
            for index, begin in enumerate(begins)
        )
        return target
