"""Whether the figures of an evaluation are one device's."""

import math
from collections.abc import Iterator
from statistics import fmean

from onemesh.tools.check import printed, replays
from onemesh.tools.check.findings import Cure, diagnosis, framework
from onemesh.tools.check.hooks.dataloader import LONG_EVALUATION
from onemesh.tools.check.replays import Epoch
from onemesh.tools.check.runner import Check
from onemesh.tools.check.trace import Figure, Kind, Note, Pass, Trace
from onemesh.tools.report import Finding

CURES = {
    "padded sum": Cure(
        "evaluate without padding: `sampler=range(rank, len(dataset), world_size)`. Call `model.module` in "
        "that loop, as ranks may differ by a batch, and all-reduce the sums and the count after it",
        fsdp="all ranks must run as many batches, so leave the padding out of the sums: a rank's `i`-th row "
        "is real if `rank + i * world_size < len(dataset)`",
        accelerate="gather with `accelerator.gather_for_metrics`, which drops the padding",
        lightning="leave the padding out of the metric: a rank's `i`-th row is real if "
        "`self.global_rank + i * self.trainer.world_size < len(dataset)`. Or test with `Trainer(devices=1)`",
    ),
    "no mean": Cure(
        "all-reduce the sums and counts that it is made of, or gather the predictions, and compute it "
        "after that",
        lightning="gather the sums and counts that it is made of with `self.all_gather`, and compute it "
        "after that",
    ),
    "uncombined": "all-reduce the sums and the count before they are divided and printed",
}


@diagnosis(Kind.DISTRIBUTED)
def figures(check: Check) -> Iterator[Finding]:
    """For each loader, its first evaluation; if there is a whole one, the first of those."""
    evaluations: dict[object, Epoch] = {}
    for epoch in sorted(replays.epochs(check.recording), key=lambda epoch: epoch.first.cut_at is not None):
        if not epoch.first.trains and epoch.first.ended:
            evaluations.setdefault(epoch.loader.origin, epoch)
    other_model = check.found("drift", "same-rows") or (check.recording.steps and check.found("not-compared"))
    for epoch in evaluations.values():
        is_divided = any(one.checksums != epoch.first.checksums for one in epoch.passes)
        if is_divided and not (other_model or epoch.first.draws) and (wrong := _of_own_rows(check, epoch)):
            yield wrong
        elif epoch.padding and not epoch.first.trimmed:
            yield from _of_padding(check, epoch)


def _of_own_rows(check: Check, epoch: Epoch) -> Finding | None:
    """A figure that each rank makes of its own rows must add or average to that of all rows."""
    if (replay := replays.replay(check)) is None or "own generator" in replay.trace.seen:
        return None
    ranks, limit = [_partials(one) for one in epoch.passes], max(1e-5, 4 * check.trace.eps)

    def on_one_rank(trace: Trace, name: object) -> Figure | None:
        return _partials(twin).get(name) if (twin := _ended_twin(epoch, trace)) else None

    for name, partial in ranks[0].items():
        results = _results(partial, [own[name].value for own in ranks if name in own], epoch)
        if not results or not (one := on_one_rank(replay.trace, name)) or _is_among(one, results, limit):
            continue
        if epoch.padding:
            padded = on_one_rank(replays.padded(check, replay), name)
            if padded is None or _is_among(padded, results, limit):
                continue
        nudged = on_one_rank(replays.nudged(check, replay), name)
        noise = abs(nudged.value / one.value - 1) if nudged and one.value else math.inf
        if noise > 10 * limit or _is_among(one, results, 2 * noise):  # a time, or rounding
            continue
        nearest = min(results, key=lambda result: abs(result - one.value))
        values = f"{nearest:.6g}, and {one.value:.6g} on one device"
        if partial.source == "printed":
            message = f"rank 0 prints a figure of its own rows alone: {values}"
            return Finding("own-figure", message, partial.where, CURES["uncombined"])
        message = f"the ranks' figures are averaged, but each is no mean over equally many rows: {values}"
        return Finding("averaged-figure", message, partial.where, CURES["no mean"])
    return None


