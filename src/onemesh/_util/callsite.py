"""The one walker of this thread's stack: whose code each frame runs, and which line of the user's to name."""

import enum
import functools
import itertools
import os
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from types import FrameType

Line = tuple[str, int]

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB, _SCRIPTS = (sysconfig.get_path(name) + os.sep for name in ("stdlib", "scripts"))


class Owner(enum.IntEnum):
    """Whose a file is, from the last that a report would blame to the first."""

    LIBRARY = 0  # onemesh's, torch's or Python's
    PACKAGE = 1  # another installed package's
    USER = 2


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """`frame` and its callers, innermost first. By default it is the frame that asks."""
    return _outward(frame or sys._getframe(1))


def _outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


@functools.cache
def is_library(filename: str) -> bool:
    """Whether a file belongs to onemesh, torch or Python itself, and so is never the line to blame."""
    if (
        filename.startswith((_OURS, "<frozen", "<eval_with_key>"))
        or f"-packages{os.sep}torch{os.sep}" in filename
    ):
        return True
    return filename.startswith(_STDLIB) and "-packages" not in filename


@functools.cache
def owner(filename: str) -> Owner:
    """Whose a file is. An installed command, such as `torchrun`, counts as a library."""
    if is_library(filename) or filename.startswith(_SCRIPTS):
        return Owner.LIBRARY
    is_foreign = filename == "<string>" or filename.endswith((".pyx", ".pxi"))  # Cython's have no folder
    return Owner.PACKAGE if f"-packages{os.sep}" in filename or is_foreign else Owner.USER


def library_frames() -> Iterator[FrameType]:
    """The frames of onemesh, torch and Python that stand between this call and anyone else's code."""
    return itertools.takewhile(lambda frame: not owner(frame.f_code.co_filename), _outward(sys._getframe(1)))


def user_frame() -> FrameType | None:
    """The innermost frame that is no library's."""
    for frame in _outward(sys._getframe(1)):
        if not (is_library(frame.f_code.co_filename) or _is_generated(frame)):
            return frame
    return None


def own_line() -> Line | None:
    """The innermost line of the user's own files; failing that, of a package other than torch."""
    fallback = None
    for frame in _outward(sys._getframe(1)):
        whose = owner(filename := frame.f_code.co_filename)
        if whose is Owner.USER:
            return filename, frame.f_lineno
        if whose and fallback is None:
            fallback = filename, frame.f_lineno
    return fallback


def _is_generated(frame: FrameType) -> bool:
    """Whether `torch.compile` wrote the code, which differs among the ranks."""
    return str(frame.f_globals.get("__name__")).startswith("torch._inductor")


def place(filename: str, line: int) -> str:
    """`train.py:47`: relative to the working directory where the file lies under it."""
    try:
        return f"{filename.removeprefix(os.getcwd() + os.sep)}:{line}"
    except FileNotFoundError:  # the working directory was deleted
        return f"{filename}:{line}"


def user_line() -> str | None:
    """The user's file and line that led to this call, or None if the stack holds none."""
    line = here()
    if line is None or f"{os.sep}click{os.sep}" in line[0]:
        return None
    return place(*line)


def here() -> Line | None:
    """The user's file and line, before `place` has worded them."""
    frame = user_frame()
    return (frame.f_code.co_filename, frame.f_lineno) if frame else None


def warn_here(message: str, category: type[Warning]) -> None:
    """`warnings.warn`, as if the user's line had called it."""
    frame = user_frame()
    registry = frame.f_globals.setdefault("__warningregistry__", {}) if frame else None
    warnings.warn_explicit(message, category, *(here() or ("onemesh", 0)), registry=registry)
