"""A stream: an iterable of samples, or of whole batches. Each rank reads all of it."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from onemesh._util.seeds import key, now_and_then
from onemesh.errors import InvalidArgumentError
from onemesh.job.comm.group import Group
from onemesh.step.current import generators
from onemesh.step.data.batch_source import Pass, Source, other_rows, set_epoch
from onemesh.step.data.digest import digest
from onemesh.step.data.partition import Form, Share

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
class _InWorker(IterableDataset[Share]):
    """Stands in for the stream in a DataLoader's workers."""

    read: Callable[[], Iterator[Share]]

    def __iter__(self) -> Iterator[Share]:
        return self.read()


class Stream(Source):
    """It resumes by reading the epoch's earlier batches again, or `by_state`. Workers give batches in turns.

    Its cursor holds the number and the checksum of a recent batch, and the state of each worker.
    """

    def __init__(
        self, dataset: Any, batch_size: int | None, drop_last: bool, options: dict[str, Any], by_state: bool
    ) -> None:
        super().__init__(dataset, batch_size, drop_last, options)
        self.reorders, self.at_hand, self._by_state = hasattr(dataset, "set_epoch"), True, by_state
        self._open: BatchIterator | None = None  # that of the latest pass, if it has moved the position

    def __len__(self) -> int:
        if not hasattr(self.dataset, "__len__"):
            raise TypeError("a loader over a stream of unknown length has no len()")
        return self._count_batches(len(self.dataset))

    def settings(self) -> dict[str, Any]:
        return {"num_workers": max(1, self._workers)}

    def read(self, reading: Pass, ranks: Group) -> Iterator[Share]:
        set_epoch(self.dataset, reading.epoch)
        cursor, first, last, self._open = reading.cursor or {}, reading.first, self._open, None
        # A pass that was left just here goes on, since a generator cannot be opened again.
        goes_on = last is not None and last.name[0] == reading.seed and last.number == first > 0
        states = cursor.get("states") if self._by_state and not goes_on else None
        read = functools.partial(self._read_one, reading, states, last if goes_on else None)
        shares: Any = _InWorker(read)
        if self._workers:
            shares = self._in_workers(shares, reading.seed, persistent_workers=False, pin_memory=reading.pins)
        number, recent = first if goes_on or states else 0, cursor.get("checksum")
        latest = dict(enumerate(cursor.get("states") or ())) if number else {}
        to_check = recent if reading.resumes and not number else None
        for share in filter(None, shares):
            if to_check and number == to_check[0] and share.checksum != to_check[1]:
                break
            recent = [number, share.checksum] if share.checksum else recent
            latest[share.cursor["worker"]], number = share.cursor["state"], number + 1
            if number > first:
                known = self._by_state and all(latest.values())
                states = [latest.get(worker) for worker in range(max(1, self._workers))] if known else None
                share.cursor = {"checksum": recent, "states": states}
                yield share
        if reading.resumes and number < first:
            raise other_rows("the stream", reading)

    def _read_one(self, reading: Pass, states: Any, batches: BatchIterator | None) -> Iterator[Any]:
        """The batches of one worker, each with that worker's own cursor. `states` are those of all."""
        info, size = get_worker_info(), self.batch_size or 1
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        if batches is None:
            # The stream's own generators are not seeded: by them its workers may agree on an order to divide.
            name = reading.seed, worker
            batches = BatchIterator(self._make, size, generators.seed_host, name, None, self._by_state)
            if states and (state := states[worker]):
                with generators.set_aside():
                    batches.restore(state)
                if state["batches"] == max(one["batches"] for one in states if one):
                    yield None  # it has had its turn in this round
        self._open = batches if reading.moves else None
        while True:
            number = batches.number
            with generators.set_aside():
                samples = batches.take()
            if len(samples) < self._fewest:
                return
            checksum = digest(samples) if now_and_then(number) else ""
            # Its place in the epoch is earlier than this if other workers have ended.
            if not states and number * workers + worker < reading.first:
                share = Share(None, Form.WHOLE, len(samples), 0)  # it was given before, and is only counted
            else:
                share = self._share(reading, samples, key(key(reading.seed, worker, number)))
            share.checksum, share.cursor = checksum, {"worker": worker, "state": batches.state}
            yield share

    def _make(self) -> Any:
        return self.dataset if hasattr(self.dataset, "__iter__") else self.dataset()

    def _share(self, reading: Pass, samples: list[Any], seed: int) -> Share:
        partition, collator = reading.partition, reading.collator
        if self.batch_size is None:
            return collator.of_batch(partition, samples[0], seed)
        rows = partition.needed(len(samples))
        return collator.share(partition, [samples[row] for row in rows], rows, len(samples), seed)
