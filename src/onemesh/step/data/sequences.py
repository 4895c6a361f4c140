"""Shard a batch's rows along `context`. The tokens' dim is a guess, and a wrong one costs only time."""

from typing import Any

import torch

from onemesh._util.fields import fields, map_fields
from onemesh.errors import InvalidArgumentError
from onemesh.step.current.step import Step
from onemesh.tensor import redistribute
from onemesh.tensor.owners import Kind, Owners, Placement
from onemesh.tensor.sharded import Sharded, axes_of, dress, from_local, peel


def shard_sequences(step: Step, data: Any, dim: int | None = None) -> Any:
    """Each tensor that has the tokens' size, on `dim` if given, gets a stretch of them on each rank."""
    axis = step.context_axis
    if axis.size == 1 or step.alone:
        return data
    tensors = [x for x in fields(data).values() if _is_dense(x) and x.ndim > 1]
    if dim is not None and not (tensors := [x for x in tensors if -x.ndim <= dim < x.ndim]):
        raise InvalidArgumentError(
            f"sequence_dim={dim} must be a dim of the batch's tensors, but none has it",
            hint="name the dim of the tokens, or leave the argument out",
        )
    # Token ids show the length best. Beside them a batch may hold images.
    ids = [x for x in tensors if not x.is_floating_point()]
    lengths = [x.shape[at] for x in ids for at in _dims(x, dim)] or [
        x.shape[_dims(x, dim)[0]] for x in tensors
    ]
    length = max(lengths, default=0)

    def sharded(x: Any) -> Any:
        if not (_is_dense(x) and x.ndim > 1 and (dim is None or -x.ndim <= dim < x.ndim)):
            return x
        (plain, layouts), dims = peel(redistribute.settle(x)), _dims(x, dim)
        at = next((at for at in dims if x.shape[at] == length), None if dim is None else dims[0])
        if at is None or length < axis.size or axis in axes_of(layouts):
            return x
        placement = Placement(at, Owners.even(plain.shape[at], axis.size))
        mine = redistribute.local_as(plain, axis, placement).contiguous()
        return dress(from_local(mine, axis, placement), layouts)

    return map_fields(sharded, data, lambda _: False)


def _is_dense(x: Any) -> bool:
    return type(x) in (torch.Tensor, Sharded) and x.layout == torch.strided and not x.is_nested


def _dims(x: Any, dim: int | None) -> list[int]:
    """Those that may hold the tokens: all but that of the rows. Packed rows lie among their tokens."""
    if dim is not None:
        return [dim % x.ndim]
    layouts = [one for one in peel(x)[1] if one.axis is not None and not one.axis.depth]
    rows = layouts[0].dim if layouts and layouts[0].owners.kind is Kind.ROWS else 0
    return [at for at in range(x.ndim) if at != rows]
