"""A map-style data set, of which each rank reads only its own rows."""

import collections
import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from onemesh._util.seeds import key
from onemesh.step.current import generators
from onemesh.step.data import shuffling
from onemesh.step.data.collating import Collator
from onemesh.step.data.cut import Cursor, Cut, Form, Share
from onemesh.step.data.holdings import OwnSeeder
from onemesh.step.data.sampling import Sampled
from onemesh.step.data.sources import Pass, Source, in_workers, steps

IN_MEMORY = (list, tuple, range, TensorDataset, torch.Tensor, np.ndarray)


@dataclass(frozen=True)
class Order:
    """A global batch for a worker to read."""

    indices: list[Any]
    seed: int
    starts: bool  # a pass
    cursor: Cursor | None


def innermost(dataset: Any, indices: list[Any]) -> tuple[Any, list[Any]]:
    """The data set below any `Subset`, and the indices into it."""
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    return dataset, indices


class _Fields(list[Any]):
    """A list from `__getitems__` that may be a collated batch, so that no rank can do with a part of it."""


class Reader:
    """Turns an order into a share. It stands in for the data set in a DataLoader's workers."""

    collator: Collator

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._seeder = dataset, OwnSeeder(dataset, "dataset")
        self._draws = False  # whether `__getitems__` draws numbers, and so must be called sample by sample

    def __getitem__(self, task: tuple[Cut, Order]) -> Share:
        cut, order = task
        total, collator = len(order.indices), self.collator
        rows = cut.needed(total)
        wanted = [order.indices[row] for row in rows]
        dataset, indices = innermost(self._dataset, wanted)
        plain = type(dataset) in (TensorDataset, torch.Tensor) and collator.is_default
        if plain and (cut.division is None or (cut.exact and cut.form is Form.OWN)):
            index = torch.from_numpy(np.array(indices, np.int64))
            data = [x[index] for x in dataset.tensors] if type(dataset) is TensorDataset else dataset[index]
            own = cut.form is Form.OWN
            share = Share(data, Form.OWN, total, order.seed) if own else collator.cut_up(cut, data, total)
        elif type(dataset) in IN_MEMORY or not rows:
            share = collator.share(cut, [dataset[index] for index in indices], rows, total, order.seed)
        else:
            seeds = [key(order.seed, row) for row in rows]
            samples = self._seeder.read(lambda: self._samples(wanted, seeds), anew=order.starts)
            share = collator.share(cut, samples, rows, total, order.seed)
        share.mark = str(
            key(order.indices[0], order.indices[-1]) if isinstance(order.indices[0], int) else ""
        )
        share.cursor = order.cursor
        return share

    def _samples(self, indices: list[Any], seeds: Sequence[int]) -> Any:
        dataset, many = self._dataset, getattr(self._dataset, "__getitems__", None)
        if many and not self._draws and not self._seeder.seeded:
            before, samples = generators.fingerprint(), many(indices)
            self._draws = generators.fingerprint() != before
            if not self._draws:
                listed = type(samples) is list and hasattr(innermost(dataset, [])[0], "__getitems__")
                size = (len(indices),)
                fields = listed and (
                    len(samples) != size[0] or all(getattr(x, "shape", ())[:1] == size for x in samples)
                )
                return _Fields(samples) if fields else samples
        samples = []
        for index, seed in zip(indices, seeds, strict=True):
            self._seeder(seed)
            samples.append(many([index])[0] if many else dataset[index])
        return samples


class _Orders:
    """The sampler of a DataLoader that outlives an epoch."""

    def __init__(self) -> None:
        self.orders: Iterator[tuple[Cut, Order]] = iter(())

    def __iter__(self) -> Iterator[tuple[Cut, Order]]:
        return self.orders


