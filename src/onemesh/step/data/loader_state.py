"""What a checkpoint holds of each loader, and the list of a Run's loaders."""

import copy
import itertools
import weakref
from dataclasses import dataclass, field
from typing import Any

from onemesh._util.seeds import key
from onemesh.errors import CheckpointError
from onemesh.step.current.step import Step
from onemesh.step.data.arguments import LoaderPlan
from onemesh.step.data.batch_source import BEGIN_AGAIN
from onemesh.step.data.indexed import Indexed
from onemesh.step.data.partition import Cursor

StateDict = dict[str, Any]

_MOST_KINDS = 1024


@dataclass
class Position:
    """How far a loader has come."""

    epoch: int = 0
    batch: int = 0  # batches given in this epoch
    step: int = 0  # batches given in all epochs
    cursor: Cursor | None = None  # that of the batch that was given last
    loaded: bool = False  # whether no batch has been given since a load

    @property
    def is_midway(self) -> bool:
        """Whether it was just loaded, and from the middle of an epoch."""
        return self.loaded and self.batch > 0


@dataclass(eq=False)
class LoaderState:
    """A loader's position, and what keys its order and its random numbers.

    Attributes:
        kind: A hash of its name, or else of its data set.
        number: A hash of its kind, and of how many loaders of that kind came before.
        loop: Stands for the open loop that moves the position, if there is one.
        extra_passes: How many passes have moved nothing since the last batch that did.
        only_looked: Whether all passes so far were made without training.
        restored: The state dict that was loaded into it.
    """

    plan: LoaderPlan
    seed: int
    kind: int
    position: Position = field(default_factory=Position)
    number: int = 0
    loop: object = None
    extra_passes: int = 0
    only_looked: bool = False
    restored: StateDict | None = None

    def settings(self) -> dict[str, Any]:
        """All that must stay as it is for an epoch to go on."""
        plan, source = self.plan, self.plan.source
        return {
            "samples": len(source.dataset) if hasattr(source.dataset, "__len__") else None,
            "batch_size": source.batch_size,
            "shuffle": plan.shuffle,
            "name": plan.name if source.reorders else None,
            **source.settings(),
        }

    def changes(self, state: StateDict) -> list[str]:
        """In words, why the epoch of `state` cannot go on."""
        pairs = {name: (state.get(name, value), value) for name, value in self.settings().items()}
        return [f"{name} was {then} and is {now}" for name, (then, now) in pairs.items() if then != now]

    def state_dict(self) -> StateDict:
        position = self.position
        cursor = position.cursor if position.batch else None
        return {
            "epoch": position.epoch,
            "batch": position.batch,
            "step": position.step,
            "cursor": cursor and {**copy.deepcopy(cursor), "batch": position.batch},
            "seed": self.seed,
            "number": self.number,
            "only_looked": self.only_looked,
            **self.settings(),
            **self.plan.source.state_dict(),
        }

    def restore(self, state: StateDict, begin_again: bool = False) -> None:
        """Load a state dict, unless its epoch would go on with other rows."""
        if begin_again or self.plan.resume == "epoch":
            state = {**state, **self.settings(), "batch": 0}
        if state["batch"] and (changes := self.changes(state)):
            raise CheckpointError(
                f"this loader was saved in mid-epoch, and its batches have changed: {', '.join(changes)}",
                hint=f"resume with the same data and settings, or {BEGIN_AGAIN}",
            )
        self.go_to(state)
        self.restored = state

    def go_to(self, state: StateDict) -> None:
        self.plan.source.load_state_dict(state)
        cursor = state.get("cursor")
        cursor = cursor if cursor and cursor["batch"] == state["batch"] else None
        self.position = Position(state["epoch"], state["batch"], state["step"], cursor, loaded=True)
        self.seed, self.number = state["seed"], state["number"]
        self.loop, self.extra_passes, self.only_looked = None, 0, state.get("only_looked", False)

    def end_epoch(self) -> None:
        self.position = Position(self.position.epoch + 1, 0, self.position.step)
        self.loop, self.extra_passes = None, 0


class LoaderRegistry:
    """Numbers a Run's loaders, and saves and restores those that the script has left out of its state.

    Attributes:
        empty_passes: How many passes had nothing left of their epoch after a load.
    """

    def __init__(self, step: Step) -> None:
        self._step, self.empty_passes = step, 0
        self._loaders, self._ids = weakref.WeakValueDictionary[int, LoaderState](), itertools.count()
        self._counts: dict[int, int] = {}  # by kind, the latest last
        self._floor = 0  # the highest count that was forgotten
        self._alone: tuple[object, dict[int, int]] = None, {}  # a block of `alone`, and its counts
        self._left_out: dict[int, StateDict] = {}

    @property
    def loaders(self) -> list[LoaderState]:
        """Those that are alive, oldest first."""
        return list(self._loaders.values())

    def add(self, loader: LoaderState, generator: object) -> None:
        """Number a new loader, and give it an order of its own. `generator` is the one that it was given."""
        loader.number, source = key(loader.kind, self._count(loader.kind)), loader.plan.source
        if isinstance(source, Indexed) and source.reorders and loader.plan.name is None:
            own = source.generator = generator or source.generator
            # As with DataLoaders, two generators of one seed give one order, and one generator gives two.
            if own is None or any(getattr(one.plan.source, "generator", None) is own for one in self.loaders):
                length = len(source.dataset) if loader.plan.shuffle else None
                source.turn = self._count(key("order", length, own is None)) - (own is None)
        if not self._step.alone:
            self._loaders[next(self._ids)] = loader

    def _count(self, kind: int) -> int:
        """Count one more of a kind. Under `run.alone` it counts in a copy, since the others do not."""
        counts = self._counts
        if self._step.alone:
            if self._alone[0] is not self._step.mesh:
                self._alone = self._step.mesh, dict(counts)
            counts = self._alone[1]
        counts[kind] = counts.pop(kind, self._floor) + 1
        if len(self._counts) > _MOST_KINDS:  # as where each round trains on new data
            self._floor = max(self._floor, self._counts.pop(next(iter(self._counts))))
        return counts[kind]

    def state_dict(self) -> StateDict:
        return {"counts": dict(self._counts), "floor": self._floor}

    def load_state_dict(self, state: StateDict) -> None:
        self._counts, self._floor = dict(state["counts"]), state["floor"]

    def left_out(self) -> dict[int, StateDict]:
        """The state dicts of all loaders, by number. Those that the save then asks for drop out of it."""
        self._left_out = {one.number: one.state_dict() | {"kind": one.kind} for one in self.loaders}
        for state in self._left_out.values():
            (state["cursor"] or {}).pop("states", None)  # a stream's own state may be unfit to store
        return self._left_out

    def note_saved(self, loader: LoaderState) -> None:
        self._left_out.pop(loader.number, None)

    def restore_left_out(self, left_out: dict[int, StateDict]) -> bool:
        """Restore from `left_out` the loaders that are not restored yet. Returns whether there were any."""
        taken = {loader.number for loader in self.loaders if loader.restored}
        free, found = {number: one for number, one in left_out.items() if number not in taken}, False
        # One that is made anew each time has another number now, and stands for the latest of its kind.
        for loader in sorted(self.loaders, key=lambda loader: loader.number in free)[::-1]:
            alike = [number for number, state in free.items() if state["kind"] == loader.kind]
            if alike and not loader.restored and not loader.loop:
                state, found = free.pop(loader.number if loader.number in alike else alike[-1]), True
                loader.restore(state, begin_again=bool(loader.changes(state)))
        return found
