"""Classify a value of a microbatch: a sum over its rows, a mean, or something that the cut has changed.

That says how the parts' losses add up to the loss of the uncut batch: sums add, and means are weighed by what
they divided by. Nothing here calls a rank.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch

from onemesh._util.callsite import user_line
from onemesh.tensor import leaves, origins
from onemesh.tensor.counts import Count, Rows
from onemesh.tensor.sharded import unwrap

Tensor = torch.Tensor

# What a mean of nothing divides by, and so weighs. With 0 its gradient would be NaN.
TINY = 2.0**-60

_KEEP = frozenset(
    """to type type_as float double half bfloat16 long int cpu cuda clone detach contiguous view reshape
    squeeze unsqueeze flatten nan_to_num requires_grad""".split()  # noqa: SIM905
)
_LINEAR = frozenset("neg sum mean __getitem__ select unbind expand t transpose permute".split())  # noqa: SIM905
_ADDS = frozenset("add sub rsub subtract stack cat".split())  # noqa: SIM905
_MULTIPLIES = frozenset("mul multiply dot matmul".split())  # noqa: SIM905
DIVIDES = frozenset("div true_divide divide".split())  # noqa: SIM905
_FLOORS = frozenset("clamp clip clamp_min max maximum".split())  # noqa: SIM905


class Divisor(NamedTuple):
    """What a part's loss divided by: `max(count + offset, floor)`. All parts' counts add up.

    Attributes:
        by_row: Whether each row adds as much to the count.
    """

    count: Any
    offset: float = 0
    floor: float | None = None
    by_row: bool = False

    def of(self, count: Any) -> Any:
        value = count + self.offset if self.offset else count
        if self.floor is None:
            return value
        return value.clamp(min=self.floor) if isinstance(value, Tensor) else max(value, self.floor)

    def repeats(self, other: "Divisor") -> bool:
        if isinstance(self.count, Tensor) or isinstance(other.count, Tensor):
            return self.count is other.count
        return self == other


class Constant(NamedTuple):
    """A factor or a term that was taken for a constant, and so must be the same in all parts.

    Attributes:
        doubt: It may be a count of each part all the same: `always`, or if each has made it `anew`.
        own: It scales a single row, and so may differ.
    """

    value: Any
    where: str | None
    doubt: Literal["always", "anew", None] = None
    own: bool = False


@dataclass(frozen=True)
class Reduction:
    """How one replicated value comes of a microbatch's rows.

    Attributes:
        part: The microbatch that it comes from.
        kind: A `row` comes of one row's own tensors, and an `inverse` is 1 over a count. It is `mixed` if the
            cut has changed it, and `unknown` if only the script can say what it weighs.
        divisors: The counts that its terms were divided or multiplied by. All must grow in step.
        guard: Of a sum: itself, and what was added to it or put under it, as for a safe division.
        extra: Of a mean: whether a term without rows was added, such as a penalty on the weights.
        rows: Those that it comes of, if not all.
        terms: How many values of single rows a loop has added or stacked.
        what: Of a mixed or unknown one: what was done, and `where`.
    """

    part: Any
    kind: Literal["sum", "mean", "row", "inverse", "zero", "mixed", "unknown"]
    divisors: tuple[Divisor, ...] = ()
    constants: tuple[Constant, ...] = ()
    guard: Divisor | None = None
    extra: bool = False
    rows: frozenset[int] | None = None
    terms: int = 0
    what: str = ""
    where: str | None = None

    def lost(self, what: str, kind: Literal["mixed", "unknown"] = "mixed") -> "Reduction":
        """The result of doing `what` to this value, after which the parts no longer add up."""
        return Reduction(self.part, kind, what=what, where=user_line())

    def of_all_rows(self) -> "Reduction":
        """Itself, unless it leaves out some rows by their places, which the cut has changed."""
        if self.rows is None or len(self.rows) == len(self.part.rows):
            return self
        if self.terms:
            return self.lost("a loop leaves out some of the rows", "unknown")
        return self.lost("some of the rows are picked by their places")


def derive(
    name: str, values: Sequence[Any], reductions: Sequence[Reduction | None], options: Any
) -> Reduction:
    """The reduction of a function's result, from its arguments and theirs. At least one has a reduction."""
    known = [reduction for reduction in reductions if reduction is not None]
    first, others = (
        known[0],
        [value for value, reduction in zip(values, reductions, strict=True) if reduction is None],
    )
    for kind in "mixed", "unknown":
        if bad := next((reduction for reduction in known if reduction.kind == kind), None):
            return bad
    if any(map(hides_rows, others)):
        return first.lost("a term of it has left onemesh's sight, as in `losses[0] = ...`", "unknown")
    if name in _KEEP:
        return first
    if name in _ADDS:
        return _added(name, values, known, others)
    divides = name in DIVIDES and reductions[0] is not None and not options.get("rounding_mode")
    if len(known) == 1 and (divides or name in _MULTIPLIES) and not first.guard:
        return scaled(first, others[0], divides)
    if _of_one_row(known):
        return first
    if divides and len(known) == 2:
        return _divided(first, known[1], values[1])
    if name in _MULTIPLIES and len(known) == 2:
        return _multiplied(known, values)
    if len(known) == 1 and name == "reciprocal" and (divisor := as_divisor(first, values[0])):
        return Reduction(first.part, "inverse", (divisor,), first.constants)
    if len(known) == 1 and name in _FLOORS and first.kind == "sum":
        limits = [one for one in (*others, options.get("min"), options.get("max")) if one is not None]
        guard = as_divisor(first, values[reductions[0] is None])
        lower = others[0] if others else options.get("min")
        if guard and guard.floor is None and len(limits) == 1 and limits[0] is lower and _is_number(lower):
            return replace(first, guard=guard._replace(floor=float(limits[0])))
    if len(known) == 1 and name in _LINEAR and reductions[0] is not None and not first.guard:
        return _of_loop(name, first, values[0]) if first.terms else first
    return first.lost(f"a sum over the rows goes into `{name.strip('_')}`")


