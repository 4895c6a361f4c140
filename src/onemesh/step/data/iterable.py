"""A stream: an iterable of samples, or of whole batches. Each rank reads all of it."""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from onemesh._util.seeds import key, now_and_then
from onemesh.errors import InvalidArgumentError
from onemesh.job.comm.group import Group
from onemesh.step.current import generators
from onemesh.step.data.cut import Share
from onemesh.step.data.digest import digest
from onemesh.step.data.sources import Pass, Source, other_rows, set_epoch

# Where a `BatchIterator` stands, in terms of its iterable's own `state_dict`. Checkpoints hold it.
IteratorState = dict[str, Any]


@dataclass
class BatchIterator:
    """The samples of `make()`, `size` at a time. It seeds the default generators, so set those aside.

    Attributes:
        seed: Called before each batch, with a hash of `name` and the batch's number.
        epoch: For the iterable's `set_epoch`, unless it is None.
        number: That of the next batch.
        state: If it resumes `by_state`, what `restore` needs to go on from here.
    """

    make: Callable[[], Any]
    size: int
    seed: Callable[[int], None]
    name: tuple[int, ...]
    epoch: int | None
    by_state: bool
    number: int = 0
    state: IteratorState | None = None
    _items: Iterator[Any] | None = None
    _stateful: Any = None  # the iterable or its iterator, whichever has the `state_dict`
    _lags: bool = False

    def take(self) -> list[Any]:
        """The next batch. It is short or empty at the end."""
        self.seed(key(*self.name, self.number))
        items = self._items = self._open(None) if self._items is None else self._items
        self.number += 1
        samples = self._take_with_state(items) if self.by_state else list(itertools.islice(items, self.size))
        if len(samples) < self.size:
            self._items = iter(())
        return samples

    def restore(self, state: IteratorState) -> None:
        self.number, self.state, self._lags = state["batches"], state, state["lags"]
        if state["ended"]:
            self._items = iter(())
            return
        self.seed(key(*self.name, 0))
        items = self._items = self._open(copy.deepcopy(state["own"]))
        if self._lags:
            next(items, None)

    def _take_with_state(self, items: Iterator[Any]) -> list[Any]:
        # A generator may draw its order when it is first asked for a sample. After a restore that must happen
        # under the same seed, so its state then lags by one sample, which `restore` reads and drops.
        samples = []
        if self.number == 1:
            before = generators.fingerprint()
            samples = list(itertools.islice(items, 1))
            self._lags = generators.fingerprint() != before
        early = self.size - self._lags
        samples += itertools.islice(items, max(0, early - len(samples)))
        in_time = len(samples) == early and self._stateful is not None
        own = copy.deepcopy(self._stateful.state_dict()) if in_time else None
        if len(samples) >= early:
            samples += itertools.islice(items, self.size - len(samples))
        ended = len(samples) < self.size
        state = {"batches": self.number, "own": None if ended else own, "lags": self._lags, "ended": ended}
        self.state = state if in_time or ended else None
        return samples

    def _open(self, own_state: Any) -> Any:
        iterable = self.make()
        if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
            raise InvalidArgumentError(
                f"a function that makes a stream must return an iterable, not a {type(iterable).__name__}",
                hint="`yield` the samples, or return a list or an IterableDataset",
            )
        if self.epoch is not None:
            set_epoch(iterable, self.epoch)
        if not self.by_state:
            return iter(iterable)
        self._stateful = iterable if _has_state(iterable) else iter(iterable)
        if not _has_state(self._stateful):
            raise InvalidArgumentError(
                f'resume="state" needs a stream with `state_dict` and `load_state_dict`, but this '
                f"{type(iterable).__name__} lacks them",
                hint='give it both, or leave `resume` at "replay"',
            )
        if own_state is not None:
            self._stateful.load_state_dict(own_state)
        return iter(iterable) if self._stateful is iterable else self._stateful


