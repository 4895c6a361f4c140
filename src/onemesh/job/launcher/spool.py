"""Write to a pipe or a terminal from a thread, so that a stalled reader blocks no rank.

What the reader has not taken yet waits in a temporary file.
"""

import contextlib
import os
import select
import tempfile
import threading
import time

_CHUNK = 16 << 10
_IN_MEMORY, _MOST = 4 << 20, 1 << 30
_STALLED = 0.5  # seconds in which the reader took nothing


class SpooledWriter:
    """Passes bytes on to a descriptor, in order.

    Attributes:
        dropped: How many bytes there was no room for.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.dropped = descriptor, 0
        self._spool = tempfile.SpooledTemporaryFile(3 * _IN_MEMORY)  # noqa: SIM115
        self._taken = self._end = 0
        self._moved = time.monotonic()
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, name="onemesh-output", daemon=True)
        self._thread.start()

    @property
    def backlog(self) -> int:
        return self._end - self._taken

    def put(self, data: bytes) -> None:
        """Add to the output. This waits for a slow reader, but not for one that has stalled."""
        with self._changed:
            while self.backlog > _IN_MEMORY and time.monotonic() - self._moved < _STALLED:
                self._changed.wait(0.05)
            if not self.backlog:
                self._moved = time.monotonic()
            try:
                if self.backlog > _MOST:
                    raise OSError
                self._spool.seek(self._end)
                self._end += self._spool.write(data)
            except OSError:
                self.dropped += len(data)
            self._changed.notify_all()

    def drain(self, patience: float) -> bool:
        """Wait until all is written and more would fit. False if nothing is read for `patience` seconds."""
        started = time.monotonic()
        with self._changed:
            while self.backlog or not _is_writable(self.descriptor, 0):
                if time.monotonic() - max(self._moved, started) > patience:
                    return False
                self._changed.wait(0.05)
        return True

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._spool.close()
            self._changed.notify_all()
        self._thread.join(0 if self.backlog else 1)

    def _run(self) -> None:
        while data := self._next():
            count = len(data)
            with contextlib.suppress(OSError):  # the job outlives a closed `| head`
                try:
                    count = os.write(self.descriptor, data)
                except BlockingIOError:
                    _is_writable(self.descriptor, 1000)
                    continue
            with self._changed:
                self._taken, self._moved = self._taken + count, time.monotonic()
                if not self._closed and self._taken > _IN_MEMORY and self.backlog <= _IN_MEMORY:
                    self._move_to_front()
                self._changed.notify_all()

    def _next(self) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self.backlog or self._closed)
            if self._closed:
                return b""
            self._spool.seek(self._taken)
            return self._spool.read(min(_CHUNK, self.backlog))

    def _move_to_front(self) -> None:
        self._spool.seek(self._taken)
        rest = self._spool.read(self.backlog)
        self._spool.close()
        self._spool = tempfile.SpooledTemporaryFile(3 * _IN_MEMORY)  # noqa: SIM115
        self._taken, self._end = 0, self._spool.write(rest)


def _is_writable(descriptor: int, milliseconds: int) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLOUT)
    return bool(poller.poll(milliseconds))
