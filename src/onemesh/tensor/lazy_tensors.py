"""Make new tensors of a batch's size lazily, so that `torch.zeros(len(x), d)` can be sharded.

Such a tensor gets no memory until its first use, which shows whether to make a shard or the whole. Either
gives the same values, so a wrong guess costs only a gather.
"""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakTensorKeyDictionary

from onemesh._torch import autograd, dispatch_modes
from onemesh.tensor.axis import Axis
from onemesh.tensor.context import context
from onemesh.tensor.owners import Kind, Numbers, Owners, Placement
from onemesh.tensor.random import in_graphs, stream
from onemesh.tensor.sharded import Replicated, is_sharded, layout_of, unwrap, wrap

Tensor = torch.Tensor
Make = Callable[[Sequence[int]], Tensor]

_LARGE = 1 << 16  # elements
_HEAVY = ("linear", "conv", "addmm", "matmul", "embedding", "lstm", "gru", "rnn")
_POOLS = ("scatter", "index_add", "index_reduce")
_DRAWS_INTO = frozenset({"uniform_", "normal_", "bernoulli_", "exponential_", "random_"})
_aranges = WeakTensorKeyDictionary()
_undrawn: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@dataclass
class LazyFactory:
    """How to make a lazy tensor, and how it is likely to be sharded.

    Attributes:
        key: That of its draw, if it is random.
        sure: Whether to shard it even if it is small and meets no sharded tensor.
        part: The microbatch that it was made in. There its placement also says which numbers it draws.
    """

    of_shape: Make
    axis: Axis
    guess: Placement | None
    key: int | None
    sure: bool
    part: Any = field(default_factory=lambda: context.part)

    def make(self, x: Any, placement: Placement | None) -> None:
        """Give `x` its memory."""
        layout = Replicated(x.shape) if placement is None else layout_of(self.axis, x.shape, placement)
        before, context.part = context.part, self.part if placement or self.guess else None
        try:
            with stream.reserved(self.key), dispatch_modes.uncounted():
                if isinstance(layout, Replicated):
                    local = self.of_shape(x.shape)
                else:
                    with stream.at(layout.axis, layout.placement, [layout.dim]):
                        local = self.of_shape(layout.local_shape)
        finally:
            context.part = before
        x._local, x._layout = local, layout

    def decide(self, x: Any, name: str, pointwise: bool, ruled: bool, tensors: Sequence[Any]) -> None:
        """Make `x` sharded or replicated, as suits its first use: the function `name`, with `tensors`."""
        in_force = self.axis.base is self.axis or self.part is context.part
        partners = [one for one in tensors if is_sharded(one, self.axis)]
        sure = self.sure or name in _DRAWS_INTO or name.startswith(_HEAVY)
        writes = name.endswith("_") and tensors[0] is x
        if not (ruled and in_force):
            placement = None
        elif writes and not self.guess and (owner := _only_owner(partners)) is not None:
            placement = Placement(0, Owners.item(len(x), owner))
        elif not self.guess and name.startswith(_POOLS) and (rows := _rows_of_items(len(x), partners)):
            placement = Placement(0, rows)
        elif pointwise and partners:
            lead = max(partners, key=lambda one: one.numel())
            dim, owners = lead._layout.dim - lead.ndim, lead._layout.owners
            fits = x.ndim >= -dim and x.shape[dim] == owners.size
            placement = Placement(dim % x.ndim, owners) if fits else None
        elif self.guess and (partners or sure or x.numel() >= _LARGE):
            found = (owners for one in partners if (owners := points_into(one)))
            targets = (owners for owners in found if owners.size == self.guess.owners.size)
            placement = Placement(self.guess.dim, next(targets, self.guess.owners))
        else:
            placement = None
        self.make(x, placement)


