"""A map-style data set, of which each rank reads only its own rows."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate

from onemesh._util.seeds import key
from onemesh.step.current import generators
from onemesh.step.data import shares, shuffling
from onemesh.step.data.holdings import OwnSeeder
from onemesh.step.data.sampling import Sampled
from onemesh.step.data.sources import Cursor, Cut, Form, Pass, Share, Source, in_workers, steps

_IN_MEMORY = (list, tuple, range, TensorDataset, torch.Tensor)


@dataclass(frozen=True)
class _Order:
    """A global batch for a worker to read."""

    cut: Cut  # without its collate function, which may be large or impossible to pickle
    indices: list[Any]
    seed: int
    starts: bool  # a pass
    cursor: Cursor | None


class _Reader:
    """Turns an order into a share. It stands in for the data set in a DataLoader's workers."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.collate: Callable[[Any], Any] = default_collate
        self._memory: shares.Memory = {}  # a worker keeps its own
        self._seeder: OwnSeeder | None = None
        self._draws = False  # whether `__getitems__` draws numbers, and so must be called sample by sample

    def __getitem__(self, order: _Order) -> Share:
        cut, total, dataset = order.cut, len(order.indices), self.dataset
        mark = str(key(order.indices[0], order.indices[-1]) if isinstance(order.indices[0], int) else "")
        cut, rows = replace(cut, collate=self.collate, memory=self._memory), cut.needed(total)
        if (
            type(dataset) in (TensorDataset, torch.Tensor)
            and self.collate is default_collate
            and (cut.exact or not cut.division)
        ):
            index = torch.as_tensor([order.indices[row] for row in rows], device="cpu")
            data = [x[index] for x in dataset.tensors] if type(dataset) is TensorDataset else dataset[index]
            share = (
                Share(data, Form.OWN, total, mark, alike=True)
                if cut.reads_a_part
                else cut.of_whole(data, total, mark)
            )
            share.cursor = order.cursor
            return share
        if self._seeder is None:
            holders = None if type(dataset) in _IN_MEMORY else dataset, self.collate
            self._seeder = OwnSeeder(holders, "")
        seeder = self._seeder

        def read() -> Share:
            return cut.finish(self._samples(order, rows, seeder), total, seeder, order.seed, mark, rows[0])

        share = seeder.read(read, anew=order.starts)
        share.cursor = order.cursor
        return share

    def _samples(self, order: _Order, rows: Sequence[int], seeder: OwnSeeder) -> Any:
        dataset = self.dataset
        if type(dataset) in _IN_MEMORY:
            return [dataset[order.indices[row]] for row in rows]
        many = getattr(dataset, "__getitems__", None)
        if many and not self._draws and not seeder.seeded:
            before = generators.fingerprint()
            samples = many([order.indices[row] for row in rows])
            self._draws = generators.fingerprint() != before
            if not self._draws:
                return samples
        samples = []
        for row in rows:
            seeder(key(order.seed, row))
            samples.append(many([order.indices[row]])[0] if many else dataset[order.indices[row]])
        return samples


class _Orders:
    """The sampler of a DataLoader that outlives an epoch."""

    def __init__(self) -> None:
        self.orders: Iterator[_Order] = iter(())

    def __iter__(self) -> Iterator[_Order]:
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
        self._reader, self._idle = _Reader(dataset), list[DataLoader[Any]]()
        ahead = options.get("num_workers", 0) * options.get("prefetch_factor", 2) + 2
        plain = isinstance(sampler, bool)
        self._sampled = None if plain else Sampled(sampler, batch_size, drop_last, dataset, ahead)
        self.reorders = self._sampled.reorders if self._sampled else sampler
        self.reads_ahead = bool(options.get("num_workers"))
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
        self._reader.collate, cut = reading.cut.collate, replace(reading.cut, collate=default_collate)
        orders = (
            _Order(cut, indices, key(reading.seed, number), number == reading.first, cursor)
            for number, (indices, cursor) in enumerate(self._batches(reading), reading.first)
        )
        if not self.reads_ahead:
            yield from map(self._reader.__getitem__, orders)
            return
        if not self._idle:
            self._idle.append(
                in_workers(
                    self._reader,
                    self.dataset,
                    reading.seed,
                    self._options,
                    sampler=_Orders(),
                    pin_memory=reading.pins,
                )
            )
        loader = self._idle.pop()
        assert isinstance(loader.sampler, _Orders)
        loader.sampler.orders = orders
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
