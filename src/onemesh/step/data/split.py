"""`run.split` and `run.microbatches`, which shard and divide batches that are collated already."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from onemesh._util import pytree
from onemesh._util.fields import fields
from onemesh._util.seeds import key, now_and_then
from onemesh.errors import Error, InvalidArgumentError, ShapeMismatchError
from onemesh.job.comm.agreement import require_same
from onemesh.step.current.batch import Batch, Draws
from onemesh.step.current.current_batch import Holder
from onemesh.step.current.step import Step
from onemesh.step.data import row_slicing
from onemesh.step.data.batch_sharding import BatchSharder, shard_tokens
from onemesh.step.data.digest import digest
from onemesh.step.data.parts import PartLoop, Parts
from onemesh.step.data.row_slicing import Division
from onemesh.step.gradients.backward import Backward

_STILL_CURRENT = (
    "the batch of the last run.split was still current, so random draws since then were each rank's own. "
    "Make the next batch under `with run.using(None):`, or pass a function: `run.split(get_batch)`"
)


def new_batch(step: Step, global_rows: int, name: int, rows: list[int] | None = None) -> Batch:
    """The global batch that all ranks know as `name`. `rows` are each rank's, where they are not even."""
    if step.exact:
        return Batch(global_rows, global_rows, 0, Draws(name), name, global_rows)
    rank, ranks = step.mesh.rows.rank, step.mesh.rows.size
    mine = (
        range(sum(rows[:rank]), sum(rows[: rank + 1]))
        if rows
        else row_slicing.share(global_rows, rank, ranks)
    )
    return Batch(len(mine), global_rows, row_slicing.or_filler(mine).start, Draws(name), name, len(mine) or 1)


def make_current(step: Step, holder: Holder, batch: Batch, data: Any) -> None:
    """Make `batch` the current one, just before the script gets its `data`."""
    if not step.exact:
        step.current.note_origin(data, batch)
    step.current.give(holder, batch)
    step.events.batch_given(batch, data)


class Splitter:
    """Both calls, with what earlier batches have shown of their lists."""

    def __init__(self, step: Step, backward: Backward) -> None:
        self._step, self.parts = step, PartLoop(step, backward)
        self._last: Batch | None = None
        self._memory: row_slicing.Memory = {}

    def split(self, data: Any) -> Any:
        step, axis = self._step, self._step.rows_axis
        step.forbid_in_part("run.split")
        stale = not step.exact and self._last is not None and step.batch is self._last
        if callable(data) and pytree.children(data) is None:
            stale = False
            with step.current.using(None):
                data = data()
        total = row_slicing.count(data)
        if not total:
            raise InvalidArgumentError("run.split needs at least one row, but the batch is empty")
        number = step.seeding.splits = step.seeding.splits + 1
        if step.mesh.job.size > 1 and now_and_then(number):
            require_same(
                step.mesh.job.exchange(f"{total} rows with checksum {digest(data)}", "split"),
                "pass run.split the same global batch, but it has",
                _STILL_CURRENT
                if stale
                else "seed what makes it alike on all ranks, and pass a function: `run.split(get_batch)`",
            )
        batch = new_batch(step, total, key(step.seeding.seed, "split", number))
        if not step.exact:
            data = row_slicing.slice_rows(
                data, total, range(batch.start, batch.start + batch.held), self._memory
            )
        elif axis.size > 1:
            sharder = BatchSharder(axis, axis.even(total))
            data, batch.sizes = sharder(data), sharder.sizes
        data = shard_tokens(step, step.device.nest_to_device(data))
        self._last = self._last if step.alone else batch
        make_current(step, Holder("split"), batch, data)
        return data

    def microbatches(self, data: Any, division: Division) -> Iterator[Any]:
        if isinstance(data, Parts):
            raise InvalidArgumentError(
                "run.microbatches takes a collated batch, but this loader gives microbatches already",
                hint="loop over them as they are: `for batch in parts`",
            )
        whole = self._step.current.batch_of(data)
        rows = self._rows_of(data, whole)
        if whole is not None and not self._step.exact and rows != whole.held:
            each = rows / whole.held  # such as four rollouts for each prompt
            total, start = round(whole.global_rows * each), round(whole.start * each)
            whole = Batch(rows * bool(whole.rows), total, start, whole.draws, whole.name, rows)
        take = functools.partial(row_slicing.slice_rows, data, rows, memory=self._memory)
        if rows > 1:
            _refuse_packed(take(range(1)), take(range(1, 2)))
        yield from self.parts(whole, rows, division, lambda span: (take(span), ()))

    def _rows_of(self, data: Any, whole: Batch | None) -> int:
        """The rows of the current batch if `data` has as many, and else its own."""
        if whole is not None and row_slicing.may_have_rows(data, whole.held):
            with contextlib.suppress(Error):
                row_slicing.slice_rows(data, whole.held, range(1), dict(self._memory))
                return whole.held
        rows = row_slicing.count(data)
        return rows if rows > 1 or whole is None else whole.held


def _refuse_packed(first: Any, second: Any) -> None:
    """From the first two rows. A tensor that is not sliced must be one for all rows, as [1, length] is."""
    before, tensors = fields(first), fields(second)
    shared = {path: x for path, x in tensors.items() if x is before.get(path)}
    sizes = {1, *(size for path, x in tensors.items() if path not in shared for size in x.shape[1:])}
    for path in (path for path, x in shared.items() if not set(x.shape) <= sizes):
        raise ShapeMismatchError(
            f"expected rows on dim 0, but batch{path} has the shape {list(shared[path].shape)}, as if its "
            "samples were packed",
            hint="let the loader collate each part by itself, `run.loader(..., microbatch=k)`; or keep a "
            "tensor that all rows share out of the batch",
        )
