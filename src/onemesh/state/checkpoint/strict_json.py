"""Parse JSON from files that may be damaged: within limits, and with a `DamageError` for any fault."""

import contextlib
import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from onemesh._util.gc_pause import uncollected
from onemesh.errors import Error
from onemesh.state.storage.files import DamageError, Place, wrong_format

MAX_BYTES = 256 << 20


class Limits(NamedTuple):
    """What a kind of file may have. docs/checkpoint-format.md has the table."""

    size: int
    nesting: int
    values: float


OURS = Limits(MAX_BYTES, 160, math.inf)  # these have a checksum, which shows that a save wrote them
INDEX = Limits(128 << 20, 16, 1_000_000)
HEADER = Limits(100_000_000, 16, 2_000_000)  # the size is the safetensors library's own limit
SETTINGS = Limits(16 << 20, 16, 1_000_000)


def dumps(document: Any) -> bytes:
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


def read(path: Place, limits: Limits) -> Any:
    """The JSON in a file."""
    return parse(path, path.read_bytes(limits.size), limits)


@uncollected()
def parse(path: object, data: bytes, limits: Limits = OURS) -> Any:
    """The JSON in `data`. It is measured first: the parser recurses, and a value takes some 100 bytes."""
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_MARKS)
    depth = in_string = values = 0
    for begin in range(0, len(marks), 1 << 18):
        block = np.frombuffer(marks[begin : begin + (1 << 18)], np.uint8)
        outside = 1 - ((np.cumsum(block == ord('"')) + in_string) & 1)
        depths = depth + np.cumsum(_STEPS[block] * outside)
        depth, in_string, values = depths[-1], 1 - outside[-1], values + _OPENS[block] @ outside
        if depths.max() > limits.nesting:
            raise DamageError(f"{path} is nested deeper than the limit of {limits.nesting} levels")
        if values > limits.values:
            raise DamageError(f"{path} has more values than the limit of {limits.values:,}")
    try:
        return json.loads(data.decode("utf-8-sig"))
    except ValueError as error:
        raise wrong_format(path, data[:64]) or DamageError(f"{path} is not valid JSON: {error}") from None


_NOT_MARKS = bytes(byte for byte in range(256) if byte not in b'"[]{},')
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)])
_OPENS = np.array([int(byte in b"[{,") for byte in range(256)])  # a value follows


@contextlib.contextmanager
def validating(path: object, what: str) -> Iterator[None]:
    """A block that takes a document apart. Whatever goes wrong in it is the document's fault."""
    try:
        yield
    except Error:
        raise
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise DamageError(f"{path} is not a valid {what}: {reason}") from None


def count(value: Any) -> int:
    """`value`, if it is a size or an offset."""
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{value!r:.40} is not a size")
    return value


def counts(numbers: list[Any]) -> tuple[int, ...]:
    """`numbers`, if they are a shape or an index."""
    if len(numbers) > 64:
        raise ValueError(f"a tensor has {len(numbers)} dims")
    return tuple(map(count, numbers))


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{value!r:.40} is not a string")
    return value
