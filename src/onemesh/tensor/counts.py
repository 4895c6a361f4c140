"""Ints that depend on the rows of a microbatch, so that a loss which divides by one can be weighed."""

import sys
from collections.abc import Callable
from typing import Any

from onemesh.tensor import origins
from onemesh.tensor.context import context
from onemesh.tensor.owners import Kind, Owners


class Count(int):
    """The size of a microbatch's sharded dim, a count of its items, or a multiple of either."""

    def __mul__(self, other: Any) -> Any:
        return type(self)(int.__mul__(self, other)) if type(other) is int else _times(self, other)

    __rmul__ = __mul__

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (self.real,)


class Rows(Count):
    """A count to which each row adds the same, such as `len(x)` or `x.numel()`."""


def size_of(owners: Owners) -> Count:
    """The size of a microbatch's sharded dim, as a `Count`."""
    return (Rows if owners.kind in (Kind.ROWS, Kind.SLICED) else Count)(owners.size)


def _origin(number: Any) -> origins.Origin:
    return origins.counted(number.real) if isinstance(number, Count) else origins.UNKNOWN


def _noting(name: str, operator: str, depth: int = 1) -> Callable[..., Any]:
    """A method that gives a plain number, and tells the microbatch what that is."""

    def method(count: Count, *others: Any) -> Any:
        if others and not isinstance(others[0], int | float):
            return NotImplemented
        if context.part is not None and (frame := sys._getframe(depth)) is origins.caller():
            sides = [_origin(count), *map(_origin, others)][:: -1 if name.startswith("__r") else 1]
            context.part.origins.note(origins.combined(operator, *sides) if others else sides[0], frame)
        number = float(count.real) if others and isinstance(others[0], float) else count.real
        return getattr(number, name)(*others)

    return method


_times = _noting("__mul__", "*", depth=2)
for _name, _operator in {"add": "+", "sub": "-", "truediv": "/", "floordiv": "//", "pow": "**"}.items():
    for _method in f"__{_name}__", f"__r{_name}__":
        setattr(Count, _method, _noting(_method, _operator))
for _method in "__int__", "__float__":
    setattr(Count, _method, _noting(_method, ""))
