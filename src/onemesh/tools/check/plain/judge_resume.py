"""Whether a script that starts again goes on from its own checkpoint with the rows that were next."""

import linecache
import re
from collections.abc import Iterator
from typing import Any

import torch

from onemesh._torch.patches import Original, Patches
from onemesh._util import callsite
from onemesh.tools.check import own_checkpoints
from onemesh.tools.check.plain.cures import CURES, cure
from onemesh.tools.check.plain.runs import Runs
from onemesh.tools.check.plain.trace import State, Step
from onemesh.tools.check.result import Remark

_FOLDER = "resumed"
_LOADS = re.compile(r"resume|ckpt_path|\bload(_state|_checkpoint)?\(")
CURES |= {
    "resume": {
        "": "save the epoch and the batches that are done; after the load, begin at that epoch, call "
        "`sampler.set_epoch(epoch)`, and skip those batches"
    },
    "resumed draws": {"": "seed the generator that picks the rows with the step's number added"},
}


class Saves:
    """Keeps the script's files as they are after its first checkpoint, if its code can load one."""

    def __init__(self, state: State) -> None:
        self._state, self._due = state, False

    def install(self, patches: Patches) -> None:
        if self._state.plan.records and self._state.plan.trial is None:
            patches.wrap(torch, "save", self._save)
            patches.wrap(torch, "load", self._load)

    def end_step(self) -> None:
        """This step's backward has waited for all ranks, so they have written their files."""
        state = self._state
        if self._due and "saved" not in state.trace.seen and state.step.start != state.trace.steps[0].start:
            state.trace.see("saved")
            own_checkpoints.copy_changes(state.plan.folder / _FOLDER / state.plan.path("files").name)
        self._due = False

    def _save(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if self._state.number and not self._state.rank and "saved" not in self._state.trace.seen:
            files = {frame.f_code.co_filename for frame in callsite.frames()}
            texts = (
                "".join(linecache.getlines(name))
                for name in files
                if callsite.owner(name) is callsite.Owner.USER
            )
            self._due |= any(map(_LOADS.search, texts))
        return original(*args, **kwargs)

    def _load(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if not self._state.number and not self._state.hidden:
            self._state.trace.seen.pop("loaded", None)  # the data come before the checkpoint
            self._state.trace.see("loaded")
        return original(*args, **kwargs)


def judge(runs: Runs) -> Iterator[Remark]:
    trace = runs.traces[0]
    if "saved" not in trace.seen:
        return
    done = trace.seen["saved"]["step"]
    again = runs.again(_FOLDER, f"starting again with the files of step {done}", steps=1, brief=True).traces[
        0
    ]
    if not again.steps or again.steps[0].start != trace.steps[done].start:  # it does not resume by itself
        return
    # After an epoch that was cut, a step's number no longer tells its batch.
    cut = any(one.trains and one.cut_at is not None and one.after < done for one in trace.passes)
    firsts = [one.after for one in trace.passes if one.trains and one.after < min(done, runs.many.plan.steps)]
    rows = _rows(again.steps[0])
    repeated = [number for number in (firsts if cut else range(done)) if _rows(trace.steps[number]) == rows]
    if rows and repeated and rows != _rows(trace.steps[done]):
        where = again.seen.get("loaded", {}).get("where") or again.steps[0].where
        message = f"resumed after step {done}, the script trains on the rows of step {repeated[0] + 1} again"
        yield Remark("resume", where, message, cure("resume" if firsts else "resumed draws", trace))


def _rows(step: Step) -> Any:
    return step.batch or (step.calls and step.calls[0]["rows"])
