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
from onemesh.errors import InvalidArgumentError
from onemesh.job.comm.group import Group
from onemesh.step.current import generators
from onemesh.step.data import shuffling
from onemesh.step.data.batch_source import Pass, Source
from onemesh.step.data.collating import Collator
from onemesh.step.data.introspection import Seeder
from onemesh.step.data.partition import Cursor, Form, Partition, Share

# Reading a sample of these draws no random number and costs nothing.
IN_MEMORY = (list, tuple, range, TensorDataset, torch.Tensor, np.ndarray)

# The indices of a global batch, and the cursor after it.
Indices = tuple[list[Any], Cursor | None]


@dataclass(frozen=True)
class Order:
    """A global batch for a worker to read. It `starts` a pass, or not."""

    indices: list[Any]
    seed: int
    starts: bool
    cursor: Cursor | None


def innermost(dataset: Any, indices: list[Any]) -> tuple[Any, list[Any]]:
    """The data set below any `Subset`, and the indices into it."""
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    return dataset, indices


class _Fields(list[Any]):
    """A list from `__getitems__` that may be a collated batch, so that no rank can do with a part of it."""


class Reader:
    """Reads this rank's samples of a global batch. It is the data set of a DataLoader's workers."""

    collator: Collator

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._seeder = dataset, Seeder(dataset, "dataset")
        self._draws = False  # whether `__getitems__` draws numbers, and so must be called sample by sample

    def __getitem__(self, task: tuple[Partition, Order]) -> Share:
        partition, order = task
        total, collator = len(order.indices), self.collator
        rows, own = partition.needed(total), partition.form is Form.OWN
        wanted = [order.indices[row] for row in rows]
        dataset, indices = innermost(self._dataset, wanted)
        stacked = type(dataset) in (TensorDataset, torch.Tensor) and collator.is_default
        if stacked and (partition.division is None or (partition.exact and own)):
            # One gather for each tensor. All ranks' rows are known to fit, so the ranks need not meet.
            index = torch.from_numpy(np.array(indices, np.int64))
            data = [x[index] for x in dataset.tensors] if type(dataset) is TensorDataset else dataset[index]
            share = (
                Share(data, Form.OWN, total, order.seed) if own else collator.divide(partition, data, total)
            )
        elif type(dataset) in IN_MEMORY or not rows:
            share = collator.share(partition, [dataset[index] for index in indices], rows, total, order.seed)
        else:
            seeds = [key(order.seed, row) for row in rows]
            samples = self._seeder.read(lambda: self._samples(wanted, seeds), anew=order.starts)
            share = collator.share(partition, samples, rows, total, order.seed)
        if isinstance(order.indices[0], int):
            share.checksum = str(key(order.indices[0], order.indices[-1]))
        share.cursor = order.cursor
        return share

    def _samples(self, indices: list[Any], seeds: Sequence[int]) -> Any:
        """Each under its own seed, unless one call of `__getitems__` gives all without a random number."""
        dataset, getitems = self._dataset, getattr(self._dataset, "__getitems__", None)
        if getitems and not self._draws and not self._seeder.seeded:
            before, samples = generators.fingerprint(), getitems(indices)
            self._draws = generators.fingerprint() != before
            if not self._draws:
                return _Fields(samples) if self._may_be_fields(samples, len(indices)) else samples
        samples = []
        for index, seed in zip(indices, seeds, strict=True):
            self._seeder(seed)
            samples.append(getitems([index])[0] if getitems else dataset[index])
        return samples

    def _may_be_fields(self, samples: Any, rows: int) -> bool:
        if type(samples) is not list or not hasattr(innermost(self._dataset, [])[0], "__getitems__"):
            return False
        return len(samples) != rows or all(getattr(x, "shape", ())[:1] == (rows,) for x in samples)


class _Tasks:
    """The sampler of a DataLoader whose workers may outlive a pass. Each pass sets its `tasks`."""

    tasks: Iterator[tuple[Partition, Order]]

    def __iter__(self) -> Iterator[tuple[Partition, Order]]:
        return self.tasks