class Indexed(Source):
    """A data set with indices.

    Attributes:
        generator: The script's own that sets the order, if there is one.
        turn: Tells its order from that of earlier loaders, which the same seed would shuffle alike.
    """

    def __init__(
        self, dataset: Any, sampler: Any, batch_size: int | None, drop_last: bool, options: dict[str, Any]
    ) -> None:
        """`sampler` yields indices, or whole batches if `batch_size` is None; True shuffles all of them."""
        self.dataset, self._size, self._drop_last, self._options = dataset, batch_size, drop_last, options
        self._reader, self._idle = Reader(dataset), list[DataLoader[Any]]()
        ahead = options.get("num_workers", 0) * options.get("prefetch_factor", 2) + 2
        plain = isinstance(sampler, bool)
        self._sampled = None if plain else Sampled(sampler, batch_size, drop_last, dataset, ahead)
        self.reorders = self._sampled.reorders if self._sampled else sampler
        self.reads_ahead = bool(options.get("num_workers"))
        self.at_hand = type(innermost(dataset, [])[0]) in IN_MEMORY
        self._always_held = False  # as the order of 0.1.0 was
        self.generator: object = self._sampled and self._sampled.generator
        self.turn = 0

    def __len__(self) -> int:
        return steps(
            len(self._sampled.sampler if self._sampled else self.dataset), self._size, self._drop_last
        )

    def form(self) -> dict[str, Any]:
        if not self._sampled:
            return {"sampler": None}
        size = getattr(self._sampled.sampler, "batch_size", None)
        return {"sampler": f"one with batch_size {size}" if type(size) is int else "given"}

    def state_dict(self) -> dict[str, Any]:
        sampled = self._sampled.state_dict() if self._sampled else None
        return {"order_held": self._always_held, "turn": self.turn, "sampler_state": sampled}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._always_held, self.turn = state.get("order_held", True), state.get("turn", 0)
        if self._sampled:
            self._sampled.load_state_dict(state.get("sampler_state"))

    def read(self, reading: Pass) -> Iterator[Share]:
        self._reader.collator = reading.collator
        numbered = enumerate(self._batches(reading), reading.first)
        orders = (
            Order(indices, key(reading.seed, number), number == reading.first, cursor)
            for number, (indices, cursor) in numbered
        )
        under_way = collections.deque[Order]()

        def tasks(again: list[Order]) -> Iterator[tuple[Cut, Order]]:
            under_way.clear()
            for order in itertools.chain(again, orders):
                under_way.append(order)
                yield replace(reading.cut) if self.reads_ahead else reading.cut, order

        while True:
            with contextlib.closing(self._shares(tasks(list(under_way)), reading)) as shares:
                for share in shares:
                    yield share
                    if share.refused:
                        break
                    under_way.popleft()
                else:
                    return

    def _shares(self, tasks: Iterator[tuple[Cut, Order]], reading: Pass) -> Generator[Share, None, None]:
        if not self.reads_ahead:
            yield from map(self._reader.__getitem__, tasks)
            return
        if not self._idle:
            more = {"sampler": _Orders(), "pin_memory": reading.pins}
            self._idle.append(in_workers(self._reader, self.dataset, reading.seed, self._options, **more))
        loader = self._idle.pop()
        assert isinstance(loader.sampler, _Orders)
        loader.sampler.orders = tasks
        try:
            yield from loader
        finally:
            self._idle.append(loader)

    def _batches(self, reading: Pass) -> Iterator[tuple[list[Any], Cursor | None]]:
        if self.turn:
            reading = replace(reading, order_seed=key(reading.order_seed, self.turn))
        if self._sampled:
            self._sampled.turn = self.turn
            for indices, trail in self._sampled.batches(reading):
                yield indices, {"trail": trail}
            return
        assert self._size is not None
        length, start = len(self.dataset), reading.first * self._size
        order: Iterator[int] = iter(range(start, length))
        if self.reorders:
            held = self._always_held or length <= shuffling.MOST_HELD
            order = shuffling.shuffled(length, reading.order_seed, start, held)
        while len(indices := list(itertools.islice(order, self._size))) >= (
            self._size if self._drop_last else 1
        ):
            yield indices, None
