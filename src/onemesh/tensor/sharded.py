"""The sharded tensor: it has one device's shape and values, while each rank holds a shard of it.

Like a DTensor, it is a wrapper subclass with the global shape and no memory, so C++ cannot take the shard for
the whole. Unlike one, its shards may have any sizes, it mixes with plain tensors, which count as replicated,
and autograd records only the shards. `methods.py` gives the class its members.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from onemesh._torch import wrappers
from onemesh.tensor.axis import Axis
from onemesh.tensor.counts import size_of
from onemesh.tensor.owners import Held, Kind, Owners, Placement

Tensor = torch.Tensor

HOLE = torch.empty(0, device="meta")  # in place of a tensor that `replacing` will bring
_SEQUENCES, _HOLDERS = (list, tuple), (list, tuple, dict)
_SCALARS = frozenset({int, float, bool, str, type(None)})


class Layout:
    """A global `shape` whose dim `dim` is sharded along `axis`. `layout_of` caches them, for use as keys."""

    __slots__ = ("axis", "dim", "held", "owners", "placement", "shape")

    def __init__(self, axis: Axis, shape: Sequence[int], dim: int, owners: Owners) -> None:
        sizes = [int(size) for size in shape]
        sizes[dim] = owners.size if axis.base is axis or owners.kind is Kind.ITEM else size_of(owners)
        self.axis, self.shape, self.dim, self.owners = axis, torch.Size(sizes), dim, owners
        self.placement = Placement(dim, owners)
        self.held: Held = axis.held(owners)

    @property
    def local_shape(self) -> list[int]:
        return [self.held.count if dim == self.dim else size for dim, size in enumerate(self.shape)]


class Replicated:
    """The layout of a replicated tensor that stays wrapped, since we must see its uses.

    Attributes:
        copy: If it is a view of a gathered copy, the `GatheredCopy` that writes it back to the shards.
        reduction: If it comes of a sum over the rows of a microbatch, the `Reduction` that says how.
        lazy: If a factory has made it, and it has no memory yet, the `LazyFactory` that will give it some.
    """

    __slots__ = ("copy", "lazy", "reduction", "shape")
    axis = None

    def __init__(
        self, shape: Sequence[int], copy: Any = None, reduction: Any = None, lazy: Any = None
    ) -> None:
        self.shape, self.copy, self.reduction, self.lazy = (torch.Size(shape), copy, reduction, lazy)


class Partial(Replicated):
    """As DTensor's: the value is the sum of the local tensors along `over`. `resolve` all-reduces them."""

    __slots__ = ("over",)

    def __init__(self, shape: Sequence[int], over: Axis) -> None:
        super().__init__(shape)
        self.over = over


class Sharded(Tensor):
    """A tensor of which this rank holds `_local`. That is a `Sharded` too if a deeper axis shards it."""

    __slots__ = ("_layout", "_local")
    _local: Tensor
    _layout: Any

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NotImplementedError  # `methods` replaces it, but torch looks for one when the class is made


_new, _STRIDED = wrappers.make, torch.strided


def wrap(local: Tensor, layout: Layout | Replicated) -> Tensor:
    """The sharded tensor with this rank's shard `local`. Nothing is copied, and no rank is called."""
    x = _new(Sharded, layout.shape, None, None, None, local.dtype, _STRIDED, local.device)
    x._local = local
    x._layout = layout
    return x  # type: ignore[no-any-return]


_layout = functools.lru_cache(8192)(Layout)


def layout_of(axis: Axis, shape: Sequence[int], placement: Placement) -> Layout:
    """The cached layout for a placement. `shape` may be the global or the local one."""
    dim = placement.dim % len(shape)
    return _layout(axis, (*shape[:dim], 0, *shape[dim + 1 :]), dim, placement.owners)


def from_local(local: Tensor, axis: Axis, placement: Placement) -> Tensor:
    """As `DTensor.from_local`: `local` is this rank's shard, and `placement` has the sizes of the others'."""
    return wrap(local, layout_of(axis, local.shape, placement))


def is_sharded(x: Any, axis: Axis | None = None) -> bool:
    """Whether `x` is sharded, and if an `axis` is given, whether that is its outermost."""
    return type(x) is Sharded and x._layout.axis is not None and axis in (None, x._layout.axis)


def is_partial(x: Any, axis: Axis | None = None) -> bool:
    """`is_sharded`, for a partial sum."""
    return type(x) is Sharded and type(x._layout) is Partial and axis in (None, x._layout.over)


def unwrap(x: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
    """The plain local tensor inside `x`, and the layouts around it, outermost first."""
    layouts = []
    while type(x) is Sharded:
        layouts.append(x._layout)
        x = x._local
    return x, tuple(layouts)


def rewrap(plain: Tensor, layouts: Sequence[Any]) -> Tensor:
    """Put back the layouts that `unwrap` took off, around the same or another local tensor."""
    for layout in reversed(layouts):
        plain = wrap(plain, layout)
    return plain


def axes_of(layouts: Sequence[Any]) -> list[Axis]:
    """The axes of the mesh that some layouts shard along."""
    return [layout.axis.base for layout in layouts if layout.axis is not None]


def rebind(x: Tensor, other: Tensor) -> Tensor:
    """Make the Python object `x` stand for `other`, as `x.squeeze_()` must. The shape may change."""
    new: Any = (
        wrap(other._local, other._layout) if type(other) is Sharded else wrap(other, Replicated(other.shape))
    )
    x._local, x._layout = new._local, new._layout  # type: ignore[attr-defined]
    wrappers.swap(x, new)
    return x


def replacing(tensors: Iterable[Tensor], values: Any) -> Any:
    """`values` with its tensors replaced, in order, by `tensors`."""
    each = iter(tensors)
    return map_tensors(lambda _: next(each), values)


def tensors_in(values: Any) -> Iterator[Tensor]:
    """The tensors among a call's arguments or results. It is `_util.pytree.tensors`, cut down for speed."""
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, _HOLDERS):
        for value in values.values() if isinstance(values, dict) else values:
            if type(value) not in _SCALARS:
                yield from tensors_in(value)


def map_tensors(function: Callable[[Any], Any], values: Any) -> Any:
    """`values` with each of `tensors_in(values)` replaced."""
    if isinstance(values, Tensor):
        return function(values)
    if type(values) is dict:
        return {name: map_tensors(function, value) for name, value in values.items()}
    if isinstance(values, _SEQUENCES) and type(values) is not torch.Size:
        members = [value if type(value) in _SCALARS else map_tensors(function, value) for value in values]
        return type(values)(*members) if hasattr(values, "_fields") else type(values)(members)
    return values
