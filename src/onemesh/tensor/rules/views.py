"""Views, and the functions that move, repeat or pad elements without reading them."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from onemesh._torch import wrappers
from onemesh.tensor import aliases
from onemesh.tensor.context import context
from onemesh.tensor.counts import Count
from onemesh.tensor.owners import Kind, Owners, Placement
from onemesh.tensor.plans import Operand, Plan, same
from onemesh.tensor.rules.table import Answer, Function, composite, python_rule, rule
from onemesh.tensor.sharded import from_local, map_tensors, rebind

Tensor = torch.Tensor


def on_meta(func: Function, *args: Any, **kwargs: Any) -> Any:
    """What a function gives for tensors of the operands' shapes."""

    def outline(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(outline, value))
        return torch.empty(value.shape, device="meta") if isinstance(value, Operand) else value

    with wrappers.unwatched():
        return func(*map(outline, args), **{name: outline(value) for name, value in kwargs.items()})


def has_tensor_sizes(args: Any) -> bool:
    """Whether some size is given as a tensor, whose value a rule cannot see."""
    return any(
        has_tensor_sizes(arg) if isinstance(arg, list | tuple) else isinstance(arg, Operand) and not arg.ndim
        for arg in args
    )


def with_plain_sizes(func: Function, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function again, with ints for the sizes that were given as tensors."""
    given, named = map_tensors(lambda size: size if size.ndim else operator.index(size), (args, kwargs))
    return func(x, *given, **named)


def _reshaped(x: Operand, shape: Sequence[int], dim: int | None = None, may_copy: bool = True) -> Plan | None:
    """[rows, tokens, d] -> [rows * tokens, d] and the like, with no collective. `dim` is tried first."""
    before, after = math.prod(x.shape[: x.dim]), math.prod(x.shape[x.dim + 1 :])
    starts = [1, *itertools.accumulate(shape, operator.mul)]
    exact = [at for at, size in enumerate(shape) if (starts[at], size) == (before, x.owners.size)]
    overlap = [
        at for at in range(len(shape)) if starts[at] < before * x.owners.size and starts[at + 1] > before
    ]
    others = (
        sorted(range(len(shape)), key=lambda at: starts[at + 1] <= before)
        if len(x.owners.holders) == 1
        else []
    )
    one_row = (
        others and x.axis.base is not x.axis and x.owners.kind is Kind.ROWS and (x.dim, shape[0]) == (0, 1)
    )
    for at in [
        *([] if dim is None else [dim]),
        *([0] if one_row else []),  # [1 * tokens, d] -> [1, tokens, d], as in GPT-2's layers
        *sorted(exact, key=lambda at: at != x.dim),
        *overlap,
        *others,
    ]:
        outer, inner = starts[at], x.numel // starts[at + 1]
        both, each = math.gcd(before, outer), math.gcd(after, inner)
        if owners := x.owners.merged(before // both, after // each).factor(outer // both, inner // each):
            local = x.local_shape(shape, placement := Placement(at, owners))
            joins = before > both, after > each
            if may_copy and any(joins) and x.has_lone_index:
                return same(x, functools.partial(_reshape_one_row, x.dim, joins, local), placement)
            return same(x, lambda shard, *_, **__: shard.reshape(local), placement)  # noqa: B023
    return None


def _reshape_one_row(dim: int, joins: Any, shape: list[int], shard: Tensor, /, *_: Any, **__: Any) -> Tensor:
    if aliases.adjoins(shard, dim, *joins):
        return shard.reshape(shape)
    return shard.clone(memory_format=torch.contiguous_format).view(shape)


@python_rule(Tensor.unflatten)
@rule("view reshape view_as reshape_as ravel unflatten")
def reshape(func: Function, /, input: Operand, *args: Any, **kwargs: Any) -> Answer:
    if any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
        return _as_dtype if input.dim < input.ndim - 1 else None
    if func.__name__.endswith("_as"):
        return lambda _, x, other: getattr(x, func.__name__[:-3])(other.shape)
    if has_tensor_sizes((*args, *kwargs.values())):
        return with_plain_sizes
    shape = on_meta(func, input, *args, **kwargs).shape
    dim = None if func.__name__ == "unflatten" else _dim_of_one_row(input, shape, args)
    return _reshaped(input, shape, dim, func.__name__ != "view")


def _dim_of_one_row(x: Operand, shape: Sequence[int], args: Any) -> int | None:
    """In a microbatch of one row any dim could hold the rows. The sizes that the script has read tell."""
    if x.axis.base is x.axis or x.owners.kind is not Kind.ROWS or len(x.owners.holders) > 1:
        return None
    sizes = args[0] if args and isinstance(args[0], Sequence) else args
    read = (dim for dim, size in enumerate(sizes) if isinstance(size, Count))
    return next(read, 0 if x.dim == 0 and shape[:1] == (1,) else None)


def _as_dtype(func: Function, x: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    return from_local(func(x._local, *args, **kwargs), x._layout.axis, x._layout.placement)


@rule("flatten")
def flatten(func: Function, /, input: Operand, start_dim: int = 0, end_dim: int = -1) -> Plan | None:
    start, end = input.wrap(start_dim), input.wrap(end_dim)
    dim = input.dim if input.dim < start else max(input.dim - (end - start), start)
    return _reshaped(input, on_meta(func, input, start, end).shape, dim)


@rule("unsqueeze")
def unsqueeze(func: Function, /, input: Operand, dim: int) -> Plan:
    return same(input, to=Placement(input.dim + (input.wrap(dim, 1) <= input.dim), input.owners))


@rule("squeeze")
def squeeze(func: Function, /, input: Operand, dim: Any = None, *more: int) -> Plan | None:
    named = [] if dim in ((), []) else input.wrap_all([dim, *more] if more else dim)
    gone = [at for at in named if input.shape[at] == 1]
    if input.dim in gone:
        return _reshaped(input, [size for at, size in enumerate(input.shape) if at not in gone])
    placement = Placement(input.dim - sum(at < input.dim for at in gone), input.owners)
    return same(input, lambda shard, *_, **__: shard.squeeze(gone), placement)


@rule("transpose permute movedim moveaxis swapaxes swapdims t adjoint")
def permute(func: Function, /, input: Operand, *args: Any, **kwargs: Any) -> Plan:
    """The sharded dim goes where the function moves it, as a run on `meta` shows."""
    marked = Operand(0, tuple(1 + (dim == input.dim) for dim in range(input.ndim)), input.axis, None)
    return same(input, to=Placement(on_meta(func, marked, *args, **kwargs).shape.index(2), input.owners))


@composite("unsqueeze_ squeeze_ transpose_ t_ swapaxes_ swapdims_")
def in_place(func: Function, x: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    return rebind(x, getattr(x, func.__name__[:-1])(*args, **kwargs))


@rule("expand broadcast_to")
def expand(func: Function, /, input: Operand, *args: Any, **kwargs: Any) -> Answer:
    if has_tensor_sizes((*args, *kwargs.values())):
        return with_plain_sizes
    shape = on_meta(func, input, *args, **kwargs).shape
    dim = input.dim + len(shape) - input.ndim
    placement = Placement(dim, input.owners.merged(1, shape[dim] // input.owners.size if shape[dim] else 1))
    local = input.local_shape(shape, placement)
    return same(input, lambda shard, *_, **__: shard.expand(local), placement) if shape[dim] else None


@rule("expand_as")
def expand_as(func: Function, x: Operand, /, other: Operand) -> Answer:
    dim = None if other.placement is None else other.dim - other.ndim
    if x.placement is not None or dim is None or (x.ndim >= -dim and x.shape[dim] != 1):
        return lambda _, x, other: x.expand(other.shape)
    return Plan({other: other.sharded}, [other.sharded])


@rule("repeat tile")
def repeat(func: Function, /, input: Operand, *args: Any, **kwargs: Any) -> Answer:
    """Each copy of an index stays with that index's owner."""
    if has_tensor_sizes((*args, *kwargs.values())):
        return with_plain_sizes
    shape = on_meta(func, input, *args, **kwargs).shape
    dim = input.dim + len(shape) - input.ndim
    times = shape[dim] // input.owners.size
    return same(input, to=Placement(dim, input.owners.merged(times, 1))) if times else None


def sliced(x: Operand, span: range) -> tuple[slice, Placement] | None:
    """A slice of the sharded dim: what to take of the shard, and how the result is placed."""
    held = x.axis.held(x.owners)
    mine = held.within(span) if span.step == 1 or held.in_order else None  # all ranks must decide alike
    return None if mine is None else (mine, Placement(x.dim, x.owners.sliced(span)))


@rule("narrow")
def narrow(func: Function, /, input: Operand, dim: int, start: Any, length: Any) -> Answer:
    if has_tensor_sizes((start, length)):
        return with_plain_sizes
    if input.wrap(dim) != input.dim:
        return same(input)
    on_meta(func, input, dim, start, length)
    start += input.owners.size * (start < 0)
    mine, placement = sliced(input, range(start, start + length))  # type: ignore[misc]
    return same(
        input, lambda shard, *_, **__: shard.narrow(dim, mine.start, mine.stop - mine.start), placement
    )


@rule("select")
def select(func: Function, /, input: Operand, dim: int, index: Any) -> Answer:
    """`x[i]` on the sharded dim is one row's own tensor, which its owner holds whole."""
    at = input.wrap(dim)
    if has_tensor_sizes([index]):
        return with_plain_sizes
    if at != input.dim:
        return same(input, to=Placement(input.dim - (at < input.dim), input.owners))
    row = range(input.owners.size)[index]
    return lambda _, /, input, *args, **kwargs: as_item(input.narrow(at, row, 1))


def as_item(row: Any) -> Tensor:
    """[1, ...] sharded on that dim -> [...], held whole by the row's owner."""
    layout = row._layout
    if row.ndim == 1:
        return row.reshape(())  # type: ignore[no-any-return]
    return _item(layout, row._local.squeeze(layout.dim) if layout.held.count else None, row._local, 0)


def _item(layout: Any, mine: Tensor | None, empty: Tensor, row: int) -> Tensor:
    shape = [int(size) for dim, size in enumerate(layout.shape) if dim != layout.dim]
    local = empty.view(0, *shape[1:]) if mine is None else mine
    context.irregular |= local.requires_grad and torch.is_grad_enabled()
    if context.part is not None:
        context.part.taken.add(int(layout.owners.at(row)))
    return from_local(local, layout.axis, Placement(0, Owners.item(shape[0], int(layout.owners.at(row)))))


@rule("unbind")
def unbind(func: Function, /, input: Operand, dim: int = 0) -> Answer:
    if (at := input.wrap(dim)) != input.dim:
        return same(input, to=Placement(input.dim - (at < input.dim), input.owners))
    return _rows if input.ndim > 1 else None


def _rows(func: Function, /, input: Any, dim: int = 0) -> tuple[Tensor, ...]:
    layout, local = input._layout, input._local
    mine = dict(zip(layout.held.indices.tolist(), local.unbind(dim), strict=True))
    empty = local.narrow(dim, 0, 0)
    return tuple(_item(layout, mine.get(row), empty, row) for row in range(layout.owners.size))


@rule("split split_with_sizes chunk tensor_split unsafe_split unsafe_chunk")
def split(func: Function, /, input: Operand, *args: Any, **kwargs: Any) -> Answer:
    """Along the sharded dim each piece keeps its owners, so nothing moves."""
    if has_tensor_sizes((*args, *kwargs.values())):
        return with_plain_sizes
    if input.wrap(kwargs.get("dim", args[1] if args[1:] else 0)) != input.dim:
        return None if any(isinstance(arg, Operand) for arg in args) else same(input)
    sizes = [piece.shape[input.dim] for piece in on_meta(func, input, *args, **kwargs)]
    ends = list(itertools.accumulate(sizes))
    if ends[-1] != input.owners.size:
        return None
    pieces: Any = [sliced(input, range(end - size, end)) for size, end in zip(sizes, ends, strict=True)]
    local = [mine.stop - mine.start for mine, _ in pieces]
    return Plan(
        {input: input.sharded},
        [placement for _, placement in pieces],
        lambda shard, *_, **__: shard.split_with_sizes(local, input.dim),
    )


@rule("flip")
def flip(func: Function, /, input: Operand, dims: Any, *more: int) -> Plan | None:
    """Along the sharded dim the owners are reversed too, so nothing moves."""
    owners = input.owners
    if dims not in ((), []) and input.dim in input.wrap_all([dims, *more] if more else dims):
        if input.axis.base is not input.axis:  # a microbatch of one row would not show that rows meet
            return None
        owners = Owners.of(owners.lengths[::-1], owners.holders[::-1], owners.kind)
    return same(input, to=Placement(input.dim, owners))


@rule("roll")
def roll(func: Function, /, input: Operand, shifts: Any, dims: Any = ()) -> Answer:
    if dims in ((), [], None):
        return None
    if input.dim not in input.wrap_all(dims):
        return same(input)
    moves = list(zip(input.wrap_all(dims), shifts if isinstance(shifts, Sequence) else [shifts], strict=True))

    def rolled(func: Function, /, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        for dim, shift in moves:
            size = int(input.shape[dim])
            front, back = input.split_with_sizes([size - shift % size, shift % size], dim)
            input = torch.cat([back, front], dim)
        return input

    meets = input.axis.base is not input.axis and input.owners.kind is not Kind.JOINED  # as for `flip`
    return rolled if input.numel and not meets else None


@rule("pad constant_pad_nd")
def pad(func: Function, /, input: Operand, pad: Sequence[int], *args: Any, **kwargs: Any) -> Answer:
    """Along the sharded dim, the owners of the first and the last index take the padding."""
    if has_tensor_sizes(pad):
        return with_plain_sizes
    mode = kwargs.get("mode", args[0] if args and func.__name__ == "pad" else "constant")
    at = 2 * (input.ndim - 1 - input.dim)
    before, after = pad[at : at + 2] or (0, 0)
    if before == after == 0:
        return same(input) if mode == "constant" or at >= len(pad) else None
    if mode != "constant" or min(before, after) < 0 or not input.owners.size:
        return None
    ranks, local = input.axis.held(input.owners).ranks, list(pad)
    local[at : at + 2] = (
        before * (int(ranks[0]) == input.axis.rank),
        after * (int(ranks[-1]) == input.axis.rank),
    )
    placement = Placement(input.dim, input.owners.padded(before, after))
    return same(input, lambda shard, _, *more, **named: func(shard, local, *more, **named), placement)


@rule("tril triu tril_ triu_")
def triangle(func: Function, /, input: Operand, diagonal: int = 0) -> Plan | None:
    """A shard of rows or columns moves the diagonal by its offset."""
    if input.dim < input.ndim - 2:
        return same(input)
    held = input.axis.held(input.owners)
    if not held.in_order or held.start is None:
        return None
    shift = operator.index(diagonal) + (held.start if input.dim == input.ndim - 2 else -held.start)
    return same(input, lambda shard, *_, **__: func(shard, shift))


@rule("diagonal")
def diagonal(func: Function, /, input: Operand, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Plan | None:
    dims, held = input.wrap_all([dim1, dim2]), input.axis.held(input.owners)
    if input.dim not in dims:
        return same(input, to=Placement(input.dim - sum(dim < input.dim for dim in dims), input.owners))
    if offset or input.shape[dims[0]] != input.shape[dims[1]] or not held.in_order or held.start is None:
        return None
    shift = held.start if input.dim == dims[0] else -held.start
    return same(input, lambda shard, *_, **__: shard.diagonal(shift, *dims), Placement(-1, input.owners))


@rule("diag")
def diag(func: Function, /, input: Operand, diagonal: int = 0) -> Answer:
    return (lambda _, /, input, diagonal=0: input.diagonal(diagonal).clone()) if input.ndim == 2 else None


@rule("unfold")
def unfold(func: Function, x: Operand, /, dimension: int, size: int, step: int) -> Plan | None:
    return same(x) if x.wrap(dimension) != x.dim else None


@rule("view_as_real view_as_complex diag_embed")
def last_dims(func: Function, /, input: Operand) -> Plan | None:
    return same(input) if input.dim < input.ndim - 1 or func.__name__ == "view_as_real" else None
