"""`breakpoint()` on any rank: pdb gets the launcher's own streams, and the ranks of a machine take turns."""

import contextlib
import fcntl
import functools
import io
import os
import sys
import termios
import threading
import time
from collections.abc import Iterator
from typing import Any

from onemesh.job.launcher.relay import flush_streams

# A step that lasts longer may be waiting for a rank that is waiting for its turn.
_STEP = 1.0


class Terminal:
    """The launcher's streams and the lock on them. It is made before the ranks are forked."""

    def __init__(self) -> None:
        self._streams: dict[int, int] = {}
        for number in range(3):
            with contextlib.suppress(OSError):  # a job may have no standard input
                self._streams[number] = fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, 3)
        self._lock = os.memfd_create("onemesh-terminal")
        self._timer: threading.Timer | None = None

    def install(self, rank: str) -> None:
        """Set this rank's `sys.breakpointhook`, unless PYTHONBREAKPOINT names another debugger."""

        def hook(**options: Any) -> Any:
            if os.environ.get("PYTHONBREAKPOINT") == "0":
                return None
            debugger = _pdb()(self, f"(Pdb rank {rank}) ", options.get("header"))
            return debugger.set_trace(sys._getframe(1))

        if os.environ.get("PYTHONBREAKPOINT", "") in ("", "pdb.set_trace"):
            sys.breakpointhook = hook

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """Wait for the lock, and use the launcher's streams for a block. `release` frees the lock."""
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        fcntl.lockf(self._lock, fcntl.LOCK_EX)
        flush_streams()
        time.sleep(0.1)  # for the launcher to pass on what came before
        own = {number: os.dup(number) for number in self._streams}
        for number, descriptor in self._streams.items():
            os.dup2(descriptor, number)
        streams = sys.stdin, sys.stdout
        sys.stdin, sys.stdout = _Lines(), sys.__stdout__
        try:
            yield
        finally:
            flush_streams()
            sys.stdin, sys.stdout = streams
            for number, descriptor in own.items():
                os.dup2(descriptor, number)
                os.close(descriptor)

    def release(self, after: float) -> None:
        self._timer = threading.Timer(after, fcntl.lockf, (self._lock, fcntl.LOCK_UN))
        self._timer.daemon = True
        self._timer.start()


class _Lines(io.TextIOBase):
    """Standard input without a buffer, which would take the lines that are meant for the next rank."""

    encoding, errors = "utf-8", "replace"

    def fileno(self) -> int:
        return 0

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        return io.FileIO(0, closefd=False).readline().decode(errors="replace")


@functools.cache
def _pdb() -> Any:
    import pdb

    class RankPdb(pdb.Pdb):
        def __init__(self, terminal: Terminal, prompt: str, header: str | None) -> None:
            super().__init__(nosigint=True)  # Ctrl-C goes on ending the job
            self.prompt, self.stdout = prompt, sys.__stdout__ or sys.stdout
            self._terminal, self._header, self._goes_on = terminal, header, False

        def set_continue(self) -> None:
            self._goes_on = True
            super().set_continue()

        def interaction(self, *args: Any) -> None:
            self._goes_on = False
            try:
                with self._terminal.taken():
                    if self._header:
                        self.message(self._header)
                    self._header = None
                    super().interaction(*args)
            finally:
                self._terminal.release(0 if self._goes_on else _STEP)

    return RankPdb


@contextlib.contextmanager
def terminal_restored() -> Iterator[None]:
    """Restore the terminal's modes after a block. A rank that is ended at a prompt would leave echo off."""

    def modes() -> Any:
        with contextlib.suppress(OSError, termios.error):
            return termios.tcgetattr(0) if os.tcgetpgrp(0) == os.getpgrp() else None

    before = modes()
    try:
        yield
    finally:
        # A pager that shares the terminal has modes of its own.
        if before and os.isatty(1) and modes() not in (None, before):
            termios.tcsetattr(0, termios.TCSANOW, before)
