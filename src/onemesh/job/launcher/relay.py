"""Pass the ranks' output on a whole line at a time. Only rank 0 may draw progress bars."""

import codecs
import contextlib
import ctypes
import fcntl
import io
import os
import re
import stat
import sys
import termios
import time
import tty
from collections.abc import Iterator
from typing import TextIO

from onemesh.job.launcher.spool import SpooledWriter

# A rank hides its output between these Unicode noncharacters. The report of a crash still uses it.
MUTE, UNMUTE = "\U000dfffe", "\U000dffff"
_LONGEST = 1 << 20
_REDRAWN = 4096  # characters of an unfinished line
# Every rank would say so, for each connection, wherever addresses have no names. It changes nothing.
_NOISE = re.compile(r"(?m)^\[W[^\]\n]*\] \[c10d\] The hostname of the client socket cannot be retrieved.*\n")
_PATIENCE = 1.0  # seconds after which rank 0's unfinished line is shown in a file too: it may be a prompt


class Screen:
    """The launcher's two streams. At most one rank has an unfinished line on them."""

    def __init__(self, stdout: TextIO, stderr: TextIO) -> None:
        self.stdout, self.stderr = stdout, stderr
        self._open: Pipe | None = None
        self._drawn = ""
        self._writers: dict[int, SpooledWriter] = {}
        shared: dict[tuple[int, int], SpooledWriter] = {}  # under `2>&1`, so that the order stays
        for stream in (stdout, stderr):
            if (descriptor := _descriptor(stream)) is not None and _may_stall(stream, descriptor):
                with contextlib.suppress(OSError):
                    stream.flush()
                key = (found := os.fstat(descriptor)).st_dev, found.st_ino
                self._writers[id(stream)] = shared[key] = shared.get(key) or SpooledWriter(descriptor)

    def write(self, source: "Pipe | None", stream: TextIO, text: str) -> None:
        """Show `text`, never on a line that another source has begun."""
        broken = self._open if self._open is not source else None
        redraw = (
            broken is not None and _is_terminal(broken.stream) and "\r" in self._drawn and text[-1] == "\n"
        )
        if broken:
            self._put(broken.stream, "\r\x1b[2K" if redraw else "\n")
        self._put(stream, text)
        if broken and redraw:  # a progress bar stays below the lines that others print
            self._put(broken.stream, self._drawn)
            return
        line = (self._drawn if self._open is source else "") + text
        line = line.rpartition("\n")[2]
        self._drawn = line[max(line.rstrip("\r").rfind("\r"), 0) :][-_REDRAWN:]
        self._open = source if line else None

    def say(self, text: str) -> None:
        """Print a message of the launcher's own."""
        self.write(None, self.stderr, f"{text}\n")

    def finish(self) -> None:
        """End an unfinished line."""
        if self._open:
            self._put(self._open.stream, "\n")
        self._open, self._drawn = None, ""

    def close(self, patience: float, failed: bool) -> list[TextIO]:
        """Wait for the readers, and return the streams whose reader took nothing for `patience` seconds.

        The report of a job that has `failed` does not wait that long for a reader of stdout alone.
        """
        out, err = (self._writers.get(id(stream)) for stream in (self.stdout, self.stderr))
        stalled = []
        try:
            if out and out is not err:
                stalled += [] if out.drain(min(patience, 2) if failed else patience) else [self.stdout]
                if lost := out.backlog + out.dropped:
                    cure = "" if failed else "; --timeout sets how long a reader is waited for"
                    self.say(f"onemesh: {lost} bytes of output are lost, as nothing read stdout{cure}")
            if err and err.dropped:
                self.say(f"onemesh: {err.dropped} bytes of output are lost, since nothing read them")
            if err and not err.drain(patience):
                stalled += [self.stderr, self.stdout] if out is err else [self.stderr]
        finally:
            for writer in {*self._writers.values()}:
                writer.close()
        return stalled

    def _put(self, stream: TextIO, text: str) -> None:
        if writer := self._writers.get(id(stream)):
            return writer.put(text.encode(stream.encoding, "backslashreplace"))
        with contextlib.suppress(OSError, ValueError, AttributeError):
            try:
                stream.write(text)
            except UnicodeEncodeError:
                stream.write(text.encode("ascii", "backslashreplace").decode())
            stream.flush()


