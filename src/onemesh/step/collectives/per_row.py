"""For `run.gather`: tell a list with an item for each row from one with fields, and join the former.

[{"boxes": [3, 4]}, {"boxes": [7, 4]}]    an item for each of two rows: the ranks' lists go end to end
[inputs, labels]                          two fields: each is gathered by itself
"""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from onemesh._util import packing, pytree
from onemesh._util.callsite import here
from onemesh._util.pytree import PerRow
from onemesh.job.comm import wire
from onemesh.step.collectives import own_values
from onemesh.step.current.step import Step

_IN_DOUBT = (
    "x{path} has {length} member(s), so it seems to have one per row, and run.gather {did}. Say which is "
    "meant: `om.PerRow(items)` for an item per row, or a dict for fields."
)


class Candidate(NamedTuple):
    """What one rank sees of a sequence with tensors that is as long as the rank has rows."""

    length: int
    is_list: bool
    records: bool  # its members are mappings or dataclasses
    all_fit: bool  # all its tensors have as many entries as there are rows, as fields would
    some_fit: bool
    ragged: bool  # its members differ in their entries
    scalars: bool  # its tensors have no dims
    alike: bool  # its members have the same tensors, of as many dims
    fixed: bool  # at this call site, it was as long for another number of rows


# By call site and path: the length of a sequence that was not as long as the rank had rows.
_fixed: weakref.WeakKeyDictionary[Step, dict[object, int]] = weakref.WeakKeyDictionary()


def candidates(step: Step, x: Any, path: str = "") -> Iterator[tuple[str, Candidate]]:
    """The sequences in `x` that may have an item for each row, outermost first."""
    rows = step.batch.held if step.batch else 0
    if type(x) in (list, tuple) and x and not isinstance(x[0], int | float | str):
        fixed, site = _fixed.setdefault(step, {}), (here(), path)
        if rows and len(x) != rows:
            fixed[site] = len(x)
        elif found := _candidate(x, rows, fixed.get(site) == len(x)):
            yield path, found
    members = None if isinstance(x, PerRow) else pytree.children(x)
    for name, member in (members or {}).items():
        if not isinstance(member, torch.Tensor | int | float | str):
            yield from candidates(step, member, f"{path}[{name!r}]")


def _candidate(items: Any, rows: int, fixed: bool) -> Candidate | None:
    is_list, kinds = isinstance(items, list), (torch.Tensor, np.ndarray)
    shapes = [{path: x.shape for path, x in pytree.leaves(item) if isinstance(x, kinds)} for item in items]
    if not any(shapes) or (is_list and not pytree.tensors(items)):
        return None
    fit = [shape[:1] == (rows,) for one in shapes for shape in one.values()]
    records = all(isinstance(item, Mapping) or hasattr(item, "__dataclass_fields__") for item in items)
    ragged = len({tuple(shape[:1] for shape in one.values()) for one in shapes}) > 1
    scalars = not any(shape for one in shapes for shape in one.values())
    dims = {tuple((path, len(shape)) for path, shape in one.items()) for one in shapes}
    alike = len(dims) == len(set(map(type, items))) == 1
    if not (records or alike or not any(fit)) or not (rows or (records and ragged)):
        return None
    return Candidate(len(items), is_list, records, all(fit), any(fit), ragged, scalars, alike, fixed)


def lists_of_rows(step: Step, by_rank: list[dict[str, Candidate]], warns: bool) -> list[str]:
    """The paths of the candidates that have an item for each row. It `warns` where that is in doubt."""
    paths: list[str] = []
    for path in by_rank[0]:
        if any(path not in one for one in by_rank) or any(path.startswith(f"{outer}[") for outer in paths):
            continue
        joins, sure = _decide([one[path] for one in by_rank])
        if joins:
            paths.append(path)
        if warns and (not sure or (joins and step.batch is None and len(by_rank) > 1)):
            did = (
                "puts the ranks' members end to end" if joins else "joins each member by itself all the same"
            )
            step.notices.warn("per row", _IN_DOUBT.format(path=path, length=by_rank[0][path].length, did=did))
    return paths


def _decide(found: list[Candidate]) -> tuple[bool, bool]:
    """Whether the ranks' sequences are to be put end to end, and whether that is sure."""
    first = found[0]
    if len({one.length for one in found}) > 1:  # fields would be as many
        return True, True
    if any(one.fixed for one in found):
        return False, True
    if all(one.all_fit for one in found):
        items = (first.records and first.is_list) or (first.alike and first.length > 2)  # as 3 images in RGB
        return False, len(found) == 1 or not items
    ragged, some_fit = any(one.ragged for one in found), all(one.some_fit for one in found)
    harmless = len(found) == 1 and first.length < 3  # on one rank both readings give the same
    if first.records and (first.is_list or ragged):
        return True, ragged or harmless or not some_fit
    if not first.is_list:
        return False, first.length < 3 or some_fit
    pair = first.length == 2 and not ragged  # such as flat predictions and labels
    return not (pair or first.scalars), harmless


class PackedItems:
    """A sequence with an item for each row, as a pickle and one flat tensor for each dtype.

    The pickle travels in the header. The tensors stay behind, for one all-gather of each dtype.
    """

    def __init__(self, items: Any, device: torch.device) -> None:
        self._kind = type(items)
        self._data, self._flats = wire.pack(list(items), device)
        self._sizes = {dtype: (len(flat), flat.requires_grad) for dtype, flat in self._flats.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_flats": {}}

    def join(self, step: Step, by_rank: list["PackedItems"], real: list[bool]) -> Any:
        """The items of the ranks whose rows are `real`, end to end."""
        flats: list[packing.Flats] = [{} for _ in by_rank]
        for dtype in sorted({dtype for one in by_rank for dtype in one._sizes}, key=str):
            sizes, requires_grad = zip(*(one._sizes.get(dtype, (0, False)) for one in by_rank), strict=True)
            counts = [size * counted for size, counted in zip(sizes, real, strict=True)]
            mine = self._flats.get(dtype, torch.empty(0, dtype=dtype, device=step.device.device))
            joined = own_values.all_gather(step, mine, counts, any(requires_grad))
            for theirs, flat in zip(flats, joined.split(counts), strict=True):
                theirs[dtype] = flat
        lists = [wire.unpack(one._data, flats[rank]) for rank, one in enumerate(by_rank) if real[rank]]
        return self._kind(item for items in lists for item in items)
