"""Call a loader's collate function: on which samples, and with which random numbers."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from onemesh._util.fields import fields
from onemesh._util.seeds import key
from onemesh.errors import Error, InvalidArgumentError
from onemesh.step.current import generators
from onemesh.step.data import joining, parcels, shares
from onemesh.step.data.cut import Cut, Form, Share, Told
from onemesh.step.data.cutting import arrays_of, lengths_of
from onemesh.step.data.holdings import OwnSeeder
from onemesh.step.data.parcels import Parcel
from onemesh.tensor.local_map import LocalMap
from onemesh.tensor.sharded import is_sharded

Rows = Sequence[int]  # a number for each sample that does not depend on the ranks, such as its place


class Collator:
    """A collate function, and what it has shown of itself. Each worker has a copy.

    Attributes:
        is_local: Whether the script vouches that it keeps the rows apart.
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.is_local = isinstance(function, LocalMap)
        self.function = function.function if isinstance(function, LocalMap) else function
        self.is_default = self.function is default_collate
        self._seeder = OwnSeeder(self.function, "collate_fn", eager=True)
        self._finder = joining.Finder()
        self._memory: shares.Memory = {}
        self._draws, self._cuttable = False, True

    def share(self, cut: Cut, samples: Any, rows: Rows, total: int, seed: int) -> Share:
        """All that can be done with the samples that a rank `needed`, before it meets the others."""
        if not cut.exact:
            return self._as_under_ddp(cut, samples, rows, total, seed)
        if cut.form is Form.OWN:
            return self._own(samples, rows, total, seed)
        share = Share(None, Form.SAMPLES, total, seed, pins=False)
        if cut.reads_a_part:
            share.parcel = _parcel(samples, rows)
            return share
        if cut.form is Form.SAMPLES and cut.withholds and self._has_large(samples):
            each = [cut.rows_of(rank, total) for rank in range(cut.world_size)]
            packed = [Parcel([(rows[at], samples[at]) for at in places], self.is_default) for places in each]
            share.messages = [(seed, None, parcel.message(total)) for parcel in packed]
            if not any(isinstance(message, str) for _, _, message in share.messages):
                share.parcel = _leaving(packed[cut.rank])
                return share
        return self.whole(cut, samples, rows, seed)

    def _has_large(self, samples: Sequence[Any]) -> bool:
        kinds = (torch.Tensor, np.ndarray) if self.is_default else torch.Tensor
        arrays = (x for sample in samples for _, x in arrays_of(sample) if isinstance(x, kinds))
        return any(parcels.is_large(x.dtype, x.shape, len(samples)) for x in arrays)

    def whole(self, cut: Cut, samples: Any, rows: Rows, seed: int) -> Share:
        """The batch, or its microbatches, from all samples."""
        share, start = Share(None, Form.WHOLE, len(rows), seed, pins=cut.world_size == 1), time.thread_time()
        if cut.division is None:
            share.data = self._collate(samples, rows, seed)
            share.global_rows = rows_left(share.data, len(rows)) if _has_none(samples) else len(rows)
        else:
            share.data, share.global_rows = self._parts(cut, samples, rows, seed)
        share.seconds = time.thread_time() - start
        guesses = (cut.world_size > 1 or cut.division) and not self.is_default and isinstance(samples, list)
        if guesses and any(x.shape[:1] != (len(rows),) for x in fields(share.data).values()):
            share.lengths = list(map(lengths_of, samples))
        return share

    def of_batch(self, cut: Cut, item: Any, seed: int) -> Share:
        """From a stream's item that is a global batch already."""
        data = self._call(item, seed)[0]
        return self.cut_up(cut, data, shares.count(data))

    def cut_up(self, cut: Cut, data: Any, total: int) -> Share:
        """From a global batch that is collated."""
        cutter = shares.Cutter(total, self._memory)
        rows = range(total) if cut.exact else shares.or_filler(shares.share(total, cut.rank, cut.world_size))
        if cut.division is not None:
            spans = cut.division.spans(len(rows), cut.world_size if cut.exact else 1)
            data = {span.start: cutter(data, rows[span.start : span.stop]) for span in spans}
        elif not cut.exact and cut.world_size > 1:
            data = cutter(data, rows)
        return Share(data, Form.WHOLE, total, 0, pins=cut.world_size == 1 or not cut.exact)

    def _as_under_ddp(self, cut: Cut, samples: Any, rows: Rows, total: int, seed: int) -> Share:
        def collate(some: Any, first: int) -> Any:
            return self._call(some, key(seed, "from", first) if first else seed)[0]

        if cut.form is Form.WHOLE:
            data = collate(samples, 0)
            return self.cut_up(cut, data, rows_left(data, total) if _has_none(samples) else total)
        if cut.division is None:
            return Share(collate(samples, rows[0]), Form.OWN, total, seed)
        spans = cut.division.spans(len(rows), 1)
        parts = {span.start: collate(samples[span.start : span.stop], rows[span.start]) for span in spans}
        return Share(parts, Form.OWN, total, seed)

    def _own(self, samples: Any, rows: Rows, total: int, seed: int) -> Share:
        share = Share(None, Form.OWN, total, seed, paths=[])
        try:
            share.data = self._collate(samples, rows, seed)
        except (TypeError, RuntimeError, KeyError):
            if not self.is_default:
                raise
            return share  # it goes by the batch's first sample, so only all samples show what it does
        parts, words = self._outline(share.data, samples, rows, seed)
        if any(map(is_sharded, parts.values())):
            raise parcels.of_a_batch()
        others = [part for part in parts.values() if not isinstance(part, torch.Tensor)]
        share.paths, share.parcel = list(parts), _leaving(Parcel(others)) if others else None
        share.told = Told(words, [len(part) for part in parts.values()], _has_none(samples))
        return share

    def _outline(self, data: Any, samples: Any, rows: Rows, seed: int) -> Any:
        if self.is_default:
            return joining.outline(data, joining.by_default_collate)
        twice = functools.cache(lambda: self._call(samples * 2, seed)[0] if type(samples) is list else data)
        return joining.outline(data, functools.partial(self._finder, len(rows), twice))

    def _collate(self, samples: Any, rows: Rows, seed: int) -> Any:
        if not self.is_local or type(samples) is not list:
            return self._call(samples, seed)[0]
        if not self._draws:
            data, drawn = self._call(samples, seed, watch=True)
            if drawn is None:
                return data
            self._draws = True

        def one_by_one() -> list[Any]:  # so that a sample's numbers do not depend on which others a rank has
            pieces = []
            for sample, row in zip(samples, rows, strict=True):
                self._seeder(key(seed, "row", row))
                pieces.append(self.function(fresh([sample])))
            return pieces

        pieces = self._seeder.read(one_by_one)
        each = zip(pieces, samples, strict=True)
        parts, words = zip(*(self._outline(piece, [one], [0], seed) for piece, one in each), strict=True)
        if error := joining.disagreement(words, "single samples, which it gets since it draws numbers,"):
            raise error
        joined = {path: joining.end_to_end([one[path] for one in parts]) for path in parts[0]}
        return joining.replaced(pieces[0], joined)

    def _call(self, samples: Any, seed: int, watch: bool = False) -> tuple[Any, object]:
        """The result. If asked to `watch`, also where its draws have ended, or None if it made none."""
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

    def _parts(self, cut: Cut, samples: Any, rows: Rows, seed: int) -> tuple[dict[int, Any], int]:
        """Parts that are cut from the whole batch have its padding. Packed tokens and graphs cannot be."""
        assert cut.division is not None
        spans, drawn = cut.division.spans(len(rows), cut.world_size), None
        apart, strict = self.is_default or self.is_local, cut.division.parts is None
        if type(samples) is not list:  # `__getitems__` has collated them
            return self.cut_up(cut, self._call(samples, seed)[0], len(rows)).data, len(rows)
        if strict and not apart and self._cuttable and len(spans) > 1:
            data, drawn = self._call(samples, seed, watch=True)
            total = rows_left(data, len(rows)) if _has_none(samples) else len(rows)
            with contextlib.suppress(Error):
                self._require_rows_first(data, total, samples, seed)
                return self.cut_up(cut, data, total).data, total
            self._cuttable = drawn is not None  # then the uncut batch is needed each time, to compare with
        parts = {}
        for span in spans:
            some, places = samples[span.start : span.stop], rows[span.start : span.stop]
            if apart:
                parts[span.start] = self._collate(some, places, seed)
                continue
            own = seed if strict or not span.start else key(seed, "from", span.start)
            parts[span.start], theirs = self._call(some, own, watch=drawn is not None)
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
            shares.Cutter(total + 1, dict(self._memory))(more, range(1))


def rows_left(data: Any, total: int) -> int:
    """The rows of a batch some of whose `total` samples were None, which a collate function drops."""
    try:
        return shares.count(data) or total
    except Error:
        return total


def _has_none(samples: Any) -> bool:
    return isinstance(samples, list) and any(sample is None for sample in samples)


def fresh(samples: Any) -> Any:
    """Collate functions sort their list and pop from its dicts, and may be called again."""
    if type(samples) is not list:
        return samples
    return [dict(sample) if type(sample) is dict else sample for sample in samples]


def _parcel(samples: Any, rows: Rows) -> Parcel:
    if type(samples) is list:
        return _leaving(Parcel(list(zip(rows, samples, strict=True))))
    parcel = Parcel([])
    parcel.fault = "`__getitems__` gives no list of samples"
    return parcel


def _leaving(parcel: Parcel) -> Parcel:
    return parcel if get_worker_info() is None else parcel.joined()
