"""Whether a script that is started again, with its own checkpoint, goes on as if it had not stopped."""

import linecache
import re
from collections.abc import Iterator
from typing import Any

import torch

from onemesh._torch.patches import Original
from onemesh._util import callsite
from onemesh.tools.check.findings import diagnosis, hook
from onemesh.tools.check.findings.first_difference import describe, explain, is_real, rounding
from onemesh.tools.check.probe import RESUMED, Probe
from onemesh.tools.check.runner import Check, ScriptFailed
from onemesh.tools.check.trace import Kind, Note, Step
from onemesh.tools.report import Finding

_LOADS = re.compile(r"resume|ckpt_path|\bload(_state|_checkpoint)?\(")
CURES = {
    "resume": "save the epoch and the batches that are done; after the load, begin at that epoch, call "
    "`sampler.set_epoch(epoch)`, and skip those batches",
    "resumed draws": "seed the generator that picks the rows with the step's number added",
}


@diagnosis(Kind.RUN)
def same_steps(check: Check) -> Iterator[Finding]:
    """The several ranks go on from one rank's checkpoint, and must take its next steps."""
    n, resumes, saved = check.plan.ranks, check.trace.seen.get("resumes"), check.trace.seen.get("saved")
    if check.has_failed or resumes is None:
        return
    if saved is None or saved.step >= check.recording.steps:
        message = "not checked: a resume, as no step came after a checkpoint before the check's end"
        yield Note("not-checked", message, resumes.where, "pass arguments that make the script save sooner")
        return
    plan = check.recording.plan.follower(RESUMED, n, first_step=saved.step)
    run = check.run(plan, f"resuming on {n} ranks after step {saved.step}")
    if not run.outcome.ok and (check.recording.outcome.ok or not run.trace.steps):
        raise ScriptFailed(run, f"{n} ranks, when it resumes")
    if not run.trace.steps:
        what, values = "the number of steps, after a resume", "the resumed script takes no further step"
        yield explain(check, n, "resume", saved.step, what, saved.where, values)
        return
    kinds = ("loss", "gradient", "setting", "weight")
    apart = [
        (r, c)
        for r, t in enumerate(run.traces)
        for c in t.comparisons
        if c.kind in kinds and c.error > c.limit
    ]
    noises = rounding(check) if apart else {}
    for rank, one in apart:
        if is_real(one, noise := noises.get((one.step, one.name), 0)):
            values = describe(one, n, f"rank {rank} and one rank", noise)
            yield explain(check, n, "resume", one.step, f"{one.what}, after a resume", saved.where, values)
            return


@hook(Kind.DISTRIBUTED)
def keep_first_checkpoint(probe: Probe) -> None:
    """Keep the script's files as they are after its first checkpoint, if its code can load one."""
    seen, is_due = probe.trace.seen, False

    def save(original: Original, *args: Any, **kwargs: Any) -> Any:
        """A resume is tried from the script's first checkpoint."""
        nonlocal is_due
        if probe.number and not probe.rank and "saved" not in seen:
            files = {frame.f_code.co_filename for frame in callsite.frames()}
            own = (name for name in files if callsite.owner(name) is callsite.Owner.USER)
            is_due |= any(_LOADS.search("".join(linecache.getlines(name))) for name in own)
        return original(*args, **kwargs)

    def load(original: Original, *args: Any, **kwargs: Any) -> Any:
        """A finding about a resume names the last load before the first step: the data come before it."""
        if not probe.number and not probe.paused:
            seen.pop("loaded", None)
            probe.see("loaded")
        return original(*args, **kwargs)

    def end_step() -> None:
        """This step's backward has waited for all ranks, so they have written their files."""
        nonlocal is_due
        if is_due and "saved" not in seen and probe.step.start != probe.trace.steps[0].start:
            probe.keep_files(probe.number, None)
        is_due = False

    if probe.plan.reference is None and probe.plan.trial is None:
        probe.patches.wrap(torch, "save", save)
        probe.patches.wrap(torch, "load", load)
        probe.on_step_end.append(end_step)


@diagnosis(Kind.DISTRIBUTED)
def next_rows(check: Check) -> Iterator[Finding]:
    """If it starts with the saved weights, its first rows must not be those of an earlier step."""
    trace, plan = check.trace, check.recording.plan
    if "saved" not in trace.seen:
        return
    done = trace.seen["saved"].step
    purpose = f"starting again with the files of step {done}"
    again = check.run(plan.derive(RESUMED, steps=1, brief=True), purpose).trace
    if not again.steps or again.steps[0].start != trace.steps[done].start:  # it does not resume by itself
        return
    # After an epoch that was cut, a step's number no longer tells its batch.
    cut = any(one.trains and one.cut_at is not None and one.after < done for one in trace.passes)
    firsts = [one.after for one in trace.passes if one.trains and one.after < min(done, plan.steps)]
    rows = _rows(again.steps[0])
    repeated = [number for number in (firsts if cut else range(done)) if _rows(trace.steps[number]) == rows]
    if rows and repeated and rows != _rows(trace.steps[done]):
        where = (again.seen["loaded"].where if "loaded" in again.seen else None) or again.steps[0].where
        message = f"resumed after step {done}, the script trains on the rows of step {repeated[0] + 1} again"
        yield Finding("resume", message, where, CURES["resume" if firsts else "resumed draws"])


def _rows(step: Step) -> list[int]:
    return step.batch or (step.forwards[0].rows if step.forwards else [])
