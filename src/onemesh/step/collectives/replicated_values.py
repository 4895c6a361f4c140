"""Find out whether a plain value is replicated, which means equal on all ranks.

What a script computes of a whole batch is replicated, and is a total already. So while a batch is current
a value must be replicated, and after its loop one that is must not be added up again.
"""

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
from onemesh.tensor.redistribute import resolve
from onemesh.tensor.sharded import is_sharded

Tensor = torch.Tensor

_USING_NONE = "call it under `with run.using(None):`"
_ROUNDING = 1e-5  # a GPU's atomic adds may leave two ranks' values apart in their last bits


class _Summary(NamedTuple):
    """What the ranks compare of a value.

    Attributes:
        form: What must be equal, such as a shape, or a hash of strings.
        size: The sum of its magnitudes.
        tolerance: How far apart the two sums below may be.
        total: The sum of its elements.
        ordered: A weighted sum of them, in which their order shows.
    """

    form: object
    size: float = 0
    tolerance: float = 0
    total: float = 0
    ordered: float = 0

    def is_close(self, other: "_Summary") -> bool:
        gaps = abs(self.total - other.total), abs(self.ordered - other.ordered)
        return self.form == other.form and all(gap <= self.tolerance for gap in gaps)


def _sums(x: Tensor) -> Tensor:
    """The four numbers of a tensor's `_Summary`, on its device."""
    x = x.detach().to_dense()
    x = torch.view_as_real(x) if x.is_complex() else x
    flat = x.flatten().double().nan_to_num(0.5, 3, -3)
    ramp = torch.linspace(1, 2, len(flat), dtype=flat.dtype, device=flat.device)
    size = flat.abs().sum()
    rounds = x.is_floating_point() and x.device.type != "cpu"
    rounding = max(_ROUNDING, torch.finfo(x.dtype).eps) if rounds else 1e-13
    return torch.stack([size, size * rounding, flat.sum(), flat @ ramp])


def _summary(x: Any, on_gpu: bool) -> _Summary:
    """Of a leaf or a list without tensors. Plain floats get a tolerance only if a GPU may have made them."""
    if isinstance(x, Tensor):
        x = resolve(x)
        return _Summary("sharded") if is_sharded(x) else _Summary(tuple(x.shape), *_sums(x).tolist())
    if isinstance(x, list) and not _is_column(x):
        return _joined([_summary(leaf, on_gpu) for _, leaf in pytree.leaves(list(x), _is_column)])
    entries = x if _is_column(x) else [x]
    if all(isinstance(entry, str | bytes) for entry in entries):
        return _Summary(key(*entries), sum(map(len, entries)))
    values = np.asarray(x) if isinstance(entries[0], int | float | np.ndarray | np.generic) else None
    if values is None or values.dtype.kind not in "biuf":
        return _Summary(type(x).__name__)
    found = _summary(torch.tensor(values.astype(np.float64), device="cpu"), on_gpu)
    return found._replace(tolerance=found.size * _ROUNDING) if on_gpu and values.dtype.kind == "f" else found


def _joined(parts: list[_Summary]) -> _Summary:
    weighted = [(1 + at / len(parts), one) for at, one in enumerate(parts)]
    return _Summary(
        key(*(repr(one.form) for one in parts)),
        sum(one.size for one in parts),
        2 * sum(one.tolerance for one in parts),
        sum(weight * one.total for weight, one in weighted),
        sum(weight * one.ordered for weight, one in weighted),
    )


def _is_column(node: Any) -> bool:
    """Whether a sequence holds only numbers or only strings."""
    kinds = int | float | np.number | np.bool_, str | bytes
    return type(node) in (list, tuple) and any(all(isinstance(one, kind) for one in node) for kind in kinds)


def _is_replicated(path: str, ranks: Sequence[dict[str, _Summary]]) -> bool:
    return all(path in one for one in ranks) and all(ranks[0][path].is_close(one[path]) for one in ranks[1:])


def require_replicated(step: Step, call: str, x: Any) -> None:
    """Raise if `x` differs among the ranks. A GPU's tensors are checked later, so the host does not wait."""
    step.active.forbid_in_turn(call)
    group, device = step.mesh.rows, step.device.device
    if group.size == 1:
        return

    def compare(ranks: Sequence[dict[str, _Summary]], where: str | None = None) -> None:
        for path in (path for one in ranks for path in one if not _is_replicated(path, ranks)):
            raise RankError(
                f"while a batch is current, {call} takes values of the whole batch, but x{path} differs "
                "among the ranks",
                hint=f"to combine values that are each rank's own, such as times, {_USING_NONE}",
                where=where,
            )

    mine, on_gpu = dict[str, _Summary](), dict[str, Tensor]()
    for path, leaf in pytree.leaves(x, _is_column):
        leaf = resolve(leaf)
        if isinstance(leaf, Tensor) and leaf.device.type != "cpu" and not is_sharded(leaf):
            mine[path], on_gpu[path] = _Summary(tuple(leaf.shape)), _sums(leaf).to(device)
        else:
            mine[path] = _summary(leaf, device.type != "cpu")
    kind, name = call.removeprefix("run."), step.batch.name if step.batch else 0
    names, ranks = zip(*group.distinct((name, mine), kind), strict=True)
    if len(set(names)) > 1:
        raise different_batches(step, group, f"call run.{kind}", name)
    compare(ranks)
    if on_gpu:
        paths, where = sorted(on_gpu), user_line()

        def verify(sums: list[list[list[float]]]) -> None:  # [ranks, paths, 4]
            ranks = [{path: _Summary(None, *one[at]) for at, path in enumerate(paths)} for one in sums]
            compare(ranks, where)

        step.deferred.check(group.stack(torch.stack([on_gpu[path] for path in paths]), kind), verify)


def refuse_replicated(step: Step, group: Group, call: str, x: Any, other_cure: str = "") -> None:
    """Raise if a leaf of `x` is replicated and not zero, as a total over all rows is."""
    step.active.forbid_in_turn(call)

    def is_joined(node: Any) -> bool:
        """Such a list is one value: two ranks' own predictions may well agree in some entries."""
        return "gather" in call and isinstance(node, list) and not pytree.tensors(node)

    on_gpu = step.device.device.type != "cpu"
    mine = {path: _summary(leaf, on_gpu) for path, leaf in pytree.leaves(x, is_joined)}
    ranks = group.distinct(mine, call.removeprefix("run."))
    for path in (path for path, one in ranks[0].items() if one.size and _is_replicated(path, ranks)):
        raise InvalidArgumentError(
            f"{call} would count x{path} {group.size} times: it is the same on all ranks, since each now "
            "sees the whole batch, and so has the total already",
            hint="drop the call, and use the value as it is. If the values are each rank's own, "
            f"{_USING_NONE}{other_cure}",
        )
