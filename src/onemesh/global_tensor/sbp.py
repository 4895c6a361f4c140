"""How a global tensor's value lies along one dim of its placement: split, broadcast or partial sum."""

import functools
from typing import Any

from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from onemesh.errors import PlacementError

__all__ = ["Sbp", "broadcast", "partial_sum", "split"]


class Sbp:
    """One of `split(d)`, `broadcast` and `partial_sum`. Equal ones are the same object.

    Attributes:
        dim: The tensor's dim that is split, or None.
    """

    __slots__ = ("_name", "dim")

    def __init__(self, name: str, dim: int | None = None) -> None:
        self._name, self.dim = name, dim

    def __repr__(self) -> str:
        return self._name

    def __call__(self) -> "Sbp":
        return self  # OneFlow also writes `sbp.broadcast()`

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self._name if self.dim is None else (split, (self.dim,))


broadcast = Sbp("broadcast")
"""Every rank holds the whole value."""

partial_sum = Sbp("partial_sum")
"""Every rank holds a tensor of the whole shape, and the value is their sum."""


def split(dim: int) -> Sbp:
    """Every rank holds one slice along `dim`, and the value is their concatenation."""
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise PlacementError(f"split needs the number of a dim, but got {dim!r}", hint="write `split(0)`")
    return _split(dim)


@functools.cache
def _split(dim: int) -> Sbp:
    return Sbp(f"split({dim})", dim)


def to_dtensor(sbp: Sbp) -> Placement:
    """DTensor's word for `sbp`."""
    if sbp.dim is not None:
        return Shard(sbp.dim)
    return Replicate() if sbp is broadcast else Partial()


def from_dtensor(placement: object) -> Sbp | None:
    """Our word for a DTensor placement; None for the kinds that we lack, such as a partial maximum."""
    if type(placement) is Shard:
        return split(placement.dim)
    if type(placement) is Replicate:
        return broadcast
    return partial_sum if type(placement) is Partial and placement.reduce_op == "sum" else None


def parse(given: object, placement_dims: int, ndim: int | None, what: str = "a tensor") -> tuple[Sbp, ...]:
    """A user's `sbp` argument as one entry per dim of the placement. With `ndim`, no dim is left negative."""
    entries = []
    for entry in given if isinstance(given, list | tuple) else (given,):
        sbp = entry if isinstance(entry, Sbp) else from_dtensor(entry)
        if sbp is None:
            raise PlacementError(
                f"sbp must be split(d), broadcast or partial_sum, but got {entry!r}",
                hint="write `om.sbp.split(0)`, `om.sbp.broadcast` or `om.sbp.partial_sum`",
            )
        if sbp.dim is not None and ndim is not None:
            if not -ndim <= sbp.dim < ndim:
                raise PlacementError(
                    f"{sbp} is out of range for {what} with {ndim} dim(s)",
                    hint=f"split a dim from 0 to {ndim - 1}" if ndim else "use broadcast for a scalar",
                )
            sbp = _split(sbp.dim % ndim)
        entries.append(sbp)
    if len(entries) != placement_dims:
        example = ", ".join(["split(0)"] + ["broadcast"] * (placement_dims - 1))
        raise PlacementError(
            f"a {placement_dims}-D placement needs {placement_dims} sbp, but got {len(entries)}: {entries}",
            hint=f"give one for each dim of the placement, as in `sbp=[{example}]`",
        )
    return tuple(entries)


def show(sbp: tuple[Sbp, ...]) -> str:
    """`split(0)`, or `(split(0), broadcast)`."""
    return repr(sbp[0] if len(sbp) == 1 else sbp)


def summed(sbp: tuple[Sbp, ...]) -> tuple[Sbp, ...]:
    """`sbp` once its partial sums are added up. It is also the layout of such a tensor's gradient."""
    return tuple(broadcast if entry is partial_sum else entry for entry in sbp)
