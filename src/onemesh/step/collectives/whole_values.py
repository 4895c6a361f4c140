"""Every rank sees the whole batch, so what a script computes of it is a total already. Keep it from being added up again."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from onemesh._util import nest
from onemesh._util.callsite import user_line
from onemesh._util.seeds import key
from onemesh.errors import InvalidArgumentError, RankError
from onemesh.job.comm.group import Group
from onemesh.step.current.step import Step
from onemesh.tensor.redistribute import settle
from onemesh.tensor.sharded import is_sharded

Tensor = torch.Tensor

_CLOSE = 1e-4  # a GPU's atomic adds may leave two ranks' values apart in their last bits
Figures = list[float]


@contextlib.contextmanager
def as_on_one_rank(step: Step, kind: str, x: Any) -> Iterator[None]:
    """A block in which `run.sum` and its kin do what they do on one rank, once `x` is seen to be alike on all."""
    step.company.forbid_in_turn(f"run.{kind}")
    group, tensors, others = step.mesh.rows, [], []
    for path, leaf in nest.leaves(x) if group.size > 1 else ():
        if isinstance(leaf, Tensor) and leaf.device.type != "cpu" and not is_sharded(leaf := settle(leaf)):
            tensors.append((path, _figures(leaf)))
            others.append((path, tuple(leaf.shape), []))
        else:
            others.append((path, *_outline(leaf)))
    if group.size > 1:
        first, *rest = group.distinct(others, kind)
        for theirs in rest:
            paths = [
                a[0] for a, b in zip(first, theirs, strict=False) if a[:2] != b[:2] or not _close(a[2], b[2])
            ]
            if paths or len(first) != len(theirs):
                raise _differs(kind, next(iter(paths), ""), None)
    if tensors:
        everyone = group.stack(torch.stack([figures for _, figures in tensors]), kind).transpose(0, 1)
        step.deferred.check(
            everyone, functools.partial(_require_close, kind, [p for p, _ in tensors], user_line())
        )
    with step.company.by_itself():
        yield


def _differs(kind: str, path: str, where: str | None) -> RankError:
    return RankError(
        f"while a batch is current, run.{kind} takes values of the whole batch, but x{path} differs among the ranks",
        hint="to combine values that are each rank's own, such as times, call it under `with run.using(None):`",
        where=where,
    )


def _require_close(kind: str, paths: list[str], where: str | None, everyone: list[list[Figures]]) -> None:
    for path, (first, *rest) in zip(paths, everyone, strict=True):
        if not all(_close(first, theirs) for theirs in rest):
            raise _differs(kind, path, where)


def _figures(x: Tensor) -> Tensor:
    """How large its elements are, and two sums that their values and their order show in."""
    x = x.detach().to_dense()
    flat = (torch.view_as_real(x) if x.is_complex() else x).flatten().double().nan_to_num(0.5, 3, -3)
    ramp = torch.linspace(1, 2, len(flat), dtype=flat.dtype, device=flat.device)
    return torch.stack(
        [flat.abs().sum() * _CLOSE * x.is_floating_point(), flat.sum(), flat @ ramp, flat.abs().sum()]
    )


def _outline(leaf: Any) -> tuple[object, Figures]:
    """What must be equal, and what must be close."""
    if isinstance(leaf, Tensor) and is_sharded(leaf := settle(leaf)):
        return "sharded", []
    if isinstance(leaf, np.ndarray | np.number | np.bool_) and leaf.dtype.kind in "biuf":
        leaf = torch.tensor(
            np.asarray(leaf, np.float64 if leaf.dtype.kind == "f" else np.int64), device="cpu"
        )
    if isinstance(leaf, Tensor):
        return tuple(leaf.shape), _figures(leaf).tolist()
    if isinstance(leaf, int | float):
        value = leaf if math.isfinite(leaf) else 0.5
        return (), [abs(value) * 1e-6 * isinstance(leaf, float), value, value, abs(value)]
    return (key(leaf), [0, 0, 0, len(leaf)]) if isinstance(leaf, str | bytes) else (type(leaf).__name__, [])


def _close(ours: Figures, theirs: Figures) -> bool:
    return all(
        abs(a - b) <= 2 * ours[0] + 1e-12 * ours[-1] for a, b in zip(ours[1:], theirs[1:], strict=False)
    )


def refuse_totals(group: Group, call: str, x: Any, cure: str) -> None:
    """Raise if a leaf of `x` is alike on all ranks and not zero, as a total over all rows is."""
    mine = {path: _outline(leaf) for path, leaf in nest.leaves(x)}
    first, *rest = group.distinct(mine, call)
    lists = [path for path in first if path.endswith("]") and path.rpartition("[")[2][:-1].isdigit()]
    alike = {
        path: all(path in one and one[path][0] == form and _close(figures, one[path][1]) for one in rest)
        for path, (form, figures) in first.items()
    }
    for path, (_, figures) in first.items():
        # The entries of a list are one value: two ranks' predictions may well agree in some.
        siblings = (
            [one for one in lists if one.rpartition("[")[0] == path.rpartition("[")[0]]
            if path in lists and "gather" in call
            else [path]
        )
        if figures and figures[-1] and alike[path] and all(map(alike.get, siblings)):
            raise InvalidArgumentError(
                f"{call} would count x{path} {group.size} times: it is the same on all ranks, since each now sees "
                "the whole batch, and so has the total already",
                hint=f"drop the call, and use the value as it is. {cure}",
            )
