"""The runs of a script that the judges look at, and ask for."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from onemesh.job.launcher import Outcome
from onemesh.tools.check.plain import epochs
from onemesh.tools.check.plain.trace import Plan, Trace
from onemesh.tools.check.result import Interrupted, Remark, Request, Result
from onemesh.tools.sandbox.job import Sandbox

_IDLE = 60.0  # seconds in which no rank works


@dataclasses.dataclass(frozen=True)
class Run:
    """One that has ended."""

    plan: Plan
    outcome: Outcome
    traces: list[Trace]


@dataclasses.dataclass(frozen=True)
class Starter:
    """`env` names the real GPUs, one for each rank; without it the ranks get virtual ones.

    `attach(plan)` is the block in which a rank runs the script.
    """

    request: Request
    box: Sandbox
    env: Mapping[str, str]
    attach: Any

    def __call__(self, plan: Plan, purpose: str) -> Run:
        self.request.say(purpose)
        env = dict(self.env)
        if env:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(env["CUDA_VISIBLE_DEVICES"].split(",")[: plan.size])
        plan.folder.mkdir(exist_ok=True)
        outcome = self.box.run_job(
            self.request.script,
            1 if plan.alone else plan.size,
            plan.path("files"),
            prepare=functools.partial(self.attach, plan),
            preload=["onemesh.tools.virtual_gpu.switch"],
            env=env,
            capture=True,
            timeout=_IDLE,
        )
        if outcome.interrupted:
            raise Interrupted(outcome.code)
        return Run(plan, outcome, Trace.read(plan))


class Runs:
    """That of the several ranks, and others that start when they are first needed.

    Attributes:
        remarks: Those of the judges so far.
    """

    def __init__(self, many: Run, start: Starter) -> None:
        self.many, self.traces, self._start = many, many.traces, start
        self.epochs, self.result = epochs.of(many.plan, many.traces), Result("incomplete", many.plan.ranks)
        self.steps = min(len(trace.steps) for trace in self.traces)
        self.remarks: list[Remark] = []

    def found(self, *kinds: str) -> bool:
        return any(remark.kind in kinds for remark in self.remarks)

    def again(self, folder: str, purpose: str, **changes: Any) -> Run:
        """Another run of the several ranks."""
        plan = self.many.plan
        return self._start(dataclasses.replace(plan, folder=plan.folder / folder, **changes), purpose)

    @functools.cached_property
    def replay(self) -> Run | None:
        """One rank with the rows and the weights of the several, if there is something to compare."""
        last = any(not epoch.first.trains and epoch.first.after == self.steps for epoch in self.epochs)
        if not (self.steps or last) or any("unjoinable" in trace.seen for trace in self.traces):
            return None
        plan = dataclasses.replace(self.many.plan, label="one", steps=self.steps + last)
        run = self._start(plan, "running on 1 rank, with the same rows and weights")
        if run.traces[0].seen.get("accumulates", {}).get("step") == 0:
            plan = dataclasses.replace(plan, label="turns", in_turn=True)
            run = self._start(plan, "running on 1 rank, with the ranks' batches in turn")
        return run

    @property
    def one(self) -> Trace | None:
        return self.replay and self.replay.traces[0]

    @functools.cached_property
    def padded(self) -> Trace | None:
        return self._vary("padded", "running on 1 rank, with the rows that pad the evaluation")

    @functools.cached_property
    def nudged(self) -> Trace | None:
        return self._vary("nudged", "telling rounding from faults, on 1 rank")

    def _vary(self, how: str, purpose: str) -> Trace | None:
        if self.replay is None:
            return None
        changes: dict[str, Any] = {"label": f"{self.replay.plan.label} {how}", how: True}
        return self._start(dataclasses.replace(self.replay.plan, **changes), purpose).traces[0]
