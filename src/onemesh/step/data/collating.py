"""Call a loader's collate function: on which samples, and with which random numbers."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from onemesh._util.fields import fields
from onemesh._util.seeds import key
from onemesh.errors import Error, InvalidArgumentError
from onemesh.step.current import generators
from onemesh.step.data import columns, row_slicing
from onemesh.step.data.batch_sharding import arrays_of, lengths_of
from onemesh.step.data.introspection import Seeder
from onemesh.step.data.partition import Form, Header, Partition, Share
from onemesh.step.data.sample_pickling import PickledSamples, least_large, refuse_sharded, volume
from onemesh.tensor.local_map import LocalMap
from onemesh.tensor.sharded import is_sharded

Rows = Sequence[int]  # a number for each sample that does not depend on the ranks, such as its place


class Collator:
    """A collate function, and what its calls have shown of it. Each worker has a copy.

    `samples` is a list, or whatever else the data set's `__getitems__` has given.

    Attributes:
        is_local: Whether the script vouches, with `om.local_map`, that it keeps the rows apart.
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.is_local = isinstance(function, LocalMap)
        self.function = function.function if isinstance(function, LocalMap) else function
        self.is_default = self.function is default_collate
        self._seeder = Seeder(self.function, "collate_fn", eager=True)
        self._is_column: dict[columns.Path, bool] = {}
        self._memory: row_slicing.Memory = {}
        self._draws, self._has_rows_first = False, True

    def share(self, partition: Partition, samples: Any, rows: Rows, total: int, seed: int) -> Share:
        """Do all that needs no other rank with the samples that this one `needed`, out of `total`."""
        if not partition.exact:
            return self._as_under_ddp(partition, samples, rows, total, seed)
        if partition.form is Form.OWN:
            return self._own_rows(samples, rows, total, seed)
        if partition.reads_a_part:
            if type(samples) is list:
                pickled = PickledSamples(list(zip(rows, samples, strict=True))).flattened()
            else:
                pickled = PickledSamples([])
                pickled.fault = "`__getitems__` gives no list of samples"
            return Share(None, Form.SAMPLES, total, seed, pickled=pickled)
        if partition.form is Form.SAMPLES and partition.withholds and self._has_large(samples):
            # This rank has all samples, so it makes each rank's message itself, and needs no exchange.
            each = [partition.rows_of(rank, total) for rank in range(partition.world_size)]
            by_rank = [
                PickledSamples([(rows[at], samples[at]) for at in places], self.is_default) for places in each
            ]
            messages = [(seed, None, one.message(total)) for one in by_rank]
            if not any(isinstance(message, str) for _, _, message in messages):
                mine = by_rank[partition.rank].flattened()
                return Share(None, Form.SAMPLES, total, seed, pickled=mine, messages=messages)
        return self.whole(partition, samples, rows, seed)

    def _has_large(self, samples: Sequence[Any]) -> bool:
        kinds = (torch.Tensor, np.ndarray) if self.is_default else torch.Tensor
        large = least_large(len(samples))
        arrays = (x for sample in samples for x in arrays_of(sample).values() if isinstance(x, kinds))
        return any(volume(x.dtype, x.shape) >= large for x in arrays)

    def whole(self, partition: Partition, samples: Any, rows: Rows, seed: int) -> Share:
        """The batch, or its microbatches, from all samples."""
        start, several = time.thread_time(), partition.world_size > 1
        if partition.division is None:
            data = self._collate(samples, rows, seed)
            total = _rows_kept(samples, data, len(rows))
        else:
            data, total = self._parts(partition, samples, rows, seed)
        share = Share(data, Form.WHOLE, total, seed, pins=not several, seconds=time.thread_time() - start)
        may_join = (several or partition.division) and not self.is_default and isinstance(samples, list)
        if may_join and any(x.shape[:1] != (len(rows),) for x in fields(data).values()):
            share.lengths = list(map(lengths_of, samples))
        return share

    def of_batch(self, partition: Partition, item: Any, seed: int) -> Share:
        """From a stream's item that is a global batch already."""
        data = self._call(item, seed)[0]
        return self.divide(partition, data, row_slicing.count(data))

    def divide(self, partition: Partition, data: Any, total: int) -> Share:
        """From a collated global batch: its microbatches if any, and under `exact=False` this rank's rows."""
        rows, ranks = range(total), partition.world_size
        if not partition.exact:
            rows = row_slicing.or_filler(row_slicing.share(total, partition.rank, ranks))
        take = functools.partial(row_slicing.slice_rows, data, total, memory=self._memory)
        if partition.division is not None:
            spans = partition.division.spans(len(rows), ranks if partition.exact else 1)
            data = {span.start: take(rows[span.start : span.stop]) for span in spans}
        elif not partition.exact and ranks > 1:
            data = take(rows)
        return Share(data, Form.WHOLE, total, 0, pins=ranks == 1 or not partition.exact)

    def _as_under_ddp(self, partition: Partition, samples: Any, rows: Rows, total: int, seed: int) -> Share:
        """Under `exact=False`, where each rank's batch is its own."""
        if partition.form is Form.WHOLE:
            data = self._call(samples, seed)[0]
            return self.divide(partition, data, _rows_kept(samples, data, total))
        if partition.division is None:
            return Share(self._call(samples, _seed_from(seed, rows[0]))[0], Form.OWN, total, seed)
        parts = {
            span.start: self._call(samples[span.start : span.stop], _seed_from(seed, rows[span.start]))[0]
            for span in partition.division.spans(len(rows), 1)
        }
        return Share(parts, Form.OWN, total, seed)

    def _own_rows(self, samples: Any, rows: Rows, total: int, seed: int) -> Share:
        """Collate this rank's samples, and find what the others need to join the result to theirs."""
        try:
            data = self._collate(samples, rows, seed)
        except (TypeError, RuntimeError, KeyError):
            if not self.is_default:
                raise
            # It goes by the batch's first sample, so only all samples show what it does.
            return Share(None, Form.OWN, total, seed, paths=[])
        found, outline = self._find_columns(data, samples, len(rows), seed)
        if any(map(is_sharded, found.values())):
            refuse_sharded()
        lists = [column for column in found.values() if not isinstance(column, torch.Tensor)]
        pickled = PickledSamples(lists).flattened() if lists else None
        header = Header(outline, [len(column) for column in found.values()], _has_none(samples))
        return Share(data, Form.OWN, total, seed, pickled=pickled, paths=list(found), header=header)

    def _find_columns(self, data: Any, samples: Any, rows: int, seed: int) -> Any:
        if self.is_default:
            return columns.find(data, columns.of_default_collate)
        twice = functools.cache(lambda: self._call(samples * 2, seed)[0] if type(samples) is list else data)
        return columns.find(data, functools.partial(columns.of_function, self._is_column, rows, twice))

    def _collate(self, samples: Any, rows: Rows, seed: int) -> Any:
        """The batch. A local function that draws numbers gets one sample at a time, each with its own seed.

        So a sample's numbers do not depend on which other samples its rank has.
        """
        if not self.is_local or type(samples) is not list:
            return self._call(samples, seed)[0]
        if not self._draws:
            data, drawn = self._call(samples, seed, watch=True)
            if drawn is None:
                return data
            self._draws = True

        def of_one(sample: Any, row: int) -> Any:
            self._seeder(key(seed, "row", row))
            return self.function(fresh([sample]))

        pieces = self._seeder.read(lambda: list(map(of_one, samples, rows)))
        each = [self._find_columns(piece, [one], 1, seed) for piece, one in zip(pieces, samples, strict=True)]
        found, outlines = zip(*each, strict=True)
        if error := columns.mismatch(outlines, "single samples, which it gets since it draws numbers,"):
            raise error
        joined = {path: columns.concatenated([one[path] for one in found]) for path in found[0]}
        return columns.replaced(pieces[0], joined)

    def _call(self, samples: Any, seed: int, watch: bool = False) -> tuple[Any, object]:
        """The result. With `watch`, also the generators' states after it, or None if it drew nothing."""
        if self.is_default:
            return default_collate(samples), None

        def states() -> object:
            own = [generators.own_fingerprint(one) for one, _ in self._seeder.seeded]
            return generators.fingerprint(), own

        def work() -> tuple[Any, object]:
            self._seeder(seed)
            before, data = watch and states(), self.function(fresh(samples))
            return data, after if watch and (after := states()) != before else None

        return self._seeder.read(work)

    def _parts(self, partition: Partition, samples: Any, rows: Rows, seed: int) -> tuple[dict[int, Any], int]:
        """The microbatches by their first rows, and the rows of all.

        Under `microbatch=` they are sliced from the whole batch, and so have its padding. Packed tokens and
        graphs cannot be sliced, so each part of those is collated by itself, as under `parts=`.
        """
        assert partition.division is not None
        if type(samples) is not list:  # `__getitems__` has collated them
            return self.divide(partition, self._call(samples, seed)[0], len(rows)).data, len(rows)
        spans = partition.division.spans(len(rows), partition.world_size)
        slices = [slice(span.start, span.stop) for span in spans]
        if self.is_default or self.is_local:
            return {at.start: self._collate(samples[at], rows[at], seed) for at in slices}, len(rows)
        if partition.division.parts is not None:
            parts = {at.start: self._call(samples[at], _seed_from(seed, at.start))[0] for at in slices}
            return parts, len(rows)
        drawn = None
        if self._has_rows_first and len(spans) > 1:
            data, drawn = self._call(samples, seed, watch=True)
            total = _rows_kept(samples, data, len(rows))
            with contextlib.suppress(Error):
                self._require_rows_first(data, total, samples, seed)
                return self.divide(partition, data, total).data, total
            self._has_rows_first = drawn is not None  # then the whole batch is needed each time, to compare
        parts = {}
        for at in slices:
            parts[at.start], theirs = self._call(samples[at], seed, watch=drawn is not None)
            if theirs != drawn:
                raise InvalidArgumentError(
                    "microbatches must give the uncut batch's result, but this collate_fn draws numbers for "
                    "each row, and makes a batch that cannot be cut along dim 0",
                    hint="pass `parts=` in place of `microbatch=`, or draw in the data set",
                )
        return parts, len(rows)

    def _require_rows_first(self, data: Any, total: int, samples: list[Any], seed: int) -> None:
        """Raise if `data` is packed, or has as many entries on dim 0 as rows only by chance."""
        arrays = [x for x in fields(data).values() if x.ndim]
        if any(len(x) == 1 and x.numel() > 1 for x in arrays):
            raise InvalidArgumentError("the batch is packed")
        if total <= 2 or any(total in x.shape[1:] for x in arrays):
            more = self._call([*samples, next(one for one in samples if one is not None)], seed)[0]
            row_slicing.slice_rows(more, total + 1, range(1), dict(self._memory))


def _seed_from(seed: int, row: int) -> int:
    """The seed for the rows from `row` on, where those are a batch of their own."""
    return key(seed, "from", row) if row else seed


def _has_none(samples: Any) -> bool:
    return isinstance(samples, list) and any(sample is None for sample in samples)


def _rows_kept(samples: Any, data: Any, total: int) -> int:
    return rows_left(data, total) if _has_none(samples) else total


def rows_left(data: Any, total: int) -> int:
    """The rows of a batch some of whose `total` samples were None, which a collate function drops."""
    try:
        return row_slicing.count(data) or total
    except Error:
        return total


def fresh(samples: Any) -> Any:
    """A shallow copy: collate functions sort their list and pop from its dicts, and may be called again."""
    if type(samples) is not list:
        return samples
    return [dict(sample) if type(sample) is dict else sample for sample in samples]
