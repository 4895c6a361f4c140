"""Turn what a rank has read into one device's batch, sharded, or into its microbatches."""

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
from onemesh.step.data import joining, parcels
from onemesh.step.data.collating import Collator, rows_left
from onemesh.step.data.cut import Cut, Form, Share
from onemesh.step.data.cutting import Cutting, weight_of_wholes
from onemesh.tensor.context import context
from onemesh.tensor.owners import Kind, Owners, Placement
from onemesh.tensor.sharded import from_local

Parts = dict[joining.Path, Any]

CALL = "a loader's samples"
_SLOW_SECONDS, _SLOW_BATCHES = 0.05, 3
_SLOW = (
    "every rank {}. The result is right. Do the work for each sample in the data set, and have it give "
    "tensors; or if collate_fn keeps the samples apart, pass `collate_fn=om.local_map(collate)`."
)


class Assembly:
    """The part of reading that calls other ranks, and so runs in the rank itself.

    Args:
        quiet: Whether the script itself wants every rank to collate all.
        repeats: Whether the source can give a batch again.
    """

    def __init__(self, step: Step, collator: Collator, quiet: bool, repeats: bool) -> None:
        self._step, self._collator, self._quiet, self._repeats = step, collator, quiet, repeats
        self._line, self._slow, self._fault = here(), 0, ""

    def __call__(self, share: Share, cut: Cut) -> None:
        """Make the `data` of a share final, or refuse it."""
        axis = self._step.rows_axis
        if not cut.exact or axis.size == 1:
            return
        rows, came = cut.owners(share.global_rows, share.rows), 0
        if share.form is Form.OWN:
            self._join(share, cut, rows)
        elif share.form is Form.SAMPLES:
            came = self._collate(share, cut, rows)
        if share.refused:
            cut.form = max(cut.form, Form(share.form + 1))
            return
        if share.form is not Form.OWN and not self._quiet:
            self._warn_if_slow(share, came)
        if cut.division is None:
            rows = rows if rows.size == share.global_rows else cut.owners(share.global_rows)
            cutting = Cutting(axis, rows, share.lengths)
            share.data, share.sizes = cutting.as_collated(share.data), cutting.sizes

    def _meet(self, share: Share, cut: Cut, cause: Exception | None = None) -> tuple[Any, Any]:
        """What each rank has `told`, and its parcel's message."""
        group = self._step.rows_axis.group
        messages = share.messages or group.exchange(
            share.message(cut.withholds), CALL if cause is None else "collating once more", cause, frozen=True
        )
        seeds, told, parcels = zip(*messages, strict=True)
        hint = "a rank that reads a loader by itself does so under `run.alone()`"
        require_same(seeds, "be at the same batch of the same loader", hint, shown=False)
        return told, parcels

    def _refuse(self, share: Share, why: str) -> Parts:
        if not self._repeats:
            raise InvalidArgumentError(
                f"each rank must collate its own rows of this stream, but {why}", hint=joining.SEES_ALL
            )
        share.refused = True
        return {}

    def _join(self, share: Share, cut: Cut, rows: Owners) -> None:
        """From what each rank has collated of its own rows."""
        new = self._alike(share.data, rows) if share.paths is None else self._joined(share, cut, rows)
        if share.refused:
            return
        share.data = joining.replaced(share.data, new)
        if share.dropped:
            share.global_rows = rows_left(share.data, rows.size)
        if cut.division is not None:
            spans = cut.division.spans(rows.size, cut.world_size)
            share.data = {span.start: joining.sliced(share.data, new, span) for span in spans}

    def _alike(self, data: Any, rows: Owners) -> Parts:
        parts = {(): data} if isinstance(data, torch.Tensor) else {(at,): x for at, x in enumerate(data)}
        return {path: self._shard(x, rows) for path, x in parts.items()}

    def _shard(self, local: torch.Tensor, owners: Owners) -> torch.Tensor:
        axis = self._step.rows_axis
        return from_local(local if axis.held(owners).count else local[:0], axis, Placement(0, owners))

    def _joined(self, share: Share, cut: Cut, rows: Owners) -> Parts:
        """Each part of the batch that has the rows, unless the ranks' pieces do not fit."""
        axis, (told, messages) = self._step.rows_axis, self._meet(share, cut)
        held = axis.held(rows).counts
        error = None if None in told else joining.disagreement([one.words for one in told], "the ranks")
        if error and not self._collator.is_default:
            raise error
        if error or None in told:
            return self._refuse(share, "the samples differ in their types or shapes")
        if fault := _fault(messages):
            return self._refuse(share, f"its lists cannot be sent to the other ranks: {fault}")
        each = [
            [length * bool(count) for length in one.lengths] for one, count in zip(told, held, strict=True)
        ]
        lengths = [list(counts) for counts in zip(*each, strict=True)]  # a filler has none
        if cut.division is not None and any(counts != held for counts in lengths):
            return self._refuse(share, "microbatches need an entry for each row in every field")
        share.dropped, new = any(one.dropped for one in told), dict[joining.Path, Any]()
        lists = zip(
            *parcels.Delivery(axis, share.parcel, messages).samples() if share.parcel else (), strict=True
        )
        for path, counts in zip(share.paths or (), lengths, strict=True):
            mine = joining.at(share.data, path)
            owners = rows if counts == held else Owners.of(counts, None, Kind.JOINED)
            if isinstance(mine, torch.Tensor):
                new[path] = self._shard(mine, owners)
            elif isinstance(mine, np.ndarray):
                new[path] = np.array(_in_order(owners, next(lists)), mine.dtype).reshape(-1, *mine.shape[1:])
            else:
                new[path] = type(mine)(_in_order(owners, next(lists)))
        return new

    def _collate(self, share: Share, cut: Cut, rows: Owners, cause: Exception | None = None) -> int:
        """From the samples of all ranks. It returns the weight of what this rank has held whole of them."""
        axis, (_, messages) = self._step.rows_axis, self._meet(share, cut, cause)
        if fault := _fault(messages):
            self._fault = fault
            self._refuse(share, f"its samples cannot be sent: {fault}")
            return 0
        assert share.parcel is not None
        delivery, counts = parcels.Delivery(axis, share.parcel, messages), axis.group.call_log.counts
        places, samples = zip(*_in_order(rows, delivery.samples()), strict=True)
        calls = sum(counts.values())
        try:
            with self._sharding(rows, cut, bool(delivery.sharded)) as gathers:
                whole = self._collator.whole(cut, list(samples), places, share.seed)
        except Exception as error:
            if isinstance(error, Error) or not delivery.sharded or delivery.is_written():
                raise
            # Either it cannot do with sharded tensors, or it will fail as it does on one device.
            cut.withholds, share.messages = False, None
            return self._collate(share, cut, rows, error)
        share.data, share.global_rows, share.parcel = whole.data, whole.global_rows, None
        share.lengths, share.seconds = whole.lengths, whole.seconds
        if sum(counts.values()) - calls >= len(samples):
            cut.withholds &= 2 * weight_of_wholes(share.data) < delivery.weight(withheld=True)
        return parcels.MUCH if gathers else 0 if cut.at_hand else delivery.weight(withheld=False)

    @contextlib.contextmanager
    def _sharding(self, rows: Owners, cut: Cut, guesses: bool) -> Iterator[list[str]]:
        """A block that `guesses` how to shard `torch.zeros(len(samples), n)`, and notes large gathers."""
        axis, gathers = self._step.rows_axis, list[str]()
        spans = cut.division.spans(rows.size, axis.size) if cut.division else []
        sizes = {
            len(span): (axis, rows.sliced(span).as_kind(Kind.ROWS)) for span in (range(rows.size), *spans)
        }
        before = context.sizes, context.guesses, context.rows_dim, context.warn
        context.sizes, context.guesses, context.rows_dim = sizes, guesses, ...
        context.warn = lambda topic, message: gathers.append(message)
        try:
            yield gathers
        finally:
            context.sizes, context.guesses, context.rows_dim, context.warn = before

    def _warn_if_slow(self, share: Share, came: int) -> None:
        self._slow = self._slow + 1 if share.seconds > _SLOW_SECONDS else 0
        if self._slow >= _SLOW_BATCHES:
            what = f"collates all samples of a batch, which takes {share.seconds:.2f} s"
        elif max(came, weight_of_wholes(share.data)) >= parcels.MUCH:
            what = "holds much of the whole batch while it collates"
        else:
            return
        why = f", and reads all samples, since they cannot be sent ({self._fault})" if self._fault else ""
        self._step.notices.warn("collate", _SLOW.format(what + why), self._line, SpeedWarning)
        self._quiet = True


def _fault(messages: Sequence[Any]) -> str:
    """Why some rank's parcel cannot be sent, if so."""
    return next((one for one in messages if isinstance(one, str)), "")


def _in_order(owners: Owners, lists: Sequence[Sequence[Any]]) -> list[Any]:
    """The entries of all ranks' lists, as `owners` say. Under `fit` one list stands for all."""
    entries = list(map(itertools.cycle, lists))
    return [next(entries[rank]) for rank in owners.each().tolist()]
