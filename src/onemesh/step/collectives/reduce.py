"""`run.sum` and `run.mean`. What the ranks tell each other is merged on its way, so it does not grow."""

import functools
import numbers
from typing import Any, NamedTuple

import numpy as np
import torch

from onemesh._util import pytree
from onemesh._util.wording import by_rank
from onemesh.errors import InvalidArgumentError, ShapeMismatchError
from onemesh.job.comm.group import each_once
from onemesh.step.collectives import header, nodes
from onemesh.step.collectives.header import Header, Outline
from onemesh.step.collectives.weights import Weight, Weights
from onemesh.step.current.step import Step

_NUMERIC = (numbers.Number, np.ndarray, np.bool_)


class _Plain(NamedTuple):
    """What stands in a header for a leaf that is no tensor."""

    type: str
    shape: tuple[int, ...]
    is_numeric: bool
    is_float: bool


class _Tally(NamedTuple):
    """What some ranks bring to a reduction, together.

    Attributes:
        forms: Their headers without rows, each once.
        weight: Their total weight; None if one is on a GPU.
        rows: Their rows, or 1 for a rank without a batch.
        weightless: Whether one that holds no filler has the weight 0.
        numbers: By path, the sum or mean of their numbers and arrays, or the error that prevented it.
    """

    forms: list[Header]
    weight: float | None
    rows: int
    weightless: bool
    numbers: dict[str, Any]


def total(step: Step, x: Any) -> Any:
    """The elementwise sum of `x` over the ranks that hold rows."""
    leaves = dict(pytree.leaves(x))
    tally = _meet(step, "sum", leaves, 1)
    return _combine(step, "sum", x, leaves, tally, min(_rows(step), 1))


def mean(step: Step, x: Any, weight: Any, weights: Weights) -> Any:
    """The elementwise mean of `x` over the ranks, by weight."""
    leaves, rows = dict(pytree.leaves(x)), _rows(step)
    mine = weights.read(weight) if weight is not None else float(rows)
    if not rows:
        mine = 0.0
    elif any(isinstance(leaf, _NUMERIC) for leaf in leaves.values()):  # those are weighed on the host
        mine = float(mine)
    tally = _meet(step, "mean", leaves, None if isinstance(mine, torch.Tensor) else mine)
    was_zero: bool | torch.Tensor = tally.weightless
    if tally.weight is None:
        mine = _on_device(step, mine)
        whole, zeros = step.mesh.rows.sum(torch.stack([mine, (mine == 0).double() * rows]), "mean")
        factor: Weight = mine / whole
        was_zero = zeros > 0
    else:  # the mean of no items is whatever the ranks made of it, as on one device
        factor = mine / tally.weight if tally.weight else rows / tally.rows
    if torch.is_grad_enabled() and was_zero is not False:
        weights.note_zero(was_zero)
    return _combine(step, "mean", x, leaves, tally, factor)


def _rows(step: Step) -> int:
    return step.batch.rows if step.batch else 1


def _on_device(step: Step, value: Weight) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    return torch.full((), value, dtype=torch.float64, device=step.device.device)


def _meet(step: Step, kind: str, leaves: dict[str, Any], weight: float | None) -> _Tally:
    """The tally of all ranks, once it is clear that their leaves can be combined."""
    group, rows = step.mesh.rows, _rows(step)
    described = header.describe(step, kind, list(leaves.items()))
    form = Header({path: _form(leaf) for path, leaf in described.leaves.items()}, None, described.batch)
    plain = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, _NUMERIC)}
    mine = _Tally([form], weight, rows, weight == 0 and rows > 0, plain)
    tally = group.fold(mine, functools.partial(_merge, kind), kind)
    forms = tally.forms if _fit(tally.forms) else group.exchange(form, kind)
    header.require_alike(step, kind, form, forms)
    for path in forms[0].leaves:
        _require_numbers(kind, path, [one.leaves[path] for one in forms])
    return tally


def _form(leaf: Any) -> Outline | _Plain | None:
    if leaf is None or isinstance(leaf, Outline):
        return leaf
    is_numeric = isinstance(leaf, _NUMERIC)
    return _Plain(
        type(leaf).__name__, np.shape(leaf) if is_numeric else (), is_numeric, isinstance(leaf, float)
    )


def _fit(forms: list[Header]) -> bool:
    """Whether they have the same paths and shapes. If not, an error must say which rank has which."""
    shapes = [{path: getattr(leaf, "shape", None) for path, leaf in one.leaves.items()} for one in forms]
    return all(each == shapes[0] for each in shapes)


def _merge(kind: str, tallies: list[_Tally]) -> _Tally:
    known = [one.weight for one in tallies if one.weight is not None]
    rows = [one.rows for one in tallies]
    factors: list[float] = [min(count, 1) for count in rows]
    if kind == "mean":
        shares = known if len(known) == len(tallies) and any(known) else rows
        factors = [share and share / sum(shares) for share in shares]
    merged = {}
    for path in tallies[0].numbers:
        try:  # a value whose factor is 0 may be NaN
            merged[path] = sum(
                one.numbers[path] * factor for one, factor in zip(tallies, factors, strict=True) if factor
            )
        except (ArithmeticError, KeyError, TypeError, ValueError) as error:
            merged[path] = error
    return _Tally(
        each_once([one.forms for one in tallies]),
        sum(known) if len(known) == len(tallies) else None,
        sum(rows),
        any(one.weightless for one in tallies),
        merged,
    )


def _require_numbers(kind: str, path: str, parts: list[Outline | _Plain | None]) -> None:
    if all(part is None for part in parts):
        return
    for part in parts:
        if part is None or (isinstance(part, _Plain) and not part.is_numeric):
            raise InvalidArgumentError(
                f"run.{kind} takes tensors, arrays and numbers, but x{path} is a "
                f"{part.type if part else 'NoneType'}",
                hint="leave it out, or collect it with `run.gather`",
            )
    shapes = [list(part.shape) for part in parts if part]
    if any(shape != shapes[0] for shape in shapes):
        raise ShapeMismatchError(
            f"run.{kind} is elementwise, but the shape of x{path} is {by_rank(shapes)}",
            hint=f"reduce this rank's rows first, as in `run.{kind}(x.{kind}())`; `run.gather` joins rows",
        )


def _combine(step: Step, kind: str, x: Any, leaves: dict[str, Any], tally: _Tally, factor: Weight) -> Any:
    """Leaf by leaf, the sum over ranks of factor times value."""
    results = {}
    for path in tally.forms[0].leaves:  # one order, though the ranks' dicts may have several
        parts = [form.leaves[path] for form in tally.forms]
        if any(isinstance(part, Outline) for part in parts):
            results[path] = _tensor(step, kind, leaves[path], parts, factor)
        elif isinstance(number := tally.numbers.get(path), Exception):
            raise number
        else:
            results[path] = number
    return pytree.with_leaves(x, [results[path] for path in leaves])


def _tensor(step: Step, kind: str, leaf: Any, parts: list[Outline | _Plain], factor: Weight) -> Any:
    outlines = [part for part in parts if isinstance(part, Outline)]
    dtype = header.common_dtype(outlines)
    if not (dtype.is_floating_point or dtype.is_complex):
        counts = kind == "sum" and not any(isinstance(part, _Plain) and part.is_float for part in parts)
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
    return nodes.total(step, value, any(outline.requires_grad for outline in outlines)).to(device, dtype)
