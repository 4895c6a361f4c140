"""Where the bytes of a checkpoint's tensors are, and whether they are sound. Also format version 1."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from onemesh.state.checkpoint import encoding
from onemesh.state.checkpoint.grids import is_grid, tiles
from onemesh.state.checkpoint.strict_json import count, counts, text
from onemesh.state.checkpoint.tensor_io import Piece, Reader, Stored, torch_dtype
from onemesh.state.storage.files import DamageError, Place, is_plain_name, wrong_format


class ByteRange(NamedTuple):
    """Bytes of a data file that have a checksum of their own. `what` names them in a message."""

    offset: int
    length: int
    checksum: str
    what: str


class Catalog(ABC):
    """The tensors and run states of a checkpoint. Each version of the format has a subclass.

    Attributes:
        tensors: By name. A rank's own, whose names begin with `@`, are there after its `run_state`.
        sizes: By name, the bytes of each data file.
        ranks: How many ranks saved.
    """

    tensors: dict[str, Stored]
    sizes: dict[str, int]
    ranks: int

    @abstractmethod
    def run_state(self, rank: int) -> object:
        """The encoded run state of a rank that saved."""

    @abstractmethod
    def stretches(self, file: str, names: Collection[str]) -> list[ByteRange]:
        """What has to be checked of one file, to trust the run states and the tensors called `names`."""

    def check_bytes(self, reader: Reader, names: Collection[str], rank: int = 0, size: int = 1) -> list[str]:
        """What is wrong with this rank's share of the headers, the run states and the tensors in `names`.

        Think of the files as equally wide and side by side: each rank takes an equal width. With as many
        ranks as files, a rank thus checks what it is likely to load, which is then cached.
        """
        faults, files = [], list(self.sizes)
        for index in range(rank * len(files) // size, -(-(rank + 1) * len(files) // size)):
            file, mine = files[index], []
            try:
                ranges = self.stretches(file, names)
                total, before = sum(each.length for each in ranges), 0
                for each in ranges:
                    if (index * total + before + each.length // 2) * size // (total * len(files)) == rank:
                        mine.append(each)
                    before += each.length
                found = reader.files.checksums(file, [each[:2] for each in mine])
            except DamageError as error:
                faults.append(error.message)
                continue
            for each, checksum in zip(mine, found, strict=True):
                if checksum != each.checksum:
                    faults.append(f"{reader.folder / file} does not match its checksum in {each.what}")
        return faults


def check_sizes(folder: Place, sizes: Mapping[str, int]) -> list[str]:
    """What is wrong with the data files, as far as one listing shows."""
    faults, listing = [], folder.listdir()
    for name, expected in sizes.items():
        stat = listing.get(name)
        if stat is None or stat.kind != "file":
            faults.append(f"{folder / name} is {'not a regular file' if stat else 'missing'}")
        elif stat.size != expected:
            file = folder / name
            other = None if faults else wrong_format(file, file.head())
            faults.append(other.message if other else f"{file} has {stat.size} bytes, not {expected}")
    return faults


class CatalogV1(Catalog):
    """Format version 1, which is only read: its manifest lists every piece and every rank's run state."""

    def __init__(self, document: dict[str, Any]) -> None:
        files = document["files"]
        self.sizes = {name: count(file["size"]) for name, file in files.items()}
        self.tensors = {name: _listed(tensor) for name, tensor in document["tensors"].items()}
        self._runs = list(document["run"])
        self.ranks = len(self._runs)
        for name in {*files, *(piece.file for stored in self.tensors.values() for piece in stored.pieces())}:
            if not is_plain_name(name):
                raise ValueError(f"it points outside its folder, at {name!r}")
        # By file, each range with its tensor's name. A name with `@` first is always checked.
        self._ranges: dict[str, list[tuple[str, ByteRange]]] = {}
        for name, file in files.items():
            header = ByteRange(0, count(file["header_size"]), text(file["header_checksum"]), "its header")
            self._ranges[name] = [("@", header)]
        for name, stored in self.tensors.items():
            if not is_grid(stored.shape, [(piece.start, piece.shape) for piece in stored.pieces()]):
                raise ValueError(f"the pieces of {name!r} do not add up to its shape {stored.shape}")
            for piece in stored.pieces():
                found = ByteRange(piece.offset, stored.nbytes(piece), piece.checksum, repr(name))
                self._ranges[piece.file].append((name, found))
        for name, size in self.sizes.items():
            if not tiles((each[:2] for _, each in self._ranges[name]), size):
                raise ValueError(f"the pieces in {name!r} do not add up to its {size} bytes")
        encoding.decode_on_meta(self._runs, self.tensors)

    def run_state(self, rank: int) -> object:
        return self._runs[rank]

    def stretches(self, file: str, names: Collection[str]) -> list[ByteRange]:
        return sorted(each for name, each in self._ranges[file] if name in names or name.startswith("@"))


def _listed(tensor: dict[str, Any]) -> Stored:
    pieces = [
        Piece(text(p["file"]), count(p["offset"]), counts(p["start"]), counts(p["shape"]), p["checksum"])
        for p in tensor["pieces"]
    ]
    return Stored(torch_dtype(tensor["dtype"]), counts(tensor["shape"]), pieces, tensor["on_host"])
