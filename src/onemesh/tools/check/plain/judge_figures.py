"""Whether the figures of an evaluation are one device's."""

import math
from collections.abc import Iterator
from statistics import fmean

from onemesh.tools.check.plain.cures import CURES, cure, framework
from onemesh.tools.check.plain.epochs import Epoch
from onemesh.tools.check.plain.loaders import LONG_EVALUATION
from onemesh.tools.check.plain.runs import Runs
from onemesh.tools.check.plain.trace import Facts, Pass, Trace
from onemesh.tools.check.result import Note, Remark

CURES |= {
    "padded sum": {
        "": "evaluate without padding: `sampler=range(rank, len(dataset), world_size)`. Call `model.module` "
        "in that loop, as ranks may differ by a batch, and all-reduce the sums and the count after it",
        "fsdp": "all ranks must run as many batches, so leave the padding out of the sums: a rank's "
        "`i`-th row is real if `rank + i * world_size < len(dataset)`",
        "accelerate": "gather with `accelerator.gather_for_metrics`, which drops the padding",
        "lightning": "leave the padding out of the metric: a rank's `i`-th row is real if "
        "`self.global_rank + i * self.trainer.world_size < len(dataset)`. Or test with `Trainer(devices=1)`",
    },
    "no mean": {
        "": "all-reduce the sums and counts that it is made of, or gather the predictions, and compute it after "
        "that",
        "lightning": "gather the sums and counts that it is made of with `self.all_gather`, and compute it after "
        "that",
    },
    "uncombined": {"": "all-reduce the sums and the count before they are divided and printed"},
}


def judge(runs: Runs) -> Iterator[Remark]:
    evaluations: dict[object, Epoch] = {}  # for each loader the first, and if there is one, a whole one
    for epoch in sorted(runs.epochs, key=lambda epoch: epoch.first.cut_at is not None):
        if not epoch.first.trains and epoch.first.ended:
            evaluations.setdefault((epoch.facts[0]["where"], epoch.facts[0]["dataset"]), epoch)
    unlike = runs.found("drift", "same-rows") or (runs.steps and runs.found("not-compared"))
    for epoch in evaluations.values():
        divided = any(one.marks != epoch.first.marks for one in epoch.passes)
        wrong = _of_own_rows(epoch, runs) if divided and not (unlike or epoch.first.draws) else None
        if wrong:
            yield wrong
        elif epoch.padding and not epoch.first.trimmed:
            yield from _padding(epoch, runs)


def _of_own_rows(epoch: Epoch, runs: Runs) -> Remark | None:
    """A figure that each rank makes of its own rows must add or average to that of all rows."""
    if runs.one is None or "own generator" in runs.one.seen:
        return None
    trace, ranks = runs.traces[0], [_shares(one) for one in epoch.passes]
    limit = max(1e-5, 4 * trace.seen.get("half", {}).get("eps", 0))

    def alone(replay: Trace | None, name: object) -> Facts | None:
        twin = _twin(epoch.first, replay)
        return _shares(twin).get(name) if twin else None

    for name, share in ranks[0].items():
        results = _results(share, [own[name]["value"] for own in ranks if name in own], epoch)
        if not results or not (one := alone(runs.one, name)) or _is_among(one, results, limit):
            continue
        if epoch.padding and _is_among(alone(runs.padded, name) or {"value": results[0]}, results, limit):
            continue
        again = alone(runs.nudged, name)
        noise = abs(again["value"] / one["value"] - 1) if again and one["value"] else math.inf
        if noise > 10 * limit or _is_among(one, results, 2 * noise):  # a time, or rounding
            continue
        nearest = min(results, key=lambda result: abs(result - one["value"]))
        numbers = f"{nearest:.6g}, and {one['value']:.6g} on one device"
        if "unit" in share:
            message = f"rank 0 prints a figure of its own rows alone: {numbers}"
            return Remark("own-figure", share["where"], message, cure("uncombined", trace))
        message = f"the ranks' figures are averaged, but each is no mean over equally many rows: {numbers}"
        return Remark("averaged-figure", share["where"], message, cure("no mean", trace))
    return None


