"""Open files of which only rank 0 has the real one."""

import io
import os
import stat
import weakref
from typing import Any, ClassVar

from onemesh.errors import UnimplementedError
from onemesh.tools.spread.once import callers
from onemesh.tools.spread.once.callers import Scope
from onemesh.tools.spread.once.copies import Copies, Offer
from onemesh.tools.spread.once.lead import Lead

_MOST_COPIED = 1 << 30  # bytes


class Stream(io.FileIO):
    """Standard input, a pipe or a device, which rank 0 reads for all."""

    lead: Lead
    # These go through `readinto`.
    read, readall = io.RawIOBase.read, io.RawIOBase.readall  # type: ignore[assignment]

    def readinto(self, buffer: Any, /) -> int:
        if callers.scope() not in (Scope.SCRIPT, Scope.THREAD):
            return super().readinto(buffer)
        view = memoryview(buffer).cast("B")
        data = self.lead.read("read", lambda: io.FileIO.read(self, len(view)), about=self.name)
        view[: len(data)] = data
        return len(data)

    def isatty(self) -> bool:
        return os.isatty(self.fileno())

    def seekable(self) -> bool:
        return False


class Written(io.FileIO):
    """A file that rank 0 writes. The others only move on in a stand-in, which they fill if it is read.

    Attributes:
        open_ones: All that the script has.
        reopen: The path at which a data set appends what it has to say of its samples.
    """

    lead: Lead
    copies: Copies
    open_ones: ClassVar["weakref.WeakSet[Written]"] = weakref.WeakSet()
    reopen: str | None = None
    _filled = False

    def write(self, data: Any, /) -> int:
        view = memoryview(data).cast("B")

        def write_all() -> None:
            done = 0
            while done < len(view):
                done += io.FileIO.write(self, view[done:])

        if self.lead.leads:
            pass
        elif self.reopen and callers.reads_rows():
            with open(self.reopen, "ab", 0) as real:
                return real.write(view)
        else:
            self.seek(0, os.SEEK_END if "a" in self.mode else os.SEEK_CUR)
            write_all() if self._filled else self._skip(len(view))
        if callers.scope() is Scope.SCRIPT:
            self.lead.read("write", write_all, lambda: None)
        elif self.lead.leads:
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
        if self._filled or not self.readable() or callers.thread.own:
            return
        fd = super().fileno()
        if callers.scope() is not Scope.SCRIPT:
            if self.lead.leads or not os.fstat(fd).st_size:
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
            return self.copies.offer(fd, found)

        offered = Offer(*self.lead.change("read", offer))
        if not self.lead.leads:
            with callers.own():
                self.copies.fetch(offered, fd)
        self._filled = True
        self.lead.meet("read")


def wrap(raw: io.FileIO, mode: str, buffering: int, text: dict[str, Any]) -> Any:
    """What `open` makes of a raw file, but with the same buffer on all ranks."""
    if buffering == 0:
        return raw
    kind: Any = io.BufferedRandom if "+" in mode else io.BufferedReader if "r" in mode else io.BufferedWriter
    buffered = kind(raw, buffering if buffering > 1 else io.DEFAULT_BUFFER_SIZE)
    if "b" in mode:
        return buffered
    file: Any = io.TextIOWrapper(buffered, **text, line_buffering=buffering == 1)
    file.mode = mode
    return file
