"""From a check's findings to its report, in the terms of the script's own framework."""

import re
from dataclasses import asdict, replace

from onemesh.errors import Error
from onemesh.tools.check.findings import Cure, framework
from onemesh.tools.check.runner import Check, ScriptFailed, Summary
from onemesh.tools.check.trace import CallSite, Kind, Note, Trace
from onemesh.tools.report import Finding, Report
from onemesh.tools.sandbox.stops import Stop

_EXIT_CODES = {"same": 0, "different": 1, "incomplete": 2, "error": 2}
_OR_SPREAD = "Or write the script for one device, and start it with `onemesh spread`"
_ON_ONE_DEVICE_TOO = ("not-finite", "resume")
_OF_THE_LOSS = "token|loss|gradient|accumulation|gather|compares|padding|finite|noise|dropout|norm"


def report(check: Check, stops: list[Stop], failure: ScriptFailed | None = None) -> Report:
    """`stops` are the writes that the sandbox has stopped."""
    distinct: dict[object, Finding] = {}
    for one in (_reworded(finding, check) for finding in check.findings):
        # Each epoch and each rank may tell of the same thing, with other numbers.
        is_alike = one.where is not None and one.kind != "warning"
        distinct.setdefault((one.kind, one.where, None if is_alike else one.message), one)
    findings = [one for one in distinct.values() if not isinstance(one, Note)]
    notes = [one for one in distinct.values() if isinstance(one, Note)]
    notes += [Note("files", stop.message, hint=stop.hint) for stop in stops]
    if failure:
        verdict, findings = "error", [failure.finding]
        lines = [check.plan.spread.reword(str(failure)) if check.plan.spread else str(failure)]
    else:
        verdict = "different" if findings else "incomplete" if check.summary.largest is None else "same"
        lines = _headline(verdict, check.summary, findings)
    text = "\n".join([*lines, *(_describe("note", note) for note in notes)])
    return Report(_EXIT_CODES[verdict], text, findings, notes, {"verdict": verdict, **asdict(check.summary)})


def refusal(error: Error, ranks: int) -> Report:
    """The report on a script, or a command line, that cannot be checked."""
    return replace(Report.of_error(error), details={"verdict": "error", **asdict(Summary(ranks))})


def _reworded(finding: Finding, check: Check) -> Finding:
    """With the cure and the line that suit the script's framework."""
    hint = finding.hint
    if isinstance(hint, Cure):
        hint = hint.variants.get(framework(check.trace), str(hint))
    where = _line_to_name(replace(finding, hint=hint), check.trace)
    is_fault_of_ranks = not isinstance(finding, Note) and finding.kind not in _ON_ONE_DEVICE_TOO
    if check.plan.kind is Kind.DISTRIBUTED and is_fault_of_ranks:
        hint = f"{hint}. {_OR_SPREAD}" if hint else _OR_SPREAD
    return replace(finding, where=where, hint=hint)


def _line_to_name(finding: Finding, trace: Trace) -> CallSite:
    """All that a trainer does by itself happens in the one line that starts it. Name another in its place."""
    if f"trainer starts at {finding.where}" not in trace.seen:
        return finding.where
    role = "optimizer" if finding.kind in ("learning-rate", "scheduler") else "settings"
    if re.search(_OF_THE_LOSS, finding.kind) and "Arguments" not in (finding.hint or ""):
        role = "loss"
    lines = (trace.seen.get(f"trainer's {name}") for name in (role, "settings"))
    return next((seen.value for seen in lines if seen and seen.value), finding.where)


def _headline(verdict: str, summary: Summary, findings: list[Finding]) -> list[str]:
    n = summary.ranks
    counts = ", ".join(
        f"{count} {re.sub('(?<=ss)es$|s$', '', things) if count == 1 else things}"
        for things, count in summary.compared.items()
        if count
    )
    if verdict == "incomplete":
        return [
            f"incomplete: no finding on {n} ranks, but no gradient was compared with one rank's",
            f"  compared between the ranks: {counts}",
        ]
    if verdict == "same":
        rounding = ", which is rounding" if summary.amplifies else ""
        return [
            f"same: {n} ranks match one rank for {summary.steps} steps, up to rounding",
            f"  compared: {counts}",
            f"  largest relative difference in a gradient: {summary.largest:.1e}{rounding}",
        ]
    if (first := summary.difference) is None:
        head = f"different: {n} ranks do not do what one device would"
        return [head, *(_describe("finding", finding) for finding in findings)]
    return [
        f"different: {n} ranks part from one rank at step {first['step']}",
        f"  first in: {first['what']}" + (f" ({first['where']})" if first["where"] else ""),
        *([f"  values: {first['values']}"] if first["values"] else []),
        f"  likely cause: {first['explanation']}",
        f"hint: {first['hint']}",
        *(_describe("finding", finding) for finding in findings if finding.kind != first["cause"]),
    ]


def _describe(title: str, finding: Finding) -> str:
    head = f"{title}: {finding.where}: " if finding.where else f"{title}: "
    return head + finding.message + (f"\n  hint: {finding.hint}" if finding.hint else "")
