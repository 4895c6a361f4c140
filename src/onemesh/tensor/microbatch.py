"""Follow one microbatch's rows, to tell whether accumulating it gives the uncut batch's gradient.

A loss that is a sum or a mean over rows does. One in which rows meet, as in BatchNorm, does not, and is
refused.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np
import torch

from onemesh._torch import autograd, compiler
from onemesh._util.callsite import user_frame, user_line
from onemesh.errors import InvalidArgumentError
from onemesh.tensor import origins, sums_and_means
from onemesh.tensor.axis import Axis
from onemesh.tensor.context import context
from onemesh.tensor.counts import Count
from onemesh.tensor.owners import Kind, Numbers, Owners
from onemesh.tensor.sharded import Replicated, Sharded, is_sharded, tensors_in, wrap
from onemesh.tensor.sums_and_means import Constant, Reduction

Tensor = torch.Tensor
Function = Callable[..., Any]

PARTS = (
    "make each part a batch of its own, whatever the ranks: `run.microbatches(batch, parts=n)`, or "
    "`run.loader(..., parts=n)`"
)

# These take only the dtype, the device or the shape of a tensor: of their first argument, or of a later one.
_LIKE_FIRST = frozenset("zeros_like ones_like full_like new_zeros new_ones new_full new_tensor".split())  # noqa: SIM905
_LIKE_LATER = frozenset("to type_as expand_as view_as".split())  # noqa: SIM905
_SIZED = frozenset("arange zeros ones empty full".split())  # noqa: SIM905
_GRAVITY = {"sum": 0, "unknown": 1, "mixed": 2}


def changed(what: str, where: str | None = None, more: str = "") -> InvalidArgumentError:
    """The error for a step that microbatches would change."""
    message = f"microbatches must give the uncut batch's result, but {what}"
    return InvalidArgumentError(message, hint=more + PARTS, where=where)


def observing(func: Function, name: str, own: bool) -> Function:
    """`func` on a microbatch's shards, showing its `Part` the Python numbers among the arguments."""

    @functools.wraps(func)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if context.part is not None and context.part.checks:
            context.part.observe(name, (*args, *kwargs.values(), result), own)
        return result

    return call


