"""Tell a list with an item for each row, such as each image's boxes, from one with fields, and join it."""

import functools
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from onemesh._util import packing, pytree
from onemesh._util.callsite import here
from onemesh._util.pytree import PerRow
from onemesh.job.comm import wire
from onemesh.step.collectives import nodes
from onemesh.step.current.step import Step

_IN_DOUBT = (
    "x{path} has {length} member(s), so it seems to have one per row, and run.gather {did}. Say which is "
    "meant: `om.PerRow(items)` for an item per row, or a dict for fields."
)


@dataclass(frozen=True)
class Suspect:
    """A sequence with tensors that is as long as this rank has rows."""

    length: int
    is_list: bool
    records: bool  # its members are mappings or dataclasses
    all_fit: bool  # all its tensors have as many entries as there are rows, as fields would
    some_fit: bool
    ragged: bool  # its members differ in their entries
    scalars: bool  # its tensors have no dims
    alike: bool  # its members have the same tensors, of as many dims
    fixed: bool = False  # at this line, it was as long for another number of rows


# By the user's line and the path: the length of a sequence that did not follow the rows.
_fixed: weakref.WeakKeyDictionary[Step, dict[object, int]] = weakref.WeakKeyDictionary()


def suspects(step: Step, x: Any, path: str = "") -> Iterator[tuple[str, Suspect]]:
    members = None if isinstance(x, PerRow) else pytree.children(x)
    held = step.batch.held if step.batch else 0
    if type(x) in (list, tuple) and x and not isinstance(x[0], int | float | str):
        fixed, place = _fixed.setdefault(step, {}), (here(), path)
        if held and len(x) != held:
            fixed[place] = len(x)
        elif found := _suspect(x, held):
            yield path, replace(found, fixed=fixed.get(place) == len(x))
    for name, member in (members or {}).items():
        if not isinstance(member, torch.Tensor | int | float | str):
            yield from suspects(step, member, f"{path}[{name!r}]")


def _suspect(items: Any, held: int) -> Suspect | None:
    arrays = [
        {p: a for p, a in pytree.leaves(item) if isinstance(a, torch.Tensor | np.ndarray)} for item in items
    ]
    if not any(arrays) or (isinstance(items, list) and not pytree.tensors(items)):
        return None
    forms = {
        (type(item), *((p, a.ndim) for p, a in one.items())) for item, one in zip(items, arrays, strict=True)
    }
    records = all(isinstance(item, Mapping) or hasattr(item, "__dataclass_fields__") for item in items)
    fit = [a.shape[:1] == (held,) for one in arrays for a in one.values()]
    ragged = len({tuple(a.shape[:1] for a in one.values()) for one in arrays}) > 1
    scalars = not any(a.ndim for one in arrays for a in one.values())
    if not (records or len(forms) == 1 or not any(fit)) or not (held or (records and ragged)):
        return None
    fits = all(fit), any(fit)
    return Suspect(len(items), isinstance(items, list), records, *fits, ragged, scalars, len(forms) == 1)


def judge(step: Step, by_rank: list[dict[str, Suspect]], quiet: bool) -> list[str]:
    """The paths of the sequences that have an item for each row. It warns where that is in doubt."""
    paths: list[str] = []
    for path in by_rank[0]:
        if all(path in one for one in by_rank) and not any(path.startswith(f"{outer}[") for outer in paths):
            found = [one[path] for one in by_rank]
            joins, sure = _verdict(found)
            if joins:
                paths.append(path)
            if not quiet and (not sure or (joins and step.batch is None and len(by_rank) > 1)):
                did = (
                    "puts the ranks' members end to end"
                    if joins
                    else "joins each member by itself all the same"
                )
                step.notices.warn("per row", _IN_DOUBT.format(path=path, length=found[0].length, did=did))
    return paths


def _verdict(found: list[Suspect]) -> tuple[bool, bool]:
    """Whether the ranks' sequences are to be put end to end, and whether that is sure."""
    first = found[0]
    if len({one.length for one in found}) > 1:  # fields would be as many
        return True, True
    if any(one.fixed for one in found):
        return False, True
    quiet = len(found) == 1 and first.length < 3  # on one rank both readings give the same
    if all(one.all_fit for one in found):
        items = (first.records and first.is_list) or (first.alike and first.length > 2)  # as 3 images in RGB
        return False, len(found) == 1 or not items
    if first.records and (first.is_list or any(one.ragged for one in found)):
        return True, not all(one.some_fit for one in found) or any(one.ragged for one in found) or quiet
    if not first.is_list:
        return False, first.length < 3 or all(one.some_fit for one in found)
    pair = first.length == 2 and not any(one.ragged for one in found)  # such as flat predictions and labels
    return not (pair or first.scalars), quiet


class Items:
    """Stands for a sequence with an item for each row. Its tensors stay behind when it is pickled."""

    def __init__(self, items: Any, device: torch.device) -> None:
        self._kind, self._length = type(items), len(items)
        self._data, self._flats = wire.pack(list(items), device)
        self._sizes = {dtype: (len(flat), flat.requires_grad) for dtype, flat in self._flats.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_flats": {}}

    def join(self, step: Step, everyone: list["Items"], real: list[bool]) -> Any:
        """The items of the ranks that are `real`."""
        flats: list[packing.Flats] = [{} for _ in everyone]
        for dtype in sorted({dtype for one in everyone for dtype in one._sizes}, key=str):
            sizes = [one._sizes.get(dtype, (0, False)) for one in everyone]
            counts = [size if counted else 0 for (size, _), counted in zip(sizes, real, strict=True)]
            empty = functools.partial(torch.empty, 0, dtype=dtype, device=step.device.device)
            mine = self._flats[dtype] if dtype in self._flats else empty()
            joined = nodes.join(step, mine, counts, any(requires_grad for _, requires_grad in sizes))
            for theirs, flat in zip(flats, joined.split(counts), strict=True):
                theirs[dtype] = flat
        lists = [
            wire.unpack(one._data, f)
            for one, f, counted in zip(everyone, flats, real, strict=True)
            if counted
        ]
        return self._kind(item for items in lists for item in items)
