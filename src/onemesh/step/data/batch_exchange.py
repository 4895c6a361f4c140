"""Turn what each rank has read into one device's batch, sharded, with at most one exchange between the ranks.

Form.OWN       Each has collated its own rows. They exchange the shapes, and each tensor becomes a shard.
Form.SAMPLES   They exchange the samples without the large tensors, and each collates all.
Form.WHOLE     Each has collated the whole batch, and keeps its shard.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from onemesh._util.callsite import here
from onemesh.errors import Error, InvalidArgumentError, SpeedWarning
from onemesh.job.comm.agreement import require_same
from onemesh.step.current.step import Step
from onemesh.step.data import columns
from onemesh.step.data.batch_sharding import BatchSharder, replicated_volume
from onemesh.step.data.collating import Collator, rows_left
from onemesh.step.data.columns import Columns
from onemesh.step.data.digest import BY_ITSELF
from onemesh.step.data.partition import Form, Partition, Share
from onemesh.step.data.sample_pickling import TOO_MUCH, unpickle_all, volume_sent, volume_withheld
from onemesh.tensor.context import context
from onemesh.tensor.lazy_tensors import version_of
from onemesh.tensor.owners import Kind, Owners, Placement
from onemesh.tensor.sharded import from_local

CALL = "a loader's samples"
_SLOW_SECONDS, _SLOW_BATCHES = 0.05, 3
_SLOW = (
    "every rank {}. The result is right. Do the work for each sample in the data set, and have it give "
    "tensors; or if collate_fn keeps the samples apart, pass `collate_fn=om.local_map(collate)`."
)


class _RefusedError(Exception):
    """The batch cannot be made in this form. All ranks find that from the same messages."""


class BatchExchange:
    """The part of reading that calls other ranks, and so runs in the rank itself and not in a worker.

    Args:
        quiet: Whether the script itself wants every rank to collate all, and so needs no warning.
        repeats: Whether the source can give a batch again.
    """

    def __init__(self, step: Step, collator: Collator, quiet: bool, repeats: bool) -> None:
        self._step, self._collator, self._quiet, self._repeats = step, collator, quiet, repeats
        self._line, self._slow_batches, self._fault = here(), 0, ""

    def __call__(self, share: Share, partition: Partition) -> None:
        """Make the `data` of a share final. Or refuse it, and move the partition on to the next form."""
        axis = self._step.rows_axis
        if not partition.exact or axis.size == 1:
            return
        rows = partition.owners(share.global_rows) if share.rows is None else Owners.of(share.rows)
        try:
            if share.form is Form.OWN:
                self._join_own_rows(share, partition, rows)
            else:
                held = self._collate_all(share, partition, rows) if share.form is Form.SAMPLES else 0
                self._warn_if_slow(share, held)
        except _RefusedError as why:
            if not self._repeats:
                raise InvalidArgumentError(
                    f"each rank must collate its own rows of this stream, but {why}", hint=columns.SEES_ALL
                ) from None
            share.refused, partition.form = True, max(partition.form, Form(share.form + 1))
            return
        if partition.division is None:  # microbatches are sharded when their turn comes
            rows = rows if rows.size == share.global_rows else partition.owners(share.global_rows)
            sharder = BatchSharder(axis, rows, share.lengths)
            share.data, share.sizes = sharder.as_collated(share.data), sharder.sizes

    def _exchange(
        self, share: Share, partition: Partition, cause: Exception | None = None
    ) -> tuple[Any, Any]:
        """Each rank's header, and the message of what it has pickled."""
        group, kind = self._step.rows_axis.group, CALL if cause is None else "collating once more"
        found = share.messages or group.exchange(share.message(partition.withholds), kind, cause, frozen=True)
        seeds, headers, messages = zip(*found, strict=True)
        require_same(seeds, "be at the same batch of the same loader", BY_ITSELF, shown=False)
        return headers, messages

    def _join_own_rows(self, share: Share, partition: Partition, rows: Owners) -> None:
        if share.paths is None:  # a tensor, or a list of tensors
            data = share.data
            mine = {(): data} if isinstance(data, torch.Tensor) else {(at,): x for at, x in enumerate(data)}
            joined, dropped = {path: self._as_shard(x, rows) for path, x in mine.items()}, False
        else:
            joined, dropped = self._join_columns(share, partition, rows)
        share.data = columns.replaced(share.data, joined)
        if dropped:
            share.global_rows = rows_left(share.data, rows.size)
        if partition.division is not None:
            spans = partition.division.spans(rows.size, partition.world_size)
            share.data = {span.start: columns.sliced(share.data, joined, span) for span in spans}

    def _as_shard(self, local: torch.Tensor, owners: Owners) -> torch.Tensor:
        axis = self._step.rows_axis
        return from_local(local if axis.held(owners).count else local[:0], axis, Placement(0, owners))

    def _join_columns(self, share: Share, partition: Partition, rows: Owners) -> tuple[Columns, bool]:
        """Each column with all ranks' rows: a tensor sharded, a list whole. And whether a sample was None."""
        axis, (headers, messages) = self._step.rows_axis, self._exchange(share, partition)
        error = None if None in headers else columns.mismatch([one.outline for one in headers], "the ranks")
        if error and not self._collator.is_default:
            raise error
        if error or None in headers:
            raise _RefusedError("the samples differ in their types or shapes")
        if fault := _fault(messages):
            raise _RefusedError(f"its lists cannot be sent to the other ranks: {fault}")
        counts = axis.held(rows).counts
        # By column, the length on each rank. A filler's is 0.
        lengths = (np.array([one.lengths for one in headers]).T * np.sign(counts)).tolist()
        if partition.division is not None and any(each != counts for each in lengths):
            raise _RefusedError("microbatches need an entry for each row in every field")
        joined: Columns = {}
        lists = zip(*unpickle_all(axis, share.pickled, messages) if share.pickled else (), strict=True)
        for path, each in zip(share.paths or (), lengths, strict=True):
            mine = columns.at(share.data, path)
            owners = rows if each == counts else Owners.of(each, None, Kind.JOINED)
            if isinstance(mine, torch.Tensor):
                joined[path] = self._as_shard(mine, owners)
                continue
            entries = _in_order(owners, next(lists))
            if isinstance(mine, np.ndarray):
                joined[path] = np.array(entries, mine.dtype).reshape(-1, *mine.shape[1:])
            else:
                joined[path] = type(mine)(entries)
        return joined, any(one.dropped for one in headers)

    def _collate_all(
        self, share: Share, partition: Partition, rows: Owners, cause: Exception | None = None
    ) -> int:
        """Collate all ranks' samples. Returns the volume that this rank has had to hold of them."""
        axis, (_, messages) = self._step.rows_axis, self._exchange(share, partition, cause)
        if fault := _fault(messages):
            self._fault = fault
            raise _RefusedError(f"its samples cannot be sent: {fault}")
        assert share.pickled is not None
        mine, withheld, log = share.pickled.tensors(), volume_withheld(messages), axis.group.call_log
        versions = list(map(version_of, mine)) if withheld else []
        places, samples = zip(*_in_order(rows, unpickle_all(axis, share.pickled, messages)), strict=True)
        calls = sum(log.counts.values())
        try:
            with self._sharding_new_tensors(rows, partition, withheld > 0) as large_gathers:
                whole = self._collator.whole(partition, list(samples), places, share.seed)
        except Exception as error:
            if isinstance(error, Error) or not withheld:
                raise
            if None in versions or versions != list(map(version_of, mine)):  # it may have changed a sample
                raise
            # Either it cannot do with sharded tensors, or it will fail as it does on one device.
            partition.withholds, share.messages = False, None
            return self._collate_all(share, partition, rows, error)
        share.data, share.global_rows, share.pickled = whole.data, whole.global_rows, None
        share.lengths, share.seconds = whole.lengths, whole.seconds
        if sum(log.counts.values()) - calls >= len(samples):  # it gathers sample by sample
            partition.withholds &= 2 * replicated_volume(share.data) < withheld
        return TOO_MUCH if large_gathers else 0 if partition.at_hand else volume_sent(messages)

    @contextlib.contextmanager
    def _sharding_new_tensors(self, rows: Owners, partition: Partition, shards: bool) -> Iterator[list[str]]:
        """A block that `shards` `torch.zeros(len(samples), n)` like the rows, and lists its large gathers."""
        axis, gathers = self._step.rows_axis, list[str]()
        spans = partition.division.spans(rows.size, axis.size) if partition.division else []
        sizes = {rows.size: (axis, rows)} | {
            len(span): (axis, rows.sliced(span).as_kind(Kind.ROWS)) for span in spans
        }
        before = context.sizes, context.guesses, context.rows_dim, context.warn
        context.sizes, context.guesses, context.rows_dim = sizes, shards, ...
        context.warn = lambda topic, message: gathers.append(message)
        try:
            yield gathers
        finally:
            context.sizes, context.guesses, context.rows_dim, context.warn = before

    def _warn_if_slow(self, share: Share, held: int) -> None:
        if self._quiet:
            return
        self._slow_batches = self._slow_batches + 1 if share.seconds > _SLOW_SECONDS else 0
        if self._slow_batches >= _SLOW_BATCHES:
            what = f"collates all samples of a batch, which takes {share.seconds:.2f} s"
        elif max(held, replicated_volume(share.data)) >= TOO_MUCH:
            what = "holds much of the whole batch while it collates"
        else:
            return
        why = f", and reads all samples, since they cannot be sent ({self._fault})" if self._fault else ""
        self._step.notices.warn("collate", _SLOW.format(what + why), self._line, SpeedWarning)
        self._quiet = True


def _fault(messages: Sequence[Any]) -> str:
    """Why some rank's samples cannot be sent, if so."""
    return next((one for one in messages if isinstance(one, str)), "")


def _in_order(owners: Owners, lists: Sequence[Sequence[Any]]) -> list[Any]:
    """The entries of all ranks' lists, as `owners` say. Under `fit` one list stands for all."""
    entries = list(map(itertools.cycle, lists))
    return [next(entries[rank]) for rank in owners.each().tolist()]
