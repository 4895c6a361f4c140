"""Name the loops that the script is in, and notice when a later run of it enters them."""

import ast
import functools
import itertools
import linecache
import os
import sys
from collections.abc import Callable, Collection, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from onemesh._util import callsite
from onemesh._util.callsite import is_library

# The script's frames, outermost first.
Stack = list[tuple[CodeType, int]]


class Stage(NamedTuple):
    """A loop that is open, such as `main: for epoch #1`, or a call. No line number, so it outlasts edits."""

    name: str
    head: range = range(0)  # the lines of a loop above its body
    end: int = 0  # the last line of its body
    line: int = 0  # where its frame stands


def stack() -> Stack:
    found = [(frame.f_code, frame.f_lineno or 0) for frame in callsite.frames()]
    return [(code, line) for code, line in found[::-1] if not is_library(code.co_filename)]


def common_start(one: Sequence[Stage], other: Sequence[Stage]) -> int:
    """The length of the start that two paths have in common."""
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a.name != b.name)
    return next(differing, min(len(one), len(other)))


def to_last_loop(path: list[Stage]) -> list[Stage]:
    """`path` without the calls at its end."""
    return path[: max((at for at, stage in enumerate(path, 1) if stage.head), default=0)]


@functools.lru_cache(maxsize=32)
def _parse(source: str) -> list[ast.For | ast.While]:
    try:
        nodes = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError):  # the file has changed since it was run
        return []
    return sorted((node for node in nodes if isinstance(node, ast.For | ast.While)), key=lambda n: n.lineno)


class Loops:
    """The loops of the script, as its source shows them."""

    def __init__(self) -> None:
        around = stack()
        self._around = set(around)  # frames that stay there hold the whole Run, as a test runner's do
        self._of = functools.cache(self._find)
        self.unwatch: Callable[[], None] = lambda: None
        self._tracer: Any = None
        for code, _ in around[-3:]:  # the files may be edited while the job runs
            linecache.checkcache(code.co_filename)
            linecache.getlines(code.co_filename)

    def path(self, frames: Stack) -> list[Stage]:
        """The loops and calls that lead to the end of `frames`."""
        path = []
        for (code, line), inner in itertools.zip_longest(frames, frames[1:]):
            if (code, line) in self._around:
                continue
            path += [one._replace(line=line) for one in self._of(code) if one.head.start <= line <= one.end]
            if inner:
                call, lines = f"{inner[0].co_name}(", linecache.getlines(code.co_filename)
                path.append(Stage(f"{call}) #{''.join(lines[code.co_firstlineno : line]).count(call)}"))
        return path

    def _find(self, code: CodeType) -> list[Stage]:
        """The loops from the start of a function on."""
        loops, names = [], []
        for node in _parse("".join(linecache.getlines(code.co_filename))):
            if node.lineno > code.co_firstlineno or code.co_name == "<module>":
                names.append(f"for {ast.unparse(node.target)}" if isinstance(node, ast.For) else "while")
                name = f"{code.co_name}: {names[-1]} #{names.count(names[-1])}"
                head = range(node.lineno, max(node.body[0].lineno, node.lineno + 1))
                loops.append(Stage(name, head, node.body[-1].end_lineno or 0))
        return loops

    def watch(self, names: Collection[str], tell: Callable[[FrameType, int, bool], None]) -> None:
        """Call `tell` before each line of the functions that have the named loops, until `unwatch`.

        It gets the frame, the line (0 at a return), and whether that heads such a loop. A debugger or
        another tracer is set aside meanwhile.
        """
        self.unwatch()
        functions, process = {name.partition(":")[0] for name in names}, os.getpid()
        earlier: Any = sys.gettrace()
        theirs: dict[FrameType, Any] = {}

        @functools.cache
        def heads(code: CodeType) -> set[int]:
            return {line for loop in self._of(code) if loop.name in names for line in loop.head}

        def on_call(frame: FrameType, event: str, _: object) -> Any:
            if os.getpid() != process:  # a loader's worker
                sys.settrace(None)
            code = frame.f_code
            return on_line if code.co_name in functions and not is_library(code.co_filename) else None

        def on_line(frame: FrameType, event: str, _: object) -> Any:
            if event != "exception" and self.unwatch is unwatch:
                line = frame.f_lineno if event == "line" else 0
                tell(frame, line, line in heads(frame.f_code))
            return frame.f_trace

        def unwatch() -> None:
            self.unwatch, self._tracer = lambda: None, None
            for frame, tracer in theirs.items():
                frame.f_trace = tracer
            theirs.clear()
            if sys.gettrace() in (on_call, None):
                sys.settrace(earlier)

        for frame in callsite.frames():
            theirs[frame], frame.f_trace = frame.f_trace, on_call(frame, "call", None)
        self.unwatch, self._tracer = unwatch, on_call
        sys.settrace(on_call)

    def pause(self, paused: bool) -> None:
        """Let code run at full speed, unwatched, or watch it again."""
        if self._tracer and sys.gettrace() in (self._tracer, None):
            sys.settrace(None if paused else self._tracer)
