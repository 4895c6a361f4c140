"""What `open` returns where only rank 0 has the real file."""

import io
import os
import stat
import weakref
from typing import Any, ClassVar

from onemesh.errors import UnimplementedError
from onemesh.tools.sandbox.interception import Call
from onemesh.tools.spread.once import callers, file_copies
from onemesh.tools.spread.once.callers import Scope
from onemesh.tools.spread.once.rank_zero import rank_zero

_MOST_COPIED = 1 << 30  # bytes


class InputFile(io.FileIO):
    """Standard input, a pipe or a device, which rank 0 reads for all."""

    # These go through `readinto`.
    read, readall = io.RawIOBase.read, io.RawIOBase.readall  # type: ignore[assignment]

    def readinto(self, buffer: Any, /) -> int:
        if callers.scope() not in (Scope.SCRIPT, Scope.THREAD):
            return super().readinto(buffer)
        view = memoryview(buffer).cast("B")
        data = rank_zero.read("read", lambda: io.FileIO.read(self, len(view)), about=self.name)
        view[: len(data)] = data
        return len(data)

    def isatty(self) -> bool:
        return os.isatty(self.fileno())

    def seekable(self) -> bool:
        return False


class OutputFile(io.FileIO):
    """A file that rank 0 writes. The others only seek in a placeholder, which they fill if it is read."""

    _instances: ClassVar["weakref.WeakSet[OutputFile]"] = weakref.WeakSet()

    def __init__(self, file: Any, mode: str, closefd: bool, opener: Any) -> None:
        super().__init__(file, mode, closefd, opener)
        self._instances.add(self)
        self._filled = False
        self._appends_to = os.path.abspath(file) if "a" in mode and not isinstance(file, int) else None

    @classmethod
    def is_open(cls, found: os.stat_result) -> bool:
        """Whether the script has this file open to write."""
        files = (file for file in list(cls._instances) if not file.closed)
        return any(os.path.samestat(os.fstat(io.FileIO.fileno(file)), found) for file in files)

    def write(self, data: Any, /) -> int:
        view = memoryview(data).cast("B")

        def write_all() -> None:
            done = 0
            while done < len(view):
                done += io.FileIO.write(self, view[done:])

        if not rank_zero.is_me:
            if self._appends_to and callers.reads_own_samples():  # rank 0 will not log these samples
                with open(self._appends_to, "ab", 0) as real:
                    return real.write(view)
            self.seek(0, os.SEEK_END if "a" in self.mode else os.SEEK_CUR)
            write_all() if self._filled else self._skip(len(view))
        if callers.scope() is Scope.SCRIPT:
            rank_zero.read("write", write_all, alone=lambda: None)
        elif rank_zero.is_me:
            write_all()
        return len(view)

    def _skip(self, count: int) -> None:
        position = self.tell() + count
        if self.seek(0, os.SEEK_END) < position:
            self.truncate(position)
        self.seek(position)

    def readinto(self, buffer: Any, /) -> int:
        self._fill()
        return super().readinto(buffer)

    def read(self, size: int | None = -1, /) -> bytes:
        self._fill()
        return super().read(size)

    def readall(self) -> bytes:
        self._fill()
        return super().readall()

    def fileno(self) -> int:
        self._fill()
        return super().fileno()

    def _fill(self) -> None:
        """Copy rank 0's content into the placeholders, before the first read or memory map."""
        if self._filled or not self.readable() or callers.thread.local:
            return
        fd = super().fileno()
        if callers.scope() is not Scope.SCRIPT:
            if rank_zero.is_me or not os.fstat(fd).st_size:
                self._filled = True
                return
            raise UnimplementedError(
                f"under onemesh spread, only the main thread can read {self.name} while it is open to write",
                hint="close it, and open it again with mode 'r'",
            )

        def offer() -> Any:
            found = os.fstat(fd)
            if stat.S_ISREG(found.st_mode) and found.st_blocks * 512 > _MOST_COPIED:
                raise UnimplementedError(
                    "under onemesh spread, each rank copies a file that is open both to read and to write, "
                    f"so it may have 1 GiB, but {self.name} has {found.st_size / 2**30:.1f}",
                    hint="open it with mode 'r', also in `np.memmap`",
                )
            return file_copies.make_offer(fd, found)

        offered = file_copies.Offer(*rank_zero.change("read", offer))
        if not rank_zero.is_me:
            with callers.local():
                file_copies.fetch(offered, fd)
        self._filled = True
        rank_zero.barrier("read")


def buffered(raw: io.FileIO, call: Call) -> Any:
    """What a call of `open` makes of a raw file. All ranks get one size of buffer, and so flush together."""
    mode, size = call.get("mode") or "r", call.get("buffering")
    if size == 0:
        return raw
    kind: Any = io.BufferedRandom if "+" in mode else io.BufferedReader if "r" in mode else io.BufferedWriter
    binary = kind(raw, size if size and size > 1 else io.DEFAULT_BUFFER_SIZE)
    if "b" in mode:
        return binary
    options = {name: call.get(name) for name in ("encoding", "errors", "newline")}
    text: Any = io.TextIOWrapper(binary, **options, line_buffering=size == 1)
    text.mode = mode
    return text
