"""What a script computes of a whole batch is a total already. Keep it from being added again."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from onemesh._util import pytree
from onemesh._util.callsite import user_line
from onemesh._util.seeds import key
from onemesh.errors import InvalidArgumentError, RankError
from onemesh.job.comm.group import Group
from onemesh.step.collectives.skipped import different_batches
from onemesh.step.current.step import Step
from onemesh.tensor.redistribute import settle
from onemesh.tensor.sharded import is_sharded

Tensor = torch.Tensor

OWN = "call it under `with run.using(None):`"
_ROUNDING = 1e-5  # a GPU's atomic adds may leave two ranks' values apart in their last bits


class Summary(NamedTuple):
    """What ranks compare of a value.

    Attributes:
        form: What must be equal.
        size: The sum of its magnitudes.
        slack: How far apart the `sums` may be.
        sums: Two in which its elements and their order show.
    """

    form: object
    size: float = 0
    slack: float = 0
    sums: tuple[float, ...] = ()

    def is_like(self, other: "Summary") -> bool:
        pairs = zip(self.sums, other.sums, strict=False)
        return self.form == other.form and all(abs(a - b) <= self.slack for a, b in pairs)


def _figures(x: Tensor) -> Tensor:
    """The numbers of a tensor's `Summary`."""
    x = x.detach().to_dense()
    x = torch.view_as_real(x) if x.is_complex() else x
    flat = x.flatten().double().nan_to_num(0.5, 3, -3)
    ramp = torch.linspace(1, 2, len(flat), dtype=flat.dtype, device=flat.device)
    size = flat.abs().sum()
    rounding = max(_ROUNDING, torch.finfo(x.dtype).eps) if x.is_floating_point() else 0
    return torch.stack(
        [size, size * max(rounding * (x.device.type != "cpu"), 1e-13), flat.sum(), flat @ ramp]
    )


def _of_figures(form: object, figures: list[float]) -> Summary:
    return Summary(form, figures[0], figures[1], tuple(figures[2:]))


def summary(leaf: Any, on_gpu: bool) -> Summary:
    """Of a leaf or a list of plain entries. Only numbers that a GPU may have made get some slack."""
    if isinstance(leaf, Tensor):
        leaf = settle(leaf)
        return (
            Summary("sharded")
            if is_sharded(leaf)
            else _of_figures(tuple(leaf.shape), _figures(leaf).tolist())
        )
    entries = leaf if _is_column(leaf) else [leaf]
    if all(isinstance(entry, str | bytes) for entry in entries):
        return Summary(key(*entries), sum(map(len, entries)))
    values = np.asarray(leaf) if isinstance(entries[0], int | float | np.ndarray | np.generic) else None
    if values is None or values.dtype.kind not in "biuf":
        return Summary(type(leaf).__name__)
    found = summary(torch.tensor(values.astype(np.float64), device="cpu"), on_gpu)
    slack = found.size * _ROUNDING if on_gpu and values.dtype.kind == "f" else found.slack
    return found._replace(slack=slack)


def _is_column(node: Any) -> bool:
    """Whether a sequence holds only numbers or only strings."""
    kinds = int | float | np.number | np.bool_, str | bytes
    return type(node) in (list, tuple) and any(all(isinstance(one, kind) for one in node) for kind in kinds)


def require_alike(step: Step, call: str, x: Any) -> None:
    """While a batch is current: raise if `x` differs among the ranks. The host waits for no GPU."""
    step.active.forbid_in_turn(call)
    group, device = step.mesh.rows, step.device.device
    if group.size == 1:
        return
    mine, figures = dict[str, Summary](), dict[str, Tensor]()
    for path, leaf in pytree.leaves(x, _is_column):
        leaf = settle(leaf)
        if isinstance(leaf, Tensor) and leaf.device.type != "cpu" and not is_sharded(leaf):
            mine[path], figures[path] = Summary(tuple(leaf.shape)), _figures(leaf).to(device)
        else:
            mine[path] = summary(leaf, device.type != "cpu")
    kind, name = call.removeprefix("run."), step.batch.name if step.batch else 0
    names, ranks = zip(*group.distinct((name, mine), kind), strict=True)
    if len(set(names)) > 1:
        raise different_batches(step, group, f"call run.{kind}", name)
    _compare(call, None, ranks)
    if figures:
        paths, where = sorted(figures), user_line()

        def verify(ranks: list[list[list[float]]]) -> None:
            summaries = [map(functools.partial(_of_figures, None), rank) for rank in ranks]
            _compare(call, where, [dict(zip(paths, each, strict=True)) for each in summaries])

        step.deferred.check(group.stack(torch.stack([figures[path] for path in paths]), kind), verify)


def _alike(path: str, ranks: Sequence[dict[str, Summary]]) -> bool:
    return all(path in one for one in ranks) and all(ranks[0][path].is_like(one[path]) for one in ranks[1:])


def _compare(call: str, where: str | None, ranks: Sequence[dict[str, Summary]]) -> None:
    for path in (path for one in ranks for path in one if not _alike(path, ranks)):
        raise RankError(
            f"while a batch is current, {call} takes values of the whole batch, but x{path} differs among "
            "the ranks",
            hint=f"to combine values that are each rank's own, such as times, {OWN}",
            where=where,
        )


def refuse_totals(step: Step, group: Group, call: str, x: Any, more: str = "") -> None:
    """Raise if a leaf of `x` is alike on all ranks and not zero, as a total over all rows is."""
    step.active.forbid_in_turn(call)
    # A list that is joined is one value: two ranks' own predictions may well agree in some entries.
    joins, on_gpu = "gather" in call, step.device.device.type != "cpu"
    mine = {}
    for path, leaf in pytree.leaves(
        x, lambda node: joins and isinstance(node, list) and not pytree.tensors(node)
    ):
        parts = [summary(one, on_gpu) for _, one in pytree.leaves(leaf, _is_column)]
        mine[path] = parts[0] if len(parts) == 1 else _joined(parts)
    ranks = group.distinct(mine, call.removeprefix("run."))
    for path in (path for path, one in ranks[0].items() if one.size and _alike(path, ranks)):
        raise InvalidArgumentError(
            f"{call} would count x{path} {group.size} times: it is the same on all ranks, since each now "
            "sees the whole batch, and so has the total already",
            hint=f"drop the call, and use the value as it is. If the values are each rank's own, {OWN}{more}",
        )


def _joined(parts: list[Summary]) -> Summary:
    sums = tuple(
        sum(one.sums[at] * (1 + n / len(parts)) for n, one in enumerate(parts) if one.sums) for at in (0, 1)
    )
    form = key(*(repr(one.form) for one in parts))
    return Summary(form, sum(one.size for one in parts), 2 * sum(one.slack for one in parts), sums)
