"""Fit a script: run it in a process of its own, and make sure that no stand-in has decided a size."""

import dataclasses
import os
import pickle
from typing import Any

from onemesh.job.launcher import Script
from onemesh.tools.fit.answer import Answer, Attempt, Question, Refusal
from onemesh.tools.sandbox.sandboxed_job import sandbox

_OTHER_STAND_INS = (2, 0)


def attempt(script: Script, question: Question) -> Attempt:
    """Run the script once."""
    with sandbox(question.write) as box:
        result = box.folder / "result"

        def prepare() -> Any:
            from onemesh.tools.fit.dry_run import DryRun

            return DryRun(question, os.fspath(result)).stage()

        mesh = (question.forced and question.forced.mesh) or question.mesh
        env = {"ONEMESH_MESH": mesh} if mesh else {}
        preload = ["onemesh.tools.fit.dry_run", *(question.spread.imports() if question.spread else ())]
        # The script's own output shows stand-ins as if they were losses.
        options: dict[str, Any] = {"preload": preload, "capture": True, "env": env, "grace": 0}
        outcome = box.run_job(script, 1, box.folder / "changes", prepare=prepare, **options)
        if outcome.interrupted:
            raise KeyboardInterrupt
        if result.exists():
            made: Attempt = pickle.loads(result.read_bytes())
        else:
            headline = outcome.report.partition("\n")[0].removeprefix("onemesh: ") or "status 0"
            message = f"the script's process ended before the fit did: {headline}"
            made = Attempt(Refusal(message, log=outcome.report))
        if isinstance(made.result, Answer):
            made.result.assumptions += [f"No size depends on this: {stop.message}" for stop in box.stops]
            return made
        if "exited with" in made.result.message:
            made.result.log = outcome.output
        box.read(made.result.log)
        hints = [*(f"{stop.message}; {stop.hint}" for stop in box.stops[-1:]), made.result.hint]
        made.result.hint = ". Also: ".join(filter(None, hints)) or None
        return made


def fit(script: Script, question: Question) -> Answer | Refusal:
    """The answer to a question, or why there is none."""
    first = attempt(script, question)
    if not first.numbers or isinstance(first.result, Refusal):
        return first.result
    for stand_in in _OTHER_STAND_INS:  # the script may not take one, as when it is an index
        other = attempt(script, dataclasses.replace(question, stand_in=stand_in, goes_on=False))
        if isinstance(other.result, Answer):
            if other.digest == first.digest:
                return first.result
            break
    return Refusal(
        "the size of a tensor depends on a value that the script reads, which a fit does not compute",
        "for the fit, give that number as a constant, at its worst case",
        " or ".join(first.numbers[:4]),
    )
