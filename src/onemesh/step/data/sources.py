"""What all sources have in common: each reads one rank's share of each global batch of an epoch."""

import abc
import enum
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info

from onemesh._util import nest, packing
from onemesh._util.seeds import key
from onemesh.errors import CheckpointError
from onemesh.job.comm.group import Group
from onemesh.job.devices import pinned
from onemesh.job.preemption import guard_worker
from onemesh.step.current.generators import Seeder
from onemesh.step.data import shares
from onemesh.step.data.cutting import lengths_of
from onemesh.step.data.shares import Division
from onemesh.tensor.local_map import LocalMap
from onemesh.tensor.owners import Owners

# Where a source stands in its epoch, beyond the number of batches. It holds plain values, and is saved.
Cursor = dict[str, Any]

BEGIN_AGAIN = 'begin that epoch again: pass run.loader `resume="epoch"`, for this one resume'


class Form(enum.Enum):
    """How far a worker has come with a batch."""

    WHOLE = "all its rows, collated"
    OWN = "this rank's rows, collated"
    SAMPLES = "this rank's samples, or all of them, for the rank itself to collate"
    PARTS = "under `exact=False`, this rank's microbatches, collated"


@dataclass
class Share:
    """What a rank has read of one global batch. Ranks that read the same batch have the same `mark`."""

    data: Any
    form: Form
    global_rows: int
    mark: str
    seed: int = 0  # for the collate function
    samples: Sequence[Any] = ()  # of the whole, to guess its joined dims by
    alike: bool = False  # whether all rows are known to have the same shapes
    rows: list[int] | None = None  # of each rank, where `Cut.owners` would not know
    cursor: Cursor | None = None  # after this batch
    sizes: dict[int, Any] = field(default_factory=dict)  # as in `Batch`
    make: Any = None  # as for `PartLoop`
    sent: Callable[[], Any] | None = None  # gives the data, if its copy to a GPU has begun
    pins: bool = True

    def pin_memory(self) -> "Share":
        """What a DataLoader's thread calls."""
        if self.pins:
            self.data = nest.map_leaves(pinned, self.data, lambda node: hasattr(node, "pin_memory"))
        return self


@dataclass
class Cut:
    """Which rows of a global batch a rank reads, and how it collates them."""

    collate: Callable[[Any], Any]
    whole_batch: bool
    division: Division | None
    rank: int
    world_size: int
    exact: bool
    memory: shares.Memory = field(default_factory=dict)

    @property
    def reads_a_part(self) -> bool:
        """Whether other ranks read other rows."""
        return self.world_size > 1 and not self.whole_batch

    @property
    def keeps_rows_apart(self) -> bool:
        return self.collate is default_collate or isinstance(self.collate, LocalMap)

    def owners(self, total: int, counts: list[int] | None = None) -> Owners:
        """The rank of each row, unless each rank's `counts` are given. It has a share of every microbatch."""
        return (
            _owners(total, self.world_size, self.division if self.exact else None)
            if counts is None
            else Owners.of(counts)
        )

    def needed(self, total: int) -> Sequence[int]:
        """The rows that this rank reads. One that has none reads the first, to learn what a row is like."""
        if not self.reads_a_part:
            return range(total)
        if self.division is None or not self.exact:
            return shares.or_filler(shares.share(total, self.rank, self.world_size))
        return (self.owners(total).each() == self.rank).nonzero()[0].tolist() or range(1)

    def own_spans(self, share: Share) -> list[range]:
        """Under `exact=False`, this rank's microbatches."""
        assert self.division is not None
        rows = (
            share.rows[self.rank]
            if share.rows
            else len(shares.share(share.global_rows, self.rank, self.world_size))
        )
        return self.division.spans(rows or 1, 1)

    def finish(self, samples: Any, total: int, seeder: Seeder, seed: int, mark: str, start: int = 0) -> Share:
        """The share, from the `needed` samples. `start` is the place of the first in the global batch."""
        if self.exact and not self.keeps_rows_apart and (self.reads_a_part or self.division):
            # A worker would send each tensor through a file of its own.
            data = list(samples) if get_worker_info() is None else packing.pack(list(samples))
            return Share(data, Form.SAMPLES, total, mark, seed, pins=False)
        if self.division and not self.exact and not self.whole_batch:
            parts = []
            for span in self.division.spans(len(samples), 1):
                seeder(key(seed, "from", start + span.start))
                parts.append(self.collate(samples[span.start : span.stop]))
            return Share(parts, Form.PARTS, total, mark)
        if self.collate is not default_collate:
            seeder(key(seed, "from", start) if start else seed)
        data = self.collate(samples)
        if self.reads_a_part:
            return Share(data, Form.OWN, total, mark)
        dropped = isinstance(samples, list) and any(sample is None for sample in samples)
        share = self.of_whole(data, shares.count(data) if dropped else total, mark)
        share.samples = (
            list(map(lengths_of, samples))
            if self.world_size > 1 and not (dropped or self.keeps_rows_apart)
            else ()
        )
        return share

    def of_whole(self, data: Any, total: int, mark: str) -> Share:
        """The share, from a collated global batch."""
        if self.exact or (self.world_size == 1 and not self.division):
            return Share(data, Form.WHOLE, total, mark, pins=self.world_size == 1)
        cutter, mine = (
            shares.Cutter(total, self.memory),
            shares.or_filler(shares.share(total, self.rank, self.world_size)),
        )
        if not self.division:
            return Share(cutter(data, mine), Form.OWN, total, mark)
        spans = self.division.spans(len(mine), 1)
        return Share([cutter(data, mine[span.start : span.stop]) for span in spans], Form.PARTS, total, mark)


