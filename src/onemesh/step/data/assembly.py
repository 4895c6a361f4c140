"""Turn what a rank has read into what the script gets: one device's batch, sharded, or its microbatches."""

import functools
from collections.abc import Sequence
from typing import Any

from onemesh._util import packing
from onemesh._util.callsite import Line
from onemesh._util.fields import fields
from onemesh._util.seeds import key
from onemesh.errors import Error, SpeedWarning
from onemesh.step.current.step import Step
from onemesh.step.data import collating, shares
from onemesh.step.data.cutting import Cutting
from onemesh.step.data.holdings import OwnSeeder
from onemesh.step.data.sources import Cut, Form, Share
from onemesh.tensor.sharded import is_sharded

_MUCH = 1 << 20  # elements
_COLLATES_ALL = (
    "every rank collates all samples of a batch, which makes {} elements. The result is right. If the function "
    "keeps samples apart, as one that decodes them does, pass `collate_fn=om.local_map(collate)`."
)


class Assembly:
    """The part of reading that may call other ranks, and so runs in the rank itself."""

    def __init__(self, step: Step, cut: Cut, asked: bool, line: Line | None) -> None:
        """`asked` says that the script itself wants every rank to collate all."""
        self._asked = asked
        self._step, self._cut, self._line, self._axis = step, cut, line, step.rows_axis
        self._seeder = OwnSeeder(cut.collate, "collate_fn", eager=True)
        self._memory: shares.Memory = {}
        self._cuttable = cut.division is not None and cut.division.parts is None

    def __call__(self, share: Share) -> Share:
        """`share`, with its `data` final, or with a way to `make` each part."""
        cut, axis = self._cut, self._axis
        if share.form is Form.PARTS:
            parts = {span.start: part for span, part in zip(cut.own_spans(share), share.data, strict=True)}
            share.data, share.make = parts[0], lambda span: (parts[span.start], ())
            return share
        if not cut.exact or (axis.size == 1 and cut.division is None):
            return share
        rows, samples = cut.owners(share.global_rows, share.rows), share.samples
        if share.form is Form.OWN and axis.size > 1:
            share.data = collating.joined(axis, rows, share.data, share.alike)
        elif share.form is Form.SAMPLES:
            samples = share.data if isinstance(share.data, list) else packing.unpack(*share.data)
            samples = collating.all_samples(axis, rows, samples) if cut.reads_a_part else samples
            share.data = (
                self._collate(samples, share.seed) if cut.division is None or self._cuttable else None
            )
        if cut.division is not None:
            share.make = functools.partial(self._part, share, self._is_cuttable(share, samples), samples)
            return share
        if share.form is not Form.OWN and any(
            sample is None for sample in samples
        ):  # the function has dropped it
            share.global_rows = shares.count(share.data)
            rows = cut.owners(share.global_rows, None)
        cutting = Cutting(axis, rows, samples)
        if share.form is not Form.OWN:
            share.data = cutting(share.data)
        for x in fields(share.data).values() if share.form is Form.OWN else ():
            if is_sharded(x):
                cutting.note(x._layout.placement, x.shape)  # type: ignore[attr-defined]
        if cutting.whole >= _MUCH and not self._asked and samples:
            self._step.notices.warn("collate", _COLLATES_ALL.format(cutting.whole), self._line, SpeedWarning)
        share.sizes = cutting.sizes
        return share

    def _collate(self, samples: Sequence[Any], seed: int) -> Any:
        def collate() -> Any:
            self._seeder(seed)
            return self._cut.collate(list(samples))

        return self._seeder.read(collate)

    def _is_cuttable(self, share: Share, samples: Sequence[Any]) -> bool:
        """Parts that are cut from the whole batch have its padding. Packed tokens and graphs cannot be."""
        if share.form is not Form.SAMPLES:
            return True
        if self._cuttable:
            arrays = [x for x in fields(share.data).values() if x.ndim]
            try:
                shares.Cutter(len(samples), self._memory)(share.data, range(1))
                self._cuttable = len(samples) == 1 or not any(len(x) == 1 and x.numel() > 1 for x in arrays)
            except Error:
                self._cuttable = False
        return self._cuttable

    def _part(
        self, share: Share, cuttable: bool, samples: Sequence[Any], span: range
    ) -> tuple[Any, Sequence[Any]]:
        if cuttable:
            return shares.Cutter(share.global_rows, self._memory)(share.data, span), ()
        mine = samples[span.start : span.stop]
        seed = key(share.seed, "from", span.start) if span.start else share.seed
        return self._step.current.read(map(self._collate, [mine], [seed])), mine
