"""The check of a script without `om.Run`: its first run, and the judges in their order."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from onemesh.errors import InvalidArgumentError
from onemesh.tools.check import imports
from onemesh.tools.check.plain import (
    frameworks,
    judge_decisions,
    judge_figures,
    judge_gradients,
    judge_ranks,
    judge_resume,
    judge_rows,
    probe,
    processes,
    questions,
)
from onemesh.tools.check.plain.cures import OR_SPREAD
from onemesh.tools.check.plain.runs import Run, Runs, Starter
from onemesh.tools.check.plain.trace import RECORD, Plan, Trace
from onemesh.tools.check.result import Note, Remark, Request, Result, failure, last_error, require_few
from onemesh.tools.sandbox.job import Sandbox

# These may explain why the ranks failed. The others need a script that has run.
_FIRST = judge_decisions.judge, judge_ranks.apart, judge_rows.judge
_LATER = judge_gradients.judge, judge_figures.judge, judge_ranks.judge, judge_resume.judge


class MakesRun(Exception):
    """The script makes an `om.Run` after all."""


def check(request: Request, box: Sandbox, folder: Path, n: int, env: Mapping[str, str] | None) -> Result:
    """`env` names the real GPUs, one for each rank; with None, the ranks get virtual ones."""
    imports.preload(request.script.source())
    start = Starter(request, box, env or {}, probe.attached)
    many = _record(Plan(folder, RECORD, n, request.steps, n * (env is None)), start)
    runs, outcome, traces = Runs(many, start), many.outcome, many.traces
    if outcome.ok or traces[0].steps:
        _require_ranks(traces)
    for judge in _FIRST:
        runs.remarks += judge(runs)
    if not outcome.ok:
        cut = any(one.cut_at is not None for trace in traces for one in trace.passes)
        explained = not all(isinstance(remark, Note) for remark in runs.remarks)
        if not (explained or cut or any("stopped" in trace.seen for trace in traces)):
            return failure(outcome, many.plan.ranks, f"{many.plan.ranks} ranks")
        maybe = ", perhaps since the check had cut an epoch short" if cut and not explained else ""
        message = f"not checked beyond step {len(traces[0].steps)}: the script failed{maybe}: "
        runs.remarks.append(Note("not-checked", None, message + last_error(outcome)))
    for judge in _LATER:
        runs.remarks += judge(runs)
    return _result(runs)


def _record(plan: Plan, start: Starter) -> Run:
    require_few(plan.ranks)
    run = start(plan, f"running on {plan.ranks} ranks" + (", on virtual GPUs" if plan.gpus else ""))
    if plan.path("run").exists():
        raise MakesRun
    if (count := processes.own_ranks(plan)) is not None:
        if count < 2:
            raise InvalidArgumentError(
                f"onemesh check needs several ranks, but the script starts {count} itself",
                hint="pass it the arguments that make it start more",
            )
        start.request.say(f"the script starts {count} ranks itself: running it as `python` would")
        plan = dataclasses.replace(plan, ranks=count, gpus=plan.gpus and count, alone=True)
    elif plan.asks and not run.outcome.ok and questions.NAME in run.outcome.report + run.outcome.output:
        plan = dataclasses.replace(plan, asks=False)  # its code went to a compiler, or to another program
    else:
        return run
    return _record(dataclasses.replace(plan, folder=plan.folder / "anew"), start)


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


def _result(runs: Runs) -> Result:
    result, first = runs.result, dict[object, Remark]()
    for remark in runs.remarks:
        remark = dataclasses.replace(remark, where=frameworks.line_that_matters(remark, runs.traces[0]))
        first.setdefault((remark.kind, remark.where or remark.message), remark)
    for remark in first.values():
        if isinstance(remark, Note):
            result.notes.append(remark)
        else:
            more = f". {OR_SPREAD}" * (
                remark.kind not in ("not-finite", "resume")
            )  # one device has those too
            result.findings.append(dataclasses.replace(remark, hint=remark.hint + more))
    result.compared["epochs"] = sum(epoch.first.trains for epoch in runs.epochs)
    result.compared["evaluations"] = len(runs.epochs) - result.compared["epochs"]
    result.compared["updates"] = len(runs.traces[0].steps)
    result.verdict = "different" if result.findings else result.verdict
    return result
