"""A model of CUDA's caching allocator (c10/cuda/CUDACachingAllocator.cpp), as arithmetic on addresses."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field

from onemesh.tools.fit.gpus import MIB

_ROUND, _SMALL, _OWN_SEGMENT = 512, MIB, 10 * MIB
_SMALL_SEGMENT, _LARGE_SEGMENT = 2 * MIB, 20 * MIB
_ADDRESSES = 1 << 50  # of a segment that can expand


def _up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


@dataclass(eq=False, slots=True)
class Block:
    """A stretch of a segment, between its neighbours. One that is not `mapped` has no memory behind it."""

    pool: "_Pool"
    start: int
    size: int
    mapped: bool = True
    used: bool = False
    before: "Block | None" = None
    after: "Block | None" = None

    def split(self, size: int) -> "Block":
        """Keep the first `size` bytes, and return the rest."""
        rest = Block(self.pool, self.start + size, self.size - size, self.mapped, False, self, self.after)
        if self.after is not None:
            self.after.before = rest
        self.size, self.after = size, rest
        return rest


@dataclass(eq=False)
class _Pool:
    """The unused blocks of one stream, for small or for large tensors."""

    small: bool
    cached: list[tuple[int, int, Block]] = field(default_factory=list)
    unmapped: dict[int, Block] = field(default_factory=dict)

    def take(self, block: Block) -> None:
        if block.mapped:
            del self.cached[bisect.bisect_left(self.cached, (block.size, block.start))]
        else:
            del self.unmapped[block.start]

    def put(self, block: Block) -> Block:
        """Keep a block, joined with those neighbours that are like it."""
        for other in (block.after, block.before):
            if other is not None and not other.used and other.mapped == block.mapped:
                self.take(other)
                block, last = (block, other) if other is block.after else (other, block)
                block.size, block.after = block.size + last.size, last.after
                if last.after is not None:
                    last.after.before = block
        if block.mapped:
            bisect.insort(self.cached, (block.size, block.start, block))
        else:
            self.unmapped[block.start] = block
        return block


class Allocator:
    """One GPU's allocator. Where the real one would run out of memory, it counts a failure and goes on.

    Attributes:
        allocated: The bytes of the blocks in use, as `torch.cuda.memory_allocated` counts them.
        reserved: The bytes taken from the GPU.
        peak_since_reset: Of `allocated`, as `torch.cuda.max_memory_allocated` counts it.
        retries: How often the cache had to be given back to the GPU.
        failures: How often that was not enough.
    """

    def __init__(self, capacity: int, expandable: bool = False) -> None:
        self.capacity, self.expandable = capacity, expandable
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0
        self.peak_since_reset = self.retries = self.failures = 0
        self._pools: dict[tuple[int, bool], _Pool] = {}
        self._end = 0

    def allocate(self, size: int, stream: int = 0) -> Block:
        """A block for `size` bytes. Streams share no memory."""
        size = _up(size, _ROUND)
        small = size <= _SMALL
        pool = self._pools.get((stream, small)) or self._pools.setdefault((stream, small), _Pool(small))
        block = self._best_fit(pool, size)
        if block is None:
            self.make_room(lambda: self._growth(pool, size))
            block = self._expand(pool, size) if self.expandable else self._new_segment(pool, size)
        pool.take(block)
        block.used = True
        if block.size - size > (0 if small or self.expandable else _SMALL):
            pool.put(block.split(size))
        self.allocated += block.size
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        self.peak_since_reset = max(self.peak_since_reset, self.allocated)
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return block

    def make_room(self, needed: Callable[[], int]) -> None:
        """Give the cache back, if the GPU has fewer bytes left than are needed."""
        if self.reserved + needed() > self.capacity:
            self.retries += 1
            self.empty_cache()
            self.failures += self.reserved + needed() > self.capacity

    def free(self, block: Block) -> None:
        """Put a block into the cache."""
        self.allocated -= block.size
        block.used = False
        block.pool.put(block)

    def empty_cache(self) -> None:
        """Give back whole segments, or the whole pages of those that can expand."""
        for pool in self._pools.values():
            for _, _, block in list(pool.cached):
                if self.expandable:
                    self._unmap(block)
                elif block.before is None and block.after is None:
                    pool.take(block)
                    self.reserved -= block.size

    def _best_fit(self, pool: _Pool, size: int) -> Block | None:
        cached, index = pool.cached, bisect.bisect_left(pool.cached, (size,))
        if index == len(cached):
            return None
        while self.expandable and index + 1 < len(cached):  # a block that can grow is kept for last
            if _reach(cached[index + 1][2]) >= _reach(cached[index][2]):
                break
            index += 1
        return cached[index][2]

    def _growth(self, pool: _Pool, size: int) -> int:
        if self.expandable:
            return sum(length for _, length in self._pages(pool, size))
        return _SMALL_SEGMENT if pool.small else _LARGE_SEGMENT if size < _OWN_SEGMENT else _up(size, 2 * MIB)

    def _new_segment(self, pool: _Pool, size: int) -> Block:
        length = self._growth(pool, size)
        self.reserved, self._end = self.reserved + length, self._end + length
        return pool.put(Block(pool, self._end - length, length))

    def _pages(self, pool: _Pool, size: int) -> list[tuple[Block, int]]:
        """The gaps to map, and how much of each, for the lowest stretch of `size` unused bytes."""
        if not pool.unmapped:
            pool.put(Block(pool, 0, _ADDRESSES, mapped=False))
        for _, gap in sorted(pool.unmapped.items()):
            block: Block | None = gap.before if gap.before is not None and not gap.before.used else gap
            missing, pages = size, []
            while missing > 0 and block is not None and not block.used:
                if not block.mapped:
                    pages.append((block, min(block.size, _up(missing, _page(pool)))))
                missing, block = missing - block.size, block.after
            if missing <= 0:
                return pages
        raise MemoryError(f"no GPU has addresses for {size} bytes")

    def _expand(self, pool: _Pool, size: int) -> Block:
        for gap, length in self._pages(pool, size):
            pool.take(gap)
            rest = gap.split(length) if length < gap.size else None
            gap.mapped = True
            if rest is not None:
                pool.put(rest)
            self.reserved += length
            block = pool.put(gap)
        return block

    def _unmap(self, block: Block) -> None:
        pool = block.pool
        start, end = _up(block.start, _page(pool)), (block.start + block.size) // _page(pool) * _page(pool)
        if start < end:
            pool.take(block)
            pages = block.split(start - block.start) if start > block.start else block
            tail = pages.split(end - start) if end - start < pages.size else None
            pages.mapped = False
            self.reserved -= pages.size
            for piece in {block, tail} - {pages, None}:
                pool.put(piece)  # type: ignore[arg-type]
            pool.put(pages)


def _page(pool: _Pool) -> int:
    return _SMALL_SEGMENT if pool.small else _LARGE_SEGMENT


def _reach(block: Block) -> int:
    return block.size + (block.after.size if block.after is not None and not block.after.mapped else 0)
