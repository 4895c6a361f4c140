"""The errors that onemesh raises, and checks that raise them for users."""

import functools
import math
import numbers
import operator
import os
import sys
import sysconfig
from collections.abc import Callable
from types import FrameType
from typing import Any

_OURS = os.path.dirname(__file__) + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_rank = 0


def set_rank(rank: int) -> None:
    """Name the rank that errors made in this process carry."""
    global _rank
    _rank = rank


@functools.cache
def is_library(filename: str) -> bool:
    """Whether a file belongs to onemesh, torch or Python itself, and so is never the line to blame."""
    if filename.startswith((_OURS, "<frozen")) or f"-packages{os.sep}torch{os.sep}" in filename:
        return True
    return filename.startswith(_STDLIB) and "-packages" not in filename


def user_frame(frame: FrameType | None = None) -> FrameType | None:
    """The innermost frame of the user's code, from `frame` (default: the caller's) outwards."""
    frame = frame or sys._getframe(1)
    while frame is not None and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def place(filename: str, line: int) -> str:
    """`train.py:47`: relative to the working directory where the file lies under it."""
    try:
        return f"{filename.removeprefix(os.getcwd() + os.sep)}:{line}"
    except FileNotFoundError:  # the working directory was deleted
        return f"{filename}:{line}"


def user_line() -> str | None:
    """The user's file and line that led to this call, or None if the stack holds none."""
    frame = user_frame()
    if frame is None or f"{os.sep}click{os.sep}" in frame.f_code.co_filename:
        return None
    return place(frame.f_code.co_filename, frame.f_lineno)


def name_ranks(ranks: list[int]) -> str:
    """`rank 3`, or `ranks 0-2, 5`."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
    return f"rank {text}" if len(ranks) == 1 else f"ranks {text}"


def by_rank(values: list[Any]) -> str:
    """`8 on ranks 0-2; 7 on rank 3`, from one value per rank."""
    groups: dict[str, list[int]] = {}
    for rank, value in enumerate(values):
        groups.setdefault(str(value), []).append(rank)
    return "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in groups.items())


class Error(Exception):
    """The base of all that onemesh raises.

    Attributes:
        message: What was expected and what came.
        hint: What to do about it, or None.
        rank: The rank on which it arose.
        where: The user's file and line, or None.
    """

    def __init__(
        self, message: str = "", *, hint: str | None = None, rank: int | None = None, where: str | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.rank = _rank if rank is None else rank
        self.where = user_line() if where is None else where

    def __str__(self) -> str:
        text = f"{self.message} ({self.where})" if self.where else self.message
        return f"{text}\nhint: {self.hint}" if self.hint else text

    def __reduce__(self) -> tuple[Any, ...]:
        # OSError's own would drop the attributes.
        return type(self), (self.message,), self.__dict__


EnforceNotMet = Error


class InvalidArgumentError(Error, ValueError):
    """An argument has a value that cannot work."""


class NotFoundError(Error, FileNotFoundError):
    """A file or folder does not exist."""


class UnimplementedError(Error, NotImplementedError):
    """onemesh cannot do this."""


class UnavailableError(Error, RuntimeError):
    """This machine lacks what was asked for, such as a GPU."""


class DeviceMismatchError(Error, RuntimeError):
    """Tensors that must share a device do not."""


class ShapeMismatchError(Error, RuntimeError):
    """Shapes or structures that must agree do not."""


class PlacementError(Error, RuntimeError):
    """A global tensor's placement or layout cannot work."""


class CheckpointError(Error, RuntimeError):
    """A checkpoint cannot be written, is damaged, or does not fit the live state."""


class RankError(Error, RuntimeError):
    """A rank failed, or the ranks disagree."""


class HangError(Error, RuntimeError):
    """Ranks wait for each other and cannot go on."""


class ExactnessWarning(UserWarning):
    """The result may depend on the number of ranks."""


class CheckpointWarning(UserWarning):
    """A checkpoint was passed over, or does not hold quite what the script may expect."""


def require_integer(name: str, value: Any, least: int, most: float = math.inf) -> int:
    """`value` as an int, if it is an integer of any type in that range."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        kind = "a positive integer" if least == 1 else f"an integer from {least} to {most}"
        raise InvalidArgumentError(f"{name} must be {kind}, not {value!r}")
    return int(value)


def enforce(condition: object, message: str = "a check failed", error: type[Exception] = Error) -> None:
    """Raise `error(message)` unless `condition` holds. Unlike `assert`, it stays on under `python -O`."""
    if not condition:
        raise error(message)


def _compare(
    holds: Callable[[Any, Any], Any], sign: str, a: Any, b: Any, message: str, error: type[Exception]
) -> None:
    result = holds(a, b)
    if hasattr(result, "all"):  # tensors and arrays differ if one element does; all else holds for each
        result = result.any() if holds is operator.ne else result.all()
    if not result:
        raise error(f"{message}{': ' if message else ''}expected {a!r} {sign} {b!r}")


def enforce_eq(a: Any, b: Any, message: str = "", error: type[Exception] = Error) -> None:
    """Raise `error`, showing both values, unless `a == b`."""
    _compare(operator.eq, "==", a, b, message, error)


def enforce_ne(a: Any, b: Any, message: str = "", error: type[Exception] = Error) -> None:
    """Raise `error`, showing both values, unless `a != b`."""
    _compare(operator.ne, "!=", a, b, message, error)


def enforce_lt(a: Any, b: Any, message: str = "", error: type[Exception] = Error) -> None:
    """Raise `error`, showing both values, unless `a < b`."""
    _compare(operator.lt, "<", a, b, message, error)


def enforce_le(a: Any, b: Any, message: str = "", error: type[Exception] = Error) -> None:
    """Raise `error`, showing both values, unless `a <= b`."""
    _compare(operator.le, "<=", a, b, message, error)


def enforce_gt(a: Any, b: Any, message: str = "", error: type[Exception] = Error) -> None:
    """Raise `error`, showing both values, unless `a > b`."""
    _compare(operator.gt, ">", a, b, message, error)


def enforce_ge(a: Any, b: Any, message: str = "", error: type[Exception] = Error) -> None:
    """Raise `error`, showing both values, unless `a >= b`."""
    _compare(operator.ge, ">=", a, b, message, error)