def hides_rows(x: Any) -> bool:
    """Whether a tensor without a reduction has a gradient that leads to sharded rows."""
    trains = isinstance(x, Tensor) and x.requires_grad
    return trains and any(not axis.depth for axis in leaves.walk_graph([x]).axes)


def _is_number(x: Any) -> bool:
    return x.numel() == 1 and not x.requires_grad if isinstance(x, Tensor) else isinstance(x, int | float)


def _of_one_row(known: Sequence[Reduction]) -> bool:
    return all(reduction.kind == "row" and reduction.rows == known[0].rows for reduction in known)


def _of_loop(name: str, stacked: Reduction, x: Tensor) -> Reduction:
    if name in ("sum", "neg"):
        return stacked
    if name == "mean" and stacked.rows and x.shape == (stacked.terms,) == (len(stacked.rows),):
        return _over(stacked, Divisor(stacked.terms))
    return stacked.lost(f"the values of a loop over the rows go into `{name.strip('_')}`", "unknown")


def as_divisor(reduction: Reduction, x: Tensor) -> Divisor | None:
    """The sum `x` as a count that a mean divides by, such as `mask.sum()`; None if it cannot be one."""
    if (
        reduction.kind != "sum"
        or reduction.divisors
        or reduction.of_all_rows() is not reduction
        or not _is_number(x)
    ):
        return None
    return reduction.guard or Divisor(unwrap(x)[0].to(torch.float64, copy=True).reshape(()))


def _with(divisors: Sequence[Divisor], more: Sequence[Divisor]) -> tuple[Divisor, ...]:
    found = list(divisors)
    for divisor in more:
        if not any(map(divisor.repeats, found)):
            found.append(divisor)
    return tuple(found)


