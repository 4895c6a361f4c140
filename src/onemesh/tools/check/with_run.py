"""The runs that make up the check of a script with `om.Run`, or of one that `spread` gives one."""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onemesh.errors import InvalidArgumentError
from onemesh.job.comm import mesh_shape
from onemesh.job.launcher import Outcome, forking, resources
from onemesh.tools.check import causes, imports
from onemesh.tools.check.findings import RESUMED, Log, log_path
from onemesh.tools.check.result import Interrupted, Remark, Request, Result, failure, last_error, require_few
from onemesh.tools.rehearsal.events import EventLog
from onemesh.tools.rehearsal.session import session
from onemesh.tools.sandbox.job import Sandbox
from onemesh.tools.spread import Spread

_MOST_RANKS = 7  # for an uneven split
_SAME_ROWS = {"context", "tensor"}  # the axes whose ranks hold those


class MakesNoRun(Exception):
    """The script only speaks of one."""


class Check:
    """One rank records; then the several follow it, and if need be another number of them, and a resume."""

    def __init__(self, request: Request, box: Sandbox, gpus: int) -> None:
        self._script, self._box, self._steps, self._say = request.script, box, request.steps, request.say
        n, devices, self._env, self._spread = request.n, request.devices, request.mesh, request.spread
        if spread := self._spread:  # all runs need one seed. Forked ones hash alike as it is
            self._spread = dataclasses.replace(spread, seed=spread.seed or 0)
            self._env = self._env | (self._spread if forking.is_declined() else spread).variables()
        self._axes = mesh_shape.parse((os.environ | request.mesh).get(mesh_shape.VARIABLE))
        if n is None and (least := math.prod(self._axes.values())) > 1:
            n = least * (2 if self._axes.keys() <= _SAME_ROWS else 1)  # so that the rows are divided too
        names = list(map(str, range(gpus))) if devices is None else devices.strip().strip(",").split(",")
        self._wanted, self._devices, self._gpus = n, [] if "cpu" in map(str.lower, names) else names, gpus
        self._shares = 1
        self._repeats: list[Log] = []
        self._notes: list[Remark] = []

    def __call__(self, folder: Path) -> Result:
        n = self._wanted or (len(self._devices) if len(self._devices) > 1 else 3)
        require_few(n)
        self._folder = folder
        os.environ.update(resources.thread_variables(n))
        imports.preload(self._script.source())
        result = self._check(n)
        if self._spread:
            result.report = self._spread.reword(result.report)
        if found := result.difference:
            values = f" ({found['values']})" if found["values"] else ""
            message = f"{found['what']} differs at step {found['step']}{values}: {found['explanation']}"
            result.findings = [Remark(found["cause"], found["where"], message, found["hint"])]
        result.notes = list(dict.fromkeys(self._notes))
        return result

    def _check(self, n: int) -> Result:
        self._say("running on 1 rank")
        outcome, (reference,) = self._run("one", 1, None)
        if not outcome.ok and not reference.cut:
            return failure(outcome, n, "one rank")
        if not reference.runs:
            raise MakesNoRun
        _require_steps(reference)
        if not outcome.ok:
            message = (
                f"not checked beyond step {reference.steps}: the script failed, perhaps since the check "
            )
            self._note(None, f"{message}had cut an epoch short: {last_error(outcome)}")
        self._notes += [Remark(*note) for note in reference.notes]
        self._say(f"running on {n} ranks")
        result = self._follow("many", n, reference, outcome.ok)
        if result.verdict == "same" and not any(rows % self._shares for rows in reference.rows):
            result = self._uneven(n // self._shares, reference, outcome.ok) or result
        if result.verdict == "same" and reference.resumes:
            result = self._resume(n, reference, outcome.ok) or result
        return result

    def _follow(self, label: str, n: int, reference: Log, must_end_well: bool) -> Result:
        outcome, logs = self._run(label, n, 0)
        self._shares = logs[0].shares
        causes.drop_own_prints(logs)
        self._notes += [Remark(*note) for log in logs for note in log.notes]
        cut_short = min(log.steps for log in logs) < reference.steps
        failed = not outcome.ok and (must_end_well or cut_short)
        if not failed and not cut_short and not causes.suspects(logs):
            return _same(n, reference, logs[0])
        found = causes.first_difference(reference, logs, self._rounding())
        if found is not None:
            return _different(n, reference, found)
        seed = causes.seed_of_a_rank(reference, logs)
        refusal = next(
            (line for line in outcome.report.splitlines() if "Error: all ranks must" in line), None
        )
        if refusal is not None and (seed or "data set" in refusal or "same global batch" in refusal):
            what = refusal.partition("Error: ")[2]
            return _explained(n, reference, logs[0].steps, what, None, "", "seed" if seed else "data", seed)
        if failed:
            return failure(outcome, n, f"{n} ranks, though it runs on one")
        if cut_short:
            values = f"{logs[0].steps} on {n} ranks, at least {reference.steps} on one"
            return _explained(n, reference, logs[0].steps, "the number of steps", None, values, "data", None)
        if any(f.kind == "gradient" and f.error > f.limit for f in logs[0].findings):
            # What differs in every run would pass for rounding.
            found = causes.by_chance(self._run(f"{label} again", 1, 0)[1][0])
        return _different(n, reference, found) if found else _same(n, reference, logs[0])

    def _rounding(self) -> list[Log]:
        if not self._repeats:
            self._say("telling rounding from faults, on 1 rank")
            self._repeats = [self._run(label, 1, nudge)[1][0] for label, nudge in (("up", 1), ("down", -1))]
        return self._repeats

    def _uneven(self, alike: int, reference: Log, must_end_well: bool) -> Result | None:
        """Equal shares hide a mean of the ranks' means, as `exact=False` or `om.local_map` may take."""
        if not reference.rows:
            return None
        n = alike * next(n for n in itertools.count(2) if any(rows % n for rows in reference.rows))
        if n > _MOST_RANKS or self._axes.keys() - _SAME_ROWS:
            self._note(None, f"not checked: an uneven split of a batch, as on {n} ranks")
            return None
        self._say(f"running on {n} ranks, for an uneven split")
        result = self._follow("uneven", n, reference, must_end_well)
        if result.verdict == "error":
            self._note(None, f"not checked: an uneven split of a batch, as the script fails on {n} ranks")
        return result if result.verdict == "different" else None

    def _resume(self, n: int, reference: Log, must_end_well: bool) -> Result | None:
        """The several ranks go on from one rank's checkpoint, and must take its next steps."""
        if reference.saved is None or reference.saved[0] >= reference.steps:
            message = "not checked: a resume, as no step came after a checkpoint before the check's end"
            self._note(reference.resumes, message, "pass arguments that make the script save sooner")
            return None
        step, where = reference.saved
        self._say(f"resuming on {n} ranks after step {step}")
        outcome, logs = self._run(RESUMED, n, 0, step)
        if not outcome.ok and (must_end_well or logs[0].steps <= step):
            return failure(outcome, n, f"{n} ranks, when it resumes")
        found = causes.after_resume(logs, self._rounding) if logs[0].steps > step else None
        if found is None and logs[0].steps > step:
            return None
        what = found.finding.what if found else "the number of steps"
        values = _values(n, found) if found else "the resumed script takes no further step"
        step = found.finding.step if found else step
        return _explained(n, reference, step, f"{what}, after a resume", where, values, "resume", None)

    def _note(self, where: str | None, message: str, hint: str = "") -> None:
        self._notes.append(Remark("not-checked", where, message, hint))

    def _run(self, label: str, n: int, nudge: int | None, start: int = 0) -> tuple[Outcome, list[Log]]:
        # A script for one device may well say `cuda`.
        spread, virtual = self._spread, n * (self._spread is not None and not self._devices)
        prepare = functools.partial(_attach, spread, virtual, self._folder, label, nudge, self._steps, start)
        preload = [*forking.guess_imports(self._script.source(), 2), "onemesh.tools.check.probe"]
        preload += [
            *(spread.imports() if spread else ()),
            *["onemesh.tools.virtual_gpu.switch"] * bool(virtual),
        ]
        devices = ",".join(itertools.islice(itertools.cycle(self._devices), n))  # ranks may share a GPU
        env = resources.choose_devices(n, devices or "cpu", self._gpus)[1] | self._env
        options: dict[str, Any] = {"env": env, "capture": True, "preload": preload}
        outcome = self._box.run_job(self._script, n, self._folder / label, prepare=prepare, **options)
        if outcome.interrupted:
            raise Interrupted(outcome.code)
        return outcome, [Log.read(log_path(self._folder, label, rank)) for rank in range(n)]


@contextlib.contextmanager
def _attach(spread: Spread | None, virtual: int, folder: Path, *args: Any) -> Iterator[None]:
    from onemesh.tools.check import probe

    with contextlib.ExitStack() as stack:
        if virtual:
            stack.enter_context(session(virtual, EventLog(tempfile.mkdtemp(dir=folder))))
        stack.enter_context(probe.attached(spread, folder, *args))
        yield


def _require_steps(log: Log) -> None:
    if not log.steps or not log.backwards:
        raise InvalidArgumentError(
            "onemesh check compares training steps, but the script never steps: it called `backward` "
            f"{log.backwards} times and an optimizer's `step` {log.steps} times",
            hint="pass the arguments that make it train, after the script's name",
        )


def _same(n: int, reference: Log, log: Log) -> Result:
    words = {"batch": "batch fields", "draw": "draws", "output": "module outputs", "loss": "losses"}
    words |= {"gradient": "gradients", "weight": "weights"}
    compared = {word: sum(f.kind == kind for f in log.findings) for kind, word in words.items()}
    largest = max((f.error for f in log.findings if f.kind == "gradient" and f.error < math.inf), default=0.0)
    return Result("same", n, reference.steps, compared, largest, causes.suspects([log]))


def _values(n: int, found: causes.Difference) -> str:
    finding = found.finding
    runs = "two runs on one rank" if found.cause == "unseeded" else f"rank {found.rank} and one rank"
    if isinstance(finding.facts.get("found"), int | float):
        values = f"{finding.facts['found']:.7g} on {n} ranks, {finding.facts['expected']:.7g} on one"
    elif finding.facts.get("factor"):
        values = f"on {n} ranks it is {finding.facts['factor']:.3g} times that on one"
    elif finding.error == math.inf:
        values = f"{runs} disagree in shape, or in what is None, zero or NaN"
    else:
        rounding = max(found.noise, finding.limit)
        values = f"{runs} are {finding.error:.1e} apart (relative); rounding explains {rounding:.0e}"
    return values


def _different(n: int, reference: Log, found: causes.Difference) -> Result:
    finding, values = found.finding, _values(n, found)
    return _explained(
        n, reference, finding.step, finding.what, finding.where, values, found.cause, found.where
    )


def _explained(
    n: int, reference: Log, step: int, what: str, where: str | None, values: str, cause: str, seed: str | None
) -> Result:
    cause = "path" if reference.spread and cause != "local_map" else cause
    explanation, hint = causes.CAUSES[cause]
    explanation += f" ({seed})" if cause == "seed" else ""
    difference = {"step": step + 1, "what": what, "where": where, "values": values, "cause": cause}
    return Result(
        "different", n, reference.steps, difference=difference | {"explanation": explanation, "hint": hint}
    )
