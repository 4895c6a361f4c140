"""`om.local_map`: run a function on each rank's own rows, as plain tensors."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from onemesh._torch import autograd, compiler
from onemesh._util import pytree
from onemesh._util.wording import by_rank
from onemesh.errors import InvalidArgumentError, ShapeMismatchError
from onemesh.tensor import collectives, execution, leaves, redistribute
from onemesh.tensor.context import context
from onemesh.tensor.custom_functions import unmapped
from onemesh.tensor.owners import Kind, Owners, Placement
from onemesh.tensor.random import stream
from onemesh.tensor.sharded import Sharded, from_local, is_sharded

Tensor = torch.Tensor
P = ParamSpec("P")
T = TypeVar("T")


def local_map(function: Callable[P, T]) -> Callable[P, T]:
    """A function that runs on this rank's shards as plain tensors: for kernels that onemesh has no rule for.

    The caller vouches that it keeps the rows apart. Its sharded arguments are placed as the first is, and
    so are its results, which must agree among the ranks in their other dims. As a `collate_fn` it gets only
    this rank's samples, which suits one that decodes them.

    Example:
        ```py
        scan = om.local_map(selective_scan)  # no rank gathers `x`
        y = scan(x, weights)
        ```
    """
    if not callable(function):
        raise InvalidArgumentError(f"om.local_map takes a function, not a {type(function).__name__}")
    return LocalMap(function)


class LocalMap(Generic[P, T]):
    """What `local_map` returns."""

    def __init__(self, function: Callable[P, T]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __reduce__(self) -> tuple[Any, ...] | str:
        decorated = getattr(self.function, "__globals__", {}).get(getattr(self, "__qualname__", "")) is self
        return self.__qualname__ if decorated else (LocalMap, (self.function,))  # type: ignore[attr-defined]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        if not (context.axes or context.part):
            return self.function(*args, **kwargs)
        return _on_shards(self.function, args, kwargs)  # type: ignore[no-any-return]


@compiler.uncompiled
def _on_shards(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    tensors = pytree.tensors((args, kwargs))
    for x in tensors:
        if type(x) is Sharded and x._layout.axis is None and x._layout.lazy is not None:
            x._layout.lazy.decide(x, "", False, True, tensors)
    settled: list[Any] = list(map(redistribute.resolve, tensors))
    sharded = [x for x in settled if is_sharded(x) and not x._layout.axis.depth]
    if not sharded:  # the other axes divide what a row holds, which nobody has vouched for
        given, named = pytree.map_tensors(redistribute.whole, (args, kwargs))
        return function(*given, **named)
    layout = sharded[0]._layout
    axis, placements = layout.axis, dict[int, Placement]()

    def local(x: Any) -> Tensor:
        if not is_sharded(x, axis):
            if (x := redistribute.whole(x)).requires_grad:
                leaves.note(x)
            return x  # type: ignore[no-any-return]
        own = x._layout.placement
        placement = Placement(own.dim, layout.owners) if own.owners.size == layout.owners.size else own
        mine = redistribute.whole(redistribute.local_as(x, axis, placement))
        placements[id(mine)] = placement
        return mine

    given, named = pytree.map_tensors(local, (args, kwargs))
    context.irregular |= torch.is_grad_enabled()
    with unmapped([axis.base]), stream.at(axis, layout.placement, ()):
        result = (
            function(*given, **named)
            if layout.held.count
            else _without_rows(function, given, named, placements, layout.dim)
        )
    return _placed(result, layout, pytree.tensors((given, named)))


def _without_rows(
    function: Callable[..., Any], args: Any, kwargs: Any, placements: dict[int, Placement], dim: int
) -> Any:
    """A kernel may refuse empty tensors. A made-up row then shows what it gives."""
    with contextlib.suppress(Exception):
        return function(*args, **kwargs)
    with autograd.unpacked():
        given, named = pytree.map_tensors(
            lambda x: execution.dummy_row(x, placements.get(id(x))), (args, kwargs)
        )
        tried = function(*given, **named)
    results = pytree.tensors(tried)
    shapes = [[0 if at == dim else size for at, size in enumerate(x.shape)] for x in results]
    zeros = iter(redistribute.zeros_after(pytree.tensors((args, kwargs)), results, shapes))
    return pytree.map_tensors(lambda _: next(zeros), tried)


def _placed(result: Any, layout: Any, inputs: list[Tensor]) -> Any:
    """Wrap the function's results, once the ranks have compared their shapes."""
    axis, dim, results = layout.axis, layout.dim, pytree.tensors(result)
    for x in results:
        if x.ndim <= dim:
            raise ShapeMismatchError(
                f"a function of om.local_map must return tensors with the rows on dim {dim}, "
                f"but one is {list(x.shape)}",
                hint="return a value for each row, and take their sum or mean outside",
            )
    state = torch.default_generator.get_state().numpy().tobytes() if not layout.held.everyone else None
    mine = [(tuple(x.shape), str(x.dtype), x.requires_grad) for x in results], state
    outlines, states = zip(*collectives.exchange(axis, mine), strict=True)
    holders = [rank for rank, count in enumerate(layout.held.counts) if count]
    if state is not None and holders:  # a rank without rows may have drawn less
        torch.default_generator.set_state(torch.frombuffer(bytearray(states[holders[0]]), dtype=torch.uint8))
    others = [[(shape[:dim], shape[dim + 1 :], dtype) for shape, dtype, _ in each] for each in outlines]
    if any(each != others[0] for each in others):
        found = by_rank(
            [", ".join(f"{list(shape)} in {dtype}" for shape, dtype, _ in each) for each in outlines]
        )
        raise ShapeMismatchError(
            f"the results of om.local_map must agree in all dims but {dim}, but they are {found}",
            hint="pad them to a size that does not depend on the rows, such as that of an argument",
        )
    placed = iter([_one(x, [each[at] for each in outlines], layout, inputs) for at, x in enumerate(results)])
    return pytree.map_tensors(lambda _: next(placed), result)


def _one(x: Tensor, outlines: list[Any], layout: Any, inputs: list[Tensor]) -> Tensor:
    """One result as a sharded tensor. `outlines` has each rank's shape, dtype and `requires_grad`."""
    counts, held = [shape[layout.dim] for shape, _, _ in outlines], layout.held
    if any(trains for _, _, trains in outlines) and torch.is_grad_enabled():
        # Whatever branch this rank took, its backward must meet the calls before and after it.
        like = x.new_zeros((), requires_grad=True)
        x = x + redistribute.zeros_after(inputs, [like], [()])[0]
        x = x if x.requires_grad else x + like
    each = sum(counts) // max(layout.owners.size, 1)
    if each and counts == [count * each for count in held.counts]:
        return from_local(x, layout.axis, Placement(layout.dim, layout.owners.merged(1, each)))
    if not held.in_order:
        raise ShapeMismatchError(
            f"a function of om.local_map gave {counts} entries for {held.counts} rows, "
            "whose order is then unknown",
            hint="return as many entries for each row, with a mask for those that count",
        )
    firsts = [int(layout.owners.holders[(held.ranks == rank).argmax()]) for rank in range(len(counts))]
    return from_local(x, layout.axis, Placement(layout.dim, Owners.of(counts, firsts, Kind.PICKED)))