class Part:
    """The microbatch that holds `rows` of a batch of `total` rows.

    Attributes:
        axis: That of its tensors, on which each row is an owner.
        strict: Whether it must give the uncut batch's result. If not, it is a batch of its own.
        counts: The numbers of rows and items that the script may know it by.
        numbers: By line, the plain numbers that its rows have met.
        doubt: What such a number means for the loss. Of the kind `sum`, it has the `constants` that would be
            in doubt if the loss were one; `unknown`, that the rows were scaled by a count.
        taken: The rows that were taken out of its tensors one by one, as in a loop.
        written: The storages of the plain tensors into which its rows, or a sum over them, were written.
    """

    def __init__(self, axis: Axis, rows: range, total: int, strict: bool, drawn: dict[int, int]) -> None:
        """`drawn` is shared by a batch's parts: for each draw on joined items, how many came before."""
        self.axis, self.rows, self.total, self.strict = axis, rows, total, strict
        self.origins, self.counts = origins.Origins(), {len(rows)}
        self.numbers: dict[tuple[str, int], set[float]] = {}
        self.doubt: Reduction | None = None
        self.written: list[torch.UntypedStorage] = []
        self._lengths: set[int] = set()
        self._divided: tuple[Any, Reduction, Reduction | None, Reduction | None] | None = None
        self.taken: set[int] = set()
        self._rewritten: dict[torch.UntypedStorage, Reduction] = {}  # what the last write has made of a value
        self._lenient = 0
        self._sum = Reduction(self, "sum")
        self._drawn, self._starts = drawn, dict[int, int]()

    @property
    def checks(self) -> bool:
        return self.strict and not self._lenient and not autograd.in_backward()

    @contextlib.contextmanager
    def leniently(self) -> Iterator[None]:
        """A block in which rows may meet their sums, since its code merges the parts' figures by itself."""
        self._lenient += 1
        try:
            yield
        finally:
            self._lenient -= 1

    def after_function(self, doubt: Reduction | None, results: Sequence[Any]) -> None:
        """A custom Function that gives a mean may scale rows for its gradient. `doubt` was before it."""
        kinds = {reduction.kind for x in results if (reduction := self.reduction_of(x))}
        if kinds == {"mean"} and not any(map(is_sharded, results)) and self.doubt:
            self.doubt = self.doubt if self.doubt.kind == "mixed" else doubt

    def reduction_of(self, x: Any) -> Reduction | None:
        """How `x` comes of this microbatch's rows, if it is a replicated value that does."""
        reduction: Reduction | None = getattr(x._layout, "reduction", None) if type(x) is Sharded else None
        if reduction is None:
            return None
        if reduction.part is self:
            stale = (
                self._rewritten
                and self._rewritten.get(x._local.untyped_storage(), reduction) is not reduction
            )
            return reduction.lost("it was changed through a view", "unknown") if stale else reduction
        return (
            self.mixed("a value of an earlier part is used") if reduction.part._drawn is self._drawn else None
        )

    def summed(self, total: Tensor, owners: Owners | None) -> Tensor:
        """Wrap `total`, the sum over a dim with these `owners`, so that its uses can be followed."""
        reduction = self._sum
        if self._divided and self.doubt is self._divided[3] and _is_sum_of(total, self._divided[0]):
            _, reduction, self.doubt, _ = self._divided  # as in `(losses / len(x)).sum()`
        elif owners is not None and owners.kind not in (Kind.JOINED, Kind.PICKED):
            own = owners.kind is Kind.ITEM
            rows = frozenset(owners.holders.tolist() if own or owners.size else ())
            if own or len(rows) < len(self.rows):
                reduction = Reduction(self, "row" if own else "sum", rows=rows, terms=int(own))
        return wrap(total, Replicated(total.shape, reduction=reduction))

    def mixed(self, what: str) -> Reduction:
        return self._sum.lost(what)

    def require_apart(self, owners: Owners) -> None:
        """Raise if the rows of a tensor must not meet. Joined items may: packed tokens do, under a mask."""
        if self.checks and owners.kind is not Kind.JOINED:
            more = "for a kernel that keeps rows apart, use `om.local_map`; else "
            raise changed("a row meets other rows here", more=more)

    def follow(
        self, func: Function, name: str, args: Any, kwargs: dict[str, Any], pointwise: bool
    ) -> tuple[Reduction | None, Function]:
        """For a call on replicated tensors: how its result comes of the rows, and the function to call."""
        writes = name == "__setitem__" or (name[-1:] == "_" and name[-2:] != "__")
        tensors, name = list(tensors_in((args, kwargs))), name if name[-2:] == "__" else name.rstrip("_")
        sums = [
            x for x in tensors if self.reduction_of(x) and not (name in _LIKE_LATER and x is not tensors[0])
        ]
        if not sums or name in _LIKE_FIRST or (name in _SIZED and not sums[0].is_floating_point()):
            return None, func
        if rows := [x for x in tensors if is_sharded(x, self.axis)]:
            return None, self._meet(func, name, sums, rows, pointwise) if self.checks else func
        values = list(args[0]) if name in ("stack", "cat") else list(args)
        values += [kwargs["other"]] if "other" in kwargs else []
        found = list(map(self.reduction_of, values))
        if sum(reduction is not None for reduction in found) < len(sums):
            return self.mixed(f"a sum over the rows goes into `{name.strip('_')}`"), func
        if name in ("gt", "lt") and found[0] is self._sum:  # as `max(count, 1)` does
            self.origins.note(origins.counted(values[0]._local.clone()), origins.caller())
        reduction = sums_and_means.derive(name, values, found, kwargs)
        if writes and found[0] and not compiler.is_tracing():
            self._rewritten[values[0]._local.untyped_storage()] = reduction
        divides = (
            name in sums_and_means.DIVIDES and reduction.kind == "mean" and args[1:] and args[0].requires_grad
        )
        return reduction, functools.partial(_safely, func) if divides or reduction.kind == "inverse" else func

    def _meet(self, func: Function, name: str, sums: list[Any], rows: list[Any], pointwise: bool) -> Function:
        """Check a call with both sums and rows. Sums may index the rows, but not enter their values."""
        owners = [x._layout.owners for x in rows]
        own = {frozenset(one.holders.tolist()) if one.kind is Kind.ITEM else None for one in owners}
        for x in sums:
            reduction: Any = self.reduction_of(x)
            if (reduction.kind == "row" and own == {reduction.rows}) or not (
                pointwise or x.is_floating_point()
            ):
                continue
            if x.dtype == torch.bool and x.numel() == 1 and not compiler.is_tracing():
                self._record(origins.caller(), [bool(x._local)])  # a test that all parts may answer alike
            elif (reduction.kind, name) == ("inverse", "mul"):
                self._scale(None, None)
            elif name in sums_and_means.DIVIDES and sums_and_means.as_divisor(reduction, x):
                return functools.partial(
                    self._divide, func, sums_and_means.derive(name, [None, x], [self._sum, reduction], {})
                )
            else:
                raise changed("a value that comes of all its rows is used on each of them here")
        return func

    def _divide(self, func: Function, mean: Reduction, *args: Any, **kwargs: Any) -> Any:
        result = _safely(func, *args, **kwargs) if is_sharded(args[0]) else func(*args, **kwargs)
        self._scale(result, mean if is_sharded(args[0]) else None)
        return result

    def _scale(self, result: Any, mean: Reduction | None) -> None:
        """Know that a count has scaled the rows. If their sum is taken next, that is the `mean`."""
        before, node = self.doubt, getattr(result, "grad_fn", None)
        self._doubt(self._sum.lost("its rows are scaled by a count of the microbatch", "unknown"))
        self._divided = (node, mean, before, self.doubt) if node and mean and mean.kind == "mean" else None

    def _record(self, frame: FrameType, numbers: Sequence[float]) -> None:
        self.numbers.setdefault((frame.f_code.co_filename, frame.f_lineno), set()).update(numbers)

    def _doubt(self, reduction: Reduction) -> None:
        if self.doubt is None or _GRAVITY[reduction.kind] >= _GRAVITY[self.doubt.kind]:
            self.doubt = reduction

    def note(self, count: int) -> None:
        """Record that `len` gives this count at the calling line."""
        self.counts.add(count or 1)
        self._lengths.add(count or 1)
        if (frame := sys._getframe(2)) is origins.caller():
            self.origins.note(origins.counted(count), frame)

    def read(self, value: Any, x: Any, name: str) -> Any:
        """Record that `x.item()` or the like gives `value` at the calling line, and return it."""
        reduction: Any = self.reduction_of(x)
        if name == "__index__" or reduction.kind == "row":
            return value
        origin, guard = origins.CHANGING, reduction.guard
        if reduction.kind == "sum" and not (reduction.divisors or reduction.rows or guard):
            origin = origins.counted(value)
            self.counts.add(abs(value) if 0 < abs(value) < 2**53 and value % 1 == 0 else len(self.rows))
            value = Count(value) if type(value) is int and name == "item" else value
        elif guard and not (guard.offset and guard.floor is not None):
            origin = origins.Origin(1, False, float(guard.count), "plus" if guard.offset else "larger")
        self.origins.note(origin, origins.caller())
        return value

    def observe(self, name: str, values: Sequence[Any], own: bool) -> None:
        """Check whether an elementwise call scales the rows, or one row's `own` tensor, by a count."""
        frame, numbers = origins.caller(), [one for one in values if isinstance(one, int | float)]
        counts = any(isinstance(one, Count) for one in numbers)
        scales = name == "mul" or name in sums_and_means.DIVIDES
        doubt = (
            sums_and_means.doubt_of(numbers[0], "row", self.counts, origins.in_graph(frame))
            if scales
            else None
        )
        origin = self.origins.of_operand(frame) if doubt or self.origins.reads else origins.UNKNOWN
        if not any(isinstance(x, Tensor) and x.is_floating_point() for x in values):
            return  # indices count within the part
        if origin.power is None:
            self._doubt(self.mixed("a number that comes of all its rows is used on each of them"))
        elif origin.power or counts:
            mean = sums_and_means.scaled(self._sum, numbers[0], name != "mul") if scales and not own else None
            self._scale(values[-1], mean)
            return
        elif doubt and not origin.fixed:
            earlier = self.doubt.constants if self.doubt else ()
            self._doubt(
                Reduction(self, "sum", (), (*earlier, Constant(numbers[0], user_line(), doubt, True)))
            )
        if not own:
            self._record(frame, numbers)

    def shuffles(self, size: int) -> None:
        """Note a `randperm` over the rows. With few rows it may move none, and so would else go unseen."""
        if self.checks and self.dim_of_whole_draw([size], True) is not None:
            self._doubt(self.mixed("its rows are shuffled"))

    def dims_of_rows(self, shape: Sequence[int]) -> list[int]:
        """The dims of a new tensor whose sizes the script has read from this microbatch, or may have."""
        found = [dim for dim, size in enumerate(shape) if isinstance(size, Count)]
        alike = [dim for dim, size in enumerate(shape) if any(size % count == 0 for count in self._lengths)]
        if found or not alike:
            return found
        sizes = self.origins.of_sizes(origins.caller(), len(shape))
        return [dim for dim in alike if sizes[dim].power] or [dim for dim in alike if not sizes[dim].fixed]

    def draws_for_all(self, shape: Sequence[int]) -> bool:
        """Whether no size in the running call, such as `torch.rand(1, d)`, can be that of the rows."""
        if not self.strict or self.dims_of_rows(shape):
            return False
        sizes = self.origins.of_sizes(origins.caller(), len(shape))
        return all(one.fixed for one, size in zip(sizes, shape, strict=True) if size % len(self.rows) == 0)

    def dim_of_whole_draw(self, shape: Sequence[int], now: bool) -> int | None:
        """The dim of an unsharded draw that may hold the rows. `now`: whether its call is on the stack."""
        if len(self.taken) == len(self.rows) and self.checks:
            self._doubt(self.mixed("a loop over the rows draws random numbers"))
        if not self.strict or len(self.rows) not in shape:
            return None
        frame = user_frame() if now and not compiler.is_tracing() else None
        if frame and (self.origins.calls_with_nothing_new(frame) or self.draws_for_all(shape)):
            return None
        return list(shape).index(len(self.rows))

    def positions(self, owners: Owners, indices: Numbers, draw: int) -> Numbers:
        """Where some indices of a dim lie in the uncut batch's tensor. `draw` is the key of the draw."""
        if not self.strict:
            return indices
        rows = len(self.rows)
        if owners.kind is Kind.ITEM:
            raise changed(
                "a loop over the rows draws random numbers here", more="draw for all rows at once; or "
            )
        inner = int(owners.ends[0])
        outer = owners.size // (rows * inner)
        if owners.kind in (Kind.ROWS, Kind.SLICED):
            if Owners.even(rows, rows).merged(outer, inner).key != owners.key:
                raise changed("random numbers are drawn here for rows that were sorted or sliced")
            copy, rest = np.divmod(indices, rows * inner)
            places: Numbers = (copy * self.total + self.rows.start) * inner + rest
            return places
        if draw not in self._starts:  # a recomputation comes here again
            self._starts[draw] = self._drawn.get(draw, 0)
            self._drawn[draw] = self._starts[draw] + owners.size
        return indices + self._starts[draw]


def _safely(divide: Function, *args: Any, **kwargs: Any) -> Any:
    """`divide(*args)`, with a tiny divisor in place of 0."""
    *top, by = args
    if not isinstance(by, Tensor):
        return divide(*top, by or sums_and_means.TINY, **kwargs)
    dividend = top[0] if top else 1.0
    result = divide(*top, by.double().where(by != 0, sums_and_means.TINY), **kwargs)
    dtype = torch.result_type(dividend, by)
    return (
        result
        if result is dividend
        else result.to(dtype if dtype.is_floating_point else torch.get_default_dtype())
    )


def _is_sum_of(total: Tensor, node: Any) -> bool:
    """Whether `total` is the ranks' sum of the sums of what `node` made."""
    local = total.grad_fn.next_functions[0][0] if total.grad_fn else None
    return local is not None and local.name().startswith("Sum") and local.next_functions[0][0] is node
