"""The one gate that all our calls to other ranks pass: it records each call's kind, number and line."""

from collections.abc import Sequence
from types import TracebackType

from onemesh.errors import user_frame


class Call:
    """One call to other ranks. A rank is inside `with call:` for as long as it waits for them.

    A call that is started now and awaited later is opened at its start and entered at the wait.
    """

    __slots__ = ("cause", "gate", "kind", "line", "number")

    def __init__(self, gate: "Gate", kind: str, cause: BaseException | None, number: int) -> None:
        self.gate, self.kind, self.cause, self.number = gate, kind, cause, number
        frame = user_frame()
        self.line = (frame.f_code.co_filename, frame.f_lineno) if frame else None

    def __enter__(self) -> "Call":
        self.gate.waiting = self
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.gate.waiting = None


class Gate:
    """Numbers this rank's calls. Ranks that are in step give the same number to the same kind."""

    def __init__(self) -> None:
        self.counts: dict[tuple[int, ...] | None, int] = {}
        self.waiting: Call | None = None

    def open(self, kind: str, cause: BaseException | None = None, ranks: Sequence[int] | None = None) -> Call:
        """Record the next call among `ranks` (default: all). `cause` is the exception that led here."""
        members = None if ranks is None else tuple(sorted(ranks))
        number = self.counts[members] = self.counts.get(members, 0) + 1
        return Call(self, kind, cause, number)
