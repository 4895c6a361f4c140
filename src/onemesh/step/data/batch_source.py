"""`Source`: a map-style data set, a stream or lanes, as a loader reads it."""

import abc
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from onemesh.errors import CheckpointError, InvalidArgumentError
from onemesh.job.comm.group import Group
from onemesh.job.preemption import guard_worker
from onemesh.step.data.collating import Collator
from onemesh.step.data.partition import Cursor, Partition, Share
from onemesh.step.data.sample_pickling import refuse_sharded
from onemesh.tensor.context import context

BEGIN_AGAIN = 'begin that epoch again: pass run.loader `resume="epoch"`, for this one resume'


@dataclass(frozen=True)
class Pass:
    """One reading of an epoch, from batch number `first` on.

    Attributes:
        order_seed: For the order of the samples.
        seed: For all other random numbers.
        moves: Whether this pass moves the loader's position.
        cursor: That of the batch before `first`, if it is known.
        resumes: Whether the position was loaded, so that the data must be shown to be the same.
        pins: Whether the batches are bound for a GPU.
    """

    partition: Partition
    collator: Collator
    order_seed: int
    seed: int
    epoch: int
    first: int
    moves: bool
    cursor: Cursor | None
    resumes: bool
    pins: bool


class Source(abc.ABC):
    """Data, with all that says which of its samples form a global batch.

    Args:
        batch_size: None if each item is a whole batch.
        options: The arguments of `DataLoader` that concern workers.

    Attributes:
        reorders: Whether the order may change with the epoch.
        reads_ahead: Whether workers make its shares before they are asked for.
        at_hand: Whether every rank has all samples at no cost.
    """

    def __init__(
        self, dataset: Any, batch_size: int | None, drop_last: bool, options: dict[str, Any]
    ) -> None:
        self.dataset, self.batch_size, self._drop_last, self._options = (
            dataset,
            batch_size,
            drop_last,
            options,
        )
        self._workers: int = options.get("num_workers", 0)
        self._fewest = batch_size if batch_size and drop_last else 1  # the rows that make a batch
        self.reorders, self.reads_ahead, self.at_hand = False, self._workers > 0, False

    @abc.abstractmethod
    def __len__(self) -> int:
        """The batches of an epoch."""

    @abc.abstractmethod
    def read(self, reading: Pass, ranks: Group) -> Iterator[Share]:
        """This rank's shares. After one that is `refused` comes the same batch, in the partition's form."""

    @abc.abstractmethod
    def settings(self) -> dict[str, Any]:
        """Those of its own that must stay as they are for an epoch to go on."""

    def state_dict(self) -> dict[str, Any]:
        """What later epochs depend on."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take what it needs from a loader's state dict, which may be of an earlier release."""
        return None

    def _count_batches(self, items: int) -> int:
        size = self.batch_size or 1
        return items // size if self._drop_last else math.ceil(items / size)

    def _in_workers(self, reader: Any, seed: int, **more: Any) -> DataLoader[Any]:
        """A DataLoader that passes on what `reader` gives in its workers, as it is."""
        start = functools.partial(start_worker, self.dataset, self._options.get("worker_init_fn"))
        options: dict[str, Any] = {**self._options, **more, "worker_init_fn": start}
        generator = torch.Generator().manual_seed(seed)
        return DataLoader(reader, batch_size=None, collate_fn=unchanged, generator=generator, **options)


def start_worker(dataset: Any, start: Callable[[int], None] | None, worker: int) -> None:
    """The `worker_init_fn` around the script's own, `start`."""
    object.__setattr__(get_worker_info(), "dataset", dataset)  # scripts expect their own there
    guard_worker()
    context.require_all_ranks = refuse_sharded
    if start is not None:
        start(worker)


def unchanged(item: Any) -> Any:
    return item


def set_epoch(holder: Any, epoch: int) -> None:
    if hasattr(holder, "set_epoch"):
        holder.set_epoch(epoch)


def other_rows(what: str, reading: Pass) -> CheckpointError:
    """The error for an epoch that cannot go on where it was saved."""
    return CheckpointError(
        f"this loader was saved after {reading.first} batch(es) of epoch {reading.epoch}, but {what} now "
        "gives other rows for those, so going on would repeat some rows and skip others",
        hint="resume with the same data and settings, and draw the order from torch, `np.random` or "
        f"`random`, which the loader seeds; or {BEGIN_AGAIN}",
    )


def empty_epoch(dataset: Any, epoch: int) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the loader needs at least one batch, but epoch {epoch} of its data is empty",
        hint="a generator can be read once: pass the function that makes it"
        if isinstance(dataset, Iterator) and epoch
        else "check the data's path and filters, and that drop_last leaves a batch",
    )
