"""A stream in lanes, of which each rank reads only those that hold its rows."""

import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from onemesh._torch.workers import hide_worker
from onemesh._util import packing
from onemesh._util.seeds import key, now_and_then
from onemesh.errors import CheckpointError, InvalidArgumentError, RankError, require_integer
from onemesh.job.comm.group import Group
from onemesh.step.current.generators import Seeder
from onemesh.step.data import shares
from onemesh.step.data.assembly import CALL
from onemesh.step.data.cut import Form, Share
from onemesh.step.data.digest import digest
from onemesh.step.data.holdings import OwnSeeder
from onemesh.step.data.parcels import Parcel, opened
from onemesh.step.data.sources import BEGIN_AGAIN, Pass, Source, in_workers, other_rows
from onemesh.step.data.taps import Mark, Tap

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
class _Note:
    """What all ranks learn of one lane's part of a batch."""

    checksums: dict[int, str] = field(default_factory=dict)  # by the number of the batch
    state: Mark | None = None


# By lane, its samples of one batch.
_Pieces = dict[int, tuple[list[Any], _Note]]


@dataclass
class _Reader(IterableDataset[Any]):
    """Reads some lanes in step, and goes on after they have ended. Workers divide the lanes."""

    lanes: Lanes
    mine: range
    each: int
    seed: int
    epoch: int
    first: int
    by_state: bool
    states: list[Mark | None] | None
    checked: int | None  # the earlier batch whose checksum is wanted
    seeds_own: bool

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        if info is None:
            return self._read(self.mine)
        mine = self.mine[info.id :: info.num_workers]
        hide_worker()  # or a lane would divide itself once more
        return map(packing.pack, self._read(mine))

    def _read(self, lanes: range) -> Iterator[_Pieces]:
        taps: dict[int, Tap] = {}
        seeder = OwnSeeder(self.lanes.make if self.seeds_own else None, "make")

        def take(number: int, reopen: bool) -> _Pieces:
            pieces: _Pieces = {}
            for lane in lanes:
                note, starts = _Note(), number == self.first
                if starts or reopen:
                    taps[lane] = self._tap(lane, number, seeder, note)
                samples = taps[lane].take(seeder)
                note.state = taps[lane].state
                if starts or now_and_then(number):
                    note.checksums[number] = digest(samples)
                pieces[lane] = samples, note
            return pieces

        for number in itertools.count(self.first):
            yield seeder.read(functools.partial(take, number, False), functools.partial(take, number, True))

    def _make(self, lane: int) -> Any:
        try:
            return self.lanes.make(lane, self.lanes.count)
        except IndexError as error:
            raise InvalidArgumentError(
                f"making lane {lane} of {self.lanes.count} raised an IndexError, as when there are fewer "
                "files or shards than lanes",
                hint="use fewer lanes, which ranks can share, or divide the data into more files",
            ) from error

    def _tap(self, lane: int, start: int, seeder: Seeder, note: _Note) -> Tap:
        make = functools.partial(self._make, lane)
        tap = Tap(make, self.each, (self.seed, lane), self.epoch, self.by_state)
        if self.states and (state := self.states[lane]):
            tap.restore(state, seeder)
        while (number := tap.number) < start:
            samples = tap.take(seeder)
            if number == self.checked and start == self.first:
                note.checksums[number] = digest(samples)
        return tap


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
        self.dataset, self._size, self._drop_last, self._options = lanes, batch_size, drop_last, options
        self._each, self._by_state = batch_size // lanes.count, by_state

    def __len__(self) -> int:
        raise TypeError("a loader over lanes has no len()")

    def form(self) -> dict[str, Any]:
        return {"lanes": self.dataset.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("lanes", self.dataset.count) != self.dataset.count:
            raise CheckpointError(
                f"this loader was saved with a count of {state['lanes']} lanes, and has {self.dataset.count}",
                hint=f"keep the count, which suits any number of ranks, or {BEGIN_AGAIN}",
            )

    def read(self, reading: Pass) -> Iterator[Share]:
        cut, ranks, cursor = replace(reading.cut), reading.ranks, reading.cursor or {}
        slots = shares.share(self._size, ranks.rank, ranks.size) if cut.reads_a_part else range(self._size)
        states, recent = cursor.get("states") if self._by_state else None, cursor.get("checksum")
        checked = recent[0] if recent and reading.resumes and not (states and any(states)) else None
        seeds_own = cursor.get("seeds_own", not cursor)  # an epoch that 0.2 began goes on with its rows
        all_pieces = self._pieces(reading, slots, states, checked, seeds_own)
        for number, pieces in enumerate(all_pieces, reading.first):
            due, notes = number == reading.first or now_and_then(number), {}
            if due or self._by_state:
                notes = _merge(ranks.exchange({lane: note for lane, (_, note) in pieces.items()}, _CALL))
            if (
                checked is not None
                and number == reading.first
                and [checked, _checksum(notes, checked)] != recent
            ):
                raise other_rows("a lane", reading)
            samples = {
                slot: sample
                for lane in sorted(pieces)
                for slot, sample in enumerate(pieces[lane][0], lane * self._each)
                if slot in slots
            }
            cut.withholds = reading.cut.withholds
            share = self._share(replace(reading, cut=cut), samples, key(reading.seed, "collate", number))
            if share is None:
                return
            share.mark = _checksum(notes, number) if due else ""
            recent = [number, share.mark] if due else recent
            states = [notes[lane].state for lane in sorted(notes)] if self._by_state else None
            share.cursor = {"checksum": recent, "states": states, "seeds_own": seeds_own}
            if share.refused:  # no filler could be sent, so all read all for the rest of this epoch
                reading = replace(reading, cut=replace(cut, form=Form.WHOLE))
            else:
                yield share
            if share.refused:
                all_pieces.close()
                yield from self.read(replace(reading, first=number, cursor=cursor, resumes=False))
                return
            cursor = share.cursor

    def _share(self, reading: Pass, samples: dict[int, Any], seed: int) -> Share | None:
        """From this rank's samples by their slots; None at the end of the epoch."""
        cut, ranks, least = reading.cut, reading.ranks, self._size if self._drop_last else 1

        def collate(samples: dict[int, Any], total: int) -> Share:
            return reading.collator.share(cut, list(samples.values()), list(samples), total, seed)

        if not cut.reads_a_part:
            return collate(samples, len(samples)) if len(samples) >= least else None
        # So that the ranks meet once, the counts travel with what they must tell each other anyway.
        ready = cut.form is Form.SAMPLES or len(samples) >= (max(1, least // ranks.size))
        share = collate(samples, self._size) if ready else None
        message = share.message(cut.withholds) if share and cut.exact else None
        counts, messages = map(
            list, zip(*ranks.exchange((len(samples), message), CALL, frozen=True), strict=True)
        )
        if sum(counts) < least:
            return None
        if cut.form is Form.OWN and not all(counts):
            if not (filler := _first_row(ranks, counts, samples)):
                return Share(None, cut.form, sum(counts), seed, refused=True)
            share = share or collate(filler, self._size)
        assert share is not None
        share.global_rows, share.rows, share.messages = (
            sum(counts),
            counts,
            messages if all(messages) else None,
        )
        return share

    def _pieces(
        self,
        reading: Pass,
        slots: range,
        states: list[Mark | None] | None,
        checked: int | None,
        seeds_own: bool,
    ) -> Generator[_Pieces, None, None]:
        mine = range(slots.start // self._each, math.ceil(slots.stop / self._each)) if slots else range(0)
        reader = _Reader(
            self.dataset,
            mine,
            self._each,
            reading.seed,
            reading.epoch,
            reading.first,
            self._by_state,
            states,
            checked,
            seeds_own,
        )
        workers = min(self._options.get("num_workers", 0), len(mine))
        if not workers:
            yield from reader
            return
        options = {**self._options, "num_workers": workers, "persistent_workers": False}
        packed = iter(in_workers(reader, self.dataset, reading.seed, options))
        while True:
            turns = [packing.unpack(*next(packed)) for _ in range(workers)]
            yield {lane: piece for pieces in turns for lane, piece in pieces.items()}


def _merge(by_rank: list[dict[int, _Note]]) -> dict[int, _Note]:
    notes: dict[int, _Note] = {}
    for lane, note in itertools.chain.from_iterable(each.items() for each in by_rank):
        if notes.setdefault(lane, note).checksums != note.checksums:
            raise RankError(
                f"two ranks read lane {lane}, and must get the same samples from it, but they do not",
                hint="a lane must depend on `lane`, `count` and the seeded generators alone, not on the rank",
            )
    return notes


def _checksum(notes: dict[int, _Note], number: int) -> str:
    return digest([notes[lane].checksums[number] for lane in sorted(notes)])


def _first_row(ranks: Group, counts: list[int], samples: dict[int, Any]) -> dict[int, Any]:
    """The first sample of the global batch, for ranks that have none. Nothing if it cannot be sent."""
    holder = next(rank for rank, count in enumerate(counts) if count)
    parcel = Parcel(list(samples.items())[: ranks.rank == holder])
    message = ranks.exchange(parcel.message(None), _CALL)[holder]
    return {} if isinstance(message, str) else dict(opened(message))
