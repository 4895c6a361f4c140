"""What all sources have in common: each reads one rank's share of each global batch of an epoch."""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info

from onemesh._util import nest
from onemesh._util.seeds import key
from onemesh.errors import CheckpointError, Error
from onemesh.job.comm.group import Group
from onemesh.job.devices import pinned
from onemesh.job.preemption import guard_worker
from onemesh.step.current.generators import Seeder
from onemesh.step.current.given import Dims, fields
from onemesh.step.data import collating, shares
from onemesh.step.data.collating import Habits

# Where a source stands in its epoch, beyond the number of batches. It holds plain values, and is saved.
Cursor = dict[str, Any]

BEGIN_AGAIN = 'begin that epoch again: pass run.loader `resume="epoch"`, for this one resume'
_LOST_ROWS = (
    "a sample is None. If collate_fn drops it, a rank has fewer rows than it is weighed by: pass "
    "`whole_batch=True`, so that what is left of the global batch is shared out."
)
_COLLATE_DRAWS = (
    "collate_fn draws random numbers for each row, and they depend on which rows it is given together. Pass "
    "`whole_batch=True`, or draw in the data set, from torch, `np.random` or `random`."
)


@dataclass
class Share:
    """A rank's collated rows of one global batch. Ranks that read the same batch have the same `mark`."""

    parts: list[Any]  # one, unless the loader makes microbatches
    global_rows: int
    mark: str
    dims: Dims
    lists: tuple[str, ...] = ()  # as in `Habits`
    drew: bool = False  # whether reading it was seen to draw random numbers
    warnings: dict[str, str] = field(default_factory=dict)  # by topic
    rows: list[int] | None = None  # of each rank, where they are not as even as can be
    cursor: Cursor | None = None  # after this batch
    sent: Callable[[], Any] | None = None  # gives the first part, if its copy to a GPU has begun

    def pin_memory(self) -> "Share":
        """What a DataLoader's thread calls."""
        self.parts = [
            nest.map_leaves(pinned, part, lambda node: hasattr(node, "pin_memory")) for part in self.parts
        ]
        return self


@dataclass
class Cut:
    """How to collate a global batch, and whose rows to keep."""

    collate: Callable[[Any], Any]
    whole_batch: bool
    microbatch: int | None
    rank: int
    world_size: int
    memory: shares.Memory
    habits: Habits | None = None  # those of the collate function, once they are learnt

    @property
    def reads_a_part(self) -> bool:
        """Whether other ranks read other rows."""
        return self.world_size > 1 and not self.whole_batch

    def needed(self, total: int) -> range:
        return range(total) if self.whole_batch else self.mine(total)

    def mine(self, total: int) -> range:
        return shares.or_filler(shares.share(total, self.rank, self.world_size))

    def groups(self, rows: range) -> list[range]:
        """Those of the needed `rows` that are collated together."""
        return [rows] if self.whole_batch else self._spans(rows)

    def finish(self, groups: dict[range, Any], total: int, seeder: Seeder, seed: int, mark: str) -> Share:
        """This rank's share, from the samples of each group of rows. None stands for a bad sample."""
        plain = self.collate is default_collate
        if not plain and self.habits is None:
            self.habits = collating.habits(self.collate, next(iter(groups.values())))
        habits, parts = self.habits or Habits(), []
        bad = sum(one is None for group in groups.values() if isinstance(group, list) for one in group)
        for rows, samples in groups.items():
            if not plain:
                seeder(key(seed, "from", rows.start) if habits.draws_per_row and rows.start else seed)
            parts.append(self.collate(samples))
        if self.whole_batch:
            total = shares.count(parts[0]) if 0 < bad < total else total
            return self.slice(parts[0], total, mark, seeder.drew())
        dims: Dims = dict.fromkeys(fields(parts[0]), 0) if plain else habits.dims
        share = Share(parts, total, mark, dims, habits.lists, seeder.drew())
        if bad and self.world_size > 1:
            share.warnings["bad samples"] = _LOST_ROWS
        if habits.draws_per_row and self.world_size > 1:
            share.warnings["collate draws"] = _COLLATE_DRAWS
        return share

    def collate_rows(
        self, samples: list[Any], rows: range, total: int, seeder: Seeder, seed: int, mark: str
    ) -> Share:
        """`finish`, for a list with the samples of `rows`."""
        groups = {one: samples[one.start - rows.start : one.stop - rows.start] for one in self.groups(rows)}
        return self.finish(groups, total, seeder, seed, mark)

    def slice(self, data: Any, total: int, mark: str, drew: bool) -> Share:
        """This rank's share of a collated global batch."""
        habits, mine = self.habits or Habits(), self.mine(total)
        cutter, spans = shares.Cutter(total, self.memory, habits.dims, habits.lists), self._spans(mine)
        if self.world_size > 1 or len(spans) > 1:
            return Share([cutter(data, span) for span in spans], total, mark, cutter.dims, habits.lists, drew)
        with contextlib.suppress(Error):  # it is cut only to find the rows
            cutter(data, mine)
        return Share([data], total, mark, cutter.dims, habits.lists, drew)

    def _spans(self, rows: range) -> list[range]:
        return [
            rows[span.start : span.stop] for span in shares.spans(len(rows), self.microbatch or len(rows))
        ]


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
