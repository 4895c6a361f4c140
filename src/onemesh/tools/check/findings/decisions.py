"""Whether a rank decides from a value of its own what all ranks must decide alike.

A comparison whose operands differ between the ranks may be harmless: it may steer a print, or a flag that the
ranks then all-reduce. So it is tried. The ranks run again, one of them gets the opposite result, and it is a
finding if they then part.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import mode
from typing import NamedTuple

from onemesh.job.monitor.failure import LOST_PEER
from onemesh.tools.check.findings import diagnosis
from onemesh.tools.check.replays import each_step
from onemesh.tools.check.runner import Check, Recording
from onemesh.tools.check.trace import Condition, Kind, Note, Operand, Step, Trace
from onemesh.tools.rehearsal.events import EventLog
from onemesh.tools.report import Finding

_MOST_TRIALS = 4
_OTHER_LOSS = "compute different losses"
# A figure that acts many epochs later needs no trial. By what uses it: the kind, the words and the cure.
_DECISIVE = {
    "plateau": ("own-decision", "each rank's scheduler is given that rank's own figure", "own figure"),
    "best": ("own-decision", "each rank keeps the best of its own figures, and acts on that", "own figure"),
    "monitor": ("own-decision", "a callback or a scheduler monitors each rank's own figure", "unsynced"),
    "log": ("own-figure", "this logs each rank's own figure, and the loggers get rank 0's", "unsynced"),
}
CURES = {
    "own figure": "all-reduce the figure first, so that all ranks have one device's value",
    "own branch": "all-reduce the figure before the comparison, or its outcome (with `ReduceOp.MAX`) after "
    "it, so that all ranks decide alike",
    "unsynced": "log it with `sync_dist=True`",
}


class _RankLocal(NamedTuple):
    """A condition with an operand that differs between the ranks."""

    site: str
    condition: Condition  # rank 0's
    operands: Sequence[Operand]  # by rank, the first time that they differed
    answers: list[list[bool | None]]  # by rank, each time that all evaluated it

    @property
    def values(self) -> str:
        first = self.operands[0]
        rank, other = next(pair for pair in enumerate(self.operands) if _differ([first, pair[1]]))
        return f"{first.value:.6g} on rank 0, {other.value:.6g} on rank {rank}"


@diagnosis(Kind.DISTRIBUTED)
def unreached_conditions(check: Check) -> Iterator[Note]:
    """What the trials cannot cover."""
    if not check.recording.plan.records_conditions:
        yield Note("not-checked", "not checked: branches, as a library compiles or sends away its code")
    for site, condition in check.trace.conditions.items():
        if condition.guarded and not all(one.conditions.get(site, condition).results for one in check.traces):
            message = (
                "not checked: a comparison that some ranks never reached. Its figure must be all-reduced"
            )
            yield Note("not-checked", message, condition.where)


@diagnosis(Kind.DISTRIBUTED)
def own_decisions(check: Check) -> Iterator[Finding]:
    """Try each condition whose operands differ between the ranks."""
    before, trials = _symptoms(check.recording) or [], 0
    for local in _rank_local(check.traces):
        condition, where, is_real = local.condition, local.condition.where, local.operands[0].kind == "real"
        if condition.used_by or (condition.keeps_best and is_real):
            kind, words, cause = _DECISIVE[condition.used_by or "best"]
            yield Finding(kind, f"{words}: {local.values}", where, CURES[cause])
            continue
        has_parted = any(len(set(answers)) > 1 for answers in local.answers)
        if has_parted and not (before or is_real):  # the script has tried it by itself
            continue
        if (trials := trials + 1) > _MOST_TRIALS:
            yield Note("not-checked", "not checked: what follows if the ranks differ here", where)
            continue
        # If they have parted, the question is whether they still do with one answer for all.
        answer = mode(one for answers in local.answers for one in answers) if has_parted and before else None
        plan = check.recording.plan.derive(f"trial {trials}", trial=local.site, answer=answer)
        if (after := _symptoms(check.run(plan, f"trying the comparison at {where}"))) is None:
            continue
        apart, alike = (after, before) if answer is None else (before, after)
        if harm := [one for one in apart if one not in alike and (is_real or one != _OTHER_LOSS)]:
            message = f"each rank decides from a value of its own ({local.values}); "
            message += f"when they decide differently, they {harm[0]}"
            yield Finding("own-decision", message, where, CURES["own branch"])


def _rank_local(traces: list[Trace]) -> Iterator[_RankLocal]:
    for site, condition in traces[0].conditions.items():
        if not all(site in trace.conditions for trace in traces):
            continue
        by_rank = [trace.conditions[site].results for trace in traces]
        results = [[own[at] for own in by_rank] for at in by_rank[0] if all(at in own for own in by_rank)]
        # By moment, by operand and by rank.
        moments = [list(zip(*(operands for operands, _ in ranks), strict=False)) for ranks in results]
        differing = (
            operands
            for moment in moments
            for at, operands in enumerate(moment)
            # A rank's number differs too, but stays what it is.
            if _differ(operands)
            and (operands[0].kind != "int" or any(m[at:] and m[at] != operands for m in moments))
        )
        if first := next(differing, None):
            yield _RankLocal(site, condition, first, [[answer for _, answer in ranks] for ranks in results])


def _differ(operands: Sequence[Operand]) -> bool:
    """Ranks that compute the same on GPUs may differ in the last bits."""
    return not all(math.isclose(one.value, operands[0].value, rel_tol=1e-5) for one in operands)


def _symptoms(run: Recording) -> list[str] | None:
    """How the ranks have parted. None if the script has ended itself with an error."""
    outcome, processes = run.outcome, EventLog(str(run.plan.folder)).read()
    stuck = any(event["event"] == "stuck" for process in processes for event in process.events)
    waits = not outcome.ok and bool(outcome.hang or stuck or LOST_PEER.search(outcome.report))
    if not (outcome.ok or waits):
        return None

    def differ(fact: Callable[[Step], object]) -> bool:
        return any(len({repr(fact(step)) for step in steps}) > 1 for _, steps in each_step(run.traces))

    def loss_lines(step: Step) -> object:
        return [term.where for term in step.used_terms], [where for _, where in step.divisors]

    symptoms = {
        "take different steps": not waits and len({len(trace.steps) for trace in run.traces}) > 1,
        "have different learning rates": differ(lambda step: step.rates),
        "have different weights": differ(lambda step: [parameter.weight for parameter in step.parameters]),
        "wait for each other for ever": waits,
        _OTHER_LOSS: differ(loss_lines),
    }
    return [words for words, shows in symptoms.items() if shows]
