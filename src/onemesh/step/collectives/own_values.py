"""Collectives of values that are each rank's own, and the header that the ranks compare before one.

With the header, a mismatch is one error on all ranks, and not a hang in the back end.

The collectives are differentiable. The loss of a job is the sum of the ranks' weighted losses. A value that
all ranks receive feeds each of those, so its gradient is the sum of the gradients that the ranks find for it.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from onemesh._util.shards import is_shard
from onemesh._util.wording import by_rank
from onemesh.errors import InvalidArgumentError, ShapeMismatchError
from onemesh.step.collectives.skipped import different_batches
from onemesh.step.current.step import Step
from onemesh.tensor.collectives import AllGather, AllReduce
from onemesh.tensor.owners import Owners, Placement


@dataclass(frozen=True)
class TensorMeta:
    """A tensor without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


class Header(NamedTuple):
    """One rank's leaves by path, with a `TensorMeta` for each tensor, and the name of its current batch."""

    leaves: dict[str, Any]
    batch: int | None


def header(step: Step, kind: str, leaves: dict[str, Any]) -> Header:
    """This rank's header for a call of `run.sum`, `run.mean` or `run.gather`, as `kind` says."""
    if not step.alone:  # ranks with their own rows have different numbers of microbatches
        step.forbid_in_part(f"run.{kind}")
    metas = {}
    for path, x in leaves.items():
        if isinstance(x, torch.Tensor):
            if is_shard(x):
                raise InvalidArgumentError(
                    f"run.{kind} takes a rank's own values, but x{path} is a global tensor of all ranks",
                    hint="use it as it is; `x.full_tensor()` gives all of it on every rank",
                )
            metas[path] = TensorMeta(tuple(x.shape), x.dtype, x.requires_grad and torch.is_grad_enabled())
    return Header(leaves | metas, step.batch.name if step.batch else None)


def require_same_batch(step: Step, kind: str, headers: list[Header]) -> None:
    if len({one.batch for one in headers}) > 1:
        name = step.batch.name if step.batch else 0
        raise different_batches(step, step.mesh.rows, f"call run.{kind}", name)


def require_same_structure(kind: str, headers: list[Header], hint: str) -> None:
    if any(one.leaves.keys() != headers[0].leaves.keys() for one in headers):
        found = [", ".join(f"x{path}" for path in list(one.leaves)[:8]) or "nothing" for one in headers]
        raise ShapeMismatchError(
            f"run.{kind} needs the same structure on all ranks, but got {by_rank(found)}", hint=hint
        )


def common_dtype(metas: list[TensorMeta]) -> torch.dtype:
    """The dtype that holds every rank's values."""
    return functools.reduce(torch.promote_types, (meta.dtype for meta in metas))


def all_reduce(step: Step, x: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """The sum of the ranks' tensors. `requires_grad` says whether that of some rank does."""
    if step.mesh.rows.size == 1:
        return x.clone()
    return AllReduce(step.own_axis, checked=False)(_in_graph(x, requires_grad))


def all_gather(step: Step, x: torch.Tensor, counts: list[int], requires_grad: bool) -> torch.Tensor:
    """The first `counts[r]` rows of each rank r's tensor, end to end."""
    mine = x[: counts[step.mesh.rows.rank]]
    if step.mesh.rows.size == 1:
        return mine.clone()
    placement = Placement(0, Owners.of(counts))
    return AllGather(step.own_axis, placement, checked=False)(_in_graph(mine, requires_grad))


def _in_graph(x: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """If one rank makes a collective in backward, all must, so all record it."""
    return x + x.new_zeros((), requires_grad=True) if requires_grad and not x.requires_grad else x