def _over(top: Reduction, divisor: Divisor, constants: tuple[Constant, ...] = ()) -> Reduction:
    """`top`, divided by a count. What looked like one before was then a constant."""
    top = top if top.terms else top.of_all_rows()  # a loop may divide each row's term
    if top.kind in ("zero", "mixed"):
        return top
    if top.kind not in ("sum", "row") or top.guard:
        return top.lost("a mean over the rows is divided by a count of the microbatch", "unknown")
    settled = tuple(one._replace(doubt=None) for one in (*top.constants, *constants))
    return replace(top, kind="mean", divisors=_with([divisor], top.divisors), constants=settled)


def _times(mean: Reduction, divisor: Divisor, constants: tuple[Constant, ...] = ()) -> Reduction:
    """`mean`, multiplied by a count."""
    if mean.kind == "zero":
        return mean
    if mean.kind != "mean" or mean.extra or divisor.offset or divisor.floor is not None:
        return mean.lost("a count of the microbatch multiplies it", "unknown")
    divisors = _with(mean.divisors, [divisor])
    return replace(mean, kind="sum", divisors=divisors, constants=(*mean.constants, *constants))


def _divided(top: Reduction, bottom: Reduction, by: Tensor) -> Reduction:
    both = (*top.divisors, *bottom.divisors)
    if top.kind == bottom.kind == "mean" and not (top.extra or bottom.extra) and _is_number(by):
        if all(one.by_row for one in both):  # their counts cancel
            count = unwrap(by)[0].double().reshape(()) * bottom.divisors[0].count
            return _over(replace(top, kind="sum", divisors=()), Divisor(count), bottom.constants)
    elif top.terms and len(top.part.rows) == 1:
        return top.lost("a loop over one row divides two sums, which may be of that row or of all", "unknown")
    elif divisor := as_divisor(bottom, by):
        return _over(top, divisor, bottom.constants)
    return top.lost("two sums over the rows are divided")


def _multiplied(known: Sequence[Reduction], values: Sequence[Any]) -> Reduction:
    for (one, other), x in zip((known, known[::-1]), values[1::-1], strict=True):
        if other.kind == "inverse":
            return _over(one, other.divisors[0], other.constants)
        if one.kind == "mean" and (divisor := as_divisor(other, x)):
            return _times(one, divisor, other.constants)
    return known[0].lost("two sums over the rows are multiplied")


def scaled(reduction: Reduction, by: Any, divides: bool) -> Reduction:
    """`reduction`, divided or multiplied by something that has none."""
    frame = origins.caller()
    origin = reduction.part.origins.of_operand(frame)
    if isinstance(by, Count):
        return (_over if divides else _times)(reduction, Divisor(by.real, by_row=isinstance(by, Rows)))
    if origin.power is None or (origin.power and isinstance(by, Tensor)):
        return reduction.lost("it is scaled by a number that comes of the microbatch's rows")
    if origin.power:
        divisor, constants = _counted_by(origin, by)
        return (_over if divides == (origin.power > 0) else _times)(reduction, divisor, constants)
    if isinstance(by, Tensor):
        if origin.fixed or not _is_number(by):
            return reduction
        constant = Constant(
            by, user_line(), "anew" if reduction.kind == "sum" else None, reduction.kind == "row"
        )
    elif not (by or divides):
        return Reduction(reduction.part, "zero")
    else:
        doubt = (
            None
            if origin.fixed
            else doubt_of(by, reduction.kind, reduction.part.counts, origins.in_graph(frame))
        )
        constant = Constant(by, user_line(), doubt, reduction.kind == "row")
    return replace(reduction, constants=(*reduction.constants, constant))


def _counted_by(origin: origins.Origin, number: float) -> tuple[Divisor, tuple[Constant, ...]]:
    """The count in a number, and the constant that it was multiplied by."""
    number, count = number if origin.power == 1 else 1 / number, origin.count
    if origin.form == "plus":
        return Divisor(count, number - float(count)), ()
    if origin.form == "larger":
        return Divisor(count, floor=number if number != count else None), ()
    return Divisor(number), (Constant(number / count, user_line()),) if count else ()


