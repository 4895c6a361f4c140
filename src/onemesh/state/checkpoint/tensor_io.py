"""Move blocks of tensors between memory and safetensors files.

The safetensors library writes a file from tensors that are all in host memory at once, and only on a disk.
Here ranks stream from their devices to any store, and read straight into the live tensors.
"""

import cmath
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from onemesh._torch import local_parts
from onemesh._torch.tensor_bytes import is_dense, memory_of
from onemesh.job.monitor import progress
from onemesh.state.checkpoint.grids import Index
from onemesh.state.storage.files import FileReader, Place, Read
from onemesh.tensor.sharded import Sharded

# The most host memory that a copy to or from a device takes, unless one row is larger.
_SLAB = 32 << 20
# Tensors up to this size lie together in rank 0's file, and are fetched together.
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


def dtype_name(dtype: torch.dtype) -> str:
    """`torch.float32` -> `"float32"`."""
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> torch.dtype:
    """`"float32"` -> `torch.float32`."""
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch {torch.__version__} has no dtype {name!r}")
    return dtype


class Piece(NamedTuple):
    """The block of a tensor that begins at index `start`, in row-major order at byte `offset` of a file."""

    file: str
    offset: int
    start: Index
    shape: Index
    checksum: str = ""  # files of weights have none


class Stored:
    """A whole tensor in files, as the pieces that tile it.

    Attributes:
        on_host: Whether it was in CPU memory at the save.
        compute: For a tensor that is in no file: makes it, given a function that reads a `Stored`.
    """

    compute: Callable[[Callable[["Stored"], torch.Tensor]], torch.Tensor] | None = None

    def __init__(self, dtype: torch.dtype, shape: Index, pieces: Sequence[Piece] = (), on_host: bool = True):
        self.dtype, self.shape, self.on_host = dtype, shape, on_host
        self._pieces, self.piece_count = pieces, len(pieces)

    def pieces(self) -> Sequence[Piece]:
        return self._pieces

    def near(self, start: Index, shape: Sequence[int]) -> Iterable[Piece]:
        """At least the pieces that overlap a block."""
        return self._pieces

    def nbytes(self, piece: Piece | None = None) -> int:
        """The size of one piece, or of all."""
        return math.prod((piece or self).shape) * self.dtype.itemsize

    def empty(self, device: torch.device | str) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device)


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