def _has_state(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


@dataclass
class _Item:
    """A batch that a worker has read. One that was given before the resume has no share."""

    worker: int
    checksum: str  # now and then
    state: IteratorState | None
    share: Share | None

    def pin_memory(self) -> "_Item":
        if self.share is not None:
            self.share.pin_memory()
        return self


@dataclass
class _Reader(IterableDataset[_Item | None]):
    """Stands in for the stream in a DataLoader's workers, which take turns to give a batch."""

    dataset: Any
    size: int | None
    fewest: int
    by_state: bool
    reading: Pass
    states: list[IteratorState | None] | None  # of each worker, to go on from
    batches: BatchIterator | None  # one that is open, where there are no workers

    def __iter__(self) -> Iterator[_Item | None]:
        info, seed = get_worker_info(), self.reading.seed
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        if self.batches is None:
            # The stream's own generators are not seeded: by them its workers may agree on an order to divide.
            size, name = self.size or 1, (seed, worker)
            self.batches = BatchIterator(self._make, size, generators.seed_host, name, None, self.by_state)
            if self.states and (state := self.states[worker]):
                with generators.set_aside():
                    self.batches.restore(state)
                if state["batches"] == max(one["batches"] for one in self.states if one):
                    yield None  # it has had its turn in this round
        while True:
            number = self.batches.number
            # Its place in the epoch is earlier than this if other workers have ended.
            given = not self.states and number * workers + worker < self.reading.first
            with generators.set_aside():
                samples = self.batches.take()
            if len(samples) < self.fewest:
                return
            checksum = digest(samples) if now_and_then(number) else ""
            share = None if given else self._share(samples, key(key(seed, worker, number)))
            yield _Item(worker, checksum, self.batches.state, share)

    def _make(self) -> Any:
        return self.dataset if hasattr(self.dataset, "__iter__") else self.dataset()

    def _share(self, samples: list[Any], seed: int) -> Share:
        partition, collator = self.reading.partition, self.reading.collator
        if self.size is None:
            return collator.of_batch(partition, samples[0], seed)
        rows = partition.needed(len(samples))
        return collator.share(partition, [samples[row] for row in rows], rows, len(samples), seed)


class Stream(Source):
    """It resumes by reading the epoch's earlier batches again, or `by_state`.

    Its cursor holds the number and the checksum of a recent batch, and the state of each worker.
    """

    def __init__(
        self, dataset: Any, batch_size: int | None, drop_last: bool, options: dict[str, Any], by_state: bool
    ) -> None:
        super().__init__(dataset, batch_size, drop_last, options)
        self.reorders, self.at_hand, self._by_state = hasattr(dataset, "set_epoch"), True, by_state
        self._last: _Reader | None = None  # that of the latest pass, if that has moved the position

    def __len__(self) -> int:
        if not hasattr(self.dataset, "__len__"):
            raise TypeError("a loader over a stream of unknown length has no len()")
        return self._count_batches(len(self.dataset))

    def settings(self) -> dict[str, Any]:
        return {"num_workers": max(1, self._workers)}

    def read(self, reading: Pass, ranks: Group) -> Iterator[Share]:
        set_epoch(self.dataset, reading.epoch)
        cursor, first, still_open = reading.cursor or {}, reading.first, self._still_open(reading)
        states = cursor.get("states") if self._by_state and not still_open else None
        reader = _Reader(
            self.dataset, self.batch_size, self._fewest, self._by_state, reading, states, still_open
        )
        self._last = reader if reading.moves else None
        items: Any = reader
        if self._workers:
            items = self._in_workers(reader, reading.seed, persistent_workers=False, pin_memory=reading.pins)
        number, recent = first if still_open or states else 0, cursor.get("checksum")
        latest = dict(enumerate(cursor.get("states") or ())) if number else {}
        to_check = recent if reading.resumes and not number else None
        for item in filter(None, items):
            if to_check and number == to_check[0] and item.checksum != to_check[1]:
                break
            recent = [number, item.checksum] if item.checksum else recent
            latest[item.worker], number = item.state, number + 1
            if number > first:
                known = self._by_state and all(latest.values())
                states = [latest.get(worker) for worker in range(max(1, self._workers))] if known else None
                item.share.checksum, item.share.cursor = item.checksum, {"checksum": recent, "states": states}
                yield item.share
        if reading.resumes and number < first:
            raise other_rows("the stream", reading)

    def _still_open(self, reading: Pass) -> BatchIterator | None:
        """The iterator of a pass that was left just where this one begins. A generator gives no other."""
        batches = self._last.batches if self._last and self._last.reading.seed == reading.seed else None
        return batches if batches and batches.number == reading.first > 0 else None