class Indexed(Source):
    """A map-style data set in its own order, or shuffled. `Sampled` takes the order from a sampler.

    Attributes:
        generator: The script's own that sets the order, if there is one.
        turn: Tells its order from that of earlier loaders, which the same seed would shuffle alike.
    """

    def __init__(
        self, dataset: Any, batch_size: int | None, drop_last: bool, options: dict[str, Any], reorders: bool
    ) -> None:
        super().__init__(dataset, batch_size, drop_last, options)
        self.reorders, self.at_hand = reorders, type(innermost(dataset, [])[0]) in IN_MEMORY
        self.generator: object = None
        self.turn = 0
        self._reader, self._idle_loaders = Reader(dataset), list[DataLoader[Any]]()
        self._always_held = False  # whether it shuffles as 0.1.0 did, with `randperm` at any length

    def __len__(self) -> int:
        return self._count_batches(len(self.dataset))

    def require_batches(self) -> None:
        samples = len(self.dataset) if hasattr(self.dataset, "__len__") else None
        if samples == 0:
            raise InvalidArgumentError(
                "run.loader needs at least one sample, but the data set is empty",
                hint="check the data's path and filters",
            )
        with contextlib.suppress(TypeError):  # a sampler need not have a length
            if not len(self):
                raise InvalidArgumentError(
                    f"run.loader needs at least one batch, but {samples} samples give none",
                    hint="use a smaller batch_size, or drop_last=False",
                )

    def settings(self) -> dict[str, Any]:
        return {"sampler": None}

    def state_dict(self) -> dict[str, Any]:
        return {"order_held": self._always_held, "turn": self.turn, "sampler_state": None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._always_held, self.turn = state.get("order_held", True), state.get("turn", 0)

    def read(self, reading: Pass, ranks: Group) -> Iterator[Share]:
        self._reader.collator = reading.collator
        orders = (
            Order(indices, key(reading.seed, number), number == reading.first, cursor)
            for number, (indices, cursor) in enumerate(self._batches(reading), reading.first)
        )
        under_way = collections.deque[Order]()  # to read again after a refusal: a sampler cannot go back

        def to_read(again: list[Order]) -> Iterator[Order]:
            under_way.clear()
            for order in itertools.chain(again, orders):
                under_way.append(order)
                yield order

        while True:
            with contextlib.closing(self._shares(to_read(list(under_way)), reading)) as shares:
                for share in shares:
                    yield share
                    if share.refused:
                        break
                    under_way.popleft()
                else:
                    return

    def _shares(self, orders: Iterator[Order], reading: Pass) -> Generator[Share, None, None]:
        if not self.reads_ahead:
            yield from (self._reader[reading.partition, order] for order in orders)
            return
        if self._idle_loaders:
            loader = self._idle_loaders.pop()
        else:
            loader = self._in_workers(self._reader, reading.seed, sampler=_Tasks(), pin_memory=reading.pins)
        assert isinstance(loader.sampler, _Tasks)
        # A copy, since a queue pickles it later, in another thread.
        loader.sampler.tasks = ((replace(reading.partition), order) for order in orders)
        try:
            yield from loader
        finally:
            self._idle_loaders.append(loader)

    def _batches(self, reading: Pass) -> Iterator[Indices]:
        """The global batches of a pass."""
        seed = key(reading.order_seed, self.turn) if self.turn else reading.order_seed
        yield from self._indices(replace(reading, order_seed=seed))

    def _indices(self, reading: Pass) -> Iterator[Indices]:
        assert self.batch_size is not None
        length, start = len(self.dataset), reading.first * self.batch_size
        order: Iterator[int] = iter(range(start, length))
        if self.reorders:
            held = self._always_held or length <= shuffling.MOST_HELD
            order = shuffling.shuffled(length, reading.order_seed, start, held)
        while len(indices := list(itertools.islice(order, self.batch_size))) >= self._fewest:
            yield indices, None