def chunks(view: torch.Tensor) -> Iterator[tuple[torch.Tensor, memoryview]]:
    """`view` in row-major order as short runs in host memory, each with its bytes."""
    dense = is_dense(view)
    for slab in (view,) if dense or not view.ndim else view.split(max(1, _SLAB * len(view) // view.nbytes)):
        slab = slab if dense else slab.resolve_conj().resolve_neg().contiguous().cpu()
        for each in slab.view(-1).split(_CHUNK // slab.element_size()) if slab.nbytes > _CHUNK else (slab,):
            progress.made()
            yield each, memory_of(each)


def is_finite(chunk: torch.Tensor) -> bool:
    """Whether a host tensor has no NaN or infinity. A sum is many times faster to find, but may overflow."""
    if chunk.dtype not in _SUMMED:
        return True
    return cmath.isfinite(chunk.sum().item()) or bool(chunk.isfinite().all())


class Reader:
    """Fills live tensors, however they are sharded, from the pieces in a folder's files."""

    def __init__(self, folder: Place) -> None:
        self.folder, self.files = folder, folder.reader()

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.files.close()

    def digest(self, stored: Stored) -> Any:
        """A value that is equal for stored tensors that have the same bytes, cut alike."""
        found = []
        for piece in stored.pieces():
            extents = [(piece.offset, stored.nbytes(piece))]
            checksum = piece.checksum or self.files.checksums(piece.file, extents)[0]
            found.append((piece.start, piece.shape, checksum))
        return stored.dtype, sorted(found)

    def prefetch(self, tensors: Iterable[Stored]) -> None:
        """Say which will be read. The small ones, such as an optimizer's counters, are then one request."""
        small = (each for each in tensors if each.piece_count == 1 and each.nbytes() <= SMALL)
        self.files.prefetch((p.file, p.offset, each.nbytes()) for each in small for p in each.pieces())

    def slabs(self, stored: Stored) -> Iterator[torch.Tensor]:
        """A stored tensor as consecutive runs of rows in host memory, each of about `_SLAB` bytes."""
        if not stored.shape:
            self._fill_block(scalar := stored.empty("cpu"), (), stored)
            yield scalar
        elif stored.nbytes():
            length, *row = stored.shape
            rows = max(1, _SLAB * length // stored.nbytes())
            for first in range(0, length, rows):
                slab = torch.empty((min(rows, length - first), *row), dtype=stored.dtype, device="cpu")
                self._fill_block(slab, (first, *[0] * len(row)), stored)
                yield slab

    def fill(self, tensor: torch.Tensor, stored: Stored) -> None:
        """Overwrite this rank's part of `tensor`, reading only that part."""
        if type(tensor) is Sharded:
            self.fill(whole := torch.empty(stored.shape, dtype=tensor.dtype, device=tensor.device), stored)
            tensor.detach().copy_(whole)
            return
        neutral = local_parts.neutral(tensor)
        for start, view in local_parts.parts(tensor):
            if neutral is None:
                self._fill_block(view, start, stored)
            else:
                view.fill_(neutral)
        local_parts.after_write(tensor)

    def _fill_block(self, view: torch.Tensor, start: Index, stored: Stored) -> None:
        """Overwrite `view` with the block of its shape that begins at `start`."""
        batch = _Batch(self.files)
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
    """Reads that are asked for together. What cannot be read straight into its target is staged."""

    def __init__(self, files: FileReader) -> None:
        self._files = files
        self._reads: list[Read] = []
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._staged = 0

    def add(self, target: torch.Tensor, dtype: torch.dtype, piece: Piece, start: list[int]) -> None:
        """Plan to fill `target` with the block of `piece` that begins at `start`."""
        shape, size = tuple(target.shape), dtype.itemsize
        cut = max((dim for dim in range(len(shape)) if shape[dim] != piece.shape[dim]), default=0)
        whole_rows = cut > 0 and math.prod(shape[cut:]) * size < _SHORT_RUN
        if not whole_rows and target.dtype == dtype and is_dense(target):
            self._add_reads(target, piece, start)
        elif not shape:
            self._add_reads(staged := torch.empty((), dtype=dtype, device="cpu"), piece, start)
            self._copies.append((target, staged))
        else:
            row = piece.shape[1:] if whole_rows else shape[1:]
            corner = [0] * len(row) if whole_rows else start[1:]
            inner = [slice(a - c, a - c + n) for a, c, n in zip(start[1:], corner, shape[1:], strict=True)]
            rows = max(1, _SLAB // (math.prod(row) * size))
            for index, slab in enumerate(target.split(rows)):
                if self._staged + len(slab) * math.prod(row) * size > _SLAB:
                    self.read()
                staged = torch.empty((len(slab), *row), dtype=dtype, device="cpu")
                self._add_reads(staged, piece, [start[0] + index * rows, *corner])
                self._copies.append((slab, staged[(slice(None), *inner)]))
                self._staged += staged.nbytes

    def read(self) -> None:
        self._files.fill(self._reads)
        for target, staged in self._copies:
            target.copy_(staged)
        self._reads, self._copies, self._staged = [], [], 0

    def _add_reads(self, target: torch.Tensor, piece: Piece, start: list[int]) -> None:
        begins, length = _runs(piece.shape, start, target.shape)
        memory, size = memory_of(target), target.element_size()
        step = length * size
        self._reads += (
            Read(piece.file, piece.offset + begin * size, memory[index * step : (index + 1) * step])
            for index, begin in enumerate(begins)
        )


def _runs(whole: Sequence[int], start: Sequence[int], shape: Sequence[int]) -> tuple[list[int], int]:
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
