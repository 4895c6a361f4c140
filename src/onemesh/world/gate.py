"""The one gate that all our calls to other ranks pass: it records each call's kind, number and line."""

from types import TracebackType

from onemesh.errors import user_frame


class Call:
    """One call to other ranks. A rank is inside `with call:` for as long as it waits for them.

    A call that is started now and awaited later is opened at its start and entered at the wait.
    """

    __slots__ = ("cause", "gate", "kind", "line", "number")

    def __init__(self, gate: "Gate", kind: str, cause: BaseException | None) -> None:
        self.gate, self.kind, self.cause, self.number = gate, kind, cause, gate.count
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
        self.count = 0
        self.waiting: Call | None = None

    def open(self, kind: str, cause: BaseException | None = None) -> Call:
        """Record the next call. `cause` is the exception that led this rank here, if one did."""
        self.count += 1
        return Call(self, kind, cause)
