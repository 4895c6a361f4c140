"""`om.Lanes`: a stream in sub-streams, of which each rank reads only those that hold its rows.

A batch has one *slot* for each row: `batch_size / count` for each lane, lane by lane. Each rank has a fixed
share of the slots. Those of a lane that has ended stay empty.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from onemesh._torch.data_loaders import hide_worker
from onemesh._util import packing
from onemesh._util.seeds import key, now_and_then
from onemesh.errors import CheckpointError, InvalidArgumentError, RankError, require_integer
from onemesh.job.comm.group import Group
from onemesh.step.data import row_slicing
from onemesh.step.data.batch_exchange import CALL
from onemesh.step.data.batch_source import BEGIN_AGAIN, Pass, Source, other_rows
from onemesh.step.data.collating import Collator
from onemesh.step.data.digest import digest
from onemesh.step.data.introspection import Seeder
from onemesh.step.data.iterable import BatchIterator, IteratorState
from onemesh.step.data.partition import Form, Partition, Share
from onemesh.step.data.sample_pickling import PickledSamples, unpickle

_CALL = "a batch of lanes"


class Lanes:
    """A stream of which each rank reads only its part. Pass it to `run.loader`.

    A global batch holds `batch_size / count` samples of each lane, lane by lane, on any number of ranks.
    A lane that has ended leaves a gap, and the epoch ends with the longest.

    Args:
        make: `make(lane, count)` gives one lane's samples. It runs in each epoch, with torch, NumPy and
            `random` seeded by the lane and the epoch.
        count: The number of lanes. It divides `batch_size`, and stays the same at a resume.

    Example:
        ```py
        def read(lane, count):
            for path in paths[lane::count]:
                yield from torch.load(path)

        data = run.loader(om.Lanes(read, 64), batch_size=256)
        ```
    """

    def __init__(self, make: Callable[[int, int], Iterable[Any]], count: int) -> None:
        if not callable(make):
            raise InvalidArgumentError(
                f"om.Lanes takes a function of (lane, count), not a {type(make).__name__}",
                hint="for a Hugging Face stream, pass `lambda lane, count: stream.shard(count, lane)`",
            )
        self.make, self.count = make, require_integer("the count of lanes", count, 1)

    def __repr__(self) -> str:
        return f"Lanes({getattr(self.make, '__name__', type(self.make).__name__)}, {self.count})"


@dataclass
class _Status:
    """What all ranks learn of one lane after a batch."""

    checksums: dict[int, str] = field(default_factory=dict)  # by the number of the batch
    state: IteratorState | None = None


# By lane, its samples of one batch.
_Pieces = dict[int, tuple[list[Any], _Status]]


@dataclass
class _Reader(IterableDataset[Any]):
    """Reads `each` samples at a time from some lanes, also after their end. Workers divide the lanes."""

    lanes: Lanes
    mine: range
    each: int
    seed: int
    epoch: int
    first: int
    by_state: bool
    states: list[IteratorState | None] | None
    checked: int | None  # the earlier batch whose checksum is wanted
    seeds_own: bool  # whether the generators that `make` holds are seeded too

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        if info is None:
            return self._read(self.mine)
        hide_worker()  # or a lane would divide itself once more
        return map(packing.pack, self._read(self.mine[info.id :: info.num_workers]))

    def _read(self, lanes: range) -> Iterator[_Pieces]:
        iterators: dict[int, BatchIterator] = {}
        seeder = Seeder(self.lanes.make if self.seeds_own else None, "make")

        def take(number: int, reopen: bool) -> _Pieces:
            pieces: _Pieces = {}
            for lane in lanes:
                status, starts = _Status(), number == self.first
                if starts or reopen:
                    iterators[lane] = self._open(lane, number, seeder, status)
                samples = iterators[lane].take()
                status.state = iterators[lane].state
                if starts or now_and_then(number):
                    status.checksums[number] = digest(samples)
                pieces[lane] = samples, status
            return pieces

        for number in itertools.count(self.first):
            yield seeder.read(functools.partial(take, number, False), functools.partial(take, number, True))

    def _open(self, lane: int, start: int, seeder: Seeder, status: _Status) -> BatchIterator:
        """A lane at batch number `start`, from its saved state or by reading up to there."""
        make = functools.partial(self._make, lane)
        batches = BatchIterator(make, self.each, seeder, (self.seed, lane), self.epoch, self.by_state)
        if self.states and (state := self.states[lane]):
            batches.restore(state)
        while (number := batches.number) < start:
            samples = batches.take()
            if number == self.checked and start == self.first:
                status.checksums[number] = digest(samples)
        return batches

    def _make(self, lane: int) -> Any:
        try:
            return self.lanes.make(lane, self.lanes.count)
        except IndexError as error:
            raise InvalidArgumentError(
                f"making lane {lane} of {self.lanes.count} raised an IndexError, as when there are fewer "
                "files or shards than lanes",
                hint="use fewer lanes, which ranks can share, or divide the data into more files",
            ) from error


class LaneSource(Source):
    """Its cursor holds the number and the checksum of a recent batch, and the state of each lane."""

    def __init__(
        self, lanes: Lanes, batch_size: int | None, drop_last: bool, options: dict[str, Any], by_state: bool
    ) -> None:
        if batch_size is None or batch_size % lanes.count:
            raise InvalidArgumentError(
                f"a batch takes as many samples from each lane, but batch_size {batch_size} is no multiple "
                f"of the {lanes.count} lanes",
                hint="choose a count that divides batch_size, which is the rows over all ranks",
            )
        super().__init__(lanes, batch_size, drop_last, options)
        self._slots, self._each, self._by_state = batch_size, batch_size // lanes.count, by_state
        self.reads_ahead = False  # the rank itself collates

    def __len__(self) -> int:
        raise TypeError("a loader over lanes has no len()")

    def settings(self) -> dict[str, Any]:
        return {"lanes": self.dataset.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("lanes", self.dataset.count) != self.dataset.count:
            raise CheckpointError(
                f"this loader was saved with a count of {state['lanes']} lanes, and has {self.dataset.count}",
                hint=f"keep the count, which suits any number of ranks, or {BEGIN_AGAIN}",
            )

    def read(self, reading: Pass, ranks: Group) -> Iterator[Share]:
        form, cursor, first, each = reading.partition.form, reading.cursor or {}, reading.first, self._each
        slots = range(self._slots)
        if reading.partition.reads_a_part:
            slots = row_slicing.share(self._slots, ranks.rank, ranks.size)
        mine = range(slots.start // each, math.ceil(slots.stop / each)) if slots else range(0)
        states = cursor.get("states") if self._by_state else None
        recent: Any = cursor.get("checksum")
        checked = recent[0] if recent and reading.resumes and not (states and any(states)) else None
        seeds_own = cursor.get("seeds_own", not cursor)  # an epoch that 0.2 began goes on with its rows
        reader = _Reader(
            self.dataset,
            mine,
            each,
            reading.seed,
            reading.epoch,
            first,
            self._by_state,
            states,
            checked,
            seeds_own,
        )
        with contextlib.closing(self._pieces(reader)) as batches:
            for number, pieces in enumerate(batches, first):
                due = number == first or now_and_then(number)
                statuses = _exchange_statuses(ranks, pieces) if due or self._by_state else []
                if number == first and checked is not None and _checksum(statuses, checked) != recent[1]:
                    raise other_rows("a lane", reading)
                filled = (pair for lane in mine for pair in enumerate(pieces[lane][0], lane * each))
                samples = {slot: sample for slot, sample in filled if slot in slots}
                partition = replace(reading.partition, form=form)  # the one that `slots` were chosen for
                seed = key(reading.seed, "collate", number)
                if (share := self._share(samples, partition, reading.collator, ranks, seed)) is None:
                    return
                if share.refused:  # no filler could be sent, so all read all for the rest of this epoch
                    reading = replace(reading, partition=replace(partition, form=Form.WHOLE))
                    break
                if due:
                    share.checksum = _checksum(statuses, number)
                    recent = [number, share.checksum]
                states = [status.state for status in statuses] if self._by_state else None
                share.cursor = {"checksum": recent, "states": states, "seeds_own": seeds_own}
                yield share
                if share.refused:
                    break
                cursor = share.cursor
        yield from self.read(replace(reading, first=number, cursor=cursor, resumes=False), ranks)

    def _pieces(self, reader: _Reader) -> Generator[_Pieces, None, None]:
        workers = min(self._workers, len(reader.mine))
        if not workers:
            yield from reader
            return
        packed = iter(self._in_workers(reader, reader.seed, num_workers=workers, persistent_workers=False))
        while True:
            turns = [packing.unpack(*next(packed)) for _ in range(workers)]
            yield {lane: piece for pieces in turns for lane, piece in pieces.items()}

    def _share(
        self, samples: dict[int, Any], partition: Partition, collator: Collator, ranks: Group, seed: int
    ) -> Share | None:
        """From this rank's samples by their slots; None at the end of the epoch."""

        def collate(samples: dict[int, Any], total: int) -> Share:
            return collator.share(partition, list(samples.values()), list(samples), total, seed)

        if not partition.reads_a_part:
            return collate(samples, len(samples)) if len(samples) >= self._fewest else None
        # So that the ranks meet once, the counts travel with what they must tell each other anyway.
        ready = partition.form is Form.SAMPLES or len(samples) >= max(1, self._fewest // ranks.size)
        share = collate(samples, self._slots) if ready else None
        message = share.message(partition.withholds) if share and partition.exact else None
        found = ranks.exchange((len(samples), message), CALL, frozen=True)
        counts, messages = [count for count, _ in found], [message for _, message in found]
        if sum(counts) < self._fewest:
            return None
        if partition.form is Form.OWN and not all(counts):
            if not (filler := _first_row(ranks, counts, samples)):
                return Share(None, partition.form, sum(counts), seed, refused=True)
            share = share or collate(filler, self._slots)
        assert share is not None
        share.global_rows, share.rows = sum(counts), counts
        share.messages = messages if all(messages) else None
        return share


def _exchange_statuses(ranks: Group, pieces: _Pieces) -> list[_Status]:
    """Those of all lanes, in their order."""
    statuses: dict[int, _Status] = {}
    for theirs in ranks.exchange({lane: status for lane, (_, status) in pieces.items()}, _CALL):
        for lane, status in theirs.items():
            if statuses.setdefault(lane, status).checksums != status.checksums:
                raise RankError(
                    f"two ranks read lane {lane}, and must get the same samples from it, but they do not",
                    hint="a lane must depend on `lane`, `count` and the seeded generators alone, "
                    "not on the rank",
                )
    return [statuses[lane] for lane in sorted(statuses)]


def _checksum(statuses: list[_Status], number: int) -> str:
    return digest([status.checksums[number] for status in statuses])


def _first_row(ranks: Group, counts: list[int], samples: dict[int, Any]) -> dict[int, Any]:
    """The first sample of the global batch, for ranks that have none. Nothing if it cannot be sent."""
    holder = next(rank for rank, count in enumerate(counts) if count)
    pickled = PickledSamples(list(samples.items())[: ranks.rank == holder])
    message = ranks.exchange(pickled.message(None), _CALL)[holder]
    return {} if isinstance(message, str) else dict(unpickle(message))
