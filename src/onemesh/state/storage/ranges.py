"""Read many byte ranges of remote files in few requests, and fetch nothing twice that memory can hold."""

import bisect
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

import psutil
import xxhash

from onemesh.job.environment import identity
from onemesh.state.storage.files import FileReader, Read

Request = tuple[str, int, int]
"""A file, its first byte, and the one after its last."""
_Planned = tuple[Request, list[tuple[int, int, int]]]
"""A request, and for each range that it serves: the range's index, and the start and end that it covers."""

_LARGEST, _AT_ONCE = 16 << 20, 128 << 20  # bytes of one request, and of all that are under way
# A request takes about as long as this many bytes more, so a shorter gap between two ranges is fetched too.
_GAP = 256 << 10

_start = operator.itemgetter(0)


class RangeReader(FileReader):
    """Reads through `fetch`, which makes its requests at the same time.

    A load verifies the bytes that it then reads, so those are cached: up to a quarter of the free memory, for
    all ranks of the machine.
    """

    def __init__(self, fetch: Callable[[Sequence[Request]], list[bytes]]) -> None:
        self._fetch = fetch
        self._cache: dict[str, list[tuple[int, bytes]]] = {}
        self._room: int | None = None

    def fill(self, reads: Sequence[Read]) -> None:
        rest = sorted(filter(None, map(self._fill_from_cache, reads)), key=lambda each: each[:2])
        ranges = [(file, offset, len(memory)) for file, offset, memory in rest]
        for index, at, data in self._download(ranges, cache=False):
            rest[index].memory[at : at + len(data)] = data

    def checksums(self, file: str, ranges: Sequence[tuple[int, int]]) -> list[str]:
        digests = [xxhash.xxh3_64() for _ in ranges]
        for index, _, data in self._download([(file, *each) for each in ranges], cache=True):
            digests[index].update(data)
        return [digest.hexdigest() for digest in digests]

    def prefetch(self, ranges: Iterable[tuple[str, int, int]]) -> None:
        absent = [each for each in ranges if not self._cached_at(*each[:2])]
        for _ in self._download(sorted(absent), cache=True):
            pass

    def close(self) -> None:
        self._cache, self._room = {}, None

    def _download(
        self, ranges: Sequence[tuple[str, int, int]], cache: bool
    ) -> Iterator[tuple[int, int, memoryview]]:
        """The bytes of ascending ranges in chunks: the index of a range, an offset in it, and the bytes."""
        for batch in _batches(_plan(ranges)):
            responses = self._fetch([request for request, _ in batch])
            for ((file, start, _), served), data in zip(batch, responses, strict=True):
                if cache:
                    self._add_to_cache(file, start, data)
                for index, begin, end in served:
                    yield index, begin - ranges[index][1], memoryview(data)[begin - start : end - start]
            del responses  # before the next batch arrives

    def _add_to_cache(self, file: str, start: int, data: bytes) -> None:
        if self._room is None:
            self._room = psutil.virtual_memory().available // 4 // identity().local_size
        if len(data) <= self._room:
            self._room -= len(data)
            bisect.insort(self._cache.setdefault(file, []), (start, data), key=_start)

    def _fill_from_cache(self, read: Read) -> Read | None:
        """Fill as much of the beginning as is cached, and return the rest of the read."""
        file, offset, memory = read
        while found := self._cached_at(file, offset)[: len(memory)]:
            memory[: len(found)] = found
            offset, memory = offset + len(found), memory[len(found) :]
        return Read(file, offset, memory) if memory else None

    def _cached_at(self, file: str, offset: int) -> memoryview:
        cached = self._cache.get(file, [])
        after = bisect.bisect_right(cached, offset, key=_start)
        start, data = cached[after - 1] if after else (offset, b"")
        return memoryview(data)[offset - start :]


def _plan(ranges: Iterable[tuple[str, int, int]]) -> list[_Planned]:
    """Requests for ascending (file, offset, length): long ranges are split, and neighbours joined."""
    planned: list[_Planned] = []
    for index, (file, offset, length) in enumerate(ranges):
        for begin in range(offset, offset + length, _LARGEST):
            end = min(begin + _LARGEST, offset + length)
            (last, start, stop), served = planned[-1] if planned else (("", 0, 0), [])
            if last == file and start <= begin <= stop + _GAP and end - start <= _LARGEST:
                served.append((index, begin, end))
                planned[-1] = (file, start, max(stop, end)), served
            else:
                planned.append(((file, begin, end), [(index, begin, end)]))
    return planned


def _batches(planned: list[_Planned]) -> Iterator[list[_Planned]]:
    batch: list[_Planned] = []
    size = 0
    for each in planned:
        _, start, end = each[0]
        if size + end - start > _AT_ONCE:
            yield batch
            batch, size = [], 0
        batch.append(each)
        size += end - start
    if batch:
        yield batch
