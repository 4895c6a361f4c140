"""`Place`: a path or a URL, with the few operations that disks, mounted buckets and object stores all have.

A file has one writer, who writes it once, from start to end.
"""

import contextlib
import dataclasses
import posixpath
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from onemesh.errors import CheckpointError

Chunks = Callable[[], Iterable[bytes | memoryview]]
"""Gives a file's bytes in order. It is called again if an upload has to start over."""

HIDDEN_NAME = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial")
"""Matches what `Place.hidden` gives. The group is the final name."""

CONVERT_HINT = (
    "onemesh runs no pickle; if you trust the file, `torch.load` it and `run.save_weights` the model"
)
_NOT_PLAIN = re.compile(r"[/\\\0\ud800-\udfff]")


class DamageError(CheckpointError):
    """Files are damaged, or unfit to go on from. Only this makes `resume` try an older checkpoint."""


class Stat(NamedTuple):
    """What is at a place. A link has the kind of what it leads to."""

    kind: Literal["file", "folder", "other"]
    size: int = 0
    is_link: bool = False


class Read(NamedTuple):
    """A request to fill `memory` with a file's bytes from `offset` on."""

    file: str
    offset: int
    memory: memoryview


class FileReader(ABC):
    """Reads byte ranges of one folder's files. A file that is missing or too short raises `DamageError`."""

    @abstractmethod
    def fill(self, reads: Sequence[Read]) -> None:
        """Do all these reads. To ask for many at once saves requests to a remote store."""

    @abstractmethod
    def checksums(self, file: str, ranges: Sequence[tuple[int, int]]) -> list[str]:
        """The XXH3 checksum of each (offset, length). The offsets ascend."""

    def prefetch(self, ranges: Iterable[tuple[str, int, int]]) -> None:  # noqa: B027
        """A hint that each (file, offset, length) will soon be read by itself."""

    @abstractmethod
    def close(self) -> None:
        """Free descriptors and caches. The reader can still be used."""


@dataclasses.dataclass(frozen=True)
class Place(ABC):
    """A file or folder, which need not exist. Methods that `pathlib.Path` has too mean the same here."""

    path: Any

    @property
    @abstractmethod
    def address(self) -> Path | str:
        """What a script would pass to name this place. Unlike `str(place)`, it may hold a password."""

    @property
    def is_bucket(self) -> bool:
        """Whether this is in an object store: an upload is atomic, and an empty folder means nothing."""
        return False

    @abstractmethod
    def stat(self) -> Stat | None:
        """What is here, or None if nothing is. Raises where that cannot be found out."""

    @abstractmethod
    def listdir(self) -> dict[str, Stat]:
        """What this folder holds, by name; nothing if it does not exist."""

    @abstractmethod
    def reader(self) -> FileReader:
        """A reader of this folder's files."""

    @abstractmethod
    def write(self, chunks: Chunks, size: int) -> None:
        """Make this file, of `size` bytes. It is safely stored on return."""

    @abstractmethod
    def rename(self, target: "Place") -> None:
        """Rename this file over `target`; or this folder, where `can_rename_folder`."""

    @abstractmethod
    def delete(self, names: Collection[str]) -> None:
        """Delete those of these files that this folder has."""

    @abstractmethod
    def mkdir(self) -> None:
        """Make this folder and its parents, where they are missing."""

    @abstractmethod
    def rmdir(self) -> None:
        """Remove this folder, which is empty or gone."""

    def require_store(self, again: bool = True) -> None:  # noqa: B027
        """Raise unless the store answers and lets us in. One that has done so is asked only if `again`."""

    def sync_folder(self) -> None:  # noqa: B027
        """Make the names in this folder outlast a power cut."""

    def can_rename_folder(self) -> bool:
        """Whether a folder at this place could be renamed atomically. It may try, under hidden names."""
        return False

    @property
    def name(self) -> str:
        return str(posixpath.basename(self.path))

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1]

    @property
    def parent(self) -> "Place":
        return self._with_path(posixpath.dirname(self.path))

    def __truediv__(self, name: str) -> "Place":
        return self._with_path(posixpath.join(self.path, name))

    def _with_path(self, path: str) -> "Place":
        return dataclasses.replace(self, path=type(self.path)(path))

    def is_file(self) -> bool:
        return (found := self.stat()) is not None and found.kind == "file"

    def is_dir(self) -> bool:
        return (found := self.stat()) is not None and found.kind == "folder"

    def size(self) -> int:
        """The size of this file, which must exist."""
        found = self.stat()
        if found is None or found.kind != "file":
            raise DamageError(f"{self} is {'not a regular file' if found else 'missing'}")
        return found.size

    def read(self, *ranges: tuple[int, int]) -> bytes:
        """The bytes of this file at each (offset, length), end to end."""
        data = bytearray(sum(length for _, length in ranges))
        rest, reads = memoryview(data), []
        for offset, length in ranges:
            reads.append(Read(self.name, offset, rest[:length]))
            rest = rest[length:]
        with contextlib.closing(self.parent.reader()) as reader:
            reader.fill(reads)
        return bytes(data)

    def head(self, length: int = 64) -> bytes:
        """The first bytes of this file, or all that it has."""
        return self.read((0, min(self.size(), length)))

    def read_bytes(self, limit: int) -> bytes:
        """All of this file, which is refused if it is longer than `limit`."""
        size = self.size()
        if size > limit:
            raise DamageError(f"{self} has {size} bytes, over the limit of {limit}")
        return self.read((0, size))

    def write_bytes(self, data: bytes) -> None:
        self.write(lambda: [data], len(data))

    def hidden(self, token: str | None = None) -> "Place":
        """`a/b` -> `a/.b.3fa9c1d2.partial`. The 8 hex digits are `token`, or else random."""
        return self.parent / f".{self.name}.{token or secrets.token_hex(4)}.partial"

    def draft(self, token: str | None = None) -> "Place":
        """Where to write this file, so that it replaces an older one atomically at `publish`."""
        return self if self.is_bucket else self.hidden(token)

    def publish(self, draft: "Place") -> None:
        if draft != self:
            draft.rename(self)

    def overwrite(self, data: bytes) -> None:
        """Make or replace this file atomically."""
        draft = self.draft()
        draft.write_bytes(data)
        self.publish(draft)


def is_plain_name(name: object) -> bool:
    """Whether `name` can only mean a file directly in a folder."""
    return isinstance(name, str) and name not in ("", ".", "..") and not _NOT_PLAIN.search(name)


def wrong_format(path: object, head: bytes) -> DamageError | None:
    """The error for a file that does not parse, if its first bytes show what it is instead."""
    if head.startswith(b"version https://git-lfs"):
        return DamageError(f"{path} is a Git LFS pointer, not the file itself", hint="run `git lfs pull`")
    pickled = head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05") and head[8:9] != b"{"
    if pickled or head.startswith(b"PK\x03\x04"):
        return DamageError(f"{path} is a pickle, as `torch.save` writes, not safetensors", hint=CONVERT_HINT)
    return None
