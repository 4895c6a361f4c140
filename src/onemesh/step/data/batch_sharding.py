"""Choose a placement for each tensor of a batch, and shard it.

Which dim has the rows, or the tokens, is a guess. A sharded tensor gives the same values in any placement,
so a wrong guess costs only time.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from onemesh._util import pytree
from onemesh._util.fields import fields, map_fields
from onemesh._util.pytree import PerRow
from onemesh.errors import InvalidArgumentError
from onemesh.step.current.step import Step
from onemesh.step.data.sample_pickling import volume
from onemesh.tensor import redistribute
from onemesh.tensor.axis import Axis
from onemesh.tensor.owners import Kind, Owners, Placement
from onemesh.tensor.sharded import Sharded, axes_of, from_local, is_sharded, rewrap, unwrap

Tensor = torch.Tensor
Lengths = dict[tuple[Any, ...], int]  # of a sample: the size of each dim of its arrays, by path and dim

_SCALARS = frozenset((int, float, bool, str, bytes, type(None)))


class BatchSharder:
    """Shards the rows of one collated batch along `axis`.

    Args:
        rows: The owner of each row.
        lengths: Those of its samples, if they are at hand. They show who owns what of a dim that joins them.

    Attributes:
        sizes: For `context.sizes`: the sharded dims of the batch by their sizes, the rows first.
    """

    def __init__(self, axis: Axis, rows: Owners, lengths: Sequence[Lengths] = ()) -> None:
        self._axis, self._rows, self._read_by, self._lengths = axis, rows, rows, lengths
        self._moves = True  # whether a tensor that is sharded already may get another placement
        self.sizes = {rows.size: (axis, rows)}

    def __call__(self, batch: Any) -> Any:
        return map_fields(self._field, batch, self._has_items)

    def as_collated(self, batch: Any) -> Any:
        """Shard what a collate function made, which may have sorted or dropped rows. No shard is moved."""
        tensors: list[Any] = [x for x in map(redistribute.resolve, fields(batch).values()) if _can_shard(x)]
        self._moves, count = False, self._rows.size
        stacks = [x._layout.owners for x in tensors if is_sharded(x) and x._layout.owners.kind is Kind.ROWS]
        found = stacks or [owners for node in _lists(batch) if (owners := _owners_of_items(node))]
        if found := [owners for owners in found if owners.size <= count]:
            self._rows = max(found, key=lambda owners: owners.size)
        elif tensors and not any(map(self._guess, tensors)):
            self._rows = self._axis.even(len(tensors[0]))
        self.sizes = {self._rows.size: (self._axis, self._rows)}
        for x in tensors:
            if is_sharded(x):
                self.note(self._guess(x), x.shape)
        return self(batch)

    def _has_items(self, node: Any) -> bool:
        """Whether a sequence has an item for each row, and not fields that are as many by chance."""
        count = self._rows.size
        if not isinstance(node, list | tuple) or len(node) != count or hasattr(node, "_fields"):
            return False
        if isinstance(node, PerRow) or _owners_of_items(node):
            return True
        tensors = [x for x in fields(node).values() if x.ndim]
        if any(is_sharded(x) and not _is_item(x) for x in tensors):
            return False
        kinds = {(x.ndim, x.dtype) if isinstance(x, Tensor) else isinstance(x, list | tuple) for x in node}
        columns = count <= 4 and all(isinstance(x, list | tuple) and len(x) == count for x in node)
        return len(kinds) == 1 and not columns and any(len(x) != count or _is_item(x) for x in tensors)

    def _field(self, node: Any) -> Any:
        """A tensor, or a sequence with an item for each row."""
        if not isinstance(node, Tensor):
            each = zip(node, self._rows.each().tolist(), strict=True)
            return type(node)(map_fields(functools.partial(self._item, at), one, _never) for one, at in each)
        x = redistribute.resolve(node)
        placement = self._guess(x) if _can_shard(x) else None
        if placement is None:
            return x
        self.note(placement, x.shape)
        return self._placed(x, placement)

    def note(self, placement: Any, shape: Sequence[int]) -> None:
        """Add a tensor's sharded dim to `sizes`."""
        dim, owners = placement
        if owners.kind is Kind.ITEM:
            return
        self.sizes.setdefault(owners.size, (self._axis, owners))
        # Scripts also make tensors of `[rows * tokens, ...]`.
        if not dim and len(shape) == 2 and shape[1] > 1 and owners.size * shape[1] not in self.sizes:
            self.sizes[owners.size * shape[1]] = self._axis, _merged(owners, 1, shape[1])

    def _item(self, holder: int, x: Any) -> Any:
        """One row's own tensor, such as an image's boxes. The row's owner holds all of it."""
        x = redistribute.resolve(x)
        if not _can_shard(x) or (is_sharded(x) and not self._moves):
            return x
        placement = Placement(0, Owners.item(len(x), holder))
        if is_sharded(x):
            return self._placed(x, placement)
        mine = self._axis.rank_of(holder) == self._axis.rank
        return from_local((x if mine else x[:0]).clone(), self._axis, placement)

    def _placed(self, x: Any, placement: Placement) -> Tensor:
        axis = self._axis
        if is_sharded(x, axis) and x._layout.placement == placement:
            return x  # type: ignore[no-any-return]
        if axis.base is axis:
            return redistribute.shard(x, axis, placement)
        by_rank = Placement(placement.dim, axis.on_base(placement.owners))  # in a microbatch, rows own
        return from_local(redistribute.local_as(x, axis.base, by_rank), axis, placement)

    def _guess(self, x: Any) -> Placement | None:
        """The likeliest placement, by the first rule that fits; None to leave `x` replicated."""
        rows, shape = self._rows, list(map(int, x.shape))
        if is_sharded(x) and not self._moves and not (_is_item(x) and shape[0] == rows.size):
            dim, owners = x._layout.placement
            return Placement(dim, owners.as_kind(Kind.JOINED) if owners.kind is Kind.PICKED else owners)
        if not x.numel():
            return None
        # A graph's `edge_index` is [2, edges], also in a batch of two rows.
        edges = len(shape) == 2 and shape[0] == 2 and x.dtype == torch.int64 and shape[1] in self._joined
        if shape[0] == rows.size and not (edges and shape[1] != 2):
            return Placement(0, rows)
        if shape[0] in self.sizes and not (edges or self._moves):
            return Placement(0, self.sizes[shape[0]][1])
        for dim, size in list(enumerate(shape))[edges:]:
            if owners := self._joined.get(size):
                return Placement(dim, owners)
        if rows.size in shape[1:2]:  # time comes first
            return Placement(1, rows)
        if not shape[0] % rows.size:  # several blocks of the rows, as chosen and rejected answers are
            return Placement(0, _merged(rows, shape[0] // rows.size, 1))
        if is_sharded(x) and self._axis.base is self._axis:
            return x._layout.placement  # type: ignore[no-any-return]
        if not is_sharded(x) and (shape[0] > 1 or not shape[1:]):
            return None
        dim = x._layout.dim if is_sharded(x) else 1  # as of packed tokens
        counts = Owners.even(shape[dim], rows.size).lengths
        return Placement(dim, Owners.of(counts, rows.each()[: shape[dim]], Kind.JOINED))

    @functools.cached_property
    def _joined(self) -> dict[int, Owners]:
        """By size, the dims that would come of putting one dim of all samples end to end."""
        lengths = self._lengths
        if len(lengths) != self._read_by.size:
            return {}
        names = {name: None for one in lengths for name in one}
        columns = [[one.get(name, 0) for one in lengths] for name in names]
        columns.sort(key=lambda column: len(set(column)) > 1)  # those that differ by row win
        holders = self._read_by.each()
        return {sum(column): Owners.of(column, holders, Kind.JOINED) for column in columns if sum(column) > 1}


_merged = functools.lru_cache(64)(Owners.merged)


def shard_tokens(step: Step, data: Any, dim: int | None = None) -> Any:
    """Shard each [rows, tokens, ...] on its tokens too, along the `context` axis. `dim` names their dim."""
    axis = step.context_axis
    if axis.size == 1 or step.alone:
        return data

    def may_have_tokens(x: Any) -> bool:
        return _can_shard(x) and x.ndim > 1 and (dim is None or -x.ndim <= dim < x.ndim)

    tensors = list(filter(may_have_tokens, fields(data).values()))
    if dim is not None and not tensors:
        raise InvalidArgumentError(
            f"sequence_dim={dim} must be a dim of the batch's tensors, but none has it",
            hint="name the dim of the tokens, or leave the argument out",
        )
    # Token ids show the length best. Beside them a batch may hold images.
    of_ids = [x.shape[at] for x in tensors if not x.is_floating_point() for at in _token_dims(x, dim)]
    length = max(of_ids or [x.shape[_token_dims(x, dim)[0]] for x in tensors], default=0)

    def sharded(x: Any) -> Any:
        if not may_have_tokens(x):
            return x
        (plain, layouts), dims = unwrap(redistribute.resolve(x)), _token_dims(x, dim)
        at = next((at for at in dims if x.shape[at] == length), None if dim is None else dims[0])
        if at is None or length < axis.size or axis in axes_of(layouts):
            return x
        placement = Placement(at, Owners.even(plain.shape[at], axis.size))
        mine = redistribute.local_as(plain, axis, placement).contiguous()
        return rewrap(from_local(mine, axis, placement), layouts)

    return map_fields(sharded, data, _never)


def _token_dims(x: Any, dim: int | None) -> list[int]:
    """The dims that may hold the tokens: all but that of the rows. Packed rows lie among their tokens."""
    if dim is not None:
        return [dim % x.ndim]
    layouts = [one for one in unwrap(x)[1] if one.axis is not None and not one.axis.depth]
    rows = layouts[0].dim if layouts and layouts[0].owners.kind is Kind.ROWS else 0
    return [at for at in range(x.ndim) if at != rows]


def arrays_of(node: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Any]:
    """By path, the tensors, arrays and lists of numbers or strings in a pytree or an object."""
    listed = type(node) is list and node and type(node[0]) is type(node[-1]) in (int, float, str)
    if listed or isinstance(node, (Tensor, np.ndarray)):
        return {path: node}
    members = pytree.children(node)
    if members is None:
        return {(*path, name): x for name, x in fields(node).items()}
    found: dict[tuple[Any, ...], Any] = {}
    for name, member in members.items():
        if type(member) not in _SCALARS:
            found |= arrays_of(member, (*path, name))
    return found


def lengths_of(sample: Any) -> Lengths:
    return {
        (*path, dim): int(size)
        for path, x in arrays_of(sample).items()
        if not getattr(x, "is_nested", False)
        for dim, size in enumerate([len(x)] if type(x) is list else x.shape)
    }


def replicated_volume(batch: Any) -> int:
    """The `volume` of all in a batch that is not sharded."""
    arrays = (redistribute.resolve(x) for x in arrays_of(batch).values() if type(x) is not list)
    wholes = (x for x in arrays if not is_sharded(x))
    return sum(volume(x.dtype, [x.size if isinstance(x, np.ndarray) else x.numel()]) for x in wholes)


def _can_shard(x: Any) -> bool:
    """A subclass would lose its type, and what it holds."""
    return type(x) in (Tensor, Sharded) and x.ndim > 0 and x.layout == torch.strided and not x.is_nested


def _lists(batch: Any) -> Iterator[Sequence[Any]]:
    """The lists and tuples in a batch, innermost first."""
    if not isinstance(batch, Tensor):
        for member in (pytree.children(batch) or {}).values():
            yield from _lists(member)
        if isinstance(batch, list | tuple):
            yield batch


def _owners_of_items(entries: Sequence[Any]) -> Owners | None:
    """The owner of each entry, if each has tensors of one owner, and not all have the same."""
    holders: list[int] = []
    for entry in entries:
        found = {int(x._layout.owners.holders[0]) for x in fields(entry).values() if _is_item(x)}  # type: ignore[attr-defined]
        if len(found) != 1:
            return None
        holders += found
    return Owners.of_each(holders) if len(set(holders)) > 1 else None


def _is_item(x: Any) -> bool:
    return is_sharded(x) and x._layout.owners.kind is Kind.ITEM


def _never(node: Any) -> bool:
    return False
