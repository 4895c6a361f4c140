"""Shard the tensors of a batch. Where its rows lie is a guess, and a wrong one costs only time."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from onemesh._util import nest
from onemesh._util.fields import fields, map_fields
from onemesh._util.nest import PerRow
from onemesh.tensor import redistribute
from onemesh.tensor.axis import Axis
from onemesh.tensor.owners import Kind, Owners, Placement
from onemesh.tensor.sharded import from_local, is_sharded

Tensor = torch.Tensor
Sizes = dict[int, tuple[Axis, Owners]]


class Cutting:
    """Shards one collated batch along `axis`.

    Args:
        rows: The owner of each row.
        samples: What it was collated from, if that is at hand. Their lengths show how joined dims are divided.

    Attributes:
        sizes: The sharded dims of the batch by their sizes, the rows first.
        whole: How many elements of it this rank has held whole.
    """

    def __init__(self, axis: Axis, rows: Owners, samples: Sequence[Any] = ()) -> None:
        self._axis, self._rows, self._samples = axis, rows, samples
        self.sizes: Sizes = {rows.size: (axis, rows)}
        self.whole = 0

    def __call__(self, batch: Any) -> Any:
        return map_fields(self._field, batch, self._has_items)

    def _has_items(self, node: Any) -> bool:
        """Whether a sequence has an item for each row, and not fields that are as many by chance."""
        count = self._rows.size
        if not isinstance(node, list | tuple) or len(node) != count or hasattr(node, "_fields"):
            return False
        tensors = fields(node).values()
        return isinstance(node, PerRow) or not any(
            x.shape[:1] == (count,) and not _is_item(x) for x in tensors
        )

    def _field(self, node: Any) -> Any:
        if not isinstance(node, Tensor):
            holders = self._rows.each().tolist()
            items = [
                map_fields(functools.partial(self._item, at), one, _never)
                for one, at in zip(node, holders, strict=True)
            ]
            return type(node)(items)
        placement = self._guess(node)
        if placement is None:
            return node
        self.note(placement, node.shape)
        return self._placed(node, placement)

    def note(self, placement: Placement, shape: Sequence[int]) -> None:
        """Scripts also make tensors of `[rows * tokens, ...]`."""
        dim, owners = placement
        self.sizes.setdefault(owners.size, (self._axis, owners))
        if not dim and len(shape) == 2 and shape[1] > 1:
            self.sizes.setdefault(owners.size * shape[1], (self._axis, owners.merged(1, shape[1])))

    def _item(self, holder: int, x: Any) -> Any:
        shardable = isinstance(x, Tensor) and x.ndim and x.layout == torch.strided
        return self._placed(x, Placement(0, Owners.item(len(x), holder))) if shardable else x

    def _placed(self, x: Tensor, placement: Placement) -> Tensor:
        axis, x = self._axis, redistribute.settle(x)
        self.whole += 0 if is_sharded(x) else x.numel()
        if axis.base is axis:
            return redistribute.shard(x, axis, placement)
        by_rank = Placement(placement.dim, axis.on_base(placement.owners))
        return from_local(redistribute.local_as(x, axis.base, by_rank), axis, placement)

    def _guess(self, x: Any) -> Placement | None:
        rows, shape = self._rows, list(map(int, x.shape))
        if not shape or x.layout != torch.strided or x.is_nested or not x.numel():
            return None
        if shape[0] == rows.size:
            return Placement(0, rows)
        for dim, size in enumerate(shape):
            if owners := self._joined.get(size):
                return Placement(dim, owners)
        if rows.size in shape[1:2]:  # time comes first
            return Placement(1, rows)
        if not shape[0] % rows.size:  # several blocks of the rows, as chosen and rejected answers are
            return Placement(0, rows.merged(shape[0] // rows.size, 1))
        dim = x._layout.dim if is_sharded(x) else 1 if shape[0] == 1 and shape[1:] else None
        if dim is None or (is_sharded(x) and self._axis.base is self._axis):
            return x._layout.placement if is_sharded(x) else None
        return Placement(
            dim, Owners.of(Owners.even(shape[dim], rows.size).lengths, rows.each()[: shape[dim]], Kind.JOINED)
        )

    @functools.cached_property
    def _joined(self) -> dict[int, Owners]:
        """By size, the dims that would come of putting one dim of all samples end to end."""
        lengths = [one if isinstance(one, Lengths) else lengths_of(one) for one in self._samples]
        if len(lengths) != self._rows.size:
            return {}
        columns = [
            [one[name] for one in lengths] for name in lengths[0] if all(name in one for one in lengths)
        ]
        columns.sort(key=lambda column: len(set(column)) > 1)  # those that differ by row win
        return {
            sum(column): Owners.of(column, self._rows.each(), Kind.JOINED)
            for column in columns
            if sum(column) > 1
        }


class Lengths(dict[tuple[str, int], int]):
    """In place of a sample: the size of each dim of its fields."""


def lengths_of(sample: Any) -> Lengths:
    def is_listed(node: Any) -> bool:
        return isinstance(node, list) and bool(node) and isinstance(node[0], int | float)

    shapes = {
        path: np.shape(leaf)
        for path, leaf in nest.leaves(sample, is_listed)
        if isinstance(leaf, list | np.ndarray)
    }
    shapes |= {path: x.shape for path, x in fields(sample).items()}
    return Lengths({(path, dim): size for path, shape in shapes.items() for dim, size in enumerate(shape)})


def _is_item(x: Any) -> bool:
    return is_sharded(x) and x._layout.owners.kind is Kind.ITEM


def _never(node: Any) -> bool:
    return False