@functools.lru_cache(64)
def _owners(total: int, ranks: int, division: Division | None) -> Owners:
    spans = [range(total)] if division is None else division.spans(total, ranks)
    return Owners.joined([Owners.even(len(span), ranks) for span in spans])


@dataclass(frozen=True)
class Pass:
    """One reading of an epoch, from batch number `first` on.

    Attributes:
        ranks: Those among which the rows are divided.
        order_seed: For the order of the samples.
        seed: For all other random numbers.
        leads: Whether this pass moves the loader's position.
        cursor: That of the batch before `first`, if it is known.
        resumes: Whether the position was loaded, so that the data must be shown to be the same.
        pins: Whether what comes from workers is bound for a GPU.
    """

    cut: Cut
    ranks: Group
    order_seed: int
    seed: int
    epoch: int
    first: int
    leads: bool
    cursor: Cursor | None
    resumes: bool
    pins: bool


class Source(abc.ABC):
    """A data set or a stream, with all that says which samples form a global batch.

    Attributes:
        reorders: Whether the order may change with the epoch.
        reads_ahead: Whether workers make its shares before they are asked for.
    """

    dataset: Any
    reorders = False
    reads_ahead = False

    @abc.abstractmethod
    def __len__(self) -> int:
        """The batches of an epoch."""

    @abc.abstractmethod
    def read(self, reading: Pass) -> Iterator[Share]:
        """This rank's shares."""

    @abc.abstractmethod
    def form(self) -> dict[str, Any]:
        """The settings that must stay as they are for an epoch to go on."""

    def state_dict(self) -> dict[str, Any]:
        """What later epochs depend on."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take note of a loader's whole state, which may be of an earlier release."""
        return None


def other_rows(what: str, reading: Pass) -> CheckpointError:
    """The error for an epoch that cannot go on where it was saved."""
    return CheckpointError(
        f"this loader was saved after {reading.first} batch(es) of epoch {reading.epoch}, but {what} now "
        "gives other rows for those, so going on would repeat some rows and skip others",
        hint="resume with the same data and settings, and draw the order from torch, `np.random` or "
        f"`random`, which the loader seeds; or {BEGIN_AGAIN}",
    )


def _start_worker(dataset: Any, start: Callable[[int], None] | None, worker: int) -> None:
    object.__setattr__(get_worker_info(), "dataset", dataset)  # scripts expect their own there
    guard_worker()
    if start is not None:
        start(worker)


def _unchanged(item: Any) -> Any:
    return item


def in_workers(inner: Any, dataset: Any, seed: int, options: dict[str, Any], **more: Any) -> DataLoader[Any]:
    """A DataLoader that passes on what `inner` gives in its workers, where it stands in for `dataset`."""
    start = functools.partial(_start_worker, dataset, options.get("worker_init_fn"))
    options = {**options, **more, "worker_init_fn": start, "generator": torch.Generator().manual_seed(seed)}
    return DataLoader(inner, batch_size=None, collate_fn=_unchanged, **options)


def steps(items: int, batch_size: int | None, drop_last: bool) -> int:
    if batch_size is None:
        return items
    return items // batch_size if drop_last else math.ceil(items / batch_size)


def set_epoch(holder: Any, epoch: int) -> None:
    if hasattr(holder, "set_epoch"):
        holder.set_epoch(epoch)
