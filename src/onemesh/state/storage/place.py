"""What onemesh asks of storage: a file has one writer, who writes it once, from start to end."""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from onemesh.state.storage.files import DamageError

Chunks = Callable[[], Iterable[bytes | memoryview]]
"""Gives a file's bytes in order. It is called again if an upload has to start over."""


class Item(NamedTuple):
    """What is at a place. A link has the kind of what it leads to."""

    kind: Literal["file", "folder", "other"]
    size: int = 0
    is_link: bool = False


class Wanted(NamedTuple):
    """Memory that is to hold a file's bytes from `offset` on."""

    file: str
    offset: int
    memory: memoryview


class Reading(ABC):
    """Reads the files of one folder. One that is missing or too short raises `DamageError`."""

    @abstractmethod
    def fill(self, wanted: Sequence[Wanted]) -> None:
        """Read all of these. To ask for many at once saves requests."""

    @abstractmethod
    def scan(self, file: str, stretches: Sequence[tuple[int, int]]) -> Iterator[tuple[int, memoryview]]:
        """The bytes of ascending offsets and lengths, in chunks that last until the next, by position."""

    def expect(self, stretches: Iterable[tuple[str, int, int]]) -> None:  # noqa: B027
        """Files, offsets and lengths that will be asked for one by one."""

    @abstractmethod
    def close(self) -> None:
        """Free all that is held. Reading may go on later."""


class Place(ABC):
    """A file or folder, which need not exist. It can be compared and pickled, and prints as its path."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> "Place": ...

    @abstractmethod
    def __truediv__(self, name: str) -> "Place": ...

    @property
    @abstractmethod
    def address(self) -> Path | str:
        """What a script would pass to name it."""

    @property
    def appears_whole(self) -> bool:
        """Whether a file that is written shows only once it is complete, and then replaces the old one.

        That is so in a bucket, where an empty folder means nothing either.
        """
        return False

    @abstractmethod
    def look(self) -> Item | None:
        """What is here. Where that cannot be found out it raises, and never says that nothing is."""

    @abstractmethod
    def listing(self) -> dict[str, Item]:
        """What this folder holds, by name; nothing if it does not exist."""

    @abstractmethod
    def reading(self) -> Reading:
        """A reader of this folder's files."""

    @abstractmethod
    def write(self, chunks: Chunks, size: int) -> None:
        """Make this file, of `size` bytes. It is safely stored on return."""

    @abstractmethod
    def move(self, target: "Place") -> None:
        """Rename this file over `target`; or this folder, where the parent `renames_folders`."""

    @abstractmethod
    def delete(self, names: Collection[str]) -> None:
        """Delete those of these files that this folder has."""

    @abstractmethod
    def make_folder(self) -> None:
        """Make this folder and its parents, where they are missing."""

    @abstractmethod
    def remove_folder(self) -> None:
        """Remove this folder, which is empty."""

    def require_store(self, again: bool = True) -> None:  # noqa: B027
        """Raise unless the store can be reached and lets us in. If it has before, ask only `again`."""

    def sync_folder(self) -> None:  # noqa: B027
        """Make the names in this folder outlast a power cut."""

    def renames_folders(self, spare_names: tuple[str, str]) -> bool:
        """Whether a folder in this one can be renamed in one step. To find out may take two unused names."""
        return False

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1]

    def is_a(self, kind: Literal["file", "folder"]) -> bool:
        item = self.look()
        return item is not None and item.kind == kind

    def size(self) -> int:
        """The size of this file, which must exist."""
        item = self.look()
        if item is None or item.kind != "file":
            raise DamageError(f"{self} is {'not a regular file' if item else 'missing'}")
        return item.size

    def read(self, offset: int, length: int) -> bytes:
        """A stretch of this file."""
        data, reading = bytearray(length), self.parent.reading()
        try:
            reading.fill([Wanted(self.name, offset, memoryview(data))])
        finally:
            reading.close()
        return bytes(data)

    def opening(self, length: int = 64) -> bytes:
        """The first bytes of this file, or all that it has."""
        return self.read(0, min(self.size(), length))

    def read_small(self, limit: int) -> bytes:
        """All of this file, unless it is longer than `limit`."""
        size = self.size()
        if size > limit:
            raise DamageError(f"{self} has {size} bytes, over the limit of {limit}")
        return self.read(0, size)

    def write_small(self, data: bytes) -> None:
        self.write(lambda: [data], len(data))
