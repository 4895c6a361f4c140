"""The runs that make up the check of a script without `om.Run`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from onemesh.errors import InvalidArgumentError
from onemesh.job.launcher import Outcome, Script
from onemesh.tools.check import imports
from onemesh.tools.check.plain import judge_gradients, judge_ranks, judge_rows, probe, processes
from onemesh.tools.check.plain.cures import OR_SPREAD
from onemesh.tools.check.plain.judge_gradients import NOT_COMPARED
from onemesh.tools.check.plain.trace import RECORD, Plan, Trace
from onemesh.tools.check.result import Interrupted, Remark, Result, failure, last_error, require_few
from onemesh.tools.sandbox.job import Sandbox

_IDLE = 60.0  # seconds in which no rank works


class MakesRun(Exception):
    """The script makes an `om.Run` after all."""


class Check:
    """`env` names the real GPUs, one for each rank; with None, the ranks get virtual ones."""

    def __init__(
        self, script: Script, box: Sandbox, env: Mapping[str, str] | None, say: Callable[[str], None]
    ) -> None:
        self._script, self._box, self._env, self._say = script, box, env, say
        self._findings: list[Remark] = []
        self._notes: list[Remark] = []

    def __call__(self, folder: Path, n: int, steps: int) -> Result:
        imports.preload(self._script.source())
        plan, outcome = self._record(Plan(folder, RECORD, n, steps, 0 if self._env is not None else n))
        n, traces = plan.ranks, Trace.read(plan)
        epochs = judge_rows.epochs(plan, traces)
        self._findings += [*judge_ranks.not_finite(traces), *judge_ranks.drift(traces)]
        if outcome.ok or traces[0].steps:
            _require_ranks(traces)
        self._findings += [*judge_rows.same_rows(traces, epochs), *judge_rows.same_order(traces, epochs)]
        if not outcome.ok:
            cut = any(one.cut_at is not None for trace in traces for one in trace.passes)
            if not (self._findings or cut or any("stopped" in trace.seen for trace in traces)):
                return failure(outcome, n, f"{n} ranks")
            maybe = ", perhaps since the check had cut an epoch short" if cut else ""
            message = f"not checked beyond step {len(traces[0].steps)}: the script failed{maybe}: "
            self._notes.append(Remark("not-checked", None, message + last_error(outcome)))
        result = self._compare(plan, traces, epochs)
        self._notes += judge_rows.notes(traces, epochs)
        result.compared["epochs"] = sum(epoch.first.trains for epoch in epochs)
        result.compared["evaluations"] = len(epochs) - result.compared["epochs"]
        result.compared["updates"] = len(traces[0].steps)
        result.findings, result.notes = list(map(_or_spread, _once(self._findings))), _once(self._notes)
        result.verdict = "different" if self._findings else result.verdict
        return result

    def _record(self, plan: Plan) -> tuple[Plan, Outcome]:
        require_few(plan.ranks)
        self._say(f"running on {plan.ranks} ranks" + (", on virtual GPUs" if plan.gpus else ""))
        outcome = self._run(plan)
        if plan.path("run").exists():
            raise MakesRun
        if (count := processes.own_ranks(plan)) is None:
            return plan, outcome
        if count < 2:
            raise InvalidArgumentError(
                f"onemesh check needs several ranks, but the script starts {count} itself",
                hint="pass it the arguments that make it start more",
            )
        require_few(count)
        self._say(f"the script starts {count} ranks itself: running it as `python` would")
        (folder := plan.folder / "alone").mkdir()
        plan = dataclasses.replace(plan, folder=folder, ranks=count, gpus=plan.gpus and count, alone=True)
        return plan, self._run(plan)

    def _compare(self, recorded: Plan, traces: list[Trace], epochs: list[judge_rows.Epoch]) -> Result:
        evaluations, result = judge_rows.padded_evaluations(epochs), Result("incomplete", recorded.ranks)
        to_end = any(epoch.first.cut_at is None for epoch in evaluations)
        steps = min(len(trace.steps) for trace in traces)
        plan = dataclasses.replace(recorded, label="one", steps=steps + to_end)
        one = padded = None
        if not steps:
            backwards = traces[0].seen.get("unstepped", {}).get("backwards")
            why = "no `torch.optim.Optimizer` steps" if backwards else "the script does not train"
            self._notes.append(Remark("not-compared", None, NOT_COMPARED + why))
        if obstacle := next((t.seen["unjoinable"] for t in traces if "unjoinable" in t.seen), None):
            self._notes.append(Remark("not-compared", obstacle["where"], NOT_COMPARED + obstacle["why"]))
        elif steps or to_end:
            self._say("running on 1 rank, with the same rows and weights")
            outcome, one = self._replay(plan)
            if one.seen.get("accumulates", {}).get("step") == 0:
                plan = dataclasses.replace(plan, label="turns", in_turn=True)
                outcome, one = self._replay(plan)
            if plan.in_turn:  # in an epoch that was cut, its steps would end at other batches
                steps = min(steps, recorded.steps)
            self._gradients(dataclasses.replace(plan, steps=steps), traces, one, outcome, result)
            if to_end:
                self._say("running on 1 rank, with the rows that pad the evaluation")
                padded = self._replay(dataclasses.replace(plan, label="padded", padded=True))[1]
        judged = [judge_rows.evaluation(epoch, traces[0], one, padded) for epoch in evaluations]
        same_rows = any(finding.kind == "same-rows" for finding in self._findings)
        self._sort([*filter(None, judged), *(() if same_rows else judge_ranks.same_noise(traces, one))])
        self._notes += judge_ranks.notes(traces, one)
        return result

    def _gradients(
        self, plan: Plan, traces: list[Trace], one: Trace, outcome: Outcome, result: Result
    ) -> None:
        if any(finding.kind == "drift" for finding in self._findings):
            self._notes.append(Remark("not-compared", None, NOT_COMPARED + "the ranks have no common one"))
            return
        pairs, excuse = judge_gradients.pairs(traces, one, plan.steps, plan.in_turn)
        if excuse is None and len(one.steps) < plan.steps and "not finite" not in one.seen:
            head = f"steps after {len(one.steps)} were not compared: " if one.steps else NOT_COMPARED
            if "unjoinable" in one.seen:
                excuse = Remark(
                    "not-compared", one.seen["unjoinable"]["where"], head + one.seen["unjoinable"]["why"]
                )
            elif not outcome.ok:
                hint = "the script must take its batch size from the batch, and run with a world size of 1"
                excuse = Remark("not-compared", None, f"{head}on one rank: {last_error(outcome)}", hint)
            elif not one.steps or "accumulates" in one.seen:
                excuse = Remark("not-compared", None, f"{head}one rank takes other steps than the several")
        self._notes += [*filter(None, [excuse]), *judge_gradients.notes(pairs, one)]
        apart = [pair for pair in pairs if pair.is_beyond(None)]
        if apart and apart[0].error < 0.2 and judge_gradients.culprit(apart[0]) is None:
            self._say("telling rounding from faults, on 1 rank")
            nudged = self._replay(dataclasses.replace(plan, label=f"{plan.label} nudged", nudged=True))[1]
            apart, result.amplifies = [pair for pair in apart if pair.is_beyond(nudged)], True
        if apart:
            is_finding, remark = judge_gradients.explain(apart[0], traces, one)
            self._sort([(is_finding, remark)])
            pairs = pairs if is_finding else []
        if pairs:
            result.verdict, result.steps = "same", len(pairs)
            result.compared["gradients"] = sum(len(pair.one.parameters) for pair in pairs)
            result.largest = min(max(pair.error for pair in pairs), 1e300)

    def _sort(self, judged: Iterable[tuple[bool, Remark]]) -> None:
        for is_finding, remark in judged:
            (self._findings if is_finding else self._notes).append(remark)

    def _replay(self, plan: Plan) -> tuple[Outcome, Trace]:
        return self._run(plan), Trace.read(plan)[0]

    def _run(self, plan: Plan) -> Outcome:
        env = dict(self._env or {})
        if env:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(env["CUDA_VISIBLE_DEVICES"].split(",")[: plan.size])
        options: dict[str, Any] = {"env": env, "capture": True, "timeout": _IDLE}
        outcome = self._box.run_job(
            self._script,
            1 if plan.alone else plan.size,
            plan.path("files"),
            prepare=functools.partial(probe.attached, plan),
            preload=["onemesh.tools.virtual_gpu.switch"],
            **options,
        )
        if outcome.interrupted:
            raise Interrupted(outcome.code)
        return outcome


def _require_ranks(traces: list[Trace]) -> None:
    if not any(trace.steps or trace.passes or "not finite" in trace.seen for trace in traces):
        raise InvalidArgumentError(
            "onemesh check compares training, but the script never steps an optimizer nor reads a loader",
            hint="pass the arguments that make it train, after the script's name; give it the script itself, "
            "not a launcher that starts one",
        )
    if "group" not in traces[0].seen:
        raise InvalidArgumentError(
            "onemesh check needs a script for several ranks, but this one joins no process group and makes "
            "no om.Run",
            hint="pass the arguments that make it distributed; check a script for one device with `--spread`",
        )


def _or_spread(finding: Remark) -> Remark:
    if finding.kind == "not-finite":  # one device may meet that too
        return finding
    return dataclasses.replace(finding, hint=f"{finding.hint}. {OR_SPREAD}")


def _once(remarks: list[Remark]) -> list[Remark]:
    first: dict[object, Remark] = {}
    for remark in remarks:
        first.setdefault((remark.kind, remark.where or remark.message), remark)
    return list(first.values())
