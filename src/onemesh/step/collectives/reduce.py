"""`run.sum` and `run.mean` of the ranks' own values.

Headers, weights and plain numbers are reduced in one `Group.fold` on the host, whose message does not grow
with the ranks. Each tensor then takes one all-reduce.
"""

import functools
import numbers
from typing import Any, NamedTuple

import numpy as np
import torch

from onemesh._util import pytree
from onemesh._util.wording import by_rank
from onemesh.errors import InvalidArgumentError, ShapeMismatchError
from onemesh.job.comm.group import each_once
from onemesh.step.collectives import own_values
from onemesh.step.collectives.mean_weights import Weight, Weights
from onemesh.step.collectives.own_values import Header, TensorMeta
from onemesh.step.current.step import Step

_NUMERIC = (numbers.Number, np.ndarray, np.bool_)
_WALKED = "lists that hold tensors are walked, not joined: stack a tensor per row, or use `.tolist()`"


class _PlainMeta(NamedTuple):
    """What stands in a header for a leaf that is no tensor. Only numbers and arrays have a `shape`."""

    type: str
    shape: tuple[int, ...] | None
    is_float: bool


class _Partial(NamedTuple):
    """The reduction over some ranks.

    Attributes:
        headers: Their headers, each once.
        weight: Their total weight; None if one is on a GPU.
        rows: Their rows, or 1 for a rank without a batch.
        has_zero_weight: Whether one that holds no filler has the weight 0.
        numbers: By path, the sum or mean of their numbers and arrays, or the error that prevented it.
    """

    headers: list[Header]
    weight: float | None
    rows: int
    has_zero_weight: bool
    numbers: dict[str, Any]


def total(step: Step, x: Any) -> Any:
    """The elementwise sum of `x` over the ranks that hold rows."""
    leaves = dict(pytree.leaves(x))
    return _finish(step, "sum", x, leaves, _reduce_on_host(step, "sum", leaves, 1), min(_rows(step), 1))


def mean(step: Step, x: Any, weight: Any, weights: Weights) -> Any:
    """The elementwise mean of `x` over the ranks. Each weighs its `weight`, or else its rows."""
    leaves, rows = dict(pytree.leaves(x)), _rows(step)
    mine = weights.read(weight) if weight is not None else float(rows)
    if not rows:
        mine = 0.0
    elif any(isinstance(leaf, _NUMERIC) for leaf in leaves.values()):  # those are weighed on the host
        mine = float(mine)
    reduced = _reduce_on_host(step, "mean", leaves, None if isinstance(mine, torch.Tensor) else mine)
    was_zero: bool | torch.Tensor = reduced.has_zero_weight
    if reduced.weight is None:
        if not isinstance(mine, torch.Tensor):
            mine = torch.full((), mine, dtype=torch.float64, device=step.device.device)
        whole, zeros = step.mesh.rows.sum(torch.stack([mine, (mine == 0).double() * rows]), "mean")
        factor: Weight = mine / whole
        was_zero = zeros > 0
    else:  # the mean of no items is whatever the ranks made of it, as on one device
        factor = mine / reduced.weight if reduced.weight else rows / reduced.rows
    if torch.is_grad_enabled() and was_zero is not False:
        weights.note_zero(was_zero)
    return _finish(step, "mean", x, leaves, reduced, factor)


def _rows(step: Step) -> int:
    return step.batch.rows if step.batch else 1


def _reduce_on_host(step: Step, kind: str, leaves: dict[str, Any], weight: float | None) -> _Partial:
    """Reduce all but the tensors, and raise unless the ranks' leaves can be combined."""
    group, rows = step.mesh.rows, _rows(step)
    metas, batch = own_values.header(step, kind, leaves)
    header = Header({path: _meta(leaf) for path, leaf in metas.items()}, batch)
    plain = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, _NUMERIC)}
    mine = _Partial([header], weight, rows, weight == 0 and rows > 0, plain)
    reduced = group.fold(mine, functools.partial(_merge, kind), kind)
    headers = reduced.headers
    shapes = [{path: leaf and leaf.shape for path, leaf in one.leaves.items()} for one in headers]
    if any(one != shapes[0] for one in shapes):  # an error must say which rank has which
        headers = group.exchange(header, kind)
    own_values.require_same_batch(step, kind, headers)
    own_values.require_same_structure(kind, headers, _WALKED)
    for path in headers[0].leaves:
        _require_numbers(kind, path, [one.leaves[path] for one in headers])
    return reduced


