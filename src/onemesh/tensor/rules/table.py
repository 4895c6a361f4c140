"""The table of rules, by the names of torch's functions.

A rule gets the function and its arguments, with an `Operand` for each tensor. It returns one of three things:

- a `Plan`, which is remembered for calls of the same shapes;
- a function, which is called in the rule's place with the tensors themselves, and may return NotImplemented;
- None, which has the arguments gathered. So does any error that comes of arguments it did not expect.

Functions that torch writes in Python need no rule: their bodies run on the sharded tensors.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from onemesh.tensor.plans import Plan

Function = Callable[..., Any]
Answer = Plan | Function | None
F = TypeVar("F", bound=Function)

RULES: dict[str, Callable[..., Answer]] = {}
PYTHON: dict[Function, Callable[..., Answer]] = {}


def rule(names: str) -> Callable[[F], F]:
    """Enter a rule for the functions and methods of these names."""

    def enter(function: F) -> F:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return enter


def python_rule(func: Function) -> Callable[[F], F]:
    """Enter a rule for one of torch's Python functions, to spare a call the way through its body."""

    def enter(function: F) -> F:
        PYTHON[func] = function
        return function

    return enter


def composite(names: str) -> Callable[[F], F]:
    """Enter a function that always takes the tensors themselves, since it needs their values or dtypes."""

    def enter(function: F) -> F:
        rule(names)(lambda *args, **kwargs: function)
        return function

    return enter


def operator(names: str, composite: bool = False) -> Callable[[F], F]:
    """Enter a rule, or a `composite` function, for the aten operators of these names."""

    def enter(function: F) -> F:
        qualified = " ".join(f"aten::{name}" for name in names.split())
        rule(qualified)((lambda *args, **kwargs: function) if composite else function)
        return function

    return enter


_OPERATORS = {
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "invert": "bitwise_not",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "div": "div",
    **{name: name for name in "add sub mul pow neg abs matmul eq ne lt le gt ge".split()},  # noqa: SIM905
}


@functools.cache
def plain_name(name: str) -> str:
    """`add_` for `__iadd__`, and `add` for `__add__` and `__radd__`."""
    bare = name[2:-2] if name.startswith("__") else None
    if bare is None or bare in _OPERATORS:
        return _OPERATORS[bare] if bare else name
    if bare[0] in "ir" and bare[1:] in _OPERATORS and bare[1:] != "matmul":
        return _OPERATORS[bare[1:]] + "_" * (bare[0] == "i")
    return name


def writes(func: Function) -> bool:
    """Whether a function changes its first argument."""
    name = plain_name(getattr(func, "__name__", "").partition(".")[0])
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
