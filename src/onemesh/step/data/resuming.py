"""Make a resumed script go on with the random numbers and the loaders of an unbroken run.

    run.resume(folder, state)
    evaluate(valid)                             # repeated: it draws numbers, and moves a loader
    for epoch in range(state["epoch"], 9):      # so here, all that was restored is put back once more

A checkpoint notes the loops in which it was saved, and the resumed script is traced until it enters them.
Where they cannot be found, the moment is when a restored loader goes on. Training ends the wait in any case.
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
from onemesh.step.data.loader_state import LoaderRegistry, StateDict
from onemesh.step.data.script_loops import Loops, Stack, Stage, common_start, stack, to_last_loop
from onemesh.step.data.split import new_batch


class Resuming:
    """The part of the run's state that repeated lines could shift.

    A *goal* is a path of loops and calls, with a snapshot to put back at each of its loops. The first is that
    of the save. A save below the loop that trained has that loop as a second goal, with the snapshot from
    when it was left, since a run that goes on in that loop has not yet come to the lines below it.

    Attributes:
        trainings: How many backward passes and optimizer steps there were.
    """

    def __init__(self, step: Step, registry: LoaderRegistry, patches: contextlib.ExitStack) -> None:
        self._step, self._registry, self._loops = step, registry, Loops()
        self.trainings, self._trains_by = 0, ""  # "backward" or "optimizer", whichever came last
        self._trained_at: Stack = []  # where the script last trained
        self._worked_at: Stack = []  # where it last trained or got a batch
        self._splits = weakref.WeakSet[Batch]()
        self._left_loop: StateDict | None = None  # the goal for a training loop that it has left
        self._saved: StateDict | None = None  # the loaded state, as long as lines are repeated
        self._snapshot: StateDict = {}  # the one that was put back last
        self._generators: list[tuple[Any, Any]] = []  # the script's generators, and their states
        self._gone_on_at: Stack = []  # where a restored loader last went on
        self._loaded_at: list[Stage] = []
        self._entered: set[tuple[int, int]] = set()  # the loops that were entered, by goal and depth
        # The frame of a goal's last loop, its lines that are yet to pass, and whether they are repeated.
        self._last_loop: tuple[FrameType, range, bool] | None = None
        step.events.batch_given.listen(self._batch_given)
        step.events.loss_reduced.listen(functools.partial(self._trains, "backward"))
        step.events.optimizer_stepped.listen(functools.partial(self._trains, "optimizer"))
        patches.callback(self._close)

    def _batch_given(self, batch: Batch, _: object) -> None:
        if not self._step.alone:
            self._worked_at, seeding = stack(), self._step.seeding
            if batch.name == key(seeding.seed, "split", seeding.splits):
                self._splits.add(batch)

    def _trains(self, by: str, _: object) -> None:
        if self._step.alone:
            return
        if self._saved and self._trains_by in (by, ""):  # a backward may only warm up
            self._finish()
        if not self._saved:
            self._trained_at = self._worked_at = stack()
            self.trainings, self._trains_by, self._left_loop = self.trainings + 1, by, None

    @contextlib.contextmanager
    def training_loop(self) -> Iterator[None]:
        """A block around `epochs` or `steps`, which count as training even if they give nothing."""
        start = self._trained_at = stack()
        self._left_loop = None
        try:
            yield
        finally:
            self.note_leaving(to_last_loop(self._loops.path(start))[:-1])

    def note_leaving(self, now: list[Stage] | None = None) -> None:
        """Take a snapshot if the script has left a loop in which it trained, and is only at `now`."""
        if self._trained_at and not self._step.alone:
            path = self._loops.path(self._trained_at)
            common = common_start(path, self._loops.path(stack()) if now is None else now)
            depth = next((at for at, stage in enumerate(path, 1) if stage.head and at > common), 0)
            if depth and (self._left_loop is None or depth < len(self._left_loop["path"])):
                ended = {
                    one.number: one.state_dict() for one in self._registry.loaders if not one.position.batch
                }
                snapshot = self._snapshot_now() | {"positions": ended}
                self._left_loop = {"path": [stage.name for stage in path[:depth]], "snapshot": snapshot}

    def _snapshot_now(self) -> StateDict:
        step = self._step
        with step.current.using(None):  # a batch keeps its own state in torch's generator
            state: StateDict = {"generators": generators.state_dict(step.device)}
        state["loaders"] = self._registry.state_dict()
        if last := next((one for one in step.current.batches if one in self._splits), None):
            draws = step.keys.states() if last is step.batch else last.draws.states
            state["split"] = [last.global_rows, last.name, last.trained, draws]
        return step.seeding.state_dict() | state

    def state_dict(self) -> StateDict:
        if self._saved and self._trains_by:  # it has not trained since the load, so this save is repeated
            self._put_back(self._saved)
            return self._snapshot_now() | {name: self._saved.get(name) for name in ("resume", "split")}
        self._finish()
        self.note_leaving()
        path, trained = self._loops.path(stack()), self._loops.path(self._trained_at)
        if self._worked_at:  # a loop without work, as one over folders to save in, is not where it goes on
            path = path[: common_start(path, self._loops.path(self._worked_at))]
        path = to_last_loop(path)
        goal: StateDict = {"path": [stage.name for stage in path]}
        if path and common_start(path, trained) == len(path) and trained[len(path) - 1].line > path[-1].line:
            goal["lines"] = path[-1].line - path[-1].head.start  # its body saves first, and so repeats more
        goals = [goal] * bool(path)
        if self._left_loop:
            goals.append(self._left_loop | {"more": common_start(path, trained) < len(path)})
        resume = {"goals": goals, "trains_by": self._trains_by, "left_out": self._registry.left_out()}
        return self._snapshot_now() | {"resume": resume}

    def load_state_dict(self, state: StateDict, resumes: bool, members: Any) -> None:
        """Restore `state`. If it `resumes`, or a loader was restored with it, wait for the goals' loops."""
        self._finish()
        now, saved, alive = self._registry.state_dict(), state.get("loaders", {}), self._registry.loaders
        loaders = now | saved | {"counts": now["counts"] | saved.get("counts", {})}
        state = {"resume": {"goals": [], "trains_by": "", "left_out": {}}, **state, "loaders": loaders}
        for loader in alive:
            loader.restored = loader.restored if loader.position.loaded else None
        own = [one for _, one in pytree.leaves(members) if generators.is_own(one)]
        self._generators = [(one, generators.own_state(one)) for one in own]
        self._put_back(state)
        if not resumes and not any(loader.restored for loader in alive):
            return
        self._registry.restore_left_out(state["resume"]["left_out"])
        self._saved, self._trains_by, self._left_loop = state, state["resume"]["trains_by"], None
        self._loaded_at, self._entered, self._gone_on_at = self._loops.path(stack()), set(), []
        paths, open_ = (
            [goal["path"] for goal in state["resume"]["goals"]],
            {one.name for one in self._loaded_at},
        )
        if paths and paths[0][-1] not in open_:  # else it was loaded inside that loop, and repeats nothing
            self._loops.watch({name for path in paths for name in path} - open_, self._on_line)

    def _put_back(self, snapshot: StateDict) -> None:
        self._snapshot = snapshot
        self._step.seeding.load_state_dict(snapshot)
        self._registry.load_state_dict(snapshot["loaders"])
        with self._step.current.using(None):
            generators.load_state_dict(self._step.device, snapshot["generators"])
        for generator, own in self._generators:
            generators.set_own_state(generator, own)
        for loader in self._registry.loaders:
            if (state := loader.restored) and not loader.loop:
                state = state if state["batch"] else snapshot.get("positions", {}).get(loader.number, state)
                if loader.position.step != state["step"] or not loader.position.loaded:
                    loader.go_to(state)

    def _arrive(self, snapshot: StateDict) -> None:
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

    def _on_line(self, frame: FrameType, line: int, heads_a_loop: bool) -> None:
        """Called before each traced line. The wait ends when the script is past the last loop's head."""
        assert self._saved
        if self._last_loop:
            if frame is self._last_loop[0] and line not in self._last_loop[1]:
                if self._last_loop[2]:
                    self._arrive(self._saved)
                self._finish()
        elif heads_a_loop:
            self._on_loop_head(frame, self._saved)

    def _on_loop_head(self, frame: FrameType, saved: StateDict) -> None:
        """The script is at the head of a loop, which may be on the way to a goal."""
        path = self._loops.path(stack())
        new = [stage.name for stage in path[common_start(path, self._loaded_at) :]]
        for number, goal in enumerate(saved["resume"]["goals"] if new else ()):
            names = goal["path"]
            end = next((at for at in range(len(names) + 1) if names[:at][-len(new) :] == new), 0)
            if end and (number, end) not in self._entered and (end == len(names) or "snapshot" not in goal):
                self._entered.add((number, end))
                self._registry.restore_left_out(saved["resume"]["left_out"])
                self._arrive(goal.get("snapshot", saved))
                if end == len(names) and not goal.get("more"):
                    head, lines = path[-1].head, goal.get("lines", 0)
                    self._last_loop = (
                        frame,
                        range(head.start, max(head.stop, head.start + lines + 1)),
                        lines > 0,
                    )
                return

    def loader_goes_on(self, has_work: bool, surely: bool) -> None:
        """A loop over a loader begins, which `has_work` left from before the load, or not.

        Unless this is `surely` where the script goes on, it may be a repeated look at the data.
        """
        if not self._saved or self._step.alone:
            return
        made_in_head = self._last_loop and self._registry.restore_left_out(self._saved["resume"]["left_out"])
        if made_in_head or (has_work and stack() != self._gone_on_at):  # once for all loaders of a `zip`
            self._put_back(self._snapshot)
            self._gone_on_at = stack()
            if surely and not self._entered:
                self._finish()

    def pause_tracing(self, paused: bool) -> None:
        """From the second batch of a pass to its end, so that a repeated evaluation runs at full speed."""
        self._loops.pause(paused)

    @property
    def has_no_other_sign(self) -> bool:
        """Whether only a loader can end the wait, since the checkpoint tells of no loop and no training."""
        return bool(self._saved and not self._trains_by and not self._saved["resume"]["goals"])

    def stage_is_over(self) -> None:
        """The save was made in a later run of the loop that was just entered, so wait for that one."""
        if self._last_loop and self._saved:
            self._last_loop, self._entered = (
                None,
                self._entered - {max(self._entered, key=lambda one: one[1])},
            )

    def _close(self) -> None:
        self._finish()
        self._trained_at = []

    def _finish(self) -> None:
        self._loops.unwatch()
        self._saved, self._last_loop, self._snapshot, self._generators = None, None, {}, []