def doubt_of(number: Any, kind: str, counts: set[int], in_graph: bool) -> Literal["always", "anew", None]:
    """Whether a number of unknown origin, which scales a value of that `kind`, may be one of `counts`."""
    shared = in_graph or (type(number) is int and abs(number) <= 256)  # Python has one object for each
    if kind == "sum" and not (shared or isinstance(number, int)):
        return "anew"
    forms = (number,) if kind == "mean" or not number else (number, 1 / number)
    ratios = [abs(form) / count for form in forms for count in counts if math.isfinite(form)]
    alike = any(math.isclose(ratio, round(ratio) or 1 if kind == "sum" else 1) for ratio in ratios)
    return None if not alike else "always" if shared else "anew"


def _is_zero(x: Any) -> bool:
    """Whether `x` is the 0 that a script starts a total from."""
    if isinstance(x, Tensor):
        return x.is_leaf and not isinstance(x, torch.nn.Parameter) and not unwrap(x)[0].any()
    return bool(x == 0)


def _means_added(total: Reduction, means: Sequence[Reduction], others: Sequence[Any]) -> Reduction:
    constants = list(total.constants)
    if not all(any(one.doubt for one in mean.constants) for mean in means):  # a count would have made a sum
        constants = [one._replace(doubt=None) for one in constants]
    trained = [x for x in others if isinstance(x, Tensor) and x.requires_grad]
    constants += [Constant(unwrap(x)[0].detach().sum(), user_line()) for x in trained]
    extra = total.extra or any(getattr(one, "requires_grad", True) for one in others)
    return replace(total, constants=tuple(constants), extra=extra)


def _added(name: str, values: Sequence[Any], known: list[Reduction], others: list[Any]) -> Reduction:
    first, joins = known[0], name in ("stack", "cat")
    trains = any(getattr(one, "requires_grad", False) for one in others)
    if trains and first.part.origins.scales_a_term(origins.caller()):
        return first.lost("a term without rows is scaled by a count of the microbatch")
    origin = first.part.origins.of_operand(origins.caller()) if first.part.origins.reads else origins.UNKNOWN
    known = [reduction for reduction in known if reduction.kind != "zero"]
    if not known:
        return (
            replace(first, kind="unknown", what="it has no term that comes of the rows") if others else first
        )
    kinds = {"sum" if reduction.kind == "row" else reduction.kind for reduction in known}
    if kinds not in ({"sum"}, {"mean"}):
        return first.lost("a sum over the rows is added to a mean")
    given = len(others)
    others = [one for one in others if (isinstance(one, Tensor) and "mean" in kinds) or not _is_zero(one)]
    if _of_one_row(known) and not joins and len(others) == given:
        return replace(known[0], constants=tuple(one for reduction in known for one in reduction.constants))
    if len(known) == 1 and not others and known[0].guard:
        return known[0]
    rows = [reduction.rows for reduction in known if reduction.rows is not None]
    total = Reduction(
        first.part,
        kinds.pop(),
        _with((), [one for reduction in known for one in reduction.divisors]),
        tuple(one for reduction in known for one in reduction.constants),
        extra=any(reduction.extra for reduction in known),
        rows=frozenset().union(*rows) if rows else None,
        terms=sum(reduction.terms for reduction in known),
    )
    if total.kind == "mean":
        return _means_added(total, known, others)
    if any(reduction.guard for reduction in known) or not all(map(_is_number, others)):
        return first.lost("a term that each microbatch would add again is added to a sum over the rows")
    if not others:
        return total
    guard = as_divisor(total, next(one for one in values if one is not others[0]))
    if guard is None or name != "add" or origin.power != 0:
        return first.lost("a constant is added to a sum over the rows")
    return replace(total, guard=guard._replace(offset=float(others[0])))
