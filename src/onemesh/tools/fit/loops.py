"""What the user's rewritten code calls. Once the steps are over, it hurries the script to what comes later.

Then a condition on a counter holds as it would once the counter has got there, and each loop that was
training ends where it would begin another step. Imports no torch.
"""

import operator
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from onemesh.tools.fit.work import Work

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "In": lambda member, group: member in group,
    "NotIn": lambda member, group: member not in group,
}
_NUMBERS = (int, float)


@dataclass(slots=True)
class _Loop:
    """A loop that is running.

    Attributes:
        trains: A step has ended inside it.
        began: For its running statement: the step, its tasks so far, and the backward passes so far.
        waits: That statement has asked whether a counter has got somewhere.
        is_rare: That statement runs once in many steps, and has done so now.
        computed: A statement of this round has.
        head: How many statements a round has until the last that waits, before any that computes.
        again: It has begun a round since the steps were over.
    """

    trains: bool = False
    began: tuple[Work, int, int] | None = None
    waits: bool = False
    is_rare: bool = False
    computed: bool = False
    head: int = 0
    again: bool = False


class Loops(threading.local):
    """The loops of one thread.

    Attributes:
        on: This thread has made an optimizer. Until then, loops cost next to nothing.
        steps: The ledger's.
        passes: The backward passes so far.
        shorten: Once the steps are over: what a `for` gets in place of its iterable.
    """

    def __init__(self) -> None:
        self.on, self.steps, self.passes = False, list[Work](), 0
        self.shorten: Callable[[Any], Iterable[Any]] | None = None
        self._running: list[_Loop] = []
        self._compared: dict[str, tuple[float, float]] = {}

    def __reduce__(self) -> str:
        return "loops"  # with a function that is sent to another process

    def __enter__(self) -> None:
        self._running.append(_Loop())

    def __exit__(self, *error: object) -> None:
        self._close(self._running.pop())

    def end_step(self) -> None:
        for loop in self._running:
            loop.trains = True

    def each(self, iterable: Any) -> Any:
        return self.shorten(iterable) if self.shorten else iterable

    def at(self, index: int) -> bool:
        """The innermost loop is about to run that statement of its body. Returns whether it is to end."""
        loop = self._running[-1]
        if self.shorten:
            loop.again |= index == 0
            return loop.trains and loop.again and index >= loop.head
        self._close(loop)
        if index == 0:
            loop.computed, loop.head = False, 0
        elif loop.waits and not loop.computed:
            loop.head = index
        loop.began, loop.waits = (self.steps[-1], len(self.steps[-1].tasks), self.passes), False
        return False

    def _close(self, loop: _Loop) -> None:
        """An evaluation or a save after step 0 is no part of each step's time."""
        if loop.began is not None and not self.shorten:
            work, start, passes = loop.began
            if work is not self.steps[-1] or passes != self.passes:
                loop.computed = True
            elif loop.is_rare:
                del work.tasks[start:]
            else:
                loop.computed = loop.computed or any(task.flops for task in work.tasks[start:])
        loop.is_rare = False

    def _has_come(self) -> bool:
        """The script asks whether a counter has got somewhere that it has not."""
        loop = self._running[-1]
        loop.waits = True
        return bool(self.shorten and loop.trains)

    def remainder(self, counter: Any, period: Any, wanted: Any) -> Any:
        """`counter % period`, which the script compares with `wanted`."""
        if self.on and self._running and type(counter) is type(period) is int and 0 <= counter < period:
            self._running[-1].is_rare |= counter == wanted == 0 and period > 1 and self._running[-1].trains
            if self._has_come():
                return wanted
        return counter % period

    def compare(self, site: str, kind: str, left: Any, right: Any) -> Any:
        """A comparison in an `if`. A number that has risen since last time is taken to reach the other."""
        result = _COMPARISONS[kind](left, right)
        if self.on and self._running and type(left) in _NUMBERS:
            if type(right) in (list, tuple, set, frozenset) and all(type(one) is int for one in right):
                right = max(right, default=left)
            if type(right) in _NUMBERS:
                low, high = sorted((left, right))
                before, self._compared[site] = self._compared.get(site), (low, high)
                if before and before[0] < low < high == before[1] and self._has_come():
                    return not result
        return result


loops = Loops()
