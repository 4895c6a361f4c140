"""Keep track of a Run's loaders, and warn where a checkpoint cannot make one go on as in an unbroken run."""

import weakref
from collections.abc import Collection
from dataclasses import dataclass

from onemesh.lines import Line, here
from onemesh.step import Step

_LEFT_OUT = (
    "this loader is not in the state, so it goes on with another epoch's order and random numbers than in "
    "an unbroken run. Put every loader in the state, those for evaluation too."
)
_MADE_LATE = (
    "this loader is made between the checkpoint's load and the loop, so it and those made after it may get "
    "other orders and random numbers than in an unbroken run. Make it before the load, and put it in the "
    "state. Make one that is new in each epoch inside `for epoch in data.epochs(n)`."
)
_READ_EARLY = (
    "this pass between the checkpoint's load and the loop ends one more epoch at each resume, which changes "
    "the loader's order and random numbers. Make it under `with run.alone():`, which moves nothing."
)


@dataclass(eq=False)
class Entry:
    """What is known of one loader. Its number and its epoch key its random numbers."""

    number: int
    line: Line | None  # where it was made
    varies: bool  # its epochs are known to differ
    moved: bool = False  # it has left its start, in this run or in one before
    restored: bool = False  # it has a saved position, and has not been read since
    left_out: bool = False  # it lacks the position that it had at the save
    shift: int = 0  # for a loader made in a gap, how far its number is beyond the one that it had at first
    shifted_by: Line | None = None  # where the first such loader was made, if this is it or a later one


class Register:
    """A Run's loaders.

    What a script does between a load and its loop, in the *gap*, it did in the first run too, so the
    checkpoint has counted it already. The gap ends at `epochs`, at `steps` or at the first backward.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        self._entries: weakref.WeakSet[Entry] = weakref.WeakSet()
        self._gap: int | None = None  # the value of `step.backwards` while the gap lasts
        self._had_moved: Collection[int] = ()
        self._skipped = 0  # how many more loaders the saved run had made than this one had at the load
        self._shifted_by: Line | None = None
        self._early_passes: list[tuple[Entry, Line | None]] = []

    def enter(self, varies: bool) -> Entry:
        """Number a new loader."""
        step = self._step
        step.counts["loaders"] += 1
        entry = Entry(step.counts["loaders"], here(), varies)
        if self._in_gap() and self._skipped > 0:
            self._shifted_by, entry.shift = self._shifted_by or entry.line, self._skipped
            entry.left_out = entry.varies = entry.moved = entry.number - entry.shift in self._had_moved
            entry.varies |= varies
        entry.shifted_by = self._shifted_by
        self._entries.add(entry)
        return entry

    def moved(self) -> list[int]:
        """The numbers of the loaders whose next batches depend on their position."""
        return sorted(each.number - each.shift for each in self._entries if each.varies and each.moved)

    def loaded(self, had_moved: Collection[int], made: int, resumes: bool) -> None:
        """Take note of a load, before which the script had made `made` loaders.

        Unless it `resumes` or has restored a loader, the script wants no more than the weights.
        """
        goes_on = resumes or any(entry.restored for entry in self._entries)
        self._gap, self._had_moved = self._step.backwards if goes_on else None, had_moved
        self._skipped, self._shifted_by, self._early_passes = self._step.counts["loaders"] - made, None, []
        for entry in self._entries:
            if goes_on and entry.number in had_moved:
                entry.varies = entry.moved = True
                entry.left_out = not entry.restored

    def restore(self, entry: Entry, number: int, moved: bool) -> None:
        """Take note that a loader has got a saved position."""
        entry.number, entry.moved, entry.varies = number, moved, entry.varies or number in self._had_moved
        entry.restored, entry.left_out, entry.shift, entry.shifted_by = True, False, 0, None
        self._early_passes = [early for early in self._early_passes if early[0] is not entry]

    def loop_begins(self) -> None:
        """Take note of a call of `epochs` or `steps`."""
        if self._in_gap():
            for entry, line in self._early_passes:
                if entry.varies:
                    self._step.notices.warn("early pass", _READ_EARLY, line)
            self._gap = None

    def pass_begins(self, entry: Entry, moves: bool) -> None:
        """Take note that a loader is being read, by a pass that `moves` its position or not."""
        if moves and entry.restored and self._in_gap():
            self._early_passes.append((entry, here()))
        if entry.left_out:
            self._step.notices.warn("left out", _MADE_LATE if entry.shift else _LEFT_OUT, entry.line)
        entry.restored, entry.moved = False, entry.moved or moves

    def batch_done(self, entry: Entry, drew: bool, trained: bool) -> None:
        """Take note of a batch on which random numbers were drawn or not, and that was trained on or not."""
        entry.varies |= drew
        first = entry.shift and entry.shifted_by == entry.line
        if first and trained and entry.varies and not entry.left_out:
            # The saved run no longer had the loader that was made here first: the loop makes one each time.
            for each in self._entries:
                each.shift, each.shifted_by = 0, None
            self._shifted_by = None
        elif entry.shifted_by and drew:
            self._step.notices.warn("left out", _MADE_LATE, entry.shifted_by)

    def _in_gap(self) -> bool:
        return self._gap == self._step.backwards and not self._step.alone
