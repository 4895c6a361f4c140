"""`metrics.jsonl`: one JSON object for each step. All loggers of a process on one folder share it.

Steps need not grow, since a script may log some values by epoch. So a checkpoint notes a position in the
file. After a resume, the lines beyond it that the job logs again move to `metrics.dropped.jsonl`.
"""

import contextlib
import json
import math
import os
import re
from collections.abc import Callable, Collection, Hashable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import xxhash

Values = dict[str, Any]
Position = tuple[int, bool, int]
"""Where the line began that was open at a save, whether one was, and a checksum of the bytes before that."""

_NAME, _DROPPED = "metrics.jsonl", "metrics.dropped.jsonl"
_LONGEST = 1 << 20  # of a line that is read back. A longer one is left as it is
_CHECKED = 4096
_STEP = re.compile(rb'"step"\s*:\s*(-?[0-9]{1,18})(?:\.0)?\s*[,}]')

_shared: dict[Hashable, "MetricsFile"] = {}


class Purge(NamedTuple):
    """For TensorBoard: no line is left from `step` on. Some of `kept`, the line before, will come again."""

    step: int
    kept: Values


class MetricsFile:
    """Writes each line at once. Lines that a full disk refuses are kept, and written at a later call.

    Attributes:
        config: What its loggers have written to config.json.
        purge: Set when lines were dropped, until a logger has told TensorBoard.
    """

    @classmethod
    def of(cls, folder: Path, claim: Callable[[Path], Hashable]) -> "MetricsFile":
        """The file in `folder`. `claim` gives this process's one claim on it, or raises if a job has it."""
        folder.mkdir(parents=True, exist_ok=True)
        held = claim(folder / _NAME)
        file = _shared[held] = _shared.get(held) or cls(folder / _NAME, held)
        file._users += 1
        return file

    def __init__(self, path: Path, claim: Hashable) -> None:
        self._path, self._claim, self._users = path, claim, 0
        self.config: Values = {}
        self.purge: Purge | None = None
        self._unwritten = bytearray()  # whole lines that the disk has not taken, and that go before `_last`
        self._last: Values = {}  # the open line, which is rewritten as values are added
        self._file = _open(path)
        self._start = self._end = self._found = self._repair_end()  # `_unwritten` is written at `_start`
        self._is_written, self._highest = True, -1
        # After a resume, the lines that it may log again: by step where they begin, and where they all end.
        self._beyond: dict[int, list[int]] = {}
        self._beyond_end = 0
        self._saved: int | None = None  # where the checkpoint's last line begins
        self._saved_is_highest = False  # no line before it has so high a step
        self._all_beyond = False  # a resume found no checkpoint

    def write(self, step: int, values: Values, added: Values) -> None:
        """Add to the last line if it is that of `step`, and no value of it is lost; else add a line."""
        last, values = self._last, {name: _as_text(value) for name, value in values.items()}
        if last.get("step") != step or any(last.get(name, value) != value for name, value in values.items()):
            self._end_line()
            self._last = {"step": step}
        self._last |= values | added
        self._is_written, self._highest = False, max(self._highest, step)
        self._flush()

    def position(self) -> Position:
        """The position for a checkpoint to note. The file is synced up to it, as the checkpoint will be."""
        self._flush()
        os.fsync(self._file.fileno())
        return self._start, bool(self._last), self._checksum(self._start)

    def resume(self, position: Position | None, step: int | None) -> None:
        """Find the lines beyond a checkpoint that was saved at `position`, after `step` was logged."""
        self._flush()
        self._end_line()
        self._beyond, self._beyond_end, self._all_beyond, self._highest = {}, self._end, False, -1
        if position is not None and position[0] <= self._end and self._checksum(position[0]) == position[2]:
            begin, self._saved = position[0], position[0] if position[1] else None
        else:  # the file was edited or is another, or the checkpoint is of a release that noted no position
            begin, self._saved = 0, None
            for at, logged in self._steps():
                if step is not None and logged <= step:
                    begin = self._saved = at
        for at, logged in self._steps():
            if at >= begin and at != self._saved:
                self._beyond.setdefault(logged, []).append(at)
            else:
                self._saved_is_highest, self._highest = logged > self._highest, max(self._highest, logged)

    def restart(self) -> None:
        """There is no checkpoint, so the job begins again: its first line will drop all that were there."""
        if self._end == self._found and self._is_written:
            self._all_beyond, self._beyond_end = self._end > 0, self._end

    def drop_repeated(self, step: int, names: Collection[str]) -> None:
        """If a line beyond the checkpoint has this step and one of these names, drop it and the rest.

        Those before it stay. The earlier job logged them after its save, and this one goes on past them.
        """
        saved, self._saved = self._saved, None
        if self._all_beyond:
            self._drop_from(0)
        elif saved is not None and _repeats(last := self._read(saved), step, names):
            end = saved + len(self._line(saved))
            self._drop_from(end)
            if self._end == end:  # the code after the save logs to the saved step, so its line goes on
                self._start, self._last = saved, last
                self.purge = Purge(self._highest + 1, last if self._saved_is_highest else {})
        elif step in self._beyond:
            for at in self._beyond[step]:
                if _repeats(self._read(at), step, names):
                    return self._drop_from(at)

    def close(self) -> None:
        try:
            self._flush()
        finally:
            self._users -= 1
            if not self._users:
                del _shared[self._claim]
                self._claim = None
                self._file.close()

    def _drop_from(self, begin: int) -> None:
        """Move the earlier job's lines from byte `begin` on to the other file. This job's own stay."""
        self._flush()
        self._end_line()
        if begin < self._beyond_end:
            with open(self._path, "rb") as file, open(self._path.with_name(_DROPPED), "ab") as dropped:
                file.seek(begin)
                for at in range(begin, self._beyond_end, _LONGEST):
                    dropped.write(file.read(min(_LONGEST, self._beyond_end - at)))
                dropped.flush()
                os.fsync(dropped.fileno())
                own = file.read()
            self._file.truncate(begin)
            self._start = self._end = begin
            self._unwritten, self._is_written = bytearray(own), False
            kept = [step for step, lines in self._beyond.items() if lines[0] < begin]
            self._highest = max([self._highest, *kept])
            self.purge = Purge(self._highest + 1, {})
        self._beyond, self._all_beyond = {}, False
        self._flush()

    def _end_line(self) -> None:
        if self._is_written:
            self._start = self._end
        else:
            self._unwritten += _encode(self._last)
        self._last = {}

    def _flush(self) -> None:
        if self._is_written:
            return
        found = os.fstat(self._file.fileno())
        if not found.st_nlink or found.st_size != self._end:  # something else has replaced or changed it
            self._file, old = _open(self._path), self._file
            old.close()
            self._start = self._end = self._repair_end()
            self._beyond, self._saved, self._all_beyond = {}, None, False
        line, at = _encode(self._last), self._start
        rest = memoryview(self._unwritten + line)
        while rest:
            count = os.pwrite(self._file.fileno(), rest, at)
            rest, at = rest[count:], at + count
            self._end = max(self._end, at)
        if at < self._end:
            self._file.truncate(at)
        self._start, self._end, self._unwritten, self._is_written = at - len(line), at, bytearray(), True

    def _repair_end(self) -> int:
        """Make the file end with a whole line, and return its size. A killed job's half line is dropped."""
        end = self._file.seek(0, os.SEEK_END)
        rest = os.pread(self._file.fileno(), _LONGEST, max(0, end - _LONGEST)).rpartition(b"\n")[2]
        if rest.startswith(b"{") and not rest.rstrip().endswith(b"}"):
            with open(self._path.with_name(_DROPPED), "ab") as dropped:
                dropped.write(rest + b"\n")
            return self._file.truncate(end - len(rest))
        return end + (self._file.write(b"\n") if rest else 0)

    def _checksum(self, end: int) -> int:
        return xxhash.xxh3_64_intdigest(
            os.pread(self._file.fileno(), min(end, _CHECKED), max(0, end - _CHECKED))
        )

    def _steps(self) -> Iterator[tuple[int, int]]:
        """Where each line that has a step begins, and that step."""
        at, begins = 0, True
        with open(self._path, "rb") as file:
            while piece := file.readline(_LONGEST):
                if begins and (found := _STEP.search(piece)):
                    yield at, int(found[1])
                at, begins = at + len(piece), piece.endswith(b"\n")

    def _line(self, at: int) -> bytes:
        with open(self._path, "rb") as file:
            file.seek(at)
            return file.readline(_LONGEST)

    def _read(self, at: int) -> Values:
        """A line's values, if it is as this class writes them: whole, flat, and within the limit."""
        line = self._line(at)
        with contextlib.suppress(ValueError, RecursionError):
            found = json.loads(line)
            if line.endswith(b"\n") and isinstance(found, dict):
                return found if all(isinstance(each, int | float | str) for each in found.values()) else {}
        return {}


def _open(path: Path) -> BinaryIO:
    return open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)


def _repeats(line: Values, step: int, names: Collection[str]) -> bool:
    return line.get("step") == step and (not names or not line.keys().isdisjoint(names))


def _encode(values: Values) -> bytes:
    return json.dumps(values).encode() + b"\n" if values else b""


def _as_text(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
