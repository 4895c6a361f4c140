"""The figures in a line that a script prints."""

import re
from typing import NamedTuple

_NUMBER = re.compile(r"(?<![\w.:])-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?(?![\d:])|(?<=[A-Za-z]:)-?\d+\.\d+")
# Times, speeds, sizes and counts of ranks differ between runs, and rightly.
_BEFORE = re.compile(
    r"(time|took|elapsed|eta|duration|speed|through|/s|per_s|mem|rank|world|gpu|proc)\D*$", re.I
)
_AFTER = re.compile(
    r"\s*(m?s|secs?|seconds|min|minutes|h|[KMG]i?B|\w+/s\w*|ranks?|gpus?|proc\w*|devices?)\b", re.I
)
_NEAR = 200  # characters before a number in which its name is looked for


class Number(NamedTuple):
    """A printed number, its significant digits, and the value of the last of them."""

    value: float
    digits: int
    unit: float


def numbers(text: str) -> list[Number]:
    """Those that may be results."""
    found = []
    for match in _NUMBER.finditer(text):
        start, end = match.span()
        if not (_BEFORE.search(text, start - _NEAR, start) or _AFTER.match(text, end)):
            mantissa, _, exponent = match[0].lower().partition("e")
            unit = 10.0 ** (min(int(exponent or 0), 300) - len(mantissa.partition(".")[2]))
            found.append(Number(float(match[0]), len(mantissa.replace(".", "").lstrip("-0")), unit))
    return found


def tolerance(unit: float) -> float:
    """By how much a printed number may be off: its last decimal may have been rounded the other way."""
    return 1.5 * unit if unit < 1 else 0.0