def _rows_of_items(size: int, tensors: Sequence[Any]) -> Owners | None:
    """The batch's dim of that size, if the tensors hold joined items, such as the nodes of graphs."""
    joined = tensors and all(x._layout.owners.kind is Kind.JOINED for x in tensors)
    return context.sizes[size][1] if joined and size in context.sizes else None


def _only_owner(tensors: Sequence[Any]) -> int | None:
    """If they are one row's own tensors, who holds them."""
    owners = [x._layout.owners for x in tensors]
    holders = {int(one.holders[0]) if one.kind is Kind.ITEM else None for one in owners}
    return holders.pop() if len(holders) == 1 else None


def points_into(indices: Any) -> Owners | None:
    """The owners of the dim that these index, if each index is known to point into its own rank's shard."""
    owners, version = getattr(indices, "_points_into", (None, None))
    return owners if owners is not None and version == version_of(indices) else None


def mark_indices(indices: Any, owners: Owners) -> None:
    """Remember what `points_into` will say, until the tensor is written to."""
    indices._points_into = owners, version_of(indices)


def version_of(x: Tensor) -> int | None:
    plain = unwrap(x)[0]
    return None if plain.is_inference() else autograd.writes(plain)


def mark_arange(values: Tensor) -> None:
    """Remember that a tensor is `torch.arange(n)`: reading it would stall a GPU, and fail in a graph."""
    _aranges[values] = version_of(values)


def values_of(indices: Tensor) -> Numbers | None:
    """A replicated tensor of indices in NumPy, if it has values. Dims that `expand` made have size 1."""
    sizes = [
        min(size, 1) if not stride else size
        for size, stride in zip(indices.shape, indices.stride(), strict=True)
    ]
    base = indices if (base := dispatch_modes.base_of(indices)) is None else base
    if _aranges.get(base, ...) == version_of(base) and base.dtype == indices.dtype:
        steps = (
            axis * stride
            for axis, stride in zip(np.indices(sizes, sparse=True), indices.stride(), strict=True)
        )
        return np.asarray(sum(steps, indices.storage_offset()))
    if not dispatch_modes.has_values(indices):
        return None
    return indices[tuple(map(slice, sizes))].cpu().numpy().astype(np.int64)


def plain_of(x: Tensor) -> Tensor:
    return unwrap(x)[0]