class Pipe:
    """One stream of one rank. The rank that `draws` gets a pseudo-terminal, if the launcher has a terminal.

    Attributes:
        ours: The descriptor that the launcher reads.
        theirs: The descriptor that the rank writes.
        tail: The last of what the rank wrote.
    """

    def __init__(self, screen: Screen, stream: TextIO, draws: bool) -> None:
        self.stream, self.tail = stream, ""
        self._screen, self._draws = screen, draws
        self._live = draws and _is_terminal(stream)
        self._terminal = self._live and _descriptor(stream) is not None
        self.ours, self.theirs = os.openpty() if self._terminal else os.pipe()
        if self._terminal:
            tty.setraw(self.theirs)  # the real terminal turns \n into \r\n
            self._resize()
        os.set_blocking(self.ours, False)
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._held, self._since, self._muted = "", 0.0, False

    def read(self) -> bool | None:
        """Pass on what the rank wrote. None if there was nothing, and False at the end of the stream."""
        try:
            data = os.read(self.ours, 1 << 16)
        except BlockingIOError:
            return None
        except OSError:  # how a terminal ends
            data = b""
        text = self._decoder.decode(data, final=not data)
        self.tail = (self.tail + text)[-2000:]
        if not self._draws:
            parts = (MUTE * self._muted + text).split(UNMUTE)
            text, self._muted = "".join(part.partition(MUTE)[0] for part in parts), MUTE in parts[-1]
        lines, newline, rest = (self._held + text).rpartition("\n")
        if newline or not self._held:
            self._since = time.monotonic()
        self._show(_NOISE.sub("", lines + newline))
        # Of another rank's progress bar, only the last state is kept.
        self._held = rest if self._draws else rest[max(rest.rstrip("\r").rfind("\r"), 0) :]
        if len(self._held) > _LONGEST or (self._draws and "\r" in self._held):
            self._release()
        return bool(data)

    def tick(self) -> None:
        """Show an unfinished line of rank 0 that has waited long enough."""
        if (
            self._draws
            and self._held
            and time.monotonic() - self._since > (0.03 if self._live else _PATIENCE)
        ):
            self._release()
        if self._terminal:
            self._resize()

    def close(self) -> None:
        for _ in range(64):  # a process that got away may write for ever
            if not self.read():
                break
        self._release()
        os.close(self.ours)

    def _release(self) -> None:
        self._show(self._held)
        self._held = ""

    def _show(self, text: str) -> None:
        if text:
            self._screen.write(self, self.stream, text)

    def _resize(self) -> None:
        with contextlib.suppress(OSError):
            size = fcntl.ioctl(self.stream.fileno(), termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(self.ours, termios.TIOCSWINSZ, size)


def flush_streams() -> None:
    """Write out what Python and C have buffered for this process's stdout and stderr."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    ctypes.CDLL(None).fflush(None)


@contextlib.contextmanager
def without_torch_log() -> Iterator[None]:
    """Keep torch's C++ log off this process's stderr: it has a stack for every call to a lost store."""
    if "TORCH_CPP_LOG_LEVEL" in os.environ or _descriptor(sys.stderr) != 2:
        yield
        return
    with open(os.dup(2), "w", 1, errors="backslashreplace") as real, open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            with contextlib.redirect_stderr(real):
                yield
        finally:
            os.dup2(real.fileno(), 2)


def _descriptor(stream: TextIO) -> int | None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return stream.fileno()
    return None


def _is_terminal(stream: TextIO) -> bool:
    with contextlib.suppress(AttributeError, ValueError):
        return stream.isatty()
    return False


def _may_stall(stream: TextIO, descriptor: int) -> bool:
    """A notebook's stream has a descriptor too, but shows only what it is given itself."""
    mode = os.fstat(descriptor).st_mode
    return type(stream) is io.TextIOWrapper and (
        stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or stream.isatty()
    )
