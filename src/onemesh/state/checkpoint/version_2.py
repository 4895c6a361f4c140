"""Format version 2: the manifest has grids, and each data file the offsets and checksums of its own pieces.

A rank reads the manifest, which hardly grows with the ranks, and the tables of the files that it needs.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import xxhash

from onemesh._torch.local_parts import Part, local
from onemesh.errors import CheckpointError
from onemesh.state.checkpoint import encoding, grids, strict_json, tensor_io
from onemesh.state.checkpoint.catalog import ByteRange, Catalog
from onemesh.state.checkpoint.grids import Grid, Index, RankBlocks
from onemesh.state.checkpoint.strict_json import count, counts, text
from onemesh.state.checkpoint.tensor_io import Piece, Stored
from onemesh.state.storage.files import DamageError, Place

RUN, CHECKSUMS = "@run", "@checksums"


def data_name(rank: int) -> str:
    """The file that `rank` writes."""
    return f"rank-{rank}.safetensors"


def _piece_key(name: str, start: Index, is_whole: bool) -> str:
    """What a piece is called in its file: `model/weight@4,0`."""
    return name if is_whole else f"{name}@{','.join(map(str, start))}"


def describe(tensors: Mapping[str, torch.Tensor]) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "dtype": tensor_io.dtype_name(tensor.dtype),
            "shape": tuple(tensor.shape),
            "on_host": local(tensor).device.type == "cpu",
        }
        for name, tensor in tensors.items()
    }


class Written(NamedTuple):
    """What rank 0 learns of a data file: its entry in `files`, its blocks, and weights with NaN or inf."""

    file: dict[str, Any]
    shares: RankBlocks
    not_finite: list[str]


class DataFile:
    """One rank's file, before it is written. It holds the given `parts` of `tensors`.

    Attributes:
        described: The dtypes and shapes of the tensors that the ranks write together.
        views: By key, the memory of each piece.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor], parts: Mapping[str, Sequence[Part]]) -> None:
        self.described = describe(tensors)
        self.views: dict[str, torch.Tensor] = {}
        self._names: dict[str, str] = {}
        for name, mine in parts.items():
            for start, view in mine:
                key = _piece_key(name, start, view.shape == self.described[name]["shape"])
                self.views[key], self._names[key] = view, name
        self._shares = RankBlocks.of(
            [tuple((part.start, tuple(part.view.shape)) for part in parts.get(name, ())) for name in tensors]
        )

    def add_run_state(self, node: object, tensors: Mapping[str, torch.Tensor]) -> None:
        """Add what only this rank has: an encoded value, and the tensors that it names."""
        data = bytearray(strict_json.dumps({"state": node, "tensors": describe(tensors)}))
        self.views |= {name: tensor.detach() for name, tensor in tensors.items() if tensor.numel()}
        self.views[RUN] = torch.frombuffer(data, dtype=torch.uint8)

    def write(self, place: Place, weights: Collection[str] = ()) -> Written:
        """Write the file, and on the way see whether the tensors called `weights` are finite."""
        # Small pieces lie together, where one request gets them all. The checksums come last.
        keys = sorted(self.views, key=lambda key: min(self.views[key].nbytes, tensor_io.SMALL + 1))
        shapes = {key: (self.views[key].dtype, tuple(self.views[key].shape)) for key in keys}
        shapes[CHECKSUMS] = torch.uint8, (len(keys), 8)
        header, offsets, size = tensor_io.header(shapes, {"format": "pt"})
        del offsets[CHECKSUMS]
        checksums, not_finite = bytearray(), dict[str, None]()

        def chunks() -> Iterator[bytes | memoryview]:
            checksums.clear()
            yield header
            for key in offsets:
                digest, name = xxhash.xxh3_64(), self._names.get(key, key)
                for chunk, memory in tensor_io.chunks(self.views[key]):
                    yield memory
                    digest.update(memory)
                    if name in weights and name not in not_finite and not tensor_io.is_finite(chunk):
                        not_finite[name] = None
                checksums.extend(digest.digest())
            yield bytes(checksums)

        place.write(chunks, size)
        checksum = xxhash.xxh3_64_hexdigest(header + checksums)
        file = _File(size, len(header), len(keys), checksum)
        return Written(file._asdict(), self._shares, list(not_finite))


def join(described: Mapping[str, dict[str, Any]], written: Sequence[Written]) -> dict[str, Any]:
    """The manifest's `tensors`, `grids` and `files`, from what all ranks have written."""
    shapes = [each["shape"] for each in described.values()]
    numbers: dict[Grid, int] = {}
    tensors = {}
    for name, grid in zip(described, grids.assemble(shapes, [each.shares for each in written]), strict=True):
        if grid is None:
            raise CheckpointError(f"the ranks' parts of {name!r} do not add up to its shape")
        tensors[name] = {**described[name], "grid": numbers.setdefault(grid, len(numbers))}
    return {
        "tensors": tensors,
        "grids": [{"cuts": grid.cuts, "ranks": grid.ranks} for grid in numbers],
        "files": [each.file for each in written],
    }


class _File(NamedTuple):
    size: int
    header_size: int
    pieces: int
    checksum: str


_Table = dict[str, tuple[int, int, str]]
"""By key, a piece's offset, length and checksum."""


