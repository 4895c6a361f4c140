"""How a value comes of the rows of a microbatch: as a sum, as a mean, or in a way that the cut has changed.

That says how the parts' losses add up to the loss of the uncut batch. Pure bookkeeping: nothing here calls a rank.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch

from onemesh._util.callsite import user_line
from onemesh.tensor.counts import Count

Tensor = torch.Tensor

_KEEP = frozenset(
    """to type type_as float double half bfloat16 long int cpu cuda clone detach contiguous view reshape squeeze
    unsqueeze flatten""".split()  # noqa: SIM905
)
_LINEAR = frozenset("neg sum mean __getitem__ select unbind expand t transpose permute".split())  # noqa: SIM905
_ADDS = frozenset("add sub rsub subtract stack cat".split())  # noqa: SIM905
_DIVIDES = frozenset("div true_divide divide".split())  # noqa: SIM905


class Divisor(NamedTuple):
    """What a part's loss divided by: `max(count + offset, floor)`. All parts' counts add up.

    Attributes:
        doubt: If it may also be a constant that only looks like a count, the line and the number that it is like.
    """

    count: Any
    offset: Any = 0
    floor: float | None = None
    doubt: tuple[str | None, float] | None = None

    def of(self, count: Any) -> Any:
        value = count + self.offset
        if self.floor is None:
            return value
        return value.clamp(min=self.floor) if isinstance(value, Tensor) else max(value, self.floor)


@dataclass(frozen=True)
class Tally:
    """What is known of one value.

    Attributes:
        part: The microbatch that it comes from.
        kind: `mixed` if the cut has changed it; `unknown` if only the script can say what it weighs.
        guard: Of a sum: itself, and what was added to it or put under it, as for a safe division.
        divisors: Of a mean: that of each of its terms.
        what: Of the other two: what was done, and `where`.
    """

    part: Any
    kind: Literal["sum", "mean", "mixed", "unknown"]
    guard: Divisor | None = None
    divisors: tuple[Divisor, ...] = ()
    what: str = ""
    where: str | None = None

    def lost(self, what: str, kind: Literal["mixed", "unknown"] = "mixed") -> "Tally":
        return Tally(self.part, kind, what=what, where=user_line())


def derive(
    name: str, values: Sequence[Any], tallies: Sequence[Tally | None], options: dict[str, Any]
) -> Tally:
    """The tally of a function's result, from its arguments and theirs."""
    known = [tally for tally in tallies if tally is not None]
    first = known[0]
    for kind in "mixed", "unknown":
        if bad := next((tally for tally in known if tally.kind == kind), None):
            return bad
    if name in _KEEP and tallies[0] is not None:
        return first
    if name in _ADDS:
        return _added(name, values, tallies, options)
    if name in ("clamp", "clip", "clamp_min") and first.kind == "sum" and len(known) == 1:
        floor, *ceiling = [*values[1:], options.get("min"), options.get("max")]
        guard = first.guard or Divisor(values[0].detach().clone())
        if isinstance(floor, int | float) and not any(ceiling) and guard.floor is None:
            return replace(first, guard=guard._replace(floor=floor))
    if name in _DIVIDES and tallies[0] is not None and not options.get("rounding_mode") and not first.guard:
        return _divided(first, values[1], tallies[1])
    if len(known) == 1 and first.guard is None:
        if name in _LINEAR and tallies[0] is not None:
            return first
        if name in ("mul", "multiply"):
            other = values[tallies[0] is not None]
            depends = isinstance(other, Count) or first.part.likeness(other, inverse=True) is not None
            return first.lost("a count of the microbatch multiplies it", "unknown") if depends else first
    return first.lost(f"a sum over the rows goes into `{name.strip('_')}`")


def _divided(top: Tally, by: Any, bottom: Tally | None) -> Tally:
    if bottom is not None:
        if top.kind == bottom.kind == "sum" and by.numel() == 1 and not by.requires_grad:
            return Tally(top.part, "mean", divisors=(bottom.guard or Divisor(by.detach().clone()),))
        return top.lost("two sums over the rows are divided")
    divisor: Divisor | None = Divisor(int.__int__(by)) if isinstance(by, Count) else None
    if divisor is None and (like := top.part.likeness(by)) is not None:
        divisor = Divisor(by, doubt=None if like[1] else (user_line(), like[0]))
    if divisor is None or (top.kind == "mean" and divisor.doubt):
        return top
    if top.kind == "mean":
        return top.lost("a mean over the rows is divided by a count of the microbatch", "unknown")
    return Tally(top.part, "mean", divisors=(divisor,))


def _added(
    name: str, values: Sequence[Any], tallies: Sequence[Tally | None], options: dict[str, Any]
) -> Tally:
    known = [tally for tally in tallies if tally is not None]
    first = known[0]
    others = [value for value, tally in zip(values, tallies, strict=True) if tally is None]
    others = others[: len(others) - (name in ("stack", "cat") and type(values[-1]) is int)]
    if len({tally.kind for tally in known}) > 1:
        return first.lost("a sum over the rows is added to a mean")
    if first.kind == "mean":
        divisors = list(first.divisors)
        for divisor in (divisor for tally in known[1:] for divisor in tally.divisors):
            if not any(divisor.count is other.count for other in divisors):
                divisors.append(divisor)
        return replace(first, divisors=tuple(divisors))
    others = [value for value in others if not (isinstance(value, int | float) and value == 0)]
    if any(tally.guard for tally in known) or any(getattr(value, "requires_grad", False) for value in others):
        return first.lost("a term that each microbatch would add again is added to a sum over the rows")
    if not others:
        return first
    if name != "add" or options or len(known) > 1:
        return first.lost("a constant is added to a sum over the rows", "unknown")
    count = values[tallies[0] is None].detach().clone()
    offset = others[0].detach().clone() if isinstance(others[0], Tensor) else others[0]
    return replace(first, guard=Divisor(count, offset))
