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
        if not _BEFORE.search(text, match.start() - _NEAR, match.start()) and not _AFTER.match(
            text, match.end()
        ):
            mantissa, _, exponent = match[0].lower().partition("e")
            unit = 10.0 ** (min(int(exponent or 0), 300) - len(mantissa.partition(".")[2]))
            found.append(Number(float(match[0]), len(mantissa.replace(".", "").lstrip("-0")), unit))
    return found
