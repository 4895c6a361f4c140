"""Calls on partial sums. A function that is linear runs on the terms, and any other on their sum."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from onemesh.tensor.axis import Axis
from onemesh.tensor.redistribute import resolve, total
from onemesh.tensor.rules.table import writes
from onemesh.tensor.sharded import is_partial, is_sharded, map_tensors, replacing, tensors_in

Tensor = torch.Tensor

_IN_THE_FIRST = frozenset(
    """alias clone contiguous detach div expand mean narrow neg permute reshape select select_backward slice
    slice_backward split split_with_sizes squeeze sum t to _to_copy transpose unbind unsqueeze view zero
    __getitem_""".split()  # noqa: SIM905
)
_IN_EITHER = frozenset({"mul", "mm", "bmm", "matmul"})
_IN_ALL = frozenset({"add", "sub", "cat", "stack", "copy"})


def term(x: Tensor, axis: Axis) -> Tensor:
    """Replicated -> partial, with no collective: the first rank's term is all of it."""
    return torch.zeros_like(x) if axis.rank else x


def call(func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """`func(*args, **kwargs)`, where some arguments are partial sums. This takes their outermost axis."""
    tensors: list[Any] = list(tensors_in((args, kwargs)))
    first, axis = tensors[0], min((x._layout.over for x in tensors if is_partial(x)), key=lambda a: a.depth)
    if is_partial(first, axis) and (name.endswith("_like") or name.startswith("new_")):
        result = func(first._local, *args[1:], **kwargs)
        # Autograd copies a gradient into such a tensor.
        return total(result, axis) if name == "new_empty_strided" and result.shape == first.shape else result
    places = _linear_in(func, name.removesuffix("_"), tensors, (*args, *kwargs.values()), axis)

    def local(at: int, x: Any) -> Any:
        if is_partial(x, axis):
            return x._local if at in places else resolve(x)
        return term(x, axis) if at in places else x

    given, named = replacing((local(at, x) for at, x in enumerate(tensors)), (args, kwargs))
    result = func(*given, **named)
    if writes(func) and is_partial(first, axis):
        if not places:
            first._local.copy_(term(given[0], axis))
        return first
    return map_tensors(lambda x: total(x, axis), result) if places else result


def _linear_in(
    func: Callable[..., Any], name: str, tensors: list[Any], values: Sequence[Any], axis: Axis
) -> Sequence[int]:
    """The places, among `tensors`, of those that the function takes as terms; none if it needs sums."""
    casts = {value for value in values if isinstance(value, torch.dtype)}
    dtypes = casts | {x.dtype for x in tensors}
    rounds = not all(one.is_floating_point for one in dtypes) and (len(dtypes) > 1 or torch.bool in dtypes)
    rounds |= any(isinstance(value, str) for value in values) or bool(casts and name == "view")
    partial = [at for at, x in enumerate(tensors) if is_partial(x, axis)]
    sharded = any(is_sharded(x) and x._layout.axis.depth <= axis.depth for x in tensors)
    if rounds or sharded or func.__name__.startswith("__r") or (writes(func) and partial[0]):
        return ()
    if name in _IN_ALL and (name not in ("add", "sub") or len(tensors) == 2):
        # A bias may join a sum. Beside a tensor of its own size, each later use would have to make it.
        most = max(tensors[at].numel() for at in partial)
        joins = writes(func) or all(at in partial or x.numel() < most for at, x in enumerate(tensors))
        return range(len(tensors)) if joins else ()
    return (
        partial[:1]
        if name in _IN_EITHER or (name in _IN_THE_FIRST and values[0] is tensors[partial[0]])
        else ()
    )
