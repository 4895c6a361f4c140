"""Whether a rank decides from a value of its own what all ranks must decide alike.

A comparison whose operands differ between the ranks is only a suspect: it may steer a print, or a flag that
the ranks then agree on. So it is tried. The ranks run again, one of them gets the opposite answer, and the
comparison is guilty if they then part.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import mode

from onemesh.job.monitor.failure import LOST_PEER
from onemesh.tools.check.plain.cures import CURES, cure
from onemesh.tools.check.plain.runs import Run, Runs
from onemesh.tools.check.plain.trace import Facts, Step, Trace
from onemesh.tools.check.result import Note, Remark
from onemesh.tools.rehearsal.events import EventLog

_MOST_TRIALS = 4
_OTHER_LOSS = "compute different losses"
# For a figure that acts without a trial, by its cause: the kind, the words and the cure.
_FED = {
    "plateau": ("own-decision", "each rank's scheduler is given that rank's own figure", "own figure"),
    "best": ("own-decision", "each rank keeps the best of its own figures, and acts on that", "own figure"),
    "monitor": ("own-decision", "a callback or a scheduler monitors each rank's own figure", "unsynced"),
    "log": ("own-figure", "this logs each rank's own figure, and the loggers get rank 0's", "unsynced"),
}
CURES |= {
    "own figure": {"": "all-reduce the figure first, so that all ranks have one device's value"},
    "own branch": {
        "": "all-reduce the figure before the comparison, or its outcome (with `ReduceOp.MAX`) after it, "
        "so that all ranks decide alike"
    },
    "unsynced": {"lightning": "log it with `sync_dist=True`"},
}


@dataclass
class _Suspect:
    """`numbers` holds each rank's operand, the first time that they differed."""

    site: str
    asked: list[Facts]
    numbers: list[Facts]

    @property
    def answers(self) -> list[list[bool]]:
        """For each moment, the ranks'."""
        return [[one["answer"] for one in moment] for moment in _moments(self.asked)]

    @property
    def is_real(self) -> bool:
        return bool(self.numbers[0]["kind"] == "real")

    def __str__(self) -> str:
        other = next(rank for rank, one in enumerate(self.numbers) if _differ([self.numbers[0], one]))
        return f"{self.numbers[0]['value']:.6g} on rank 0, {self.numbers[other]['value']:.6g} on rank {other}"


def judge(runs: Runs) -> Iterator[Remark]:
    trace, trials = runs.traces[0], 0
    if not runs.many.plan.asks:
        yield Note("not-checked", None, "not checked: branches, as a library compiles or sends away its code")
    for site, facts in trace.questions.items():
        if "guarded" in facts and not all(one.questions.get(site, facts)["moments"] for one in runs.traces):
            message = (
                "not checked: a comparison that some ranks never reached. Its figure must be all-reduced"
            )
            yield Note("not-checked", facts["where"], message)
    before = _symptoms(runs.many) or []
    for suspect in _suspects(runs.traces):
        facts = suspect.asked[0]
        if "cause" in facts or (facts["feeds"] and suspect.is_real):
            kind, words, cause = _FED[facts.get("cause", "best")]
            yield Remark(kind, facts["where"], f"{words}: {suspect}", cure(cause, trace))
            continue
        has_parted = any(len(set(answers)) > 1 for answers in suspect.answers)
        if has_parted and not (before or suspect.is_real):  # the script has tried it by itself
            continue
        if (trials := trials + 1) > _MOST_TRIALS:
            yield Note("not-checked", facts["where"], "not checked: what follows if the ranks differ here")
            continue
        # If they have parted, the question is whether they still do with one answer for all.
        usual = mode(answer for answers in suspect.answers for answer in answers)
        answer = usual if has_parted and before else None
        purpose = f"trying the comparison at {facts['where']}"
        after = _symptoms(runs.again(f"trial {trials}", purpose, trial=suspect.site, answer=answer))
        if after is None:
            continue
        apart, alike = (after, before) if answer is None else (before, after)
        harm = [one for one in apart if one not in alike and (suspect.is_real or one != _OTHER_LOSS)]
        if harm:
            message = f"each rank decides from a value of its own ({suspect}); "
            message += f"when they decide differently, they {harm[0]}"
            yield Remark("own-decision", facts["where"], message, cure("own branch", trace))


def _suspects(traces: list[Trace]) -> Iterator[_Suspect]:
    for site in traces[0].questions:
        if all(site in trace.questions for trace in traces):
            asked = [trace.questions[site] for trace in traces]
            moments = [list(zip(*(one["numbers"] for one in at), strict=False)) for at in _moments(asked)]
            own = [
                list(numbers)
                for moment in moments
                for at, numbers in enumerate(moment)
                # A rank's number differs too, but stays what it is.
                if _differ(numbers)
                and (numbers[0]["kind"] != "int" or any(m[at:] and m[at] != numbers for m in moments))
            ]
            if own:
                yield _Suspect(site, asked, own[0])


def _moments(asked: list[Facts]) -> list[list[Facts]]:
    """What each rank asked, at the moments at which all did."""
    shared = (name for name in asked[0]["moments"] if all(name in one["moments"] for one in asked))
    return [[one["moments"][name] for one in asked] for name in shared]


def _differ(numbers: list[Facts] | tuple[Facts, ...]) -> bool:
    """Ranks that compute the same on GPUs may differ in the last bits."""
    return not all(math.isclose(one["value"], numbers[0]["value"], rel_tol=1e-5) for one in numbers)


def _symptoms(run: Run) -> list[str] | None:
    """How the ranks have parted. None if the script has ended itself with an error."""
    outcome, events = run.outcome, EventLog(str(run.plan.folder)).read()
    waits = not outcome.ok and bool(
        outcome.hang
        or LOST_PEER.search(outcome.report)
        or any(event["event"] == "stuck" for process in events for event in process.events)
    )
    if not (outcome.ok or waits):
        return None
    steps = list(zip(*(trace.steps for trace in run.traces), strict=False))

    def differ(facts: Callable[[Step], object]) -> bool:
        return any(len({repr(facts(step)) for step in ranks}) > 1 for ranks in steps)

    symptoms = {
        "take different steps": not waits and len({len(trace.steps) for trace in run.traces}) > 1,
        "have different learning rates": differ(lambda step: step.rates),
        "have different weights": differ(lambda step: [one["weight"] for one in step.parameters]),
        "wait for each other for ever": waits,
        _OTHER_LOSS: differ(
            lambda s: ([t["where"] for t in s.terms if t["factor"]], [d[1] for d in s.divisors])
        ),
    }
    return [words for words, shows in symptoms.items() if shows]
