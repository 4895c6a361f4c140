"""The numbers of `noise.py`, bit for bit, as Triton kernels. Only `fused.py` imports this."""

import triton
import triton.language as tl

from onemesh.tensor.random import noise

_GOLDEN, _STRIDE = tl.constexpr(noise.GOLDEN), tl.constexpr(noise.STRIDE)
_FIRST, _SECOND = map(tl.constexpr, noise.MULTIPLIERS)
_BASE = tl.constexpr(noise.BASE)
# These change from call to call, and must not make Triton compile again.
_OF_LINES = [
    "key",
    "salt",
    "lines",
    "listed",
    "o0",
    *(f"{name}{dim}" for name in "so" for dim in range(1, 6)),
]
_OF_TILES = ["key", "salt", "lines", "o0", "threshold", "shift", "odd"]


@triton.jit
def _hash(key: tl.tensor, stream: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The two words of an index, in one number."""
    x = key + stream.to(tl.uint64) * tl.full([], _STRIDE, tl.uint64)
    x = x + index.to(tl.uint64) * tl.full([], _GOLDEN, tl.uint64)
    x = (x ^ (x >> 30)) * tl.full([], _FIRST, tl.uint64)
    x = (x ^ (x >> 27)) * tl.full([], _SECOND, tl.uint64)
    x = x ^ (x >> 31)
    return tl.where(index != 0, x, tl.zeros_like(x))


@triton.jit
def _add(low: tl.tensor, high: tl.tensor, words: tl.tensor) -> tl.tuple:
    return low + words.to(tl.int32), high + ((words >> 32).to(tl.int32) & -2)


@triton.jit(do_not_specialize=_OF_LINES)
def hash_lines(
    words: tl.tensor,
    key: tl.int64,
    o0: tl.int64,
    o1: tl.int64,
    o2: tl.int64,
    o3: tl.int64,
    o4: tl.int64,
    o5: tl.int64,
    s1: tl.int32,
    s2: tl.int32,
    s3: tl.int32,
    s4: tl.int32,
    s5: tl.int32,
    lines: tl.int32,
    listed: tl.int32,
    salt: tl.int32,
    DIMS: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    """The two words of each line and of `listed` columns, which each thread would else work out again.

    Sizes `s` and offsets `o` are counted from the last dim.
    """
    line, seed = tl.program_id(0) * LINES + tl.arange(0, LINES), key.to(tl.uint64)
    nothing = tl.zeros([LINES], tl.int32)
    low, high = _add(nothing, nothing + 1, _hash(seed, salt + _BASE, tl.full([], 1, tl.int64)))
    rest, sizes, offsets = line, (s1, s2, s3, s4, s5), (o1, o2, o3, o4, o5)
    for at in tl.static_range(DIMS - 1):
        low, high = _add(low, high, _hash(seed, salt + at + 1, (rest % sizes[at]).to(tl.int64) + offsets[at]))
        rest = rest // sizes[at]
    tl.store(words + line, high.to(tl.int64) << 32 | low.to(tl.uint32).to(tl.int64), line < lines)
    tl.store(words + lines + line, _hash(seed, salt, line.to(tl.int64) + o0).to(tl.int64), line < listed)


@triton.jit(do_not_specialize=_OF_TILES)
def fill(
    out: tl.tensor,
    mask: tl.tensor,
    source: tl.tensor,
    words: tl.tensor,
    key: tl.int64,
    o0: tl.int64,
    columns: tl.tensor,
    lines: tl.int32,
    salt: tl.int32,
    threshold: tl.int32,
    shift: tl.int32,
    odd: tl.int32,
    scale: tl.float64,
    middle: tl.float32,
    KIND: tl.constexpr,
    LISTED: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Fill a tile of a contiguous tensor, whose last dim has `columns` and begins at `o0`."""
    across = tl.cdiv(columns, COLUMNS)
    line = tl.program_id(0) // across * LINES + tl.arange(0, LINES)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    seed, both = key.to(tl.uint64), tl.load(words + line, line < lines)
    low, high = both.to(tl.int32), (both >> 32).to(tl.int32)
    blank = tl.zeros([COLUMNS], tl.int32)
    if LISTED:
        hashes = tl.load(words + lines + column, column < columns).to(tl.uint64)
    else:
        hashes = _hash(seed, salt, column.to(tl.int64) + o0)
    column_low, column_high = _add(blank, blank, hashes)
    factor = high[:, None] + column_high[None, :]
    bits = ((low[:, None] + column_low[None, :]) * factor ^ factor) * factor

    where = line[:, None].to(tl.int64) * columns + column[None, :]
    inside = (line[:, None] < lines) & (column[None, :] < columns)
    if KIND == "bits":
        tl.store(out + where, bits, inside)
    elif KIND == "grid":
        points = ((bits >> shift) | odd).to(tl.float32) * tl.full([], scale, tl.float32) + middle
        tl.store(out + where, points, inside)
    else:
        kept = bits < threshold
        tl.store(mask + where, kept, inside)
        if KIND == "dropout":
            wide: tl.constexpr = tl.float64 if source.dtype.element_ty == tl.float64 else tl.float32
            x = tl.load(source + where, inside).to(wide)
            tl.store(out + where, x * kept.to(wide) * tl.full([], scale, wide), inside)
