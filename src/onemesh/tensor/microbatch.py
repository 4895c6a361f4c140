"""A microbatch, as its tensors know it: where its rows lie in the uncut batch, and what the cut would change."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from onemesh._torch import autograd
from onemesh._util.callsite import Line, here, user_frame, user_line
from onemesh.errors import InvalidArgumentError
from onemesh.tensor.axis import Axis
from onemesh.tensor.counts import Count
from onemesh.tensor.owners import Kind, Numbers, Owners
from onemesh.tensor.sharded import Whole, wrap
from onemesh.tensor.tallies import Tally

PARTS = (
    "make each part a batch of its own, whatever the ranks: `run.microbatches(batch, parts=n)`, or "
    "`run.loader(..., parts=n)`"
)


def changed(what: str, where: str | None = None, more: str = "") -> InvalidArgumentError:
    """The error for a step that microbatches would change."""
    message = f"microbatches must give the uncut batch's result, but {what}"
    return InvalidArgumentError(message, hint=more + PARTS, where=where)


class Part:
    """The microbatch that holds `rows` of a batch of `total` rows.

    Attributes:
        axis: That of its tensors, on which each row is an owner.
        strict: Whether it must give the uncut batch's result. If not, it is a batch of its own.
        doubt: A `Tally` of something in it that makes the weight of its loss uncertain.
        written: The ids of the plain tensors into which a sum over its rows was written.
    """

    def __init__(self, axis: Axis, rows: range, total: int, strict: bool, drawn: dict[int, int]) -> None:
        """`drawn` is shared by the parts of a batch: for each draw on joined items, how many came before."""
        self.axis, self.rows, self.total, self.strict = axis, rows, total, strict
        self.doubt: Tally | None = None
        self._lenient = 0
        self.written: set[int] = set()
        self._sum = Tally(self, "sum")
        self._drawn, self._starts = drawn, dict[int, int]()
        self._numbers: dict[float, tuple[set[Line | None], bool]] = {}

    @property
    def checks(self) -> bool:
        return self.strict and not self._lenient and not autograd.in_backward()

    @contextlib.contextmanager
    def leniently(self) -> Iterator[None]:
        """A block in which rows may meet their sums, as in a custom Function that prepares its gradient."""
        self._lenient += 1
        try:
            yield
        finally:
            self._lenient -= 1

    def summed(self, total: torch.Tensor) -> torch.Tensor:
        """`total`, known as a sum over the rows."""
        return wrap(total, Whole(total.shape, tally=self._sum))

    def mixed(self, what: str) -> Tally:
        return self._sum.lost(what)

    def require_apart(self, owners: Owners) -> None:
        """Raise if the rows of a tensor must not meet. Joined items may: packed tokens do, under a mask."""
        if self.checks and owners.kind is not Kind.JOINED:
            raise changed(
                "a row meets other rows here",
                more="for a kernel that keeps rows apart, use `om.local_map`; else ",
            )

    def note(self, number: float, multiples: bool = False) -> None:
        """Know a plain number that depends on this microbatch, such as `len(x)`."""
        lines, before = self._numbers.get(number, (set(), False))
        self._numbers[number] = lines | {here()}, before or multiples

    def likeness(self, number: Any, inverse: bool = False) -> tuple[float, bool] | None:
        """The noted number that `number` may come of, and whether that was noted on the running line."""
        if not self._numbers or not isinstance(number, int | float) or not 0 < abs(number) < math.inf:
            return None
        frame, line, found = user_frame(), here(), None
        for noted, (lines, multiples) in self._numbers.items():
            values = (number, 1 / number) if inverse else (number,)
            ratios = [value / noted for value in values if noted]
            if any(math.isclose(r, round(r) if multiples else 1, rel_tol=1e-12) and round(r) for r in ratios):
                found = (noted, True) if line in lines else found or (noted, False)
        is_literal = frame is not None and number in frame.f_code.co_consts
        return None if found is None or (is_literal and not (found[1] and number == found[0])) else found

    def scales(self, numbers: Sequence[Any]) -> None:
        """Hear of the plain numbers that multiply or divide a tensor of rows which takes a gradient."""
        for number in numbers:
            like = None if isinstance(number, Count) else self.likeness(number, inverse=True)
            if isinstance(number, Count) or (
                like and (like[1] or like[0] in (number, 1 / number)) and like[0] != 1
            ):
                what = "its rows are scaled by a number that depends on the microbatch"
                self.doubt = Tally(self, "unknown", what=what, where=user_line())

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
        if owners.kind is Kind.ROWS and Owners.even(rows, rows).merged(outer, inner) is owners:
            copy, rest = np.divmod(indices, rows * inner)
            return (copy * self.total + self.rows.start) * inner + rest
        if draw not in self._starts:  # a recomputation comes here again
            self._starts[draw] = self._drawn.get(draw, 0)
            self._drawn[draw] = self._starts[draw] + owners.size
        return indices + self._starts[draw]
