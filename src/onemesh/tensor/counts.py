"""Numbers that depend on the rows of a microbatch, so that a loss which divides by one can be weighed."""

from collections.abc import Callable
from typing import Any

from onemesh.tensor.context import context


class Count(int):
    """The size of a microbatch's sharded dim, a count of its items, or a multiple of either."""

    def __mul__(self, other: Any) -> Any:
        if type(other) is int:
            return Count(int.__mul__(self, other))
        return left(int.__int__(self) * other) if isinstance(other, int | float) else NotImplemented

    __rmul__ = __mul__

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int.__int__(self),)


def left(number: Any) -> Any:
    """Note a plain number that depends on the microbatch, by its value, since its type cannot tell."""
    if context.part is not None and isinstance(number, int | float):
        context.part.note(number)
    return number


def _leaving(name: str) -> Callable[..., Any]:
    return lambda count, *others: left(getattr(int, name)(count, *others))


for _name in "add radd sub truediv rtruediv floordiv float".split():  # noqa: SIM905
    setattr(Count, f"__{_name}__", _leaving(f"__{_name}__"))
