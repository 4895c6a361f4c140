"""Number a Run's loaders, and keep the positions of those that a checkpoint's state lacks."""

import itertools
import weakref
from typing import Any

from onemesh._util.seeds import key
from onemesh.step.current.step import Step
from onemesh.step.data.bookmark import Bookmark, State
from onemesh.step.data.indexed import Indexed

_MOST_KINDS = 1024


class Register:
    """A Run's loaders.

    Attributes:
        empty_passes: How many passes had nothing left of their epoch after a load.
    """

    def __init__(self, step: Step) -> None:
        self._step, self.empty_passes = step, 0
        self._marks, self._places = weakref.WeakValueDictionary[int, Bookmark](), itertools.count()
        self._counts: dict[int, int] = {}  # by kind, the latest last
        self._floor = 0  # the highest count that was forgotten
        self._alone: tuple[object, dict[int, int]] = None, {}  # a block of `alone`, and its counts
        self._left_out: dict[int, State] = {}

    @property
    def marks(self) -> list[Bookmark]:
        """Those of the living loaders, oldest first."""
        return list(self._marks.values())

    def enter(self, mark: Bookmark, generator: object) -> None:
        """Number a new loader, and give it an order of its own. `generator` is the one that it was given."""
        mark.number, source = key(mark.kind, self._count(mark.kind)), mark.plan.source
        if isinstance(source, Indexed) and source.reorders and mark.plan.name is None:
            own = source.generator = generator or source.generator
            # As with DataLoaders, two generators of one seed give one order, and one generator gives two.
            if own is None or any(getattr(one.plan.source, "generator", None) is own for one in self.marks):
                length = mark.form()["samples"] if mark.plan.shuffle else None
                source.turn = self._count(key("order", length, own is None)) - (own is None)
        if not self._step.alone:
            self._marks[next(self._places)] = mark

    def _count(self, kind: int) -> int:
        counts = self._counts
        if self._step.alone:
            if self._alone[0] is not self._step.mesh:
                self._alone = self._step.mesh, dict(counts)
            counts = self._alone[1]
        counts[kind] = counts.pop(kind, self._floor) + 1
        if len(self._counts) > _MOST_KINDS:  # as where each round trains on new data
            self._floor = max(self._floor, self._counts.pop(next(iter(self._counts))))
        return counts[kind]

    def state_dict(self) -> dict[str, Any]:
        return {"counts": dict(self._counts), "floor": self._floor}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._counts, self._floor = dict(state["counts"]), state["floor"]

    def left_out(self) -> dict[int, State]:
        """The states of the loaders by number. A save asks for its members next, which drop out of it."""
        self._left_out = {mark.number: mark.state_dict() | {"kind": mark.kind} for mark in self.marks}
        for state in self._left_out.values():
            (state["cursor"] or {}).pop("states", None)  # a stream's own state may be unfit to store
        return self._left_out

    def is_in_state(self, mark: Bookmark) -> None:
        self._left_out.pop(mark.number, None)

    def adopt(self, left_out: dict[int, State]) -> bool:
        """Restore the loaders that `left_out` tells of and that are not restored. Were there any?"""
        taken = {mark.number for mark in self.marks if mark.restored}
        free, found = {number: one for number, one in left_out.items() if number not in taken}, False
        # One that is made anew each time has another number now, and stands for the latest of its kind.
        for mark in sorted(self.marks, key=lambda mark: mark.number in free)[::-1]:
            alike = [number for number, state in free.items() if state["kind"] == mark.kind]
            if alike and not mark.restored and not mark.leader:
                state, found = free.pop(mark.number if mark.number in alike else alike[-1]), True
                mark.restore(state, begin_again=bool(mark.changes(state)))
        return found