def _meta(leaf: Any) -> TensorMeta | _PlainMeta | None:
    if leaf is None or isinstance(leaf, TensorMeta):
        return leaf
    shape = getattr(leaf, "shape", ()) if isinstance(leaf, _NUMERIC) else None
    return _PlainMeta(type(leaf).__name__, shape, isinstance(leaf, float))


def _merge(kind: str, partials: list[_Partial]) -> _Partial:
    weights = [one.weight for one in partials if one.weight is not None]
    on_host, rows = len(weights) == len(partials), [one.rows for one in partials]
    factors: list[float] = [min(count, 1) for count in rows]
    if kind == "mean":
        shares = weights if on_host and any(weights) else rows
        factors = [share and share / sum(shares) for share in shares]
    merged = {}
    for path in partials[0].numbers:
        try:  # a value whose factor is 0 may be NaN
            merged[path] = sum(
                one.numbers[path] * factor for one, factor in zip(partials, factors, strict=True) if factor
            )
        except (ArithmeticError, KeyError, TypeError, ValueError) as error:
            merged[path] = error
    headers, has_zero = (
        each_once([one.headers for one in partials]),
        any(one.has_zero_weight for one in partials),
    )
    return _Partial(headers, sum(weights) if on_host else None, sum(rows), has_zero, merged)


def _require_numbers(kind: str, path: str, metas: list[Any]) -> None:
    if all(meta is None for meta in metas):
        return
    for meta in metas:
        if meta is None or meta.shape is None:
            raise InvalidArgumentError(
                f"run.{kind} takes tensors, arrays and numbers, but x{path} is a "
                f"{meta.type if meta else 'NoneType'}",
                hint="leave it out, or collect it with `run.gather`",
            )
    shapes = [list(meta.shape) for meta in metas]
    if any(shape != shapes[0] for shape in shapes):
        raise ShapeMismatchError(
            f"run.{kind} is elementwise, but the shape of x{path} is {by_rank(shapes)}",
            hint=f"reduce this rank's rows first, as in `run.{kind}(x.{kind}())`; `run.gather` joins rows",
        )


def _finish(step: Step, kind: str, x: Any, leaves: dict[str, Any], reduced: _Partial, factor: Weight) -> Any:
    """`x` with each leaf replaced by the sum over the ranks of `factor * leaf`."""
    results: dict[str, Any] = {}
    for path in reduced.headers[0].leaves:  # one order, though the ranks' dicts may have several
        metas = [one.leaves[path] for one in reduced.headers]
        if any(isinstance(meta, TensorMeta) for meta in metas):
            results[path] = _reduce_tensor(step, kind, leaves[path], metas, factor)
        elif isinstance(number := reduced.numbers.get(path), Exception):
            raise number
        else:
            results[path] = number
    return pytree.with_leaves(x, [results[path] for path in leaves])


def _reduce_tensor(step: Step, kind: str, leaf: Any, metas: list[Any], factor: Weight) -> torch.Tensor:
    """`leaf` is a tensor on some rank. On this one it may be a number."""
    tensors = [meta for meta in metas if isinstance(meta, TensorMeta)]
    dtype = own_values.common_dtype(tensors)
    if not (dtype.is_floating_point or dtype.is_complex):
        counts = kind == "sum" and not any(isinstance(meta, _PlainMeta) and meta.is_float for meta in metas)
        dtype = torch.int64 if counts else torch.get_default_dtype()
    wide = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
    device = leaf.device if isinstance(leaf, torch.Tensor) else step.device.device
    value = torch.as_tensor(leaf, dtype=wide, device=step.device.device)
    if isinstance(factor, torch.Tensor):  # a value whose factor is 0 may be NaN
        value = torch.where(factor != 0, value * factor, 0).to(wide)
    elif factor == 0:
        value = value.masked_fill(torch.ones((), dtype=torch.bool, device=value.device), 0)
    elif factor != 1:
        value = value * factor
    return own_values.all_reduce(step, value, any(meta.requires_grad for meta in tensors)).to(device, dtype)
