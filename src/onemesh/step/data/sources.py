"""What all sources have in common: each reads one rank's share of each global batch of an epoch."""

import abc
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from onemesh.errors import CheckpointError
from onemesh.job.comm.group import Group
from onemesh.job.preemption import guard_worker
from onemesh.step.data.collating import Collator
from onemesh.step.data.cut import Cursor, Cut, Share
from onemesh.step.data.parcels import of_a_batch
from onemesh.tensor.context import context

BEGIN_AGAIN = 'begin that epoch again: pass run.loader `resume="epoch"`, for this one resume'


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
    collator: Collator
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
        at_hand: As in `Cut`.
    """

    dataset: Any
    reorders = False
    reads_ahead = False
    at_hand = False

    @abc.abstractmethod
    def __len__(self) -> int:
        """The batches of an epoch."""

    @abc.abstractmethod
    def read(self, reading: Pass) -> Iterator[Share]:
        """This rank's shares. After one that is `refused` comes the same batch, in the form of the cut."""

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


def refuse_sharded() -> None:
    """As `context.require_all_ranks`, where a rank or its worker reads by itself."""
    raise of_a_batch()


def start_worker(dataset: Any, start: Callable[[int], None] | None, worker: int) -> None:
    object.__setattr__(get_worker_info(), "dataset", dataset)  # scripts expect their own there
    guard_worker()
    context.require_all_ranks = refuse_sharded
    if start is not None:
        start(worker)


def unchanged(item: Any) -> Any:
    return item


def in_workers(inner: Any, dataset: Any, seed: int, options: dict[str, Any], **more: Any) -> DataLoader[Any]:
    """A DataLoader that passes on what `inner` gives in its workers, where it stands in for `dataset`."""
    start = functools.partial(start_worker, dataset, options.get("worker_init_fn"))
    options = {**options, **more, "worker_init_fn": start, "generator": torch.Generator().manual_seed(seed)}
    return DataLoader(inner, batch_size=None, collate_fn=unchanged, **options)


def steps(items: int, batch_size: int | None, drop_last: bool) -> int:
    if batch_size is None:
        return items
    return items // batch_size if drop_last else math.ceil(items / batch_size)


def set_epoch(holder: Any, epoch: int) -> None:
    if hasattr(holder, "set_epoch"):
        holder.set_epoch(epoch)
