"""Copy the stack of a running thread, a traceback or a crash dump, and show it in a few lines.

Only this module touches another thread's frames, and it holds off the collector meanwhile. Before Python 3.12
a finalizer could let that thread go on, and `f_back` would then write into a frame that is gone. And to free
a `threading.local` takes the lock on the list of threads, which `sys._current_frames` already holds.
"""

import contextlib
import linecache
import os
import re
import sys
import threading
import traceback
from types import CodeType
from typing import NamedTuple

from onemesh._util import callsite
from onemesh._util.callsite import Owner, is_library, owner, place
from onemesh._util.gc_pause import uncollected

STACK_LINES = 9  # of a rank that waits
_THREAD_START = ("_bootstrap", "_bootstrap_inner")
_PLUMBING = ("_wrapped_call_impl", "_call_impl", "decorate_context", "decorate_autocast", *_THREAD_START)
_PATCHES = re.compile(r"/onemesh/(_torch|tools/virtual_gpu)/")
_LAUNCHER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "launcher", "")
_undisturbed = uncollected if sys.version_info < (3, 12) else contextlib.nullcontext


class Position(NamedTuple):
    """A copy of a running frame. Two are equal only if it has not run an instruction between them."""

    code: CodeType
    instruction: int
    line: int


class Frame(NamedTuple):
    """One entry of a traceback. Lists of them begin with the outermost."""

    filename: str
    line: int
    name: str


def positions(thread: int | None = None) -> list[Position]:
    """The stack of a thread, by default the main one, the innermost frame first."""
    with _undisturbed():
        top = sys._current_frames().get(thread or threading.main_thread().ident or 0)
        return [Position(f.f_code, f.f_lasti, f.f_lineno or 0) for f in callsite.frames(top)] if top else []


def handled() -> BaseException | None:
    """The exception that the main thread is handling."""
    with _undisturbed():
        found: object = sys._current_exceptions().get(threading.main_thread().ident or 0)
    error = found[1] if isinstance(found, tuple) else found  # a tuple before Python 3.12
    return error if isinstance(error, BaseException) else None


def frames_of(error: BaseException) -> list[Frame]:
    """An exception's traceback."""
    steps = traceback.walk_tb(error.__traceback__)
    return _after_start([Frame(at.f_code.co_filename, line or 0, at.f_code.co_name) for at, line in steps])


def stack_of(positions: list[Position]) -> list[Frame]:
    """A running thread's stack as a traceback."""
    return _after_start([Frame(code.co_filename, line, code.co_name) for code, _, line in positions[::-1]])


def read_dump(text: str) -> list[Frame]:
    """The stack in faulthandler's last dump: that of the thread that crashed, else of the main thread."""
    threads = re.split(r"(?m)^(Current thread(?= 0x)|Thread|Stack)\b.*:$", text)
    if len(threads) < 3:
        return []
    crashed = "Fatal Python error" in text and "Current thread" in threads
    at = len(threads) - threads[::-1].index("Current thread") if crashed else -1
    found = re.findall(r'File "(.*)", line (\d+) in (.*)', threads[at])
    return _after_start([Frame(name, int(line), function) for name, line, function in reversed(found)])


def user_place(frames: list[Frame]) -> str:
    """The innermost line of the user's own code; failing that, of a package other than torch."""
    best = max(reversed(frames), key=lambda frame: owner(frame.filename), default=None)
    return place(best.filename, best.line) if best and owner(best.filename) else ""


def show(frames: list[Frame], lines: int) -> list[str]:
    """About `lines` lines of a stack: the user's innermost frames and the very last are kept longest."""
    if not shows_all():
        frames = [frame for frame in frames[:-1] if not _is_plumbing(frame)] + frames[-1:]
    kept = list(range(len(frames)))
    if 2 * len(frames) > lines and not shows_all():

        def worth(index: int) -> tuple[bool, Owner, int]:
            return index == len(frames) - 1, owner(frames[index].filename), index or len(frames)

        kept = sorted(sorted(kept, key=worth)[-max(2, (lines - 1) // 2) :])
    text = []
    for index in kept:
        filename, line, name = frames[index]
        text.append(f'    File "{place(filename, line).rpartition(":")[0]}", line {line}, in {name}')
        if source := linecache.getline(filename, line).strip():
            text.append(f"      {source}")
    if len(kept) < len(frames):
        text.append(f"    ({len(frames) - len(kept)} frames left out; ONEMESH_TRACEBACK=full shows all)")
    return text


def _is_plumbing(frame: Frame) -> bool:
    """Whether a frame only passes a call on."""
    names = frame.name in _PLUMBING or frame.filename.endswith("/torch/overrides.py")
    return is_library(frame.filename) and (names or bool(_PATCHES.search(frame.filename)))


def shows_all() -> bool:
    """Whether the user wants whole tracebacks."""
    return os.environ.get("ONEMESH_TRACEBACK") == "full"


def _after_start(frames: list[Frame]) -> list[Frame]:
    """Drop the launcher's frames, with which a forked rank's stack begins."""
    last = max((index for index, frame in enumerate(frames) if frame.name == "_enter_rank"), default=0)
    return [frame for frame in frames[last:] if not frame.filename.startswith(_LAUNCHER)]