def read_size(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[tuple[int, ...] | None, tuple[Any, ...]]:
    """Split a factory's `args` into the size, if that is made of positive ints, and the rest."""
    if args and isinstance(args[0], list | tuple):
        sizes, rest = tuple(args[0]), tuple(args[1:])
    else:
        sizes, rest = tuple(args), ()
    plain = all(isinstance(size, int | np.integer) and size > 0 for size in sizes)
    return tuple(
        n if isinstance(n, int) else int(n) for n in sizes
    ) if sizes and plain and "size" not in kwargs else None, rest


def _is_ordinary(options: dict[str, Any]) -> bool:
    others = (value for name, value in options.items() if name not in ("dtype", "device", "fill_value"))
    return context.guesses and not any(others) and str(options.get("device")) != "meta"


def _undecided(shape: Sequence[int], fill: LazyFactory) -> Tensor:
    with stream.reserved(fill.key):
        sample = fill.of_shape((0,))  # it checks the arguments, and has the dtype and the device
    if sample.is_meta:
        return sample.new_empty(shape)
    x = wrap(sample, Replicated(list(map(int, shape)), lazy=fill))
    if isinstance(fill.key, int):
        _undrawn[id(x)] = x
    return x


def draw_all() -> None:
    """Give the lazy random tensors their numbers, before the Run ends and draws are no longer keyed."""
    for x in list(_undrawn.values()):
        if x._layout.axis is None and x._layout.lazy is not None:
            x._layout.lazy.make(x, None)


def _guess_in_part(shape: Sequence[int], part: Any) -> tuple[Axis, Placement | None]:
    """By the sizes that the script has read from the microbatch. A wrong guess ends in an error."""
    read = part.dims_of_rows(shape)
    known = {size: owners for size, (axis, owners) in context.sizes.items() if axis is part.axis}
    for dim in sorted(read, key=lambda dim: shape[dim] not in known):
        inner, rest = divmod(int(shape[dim]), len(part.rows))
        if shape[dim] in known or not rest:
            return part.axis, Placement(
                dim, known.get(shape[dim]) or part.axis.even(len(part.rows)).merged(1, inner)
            )
    return part.axis, None


def guess(shape: Sequence[int]) -> tuple[Axis, Placement | None] | None:
    """How a new tensor would be sharded, if it has a size of the current batch where rows are expected."""
    if context.part is not None and context.part.strict and context.rows_dim is ...:
        return _guess_in_part(shape, context.part)
    hint = 0 if context.rows_dim is ... else context.rows_dim
    if hint is None or not -len(shape) <= hint < len(shape) or not context.sizes:
        return None
    axis, owners = context.sizes.get(shape[hint], (None, None))
    if axis is None and context.rows_dim is ... and tuple(shape[1:2]) == (next(iter(context.sizes)),):
        hint, (axis, owners) = 1, context.sizes[shape[1]]  # time comes first
    if axis is None and context.rows_dim is not ...:
        axis, rows = next(iter(context.sizes.values()))
        inner, rest = divmod(shape[hint], rows.size * context.rows_copies)
        owners = None if rest else rows.merged(context.rows_copies, inner)
    return (axis, Placement(hint % len(shape), owners)) if axis and owners else None


def by_size(shape: Sequence[int], make: Make, options: dict[str, Any], draws: bool) -> Tensor:
    """The result of a factory such as `torch.zeros`: lazy if its size may be the batch's."""
    found = guess(shape) if _is_ordinary(options) and (not draws or stream.is_keyed()) else None
    if found is None and context.item_axis is not None and not draws and _is_ordinary(options):
        found = context.item_axis, None
    if found is None or (draws and context.part is not None and context.part.draws_for_all(shape)):
        return make(shape)
    sure = draws or context.rows_dim is not ...
    if not draws:
        return _undecided(shape, LazyFactory(make, *found, None, sure))
    keyed = functools.partial(in_graphs.keyed, make)
    return _undecided(
        shape, LazyFactory(lambda shape: keyed((shape,), {}), *found, in_graphs.next_key(), sure)
    )


def beside(x: Any, shape: Sequence[int], make: Callable[..., Tensor], options: Any = None) -> Tensor:
    """The result of a method such as `x.new_zeros`. `make` takes a plain tensor like `x`, and a shape."""
    plain, layout = plain_of(x).detach().new_empty(0), x._layout
    if not _is_ordinary(options or {}) or not math.prod(shape):
        return make(plain, shape)
    found: tuple[Axis, Placement | None] | None
    if layout.owners.kind is Kind.ITEM and len(shape) > x.ndim and (stacked := guess(shape)):
        found = stacked  # as in `images[0].new_zeros(len(images), ...)`
    elif layout.owners.kind is Kind.ITEM:
        found = layout.axis, Placement(0, Owners.item(shape[0], int(layout.owners.holders[0])))
    elif context.part is not None and layout.axis is context.part.axis and context.part.dims_of_rows(shape):
        found = _guess_in_part(shape, context.part)
    elif shape[layout.dim : layout.dim + 1] == (layout.owners.size,):
        found = layout.axis, layout.placement
    elif shape[0] == layout.owners.size:
        found = layout.axis, Placement(0, layout.owners)
    elif (found := guess(shape)) is None:
        return make(plain, shape)
    # A mask of [tokens, tokens] is not to be sharded just because there are as many rows.
    sure = found[1] is not None and found[1].dim == layout.dim and list(shape).count(shape[layout.dim]) == 1
    return _undecided(shape, LazyFactory(lambda shape: make(plain, shape), *found, None, sure))
