"""One check: what it was asked, the runs of the script that it starts, and what it has found so far."""

import functools
import itertools
import math
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onemesh.errors import InvalidArgumentError
from onemesh.job.comm import mesh_shape
from onemesh.job.launcher import Outcome, Script, forking, resources
from onemesh.tools.check import probe
from onemesh.tools.check.trace import Kind, Note, Plan, Trace
from onemesh.tools.limits import MAX_GPUS
from onemesh.tools.report import Finding
from onemesh.tools.sandbox.sandboxed_job import Sandbox
from onemesh.tools.spread import Spread

SAME_ROWS = {"context", "tensor"}  # the axes of a mesh whose ranks hold those
_IDLE = 60.0  # seconds in which no rank works, after which a script without `om.Run` is ended


@dataclass(frozen=True)
class Request:
    """The command line. `mesh` holds the variables for `--mesh`, and `say` tells the user of each run."""

    script: Script
    n: int | None
    steps: int
    devices: str | None
    mesh: dict[str, str]
    spread: Spread | None
    write: Sequence[str]
    say: Callable[[str], None]

    @property
    def axes(self) -> dict[str, int]:
        return mesh_shape.parse((os.environ | self.mesh).get(mesh_shape.VARIABLE))


@dataclass(eq=False)
class Recording:
    """A run that has ended, with each rank's trace."""

    plan: Plan
    outcome: Outcome
    traces: list[Trace]

    @property
    def trace(self) -> Trace:
        """Rank 0's."""
        return self.traces[0]

    @property
    def steps(self) -> int:
        """Those that all ranks have taken."""
        return min(len(trace.steps) for trace in self.traces)

    @property
    def error(self) -> str:
        """Why it failed, in one line."""
        lines = self.outcome.report.splitlines() or ["no report"]
        errors = [line for line in lines[1:] if line[:1].isalpha() and not line.startswith("hint")]
        if errors and (place := lines[0].partition(" at ")[2]):
            return f"{errors[0]} at {place}"
        return (errors or lines)[0].removeprefix("onemesh: ")


@dataclass
class Summary:
    """The keys of a check's JSON, beside the common ones and `verdict`."""

    ranks: int
    steps: int = 0
    compared: dict[str, int] = field(default_factory=dict)  # how many of each thing
    largest: float | None = None  # relative difference in a gradient; None if none was compared
    amplifies: bool = False  # that is rounding, which the model makes unusually large
    difference: dict[str, Any] | None = None  # with `om.Run`, the one finding in more detail


class ScriptFailed(Exception):
    """The script could not be run, and no finding says why. `on` is, for example, "one rank"."""

    def __init__(self, run: Recording, on: str) -> None:
        output = "".join(run.outcome.output.splitlines(keepends=True)[-10:])
        super().__init__(f"could not run: the script fails on {on}\n{output}{run.outcome.report}")
        self.finding = Finding("error", f"the script fails on {on}: {run.error}")


class OtherKind(Exception):
    """The script makes an `om.Run` though its text has none, or the reverse."""


class Check:
    """What each diagnosis is given.

    Attributes:
        plan: That of the first run, before an adapter has changed it.
        recording: The first run, which the others follow.
        findings: Those so far, and the notes.
    """

    recording: Recording

    def __init__(
        self, request: Request, kind: Kind, box: Sandbox, gpus: int, install: Callable[[probe.Probe], None]
    ) -> None:
        self.request, self._box, self._gpus, self._install = request, box, gpus, install
        ranks, self._devices = _choose_ranks(request, kind, gpus)
        _require_few(ranks)
        self._env, spread = request.mesh if kind is Kind.RUN else {}, request.spread
        if request.spread:  # all runs need one seed. Forked ones hash alike as it is
            spread = replace(request.spread, seed=request.spread.seed or 0)
            self._env = self._env | (spread if forking.is_declined() else request.spread).variables()
        # Only a script with `om.Run` is sure not to ask for `cuda`.
        virtual = not self._devices and (kind is Kind.DISTRIBUTED or spread is not None)
        self.plan = Plan(kind, Path(tempfile.mkdtemp(dir=box.folder)), ranks, request.steps, virtual, spread)
        self.summary = Summary(ranks)
        self.findings: list[Finding] = []
        self._runs: dict[Path, Recording] = {}

    @property
    def traces(self) -> list[Trace]:
        """Those of the first run, by rank."""
        return self.recording.traces

    @property
    def trace(self) -> Trace:
        """Rank 0's."""
        return self.recording.trace

    @property
    def has_failed(self) -> bool:
        """Whether there is a finding that is no note."""
        return not all(isinstance(finding, Note) for finding in self.findings)

    def found(self, *kinds: str) -> bool:
        return any(finding.kind in kinds for finding in self.findings)

    def run(self, plan: Plan, purpose: str) -> Recording:
        """Run the script, unless this plan has been run already. The user is told the `purpose`."""
        if plan.folder not in self._runs:
            _require_few(plan.ranks)
            self.request.say(purpose)
            outcome = self._start(plan)
            if outcome.interrupted:
                sys.exit(outcome.code or 130)  # a script may end well when it is asked to
            self._runs[plan.folder] = Recording(plan, outcome, Trace.read(plan))
        return self._runs[plan.folder]

    def _start(self, plan: Plan) -> Outcome:
        script = self.request.script
        devices = ",".join(itertools.islice(itertools.cycle(self._devices), plan.ranks))  # may be shared
        preload = forking.guess_imports(script.source(), 2) + (plan.spread.imports() if plan.spread else [])
        if plan.virtual:
            preload += ["onemesh.tools.virtual_gpu.switch", "onemesh.tools.rehearsal.lockstep"]
        plan.folder.mkdir(exist_ok=True)
        return self._box.run_job(
            script,
            1 if plan.starts_ranks else plan.ranks,
            plan.path("files"),
            prepare=functools.partial(probe.attached, plan, self._install),
            preload=[*preload, self._install.__module__],
            env=resources.choose_devices(plan.ranks, devices or "cpu", self._gpus)[1] | self._env,
            capture=True,
            timeout=_IDLE if plan.kind is Kind.DISTRIBUTED else None,  # an `om.Run` has its own
        )


def _choose_ranks(request: Request, kind: Kind, gpus: int) -> tuple[int, list[str]]:
    """The number of ranks to compare with one, and the real GPUs that they get."""
    names = list(map(str, range(gpus)))
    if request.devices is not None:
        env = resources.choose_devices(None, request.devices, gpus)[1]  # a mistake in it costs no run
        given = request.devices.strip().strip(",").split(",") if env["CUDA_VISIBLE_DEVICES"] else []
        names = [name.strip().removeprefix("cuda:") for name in given]
    if kind is Kind.DISTRIBUTED:  # NCCL needs a GPU for each rank
        n, distinct = request.n or max(len(names), 2), list(dict.fromkeys(names))
        return (n, distinct) if len(distinct) >= n else (request.n or 2, [])
    if request.n is None and (least := math.prod(request.axes.values())) > 1:
        return least * (2 if request.axes.keys() <= SAME_ROWS else 1), names  # so that rows are divided too
    return request.n or (len(names) if len(names) > 1 else 3), names


def _require_few(ranks: int) -> None:
    """Refuse a number of ranks, however it was arrived at, that one machine cannot run."""
    if ranks > MAX_GPUS:
        raise InvalidArgumentError(
            f"onemesh check runs at most {MAX_GPUS} ranks, but was asked for {ranks}",
            hint="give -n, --mesh and --devices, or the script's own ranks, as for one small machine",
        )
