"""Before a reduction, the ranks tell each other what they bring to it."""

from dataclasses import dataclass
from typing import Any

import torch

from onemesh._util.shards import is_shard
from onemesh._util.wording import by_rank
from onemesh.errors import InvalidArgumentError, ShapeMismatchError
from onemesh.step.collectives.skipped import different_batches
from onemesh.step.current.step import Step


@dataclass(frozen=True)
class Outline:
    """A tensor without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    def __str__(self) -> str:
        return f"a tensor {list(self.shape)}"


@dataclass(frozen=True)
class Header:
    """One rank's leaves by path, with outlines in place of tensors. `rows` is None with no current batch."""

    leaves: dict[str, Any]
    rows: int | None
    batch: int | None

    @property
    def is_filler(self) -> bool:
        return self.rows == 0


def exchange(step: Step, kind: str, leaves: list[tuple[str, Any]]) -> list[Header]:
    """All ranks' headers, once it is clear that they have one structure and belong to one batch."""
    mine = describe(step, kind, leaves)
    only_outlines = all(leaf is None or isinstance(leaf, Outline) for leaf in mine.leaves.values())
    headers = step.mesh.rows.exchange(mine, kind, frozen=only_outlines)
    require_alike(step, kind, mine, headers)
    return headers


def describe(step: Step, kind: str, leaves: list[tuple[str, Any]]) -> Header:
    """This rank's header."""
    if not step.alone:  # ranks with their own rows have different numbers of microbatches
        step.forbid_in_part(f"run.{kind}")
    for path, leaf in leaves:
        if isinstance(leaf, torch.Tensor) and is_shard(leaf):
            raise InvalidArgumentError(
                f"run.{kind} takes a rank's own values, but x{path} is a global tensor of all ranks",
                hint="use it as it is; `x.full_tensor()` gives all of it on every rank",
            )
    batch, recording = step.batch, torch.is_grad_enabled()
    outlines = {
        path: Outline(tuple(leaf.shape), leaf.dtype, recording and leaf.requires_grad)
        if isinstance(leaf, torch.Tensor)
        else leaf
        for path, leaf in leaves
    }
    return Header(outlines, batch.rows if batch else None, batch.name if batch else None)


def require_alike(step: Step, kind: str, mine: Header, headers: list[Header]) -> None:
    """Raise unless the ranks' headers have one structure and belong to one batch."""
    if any(header.batch != mine.batch for header in headers):
        raise different_batches(step, step.mesh.rows, f"call run.{kind}", mine.batch or 0)
    if any(header.leaves.keys() != mine.leaves.keys() for header in headers):
        found = [", ".join(f"x{path}" for path in list(header.leaves)[:8]) or "nothing" for header in headers]
        raise ShapeMismatchError(
            f"run.{kind} needs the same structure on all ranks, but got {by_rank(found)}",
            hint="lists that hold tensors are walked, not joined: stack a tensor per row, or use `.tolist()`",
        )


def common_dtype(outlines: list[Outline]) -> torch.dtype:
    """The dtype that holds every rank's values."""
    dtype = outlines[0].dtype
    for outline in outlines[1:]:
        dtype = torch.promote_types(dtype, outline.dtype)
    return dtype