class CatalogV2(Catalog):
    """Reads what `join` gave."""

    def __init__(self, folder: Place, document: dict[str, Any]) -> None:
        self.folder = folder
        self._files = [
            _File(count(f["size"]), count(f["header_size"]), count(f["pieces"]), text(f["checksum"]))
            for f in document["files"]
        ]
        if any(f.header_size + 8 * f.pieces > min(f.size, strict_json.MAX_BYTES) for f in self._files):
            raise ValueError("a file's table is larger than the file, or than the limit")
        self.ranks = len(self._files)
        self.sizes = {data_name(rank): file.size for rank, file in enumerate(self._files)}
        self._tables: dict[int, _Table] = {}
        known = [
            Grid([list(map(count, lengths)) for lengths in each["cuts"]], list(map(count, each["ranks"])))
            for each in document["grids"]
        ]
        if any(max(grid.ranks, default=0) >= max(self.ranks, 1) for grid in known):
            raise ValueError("a grid names a rank that has no file")
        described = document["tensors"].items()
        self._shared = {name: _Cut(self, name, each, known[count(each["grid"])]) for name, each in described}
        self.tensors = dict(self._shared)

    def run_state(self, rank: int) -> object:
        place, table = self.folder / data_name(rank), self.table(rank)
        with strict_json.validating(place, "data file"):
            offset, length, checksum = table[RUN]
            if length > strict_json.MAX_BYTES:
                raise ValueError(f"its run state has {length} bytes")
        data = place.read((offset, length))
        if xxhash.xxh3_64_hexdigest(data) != checksum:
            raise DamageError(f"{place} does not match its checksum in {RUN!r}")
        document = strict_json.parse(place, data)
        with strict_json.validating(place, "data file"):
            for name, described in document["tensors"].items():
                cuts = [[length] if length else [] for length in counts(described["shape"])]
                self.tensors[name] = _Cut(self, name, described, Grid(cuts, [rank] if all(cuts) else []))
                self.tensors[name].pieces()  # raises if the file lacks it
            encoding.decode_on_meta(document["state"], self.tensors)
        return document["state"]

    def stretches(self, file: str, names: Collection[str]) -> list[ByteRange]:
        rank = list(self.sizes).index(file)
        found = [ByteRange(*each, repr(key)) for key, each in self.table(rank).items() if key.startswith("@")]
        for name in (name for name in names if not name.startswith("@")):
            stored = self._shared[name]
            for piece in stored.locate(stored.grid.by_rank.get(rank, ())):
                found.append(ByteRange(piece.offset, stored.nbytes(piece), piece.checksum, repr(name)))
        return sorted(found)

    def table(self, rank: int) -> _Table:
        """What a rank's file holds. It is read once, and checked against the manifest."""
        if rank not in self._tables:
            file, place = self._files[rank], self.folder / data_name(rank)
            begin, end = file.header_size, file.size - 8 * file.pieces
            data = place.read((0, begin), (end, 8 * file.pieces))
            if xxhash.xxh3_64_hexdigest(data) != file.checksum:
                raise DamageError(f"{place} does not match its checksum in its header or its checksums")
            keys, checksums = strict_json.parse(place, data[8:begin]), data[begin:]
            with strict_json.validating(place, "data file"):
                del keys["__metadata__"], keys[CHECKSUMS]
                offsets = {key: item["data_offsets"] for key, item in keys.items()}
                spans = sorted((count(a), count(b) - a, key) for key, (a, b) in offsets.items())
                if len(spans) != file.pieces or not grids.tiles((span[:2] for span in spans), end - begin):
                    raise ValueError(f"its pieces do not add up to its {file.size} bytes")
            self._tables[rank] = {
                key: (begin + start, length, checksums[8 * at : 8 * at + 8].hex())
                for at, (start, length, key) in enumerate(spans)
            }
        return self._tables[rank]


class _Cut(Stored):
    """A tensor that a grid cuts into pieces. A rank looks up only those that it needs."""

    def __init__(self, catalog: CatalogV2, name: str, described: dict[str, Any], grid: Grid) -> None:
        dtype, shape = tensor_io.torch_dtype(described["dtype"]), counts(described["shape"])
        if grid.shape != shape and (0 not in shape or grid.ranks):
            raise ValueError(f"the pieces of {name!r} do not add up to its shape {shape}")
        super().__init__(dtype, shape, on_host=described["on_host"])
        self._catalog, self._name, self.grid, self.piece_count = catalog, name, grid, len(grid.ranks)

    def pieces(self) -> list[Piece]:
        return list(self.locate(range(self.piece_count)))

    def near(self, start: Index, shape: Sequence[int]) -> Iterable[Piece]:
        return self.locate(self.grid.overlapping(start, shape))

    def locate(self, cells: Iterable[int]) -> Iterator[Piece]:
        """The pieces that are these cells of the grid."""
        for cell in cells:
            (start, shape), rank = self.grid.cell(cell), self.grid.ranks[cell]
            key = _piece_key(self._name, start, self.piece_count == 1)
            offset, length, checksum = self._catalog.table(rank).get(key, (0, 0, ""))
            if length != (expected := math.prod(shape) * self.dtype.itemsize):
                file = self._catalog.folder / data_name(rank)
                raise DamageError(f"{file} has {length} bytes of {key!r}, not {expected}")
            yield Piece(data_name(rank), offset, start, shape, checksum)
