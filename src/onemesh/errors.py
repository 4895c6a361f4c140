"""The errors that onemesh raises, and checks that raise them for users."""

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

from onemesh._util.callsite import user_line

_rank = 0


def set_rank(rank: int) -> None:
    """Name the rank that errors made in this process carry."""
    global _rank
    _rank = rank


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


class SpeedWarning(UserWarning):
    """The result is right, but every rank does much of the whole batch's work. See `om.local_map`."""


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
