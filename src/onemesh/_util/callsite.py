"""Find the user's line behind a call, to name it in errors, warnings and reports."""

import functools
import os
import sys
import sysconfig
import warnings
from types import FrameType

Line = tuple[str, int]

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep


@functools.cache
def is_library(filename: str) -> bool:
    """Whether a file belongs to onemesh, torch or Python itself, and so is never the line to blame."""
    if (
        filename.startswith((_OURS, "<frozen", "<eval_with_key>"))
        or f"-packages{os.sep}torch{os.sep}" in filename
    ):
        return True
    return filename.startswith(_STDLIB) and "-packages" not in filename


def user_frame() -> FrameType | None:
    """The innermost frame of the user's code."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (is_library(frame.f_code.co_filename) or _is_generated(frame)):
        frame = frame.f_back
    return frame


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