def _results(share: Facts, values: list[float], epoch: Epoch) -> list[float]:
    """What the script may report, from the ranks' values of a figure. Nothing if that is not known."""
    if not any(value % 1 for value in values if math.isfinite(value)):  # counts of batches, say
        return []
    if "unit" in share:  # one that each rank prints for itself is meant to be its own
        return values * (len(values) == 1 and not epoch.first.combined)
    if len(values) < len(epoch.passes) or len(set(values)) == 1 or not all(map(math.isfinite, values)):
        return []
    if share["gathers"]:  # the script may yet weigh them
        return [fmean(values)] * any(_is_among(one, [fmean(values)]) for one in epoch.first.figures)
    return [fmean(values), sum(values)] * bool(share["sums"])


def _shares(one: Pass) -> dict[object, Facts]:
    """The numbers that a rank gave to collectives, and that it printed, by names that all runs share."""
    found: dict[object, list[Facts]] = {}
    for call in one.combined:
        found.setdefault(call["where"], []).extend(call | {"value": value} for value in call["values"])
    for figure in (figure for figure in one.figures if "unit" in figure):
        found.setdefault((figure["where"], "printed"), []).append(figure)
    return {(where, at, len(all)): share for where, all in found.items() for at, share in enumerate(all)}


def _is_among(figure: Facts, values: list[float], limit: float = 3e-6) -> bool:
    digit = 1.5 * figure.get("unit", 0) * (figure.get("unit", 0) < 1)  # the last one that was printed
    return any(math.isclose(figure["value"], value, rel_tol=limit, abs_tol=digit) for value in values)


def _twin(one: Pass, trace: Trace | None) -> Pass | None:
    """The same pass in a replay."""
    passes = trace.passes if trace else []
    return next((p for p in passes if (p.loader, p.number, p.ended) == (one.loader, one.number, True)), None)


def _padding(epoch: Epoch, runs: Runs) -> Iterator[Remark]:
    """Whether the padding counts: a figure of the ranks is one that one rank gets only when it is padded."""
    (read, rows), one, trace = epoch.counts, epoch.first, runs.traces[0]
    reads, hint = (
        f"the ranks evaluate {read} rows for {rows}, {read - rows} of them twice",
        cure("padded sum", trace),
    )
    where = epoch.where
    if framework(trace) == "accelerate" and one.combined and not epoch.facts[0]["own"]:
        where = one.combined[0]["where"]
    without = _twin(one, runs.one) if one.cut_at is None else None
    if without and (padded := _twin(one, runs.padded)):
        clean, dirty = without.figures, padded.figures
        telling = [figure for figure in one.figures if _tells(figure, read)]
        for figure in telling:
            at = next((at for at, other in enumerate(dirty) if _close(other, figure)), None)
            if at is not None and not any(_close(other, figure) for other in clean):
                theirs = f", and {clean[at]['value']:.6g} on one device" if len(clean) == len(dirty) else ""
                message = (
                    f"{reads}, and that counts: a figure ({figure['where']}) is {figure['value']:.6g}{theirs}"
                )
                yield Remark("counted-twice", where, message, hint)
                return
        gathers = any(call["gathers"] for call in one.combined)
        for figure in one.figures if one.combined else ():
            shows = figure["value"] % 1 != 0 if gathers else figure["reduced"] and _tells(figure, rows, 0)
            if shows and any(_close(other, figure) for other in clean):
                return
    if one.cut_at is not None:
        why = f"it has more than {LONG_EVALUATION} batches, so the check skipped most"
    else:
        why = "no figure showed it" if one.combined else "the ranks do not combine their figures"
    yield Note("padded-evaluation", where, f"{reads}. Whether that counts is not known: {why}", hint)


def _close(one: Facts, other: Facts) -> bool:
    return math.isclose(one["value"], other["value"], rel_tol=3e-6)


def _tells(figure: Facts, count: int, reduced: int = 1) -> bool:
    """Whether two runs would not get this figure by chance."""
    rare = figure["value"] % 1 != 0 and figure.get("digits", 3) >= 3
    return bool(rare or figure["value"] == count or (reduced and figure["reduced"]))
