"""An iterable of samples, or of whole batches. Each rank reads all of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from onemesh._util.seeds import key, now_and_then
from onemesh.step.current import generators
from onemesh.step.current.generators import Seeder
from onemesh.step.data.collating import Collator
from onemesh.step.data.cut import Cut, Share
from onemesh.step.data.digest import digest
from onemesh.step.data.sources import Pass, Source, in_workers, other_rows, set_epoch, steps
from onemesh.step.data.taps import Mark, Tap


@dataclass
class _Item:
    """A batch that a worker has read. One that was given before the resume has no share."""

    worker: int
    checksum: str  # now and then
    state: Mark | None
    share: Share | None

    def pin_memory(self) -> "_Item":
        if self.share is not None:
            self.share.pin_memory()
        return self


@dataclass
class _Reader(IterableDataset[_Item | None]):
    """Stands in for the stream in a DataLoader's workers, which take turns."""

    dataset: Any
    cut: Cut
    collator: Collator
    size: int | None
    drop_last: bool
    seed: int
    by_state: bool
    first: int
    states: list[Mark | None] | None  # of each worker, to go on from
    tap: Tap | None = None  # one that is open, where there are no workers

    def __iter__(self) -> Iterator[_Item | None]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        if self.tap is None:
            self.tap = Tap(self._make, self.size or 1, (self.seed, worker), None, self.by_state)
            if self.states and (state := self.states[worker]):
                with generators.set_aside():
                    self.tap.restore(state, Seeder())
                if state["batches"] == max(one["batches"] for one in self.states if one):
                    yield None  # it has had its turn in this round
        # The stream's own generators stay as they are: by them its workers may agree on an order to divide.
        tap = self.tap
        while True:
            number = tap.number
            # Its place in the epoch is earlier than this if other workers have ended.
            given = not self.states and number * workers + worker < self.first
            with generators.set_aside():
                samples = tap.take(Seeder())
            if len(samples) < (self.size if self.size and self.drop_last else 1):
                return
            checksum = digest(samples) if now_and_then(number) else ""
            share = None if given else self._share(samples, key(key(self.seed, worker, number)), checksum)
            yield _Item(worker, checksum, tap.state, share)

    def _make(self) -> Any:
        return self.dataset if hasattr(self.dataset, "__iter__") else self.dataset()

    def _share(self, samples: list[Any], seed: int, mark: str) -> Share:
        if self.size is None:
            share = self.collator.of_batch(self.cut, samples[0], seed)
        else:
            rows = self.cut.needed(len(samples))
            share = self.collator.share(self.cut, [samples[row] for row in rows], rows, len(samples), seed)
        share.mark = mark
        return share


class Stream(Source):
    """Its cursor holds the number and the checksum of a recent batch, and the state of each worker."""

    at_hand = True

    def __init__(
        self, dataset: Any, batch_size: int | None, drop_last: bool, options: dict[str, Any], by_state: bool
    ) -> None:
        self.dataset, self._size, self._drop_last, self._options = dataset, batch_size, drop_last, options
        self._by_state, self._workers = by_state, options.get("num_workers", 0)
        self._last: _Reader | None = None  # that of the latest pass, if that has moved the position
        self.reorders, self.reads_ahead = hasattr(dataset, "set_epoch"), bool(self._workers)

    def __len__(self) -> int:
        if not hasattr(self.dataset, "__len__"):
            raise TypeError("a loader over a stream of unknown length has no len()")
        return steps(len(self.dataset), self._size, self._drop_last)

    def form(self) -> dict[str, Any]:
        return {"num_workers": max(1, self._workers)}

    def read(self, reading: Pass) -> Iterator[Share]:
        set_epoch(self.dataset, reading.epoch)
        cursor, first, last = reading.cursor or {}, reading.first, self._last
        tap = last.tap if last and last.seed == reading.seed and first else None
        tap = tap if tap and tap.number == first else None
        states = cursor.get("states") if self._by_state and not tap else None
        reader = _Reader(
            self.dataset,
            reading.cut,
            reading.collator,
            self._size,
            self._drop_last,
            reading.seed,
            self._by_state,
            first,
            states,
            tap,
        )
        self._last = reader if reading.leads else None
        items: Any = reader
        if self._workers:
            items = in_workers(
                reader,
                self.dataset,
                reading.seed,
                self._options,
                persistent_workers=False,
                pin_memory=reading.pins,
            )
        number, recent = first if tap or states else 0, cursor.get("checksum")
        latest = dict(enumerate(cursor.get("states") or ())) if number else {}
        to_check = recent if reading.resumes and not number else None
        for item in filter(None, items):
            if to_check and number == to_check[0]:
                if item.checksum != to_check[1]:
                    break
                to_check = None
            recent = [number, item.checksum] if item.checksum else recent
            latest[item.worker], number = item.state, number + 1
            if number > first:
                known = self._by_state and all(latest.values())
                states = [latest.get(worker) for worker in range(max(1, self._workers))] if known else None
                item.share.cursor = {"checksum": recent, "states": states}
                yield item.share
        if reading.resumes and number < first:
            raise other_rows("the stream", reading)
