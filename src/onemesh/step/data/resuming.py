"""Make a resumed script go on with the random numbers and the loaders of an unbroken run.

It *repeats* the lines between the load and the work that is left to do, and they may draw numbers and read
loaders. So what was restored is put back once more when the script enters the loops in which it saved. Where
those cannot be found, a loader that goes on tells the moment. Training ends the wait in any case.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

from onemesh._util import pytree
from onemesh._util.seeds import key
from onemesh.step.current import generators
from onemesh.step.current.batch import Batch
from onemesh.step.current.current_batch import Holder
from onemesh.step.current.step import Step
from onemesh.step.data.bookmark import State
from onemesh.step.data.loops import Loops, Stack, Stage, shared, stack, to_last_loop
from onemesh.step.data.register import Register
from onemesh.step.data.split import new_batch


class Resuming:
    """The part of the run's state that repeated lines could shift.

    A *goal* is a path of loops and calls, with a snapshot to put back at each of its loops. A save below
    the loop that trained has that loop as a goal too, with the snapshot of when it was left. For a run that
    goes on in that loop has not yet come to the lines below it.

    Attributes:
        trainings: How many backward passes and optimizer steps there were.
    """

    def __init__(self, step: Step, register: Register, undo: contextlib.ExitStack) -> None:
        self._step, self._register, self._loops = step, register, Loops()
        self.trainings, self._trains_by = 0, ""
        self._trained: Stack = []  # where the script last did so
        self._worked: Stack = []  # or got a batch
        self._splits = weakref.WeakSet[Batch]()
        self._left: State | None = None  # a goal
        self._saved: State | None = None  # the run's state, while lines are repeated
        self._snapshot: State = {}
        self._own: list[tuple[Any, Any]] = []  # the script's generators, and their states
        self._gone_on: Stack = []  # where a loader last did
        self._base: list[Stage] = []  # the path of the load
        self._entered: set[tuple[int, int]] = set()  # by goal and stage
        # The frame of the last loop, its lines that are yet to pass, and whether they are repeated.
        self._last: tuple[FrameType, range, bool] | None = None
        step.events.batch_given.listen(self._batch_given)
        step.events.loss_reduced.listen(functools.partial(self._trains, "backward"))
        step.events.optimizer_stepped.listen(functools.partial(self._trains, "optimizer"))
        undo.callback(self._close)

    def _batch_given(self, batch: Batch, _: object) -> None:
        if not self._step.alone:
            self._worked, seeding = stack(), self._step.seeding
            if batch.name == key(seeding.seed, "split", seeding.counts["splits"]):
                self._splits.add(batch)

    def _trains(self, by: str, _: object) -> None:
        if self._step.alone:
            return
        if self._saved and self._trains_by in (by, ""):  # a backward may only warm up
            self._finish()
        if not self._saved:
            self._trained = self._worked = stack()
            self.trainings, self._trains_by, self._left = self.trainings + 1, by, None

    @contextlib.contextmanager
    def training_loop(self) -> Iterator[None]:
        """The life of `epochs` or `steps`."""
        start = self._trained = stack()
        self._left = None
        try:
            yield
        finally:
            self.note_leaving(to_last_loop(self._loops.path(start))[:-1])

    def note_leaving(self, now: list[Stage] | None = None) -> None:
        """Take a snapshot if the script has left a loop in which it trained, and so is only at `now`."""
        if self._trained and not self._step.alone:
            path = self._loops.path(self._trained)
            common = shared(path, self._loops.path(stack()) if now is None else now)
            depth = next((at for at, stage in enumerate(path, 1) if stage.head and at > common), 0)
            if depth and (self._left is None or depth < len(self._left["path"])):
                ended = {
                    one.number: one.state_dict() for one in self._register.marks if not one.position.batch
                }
                snapshot = self._take() | {"positions": ended}
                self._left = {"path": [stage.name for stage in path[:depth]], "snapshot": snapshot}

    def _take(self) -> State:
        step = self._step
        with step.current.using(None):  # a batch keeps its own state in torch's generator
            state: State = {"generators": generators.state_dict(step.device)}
        state["loaders"] = self._register.state_dict()
        if last := next((one for one in step.current.batches if one in self._splits), None):
            draws = step.keys.states() if last is step.batch else last.draws.states
            state["split"] = [last.global_rows, last.name, last.trained, draws]
        return step.seeding.state_dict() | state

    def state_dict(self) -> State:
        if self._saved and self._trains_by:  # it has not trained since the load, so this save is repeated
            self._put_back(self._saved)
            return self._take() | {name: self._saved.get(name) for name in ("resume", "split")}
        self._finish()
        self.note_leaving()
        path, trained = self._loops.path(stack()), self._loops.path(self._trained)
        if self._worked:  # a loop without work, as one over folders to save in, is not where it goes on
            path = path[: shared(path, self._loops.path(self._worked))]
        path = to_last_loop(path)
        goal: State = {"path": [stage.name for stage in path]}
        if path and shared(path, trained) == len(path) and trained[len(path) - 1].line > path[-1].line:
            goal["lines"] = path[-1].line - path[-1].head.start  # its body saves first, and so repeats more
        goals = [goal] * bool(path)
        if self._left:
            goals.append(self._left | {"more": shared(path, trained) < len(path)})
        resume = {"goals": goals, "trains_by": self._trains_by, "left_out": self._register.left_out()}
        return self._take() | {"resume": resume}

    def load_state_dict(self, state: State, resumes: bool, members: Any) -> None:
        """Unless it `resumes`, or a loader was restored with it, the load begins a new run."""
        self._finish()
        now, saved, marks = self._register.state_dict(), state.get("loaders", {}), self._register.marks
        loaders = now | saved | {"counts": now["counts"] | saved.get("counts", {})}
        state = {"resume": {"goals": [], "trains_by": "", "left_out": {}}, **state, "loaders": loaders}
        for mark in marks:
            mark.restored = mark.restored if mark.position.loaded else None
        self._own = [
            (one, generators.own_state(one)) for _, one in pytree.leaves(members) if generators.is_own(one)
        ]
        self._put_back(state)
        if not resumes and not any(mark.restored for mark in marks):
            return
        self._register.adopt(state["resume"]["left_out"])
        self._saved, self._trains_by, self._left = state, state["resume"]["trains_by"], None
        self._base, self._entered, self._gone_on = self._loops.path(stack()), set(), []
        paths, open_ = [goal["path"] for goal in state["resume"]["goals"]], {one.name for one in self._base}
        if paths and paths[0][-1] not in open_:  # else it was loaded inside that loop, and repeats nothing
            self._loops.watch({name for path in paths for name in path} - open_, self._line)

    def _put_back(self, snapshot: State) -> None:
        self._snapshot = snapshot
        self._step.seeding.load_state_dict(snapshot)
        self._register.load_state_dict(snapshot["loaders"])
        with self._step.current.using(None):
            generators.load_state_dict(self._step.device, snapshot["generators"])
        for generator, own in self._own:
            generators.set_own_state(generator, own)
        for mark in self._register.marks:
            if (state := mark.restored) and not mark.leader:
                state = state if state["batch"] else snapshot.get("positions", {}).get(mark.number, state)
                if mark.position.step != state["step"] or not mark.position.loaded:
                    mark.go_to(state)

    def _arrive(self, snapshot: State) -> None:
        """Put back all, and also the batch of the last `run.split`, which keys the draws up to the next."""
        self._put_back(snapshot)
        current, saved, batch = self._step.current, snapshot.get("split"), None
        if current.chosen or not all(one in self._splits for one in current.batches):
            return
        if saved:
            rows, name, trained, draws = saved
            self._splits.add(batch := new_batch(self._step, rows, name))
            batch.draws.states, batch.trained = draws, trained
        if batch or current.batch:
            current.give(Holder("split"), batch)

    def _line(self, frame: FrameType, line: int, heads_a_loop: bool) -> None:
        assert self._saved
        if self._last:
            if frame is self._last[0] and line not in self._last[1]:
                if self._last[2]:
                    self._arrive(self._saved)
                self._finish()
        elif heads_a_loop:
            self._enter(frame, self._saved)

    def _enter(self, frame: FrameType, saved: State) -> None:
        """The script is at the head of a loop, which may be on the way to a goal."""
        path = self._loops.path(stack())
        new = [stage.name for stage in path[shared(path, self._base) :]]
        for number, goal in enumerate(saved["resume"]["goals"] if new else ()):
            names = goal["path"]
            end = next((at for at in range(len(names) + 1) if names[:at][-len(new) :] == new), 0)
            if end and (number, end) not in self._entered and (end == len(names) or "snapshot" not in goal):
                self._entered.add((number, end))
                self._register.adopt(saved["resume"]["left_out"])
                self._arrive(goal.get("snapshot", saved))
                if end == len(names) and not goal.get("more"):
                    head, lines = path[-1].head, goal.get("lines", 0)
                    self._last = frame, range(head.start, max(head.stop, head.start + lines + 1)), lines > 0
                return

    def loader_goes_on(self, has_work: bool, surely: bool) -> None:
        """A loop over a loader begins, which `has_work` left from before the load, or not.

        Unless this is `surely` where the script goes on, it may be a repeated look at the data.
        """
        if not self._saved or self._step.alone:
            return
        made_in_head = self._last and self._register.adopt(self._saved["resume"]["left_out"])
        if made_in_head or (has_work and stack() != self._gone_on):  # once for all loaders of a `zip`
            self._put_back(self._snapshot)
            self._gone_on = stack()
            if surely and not self._entered:
                self._finish()

    def long_pass(self, going: bool) -> None:
        """A pass over a loader has come to its second batch, or has ended. It is not slowed meanwhile."""
        self._loops.pause(going)

    @property
    def blind(self) -> bool:
        """Whether neither a loop nor training will end the wait."""
        return bool(self._saved and not self._trains_by and not self._saved["resume"]["goals"])

    def stage_is_over(self) -> None:
        """The loop that was entered last had ended before the save, which another entry of it made."""
        if self._last and self._saved:
            self._last, self._entered = None, self._entered - {max(self._entered, key=lambda one: one[1])}

    def _close(self) -> None:
        self._finish()
        self._trained = []

    def _finish(self) -> None:
        self._loops.unwatch()
        self._saved, self._last, self._snapshot, self._own = None, None, {}, []
