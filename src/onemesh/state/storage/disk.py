"""Places in the file system: on a local disk, a network's, or a bucket that is mounted."""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash

from onemesh.state.storage.files import Chunks, DamageError, FileReader, Place, Read, Stat

PROBE = "probe"
"""The file that a kill in `can_rename_folder` may leave in a hidden folder."""

_OPEN_FILES = 64
# Small enough to stay in the processor's cache between the read and the hash.
_CHUNK = 256 << 10
_FLUSH = 8 << 20
# How mounts say that they cannot do a thing at all. EMFILE is gcsfuse's word for a folder with files in it.
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV, errno.EINVAL, errno.EMFILE)


@dataclass(frozen=True)
class Disk(Place):
    """An absolute path."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def address(self) -> Path:
        return self.path

    def stat(self) -> Stat | None:
        return _stat(str(self.path))

    def listdir(self) -> dict[str, Stat]:
        try:
            names = os.listdir(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        return {name: found for name in names if (found := _stat(f"{self.path}/{name}"))}

    def reader(self) -> FileReader:
        return _Descriptors(self.path)

    def write(self, chunks: Chunks, size: int) -> None:
        fd = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            offset = flushed = 0
            for chunk in chunks():
                memory = memoryview(chunk)
                while memory:  # one system call may take only some
                    count = os.pwrite(fd, memory, offset)
                    memory, offset = memory[count:], offset + count
                if offset - flushed >= _FLUSH:
                    _start_flush(fd, flushed, offset - offset % _FLUSH - flushed)
                    flushed = offset - offset % _FLUSH
            os.fsync(fd)
        except OSError as error:
            error.filename = error.filename or str(self.path)
            raise
        finally:
            os.close(fd)

    def rename(self, target: Place) -> None:
        try:
            os.rename(self.path, target.path)
        except OSError as error:
            if error.errno not in _UNSUPPORTED or self.path.is_dir():
                raise
            with open(self.path, "rb") as source, open(target.path, "wb") as copy:
                shutil.copyfileobj(source, copy, _FLUSH)
                copy.flush()
                os.fsync(copy.fileno())
            self.path.unlink()

    def delete(self, names: Collection[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def mkdir(self) -> None:
        if not self.path.is_dir():
            self.parent.mkdir()
            self.path.mkdir(exist_ok=True)
            self.parent.sync_folder()

    def rmdir(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # in a mounted bucket it went with its last file
            self.path.rmdir()

    def sync_folder(self) -> None:
        fd = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(fd)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
        finally:
            os.close(fd)

    def can_rename_folder(self) -> bool:
        probe, renamed = self.hidden(), self.hidden()
        probe.path.mkdir()
        try:
            (probe.path / PROBE).touch()
            try:
                probe.rename(renamed)
            except OSError as error:
                if error.errno in _UNSUPPORTED:
                    return False
                raise
            probe = renamed
            return True
        finally:
            probe.delete([PROBE])
            probe.rmdir()


class _Descriptors(FileReader):
    """Reads with `preadv`, straight into the caller's memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._open: dict[str, int] = {}

    def fill(self, reads: Sequence[Read]) -> None:
        for each in reads:
            self._read(*each)

    def checksums(self, file: str, ranges: Sequence[tuple[int, int]]) -> list[str]:
        buffer, found = memoryview(bytearray(_CHUNK)), []
        for offset, length in ranges:
            digest = xxhash.xxh3_64()
            for done in range(0, length, _CHUNK):
                self._read(file, offset + done, chunk := buffer[: length - done])
                digest.update(chunk)
            found.append(digest.hexdigest())
        return found

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])

    def _read(self, file: str, offset: int, memory: memoryview) -> None:
        if file not in self._open:
            if len(self._open) == _OPEN_FILES:
                self.close()
            self._open[file] = _open_regular(self._folder / file)
        while memory:
            try:
                count = os.preadv(self._open[file], [memory], offset)
            except OSError as error:
                if error.errno != errno.EIO:
                    raise
                message = f"{self._folder / file} cannot be read at byte {offset}: {error.strerror}"
                raise DamageError(message) from None
            if count == 0:
                raise DamageError(f"{self._folder / file} is cut short at byte {offset}")
            memory, offset = memory[count:], offset + count


def _stat(path: str) -> Stat | None:
    try:
        found = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if is_link := stat.S_ISLNK(found.st_mode):
        with contextlib.suppress(OSError):  # it leads nowhere
            found = os.stat(path)
    if stat.S_ISREG(found.st_mode):
        return Stat("file", found.st_size, is_link)
    return Stat("folder" if stat.S_ISDIR(found.st_mode) else "other", 0, is_link)


def _open_regular(path: Path) -> int:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe would block for ever
    except FileNotFoundError:
        raise DamageError(f"{path} is missing") from None
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise DamageError(f"{path} is not a regular file")
    return fd


def _start_flush(fd: int, offset: int, length: int) -> None:
    """Let the disk work on these bytes while later ones are written, so that `fsync` finds little left."""
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):
            os.posix_fadvise(fd, offset, length, os.POSIX_FADV_DONTNEED)  # on Linux this starts the writeback
