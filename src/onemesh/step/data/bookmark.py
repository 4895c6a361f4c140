"""Where a loader stands, and what keys its order and its random numbers."""

import copy
from dataclasses import dataclass
from typing import Any

from onemesh.errors import CheckpointError
from onemesh.step.data.arguments import Plan
from onemesh.step.data.cut import Cursor
from onemesh.step.data.sources import BEGIN_AGAIN

State = dict[str, Any]


@dataclass
class Position:
    epoch: int = 0
    batch: int = 0  # batches given in this epoch
    step: int = 0  # batches given in all epochs
    cursor: Cursor | None = None  # that of the batch that was given last
    loaded: bool = False  # whether no batch has been given since a load


@dataclass(eq=False)
class Bookmark:
    """All of a loader that a checkpoint holds."""

    plan: Plan
    seed: int
    kind: int  # from its name, or the outline of its data set
    position: Position
    number: int = 0  # from its kind, and how many of that kind came before
    leader: object = None  # the loop that moves the position
    side_passes: int = 0
    only_looked: bool = False  # whether all passes so far were made without training
    restored: State | None = None  # what it was loaded from

    def form(self) -> dict[str, Any]:
        plan, dataset = self.plan, self.plan.source.dataset
        samples = len(dataset) if hasattr(dataset, "__len__") else None
        form = {"samples": samples, "batch_size": plan.batch_size, "shuffle": plan.shuffle}
        return {**form, "name": plan.name if plan.source.reorders else None, **plan.source.form()}

    def changes(self, state: State) -> list[str]:
        """In words, why the epoch of `state` cannot go on."""
        form = {name: (state.get(name, value), value) for name, value in self.form().items()}
        return [f"{name} was {then} and is {now}" for name, (then, now) in form.items() if then != now]

    def state_dict(self) -> State:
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
            **self.form(),
            **self.plan.source.state_dict(),
        }

    def restore(self, state: State, begin_again: bool = False) -> None:
        if begin_again or self.plan.resume == "epoch":
            state = {**state, **self.form(), "batch": 0}
        if state["batch"] and (changes := self.changes(state)):
            raise CheckpointError(
                f"this loader was saved in mid-epoch, and its batches have changed: {', '.join(changes)}",
                hint=f"resume with the same data and settings, or {BEGIN_AGAIN}",
            )
        self.go_to(state)
        self.restored = state

    def go_to(self, state: State) -> None:
        self.plan.source.load_state_dict(state)
        cursor = state.get("cursor")
        cursor = cursor if cursor and cursor["batch"] == state["batch"] else None
        self.position = Position(state["epoch"], state["batch"], state["step"], cursor, loaded=True)
        self.seed, self.number = state["seed"], state["number"]
        self.leader, self.side_passes, self.only_looked = None, 0, state.get("only_looked", False)

    def end_epoch(self) -> None:
        self.position = Position(self.position.epoch + 1, 0, self.position.step)
        self.leader, self.side_passes = None, 0