def _partials(one: Pass) -> dict[object, Figure]:
    """The numbers that a rank gave to collectives, and that it printed, by names that all runs share."""
    by_line: dict[object, list[Figure]] = {}
    for call in one.collectives:
        by_line.setdefault(call.where, []).extend(Figure(x, call.where, call.kind) for x in call.values)
    for figure in (figure for figure in one.figures if figure.source == "printed"):
        by_line.setdefault((figure.where, "printed"), []).append(figure)
    return {(line, at, len(own)): figure for line, own in by_line.items() for at, figure in enumerate(own)}


def _results(partial: Figure, values: list[float], epoch: Epoch) -> list[float]:
    """What the script may report, from the ranks' values of a figure. Nothing if that is not known."""
    if not any(value % 1 for value in values if math.isfinite(value)):  # counts of batches, say
        return []
    if partial.source == "printed":  # one that each rank prints for itself is meant to be its own
        return values if len(values) == 1 and not epoch.first.collectives else []
    if len(values) < len(epoch.passes) or len(set(values)) == 1 or not all(map(math.isfinite, values)):
        return []
    if partial.source == "gathered":  # the script may yet weigh them
        return [fmean(values)] if any(_is_among(one, [fmean(values)]) for one in epoch.first.figures) else []
    return [fmean(values), sum(values)] if partial.source == "summed" else []


def _of_padding(check: Check, epoch: Epoch) -> Iterator[Finding]:
    """Whether the padding counts: a figure of the ranks is one that one rank gets only when it is padded."""
    (read, rows), one, where = epoch.counts, epoch.first, epoch.where
    reads = f"the ranks evaluate {read} rows for {rows}, {read - rows} of them twice"
    if framework(check.trace) == "accelerate" and one.collectives and not epoch.loader.own:
        where = one.collectives[0].where
    replay = replays.replay(check) if one.cut_at is None else None
    clean = _ended_twin(epoch, replay.trace) if replay else None
    if replay and clean and (padded := _ended_twin(epoch, replays.padded(check, replay))):
        for figure in (each for each in one.figures if _is_rare(each, read) or each.source == "reduced"):
            if (at := _find(figure, padded)) is not None and _find(figure, clean) is None:
                message = f"{reads}, and that counts: a figure ({figure.where}) is {figure.value:.6g}"
                if len(clean.figures) == len(padded.figures):
                    message += f", and {clean.figures[at].value:.6g} on one device"
                yield Finding("counted-twice", message, where, CURES["padded sum"])
                return
        gathers = any(call.kind == "gathered" for call in one.collectives)
        for figure in one.figures if one.collectives else ():
            is_total = figure.source == "reduced" and _is_rare(figure, rows)
            shows = figure.value % 1 != 0 if gathers else is_total
            if shows and _find(figure, clean) is not None:
                return
    if one.cut_at is not None:
        why = f"it has more than {LONG_EVALUATION} batches, so the check skipped most"
    else:
        why = "no figure showed it" if one.collectives else "the ranks do not combine their figures"
    message = f"{reads}. Whether that counts is not known: {why}"
    yield Note("padded-evaluation", message, where, CURES["padded sum"])


def _ended_twin(epoch: Epoch, replay: Trace) -> Pass | None:
    """The same pass in a replay, if that got to its end."""
    return twin if (twin := replay.twin(epoch.first)) and twin.ended else None


def _is_among(figure: Figure, values: list[float], limit: float = 3e-6) -> bool:
    tolerance = printed.tolerance(figure.unit)
    return any(math.isclose(figure.value, value, rel_tol=limit, abs_tol=tolerance) for value in values)


def _find(figure: Figure, one: Pass) -> int | None:
    """Its place among the figures of another run's pass."""
    same = (math.isclose(other.value, figure.value, rel_tol=3e-6) for other in one.figures)
    return next((at for at, is_same in enumerate(same) if is_same), None)


def _is_rare(figure: Figure, rows: int) -> bool:
    """Whether two runs would not get this figure by chance: it has several digits, or counts the rows."""
    return (figure.value % 1 != 0 and figure.digits >= 3) or figure.value == rows
