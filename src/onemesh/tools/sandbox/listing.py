"""Stand-ins for what `os.scandir` gives."""

import contextlib
import os
from collections.abc import Iterable
from typing import Any


class DirEntry:
    """Stands in for `os.DirEntry`."""

    def __init__(self, name: Any, path: Any, whole: str) -> None:
        self.name, self.path, self._whole = name, path, whole

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._whole, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._whole).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self._whole)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._whole) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._whole) and (follow_symlinks or not self.is_symlink())


class DirEntries(contextlib.ExitStack):
    """Stands in for what `os.scandir` returns."""

    def __init__(self, entries: Iterable[DirEntry]) -> None:
        super().__init__()
        self._entries = iter(entries)

    def __iter__(self) -> "DirEntries":
        return self

    def __next__(self) -> DirEntry:
        return next(self._entries)
