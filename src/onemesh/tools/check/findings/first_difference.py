"""With `om.Run`: the first value in which several ranks differ from one, and its likely cause."""

import itertools
import math
from collections.abc import Iterator

from onemesh.tools.check.compare import is_beyond_rounding
from onemesh.tools.check.findings import diagnosis
from onemesh.tools.check.runner import SAME_ROWS, Check, Recording, ScriptFailed
from onemesh.tools.check.trace import CallSite, Comparison, Kind, Note, Trace
from onemesh.tools.report import Finding
from onemesh.tools.spread import ONE_PATH

_MOST_RANKS = 7  # for an uneven split
# A difference in these changes the training. One in the others only tells where it began.
_DECISIVE = ("loss", "reduction", "printed", "gradient", "setting", "weight")
_COUNTED = {"batch": "batch fields", "draw": "draws", "output": "module outputs", "loss": "losses"}
_COUNTED |= {"gradient": "gradients", "weight": "weights"}
# By the kind of finding, its explanation and its cure.
_CAUSES = {
    "unseeded": (
        "the script does not repeat even on one rank: its data or weights come from unseeded random numbers",
        "make them after `om.Run`, which seeds torch, NumPy and `random`; give other generators a fixed seed",
    ),
    "seed": (
        "a seed is taken from the rank",
        "use one seed on all ranks; onemesh already gives each row numbers of its own",
    ),
    "data": (
        "the data depends on the rank or on the number of ranks",
        "pass `run.loader` the whole data set, and a batch_size that counts the rows over all ranks",
    ),
    "samples": (
        "the samples depend on the rank, or a collate function under `om.local_map` mixes rows or draws",
        "give every rank the same data set, draw there with torch, `np.random` or `random`, and take such a "
        "`collate_fn` out of `om.local_map`",
    ),
    "local_map": (
        "a function under `om.local_map` mixes rows, or uses their number, but sees only one rank's",
        "take that part out of `om.local_map`: outside it, every rank sees the whole batch",
    ),
    "rank": (
        "the script computes it from the rank, or from something else that each process has for itself",
        "have all ranks run the same code on the same values, and put a rank's own work under `run.alone()`",
    ),
    "path": ("a value that the script uses differs between its processes, or between two runs", ONE_PATH),
    "inexact": (
        "under `om.Run(exact=False)` a rank sees only its own rows, so statistics, padding, random numbers, "
        "and any loss but a mean over rows depend on the number of ranks",
        "remove `exact=False`. To keep it, pass `run.backward` what the loss divides by as `weight`, and "
        "combine the ranks' values with `run.sum`, `run.mean` or `run.gather`",
    ),
    "resume": (
        "something that training depends on is not in the checkpoint",
        "save and resume the model, the optimizer, each scheduler and the loader in one `state`",
    ),
    "world size": (
        "it is scaled by the number of ranks (`world_size`)",
        "drop the scaling: the global batch is the same for any number of ranks",
    ),
}


@diagnosis(Kind.RUN)
def several_ranks(check: Check) -> Iterator[Finding]:
    """The several ranks follow the one. If their number divides every batch, another number does too."""
    n, summary = check.plan.ranks, check.summary
    summary.steps = check.recording.steps
    yield from check.trace.notes
    run = check.run(check.recording.plan.follower("several", n), f"running on {n} ranks")
    yield from _compare(check, run)
    if check.has_failed:
        return
    comparisons = run.trace.comparisons
    summary.compared = {
        words: sum(one.kind == kind for one in comparisons) for kind, words in _COUNTED.items()
    }
    errors = (one.error for one in comparisons if one.kind == "gradient")
    summary.largest = max(filter(math.isfinite, errors), default=0.0)
    summary.amplifies = _may_differ(check, [run.trace])
    yield from _uneven_split(check, shares=run.trace.seen["run"].value if "run" in run.trace.seen else 1)


def _uneven_split(check: Check, shares: int) -> Iterator[Finding]:
    """Equal shares hide a mean of the ranks' means, as `exact=False` or `om.local_map` may take."""
    sizes = {size for step in (*check.trace.steps, check.trace.step) for size in step.batch_sizes if size}
    if not sizes or any(size % shares for size in sizes):
        return
    n = check.plan.ranks // shares * next(n for n in itertools.count(2) if any(size % n for size in sizes))
    if n > _MOST_RANKS or check.request.axes.keys() - SAME_ROWS:
        yield Note("not-checked", f"not checked: an uneven split of a batch, as on {n} ranks")
        return
    run = check.run(check.recording.plan.follower("uneven", n), f"running on {n} ranks, for an uneven split")
    try:
        yield from _compare(check, run)
    except ScriptFailed:
        message = f"not checked: an uneven split of a batch, as the script fails on {n} ranks"
        yield Note("not-checked", message)


def _compare(check: Check, run: Recording) -> Iterator[Finding]:
    """The notes of a run that has followed the one rank, and the first thing in which it differs."""
    n, steps = run.plan.ranks, len(run.trace.steps)
    _ignore_own_prints(run.traces)
    yield from (note for trace in run.traces for note in trace.notes)
    ended_early = run.steps < check.recording.steps
    failed = not run.outcome.ok and (check.recording.outcome.ok or ended_early)
    if not (failed or ended_early or _may_differ(check, run.traces)):
        return
    seed = _seed_of_a_rank(check.trace, run.traces)
    refusal = next((line for line in run.outcome.report.splitlines() if "Error: all ranks must" in line), "")
    if found := _first_difference(check, run, seed):
        yield found
    elif refusal and (seed or "data set" in refusal or "same global batch" in refusal):
        what = refusal.partition("Error: ")[2]
        yield explain(check, n, "seed" if seed else "data", steps, what, None, "", seed)
    elif failed:
        raise ScriptFailed(run, f"{n} ranks, though it runs on one")
    elif ended_early:
        values = f"{steps} on {n} ranks, at least {check.recording.steps} on one"
        yield explain(check, n, "data", steps, "the number of steps", None, values)
    elif any(one.kind == "gradient" and one.error > one.limit for one in run.trace.comparisons):
        # What differs in every run would pass for rounding. It shows in a forward pass from the same weights.
        again = check.run(check.recording.plan.follower("again", 1), "repeating the run on 1 rank").trace
        apart = [c for c in again.comparisons if c.kind in ("input", "output") and c.error > c.limit]
        if apart:
            yield _unseeded(check, n, apart[0])


def _first_difference(check: Check, run: Recording, seed: CallSite) -> Finding | None:
    """The first difference of the several ranks that one rank does not show too when it is nudged."""
    n, noise = run.plan.ranks, rounding(check)
    for one in _nudged(check):
        is_given = one.kind == "batch" or one.what.startswith("the initial")  # so no rounding can reach it
        if is_given and one.error > 1000 * one.limit:
            return _unseeded(check, n, one)
    real = [
        (rank, one)
        for rank, trace in enumerate(run.traces)
        for one in trace.comparisons
        if is_real(one, noise.get((one.step, one.name), 0))
    ]
    step = min((one.step for _, one in real if _is_decisive(check, one, check.trace)), default=None)
    if step is None:
        return None
    # Ranks have different numbers of microbatches, so the place in one rank's run orders the values.
    order = {name: place for place, (at, name) in enumerate(noise) if at == step}
    in_step = [(rank, one) for rank, one in real if one.step == step]
    rank, first = min(in_step, key=lambda pair: order.get(pair[1].name, math.inf))
    cause = "seed" if seed and first.kind != "setting" else _cause(first, n, "inexact" not in run.trace.seen)
    values = describe(first, n, f"rank {rank} and one rank", noise.get((step, first.name), 0))
    return explain(check, n, cause, step, first.what, first.where, values, seed)


def _nudged(check: Check) -> Iterator[Comparison]:
    """Those of one rank that follows its own recording, with its weights' last bits up and then down."""
    for name, nudge in ("up", 1), ("down", -1):
        plan = check.recording.plan.follower(name, 1, nudge=nudge)
        yield from check.run(plan, f"telling rounding from faults, on 1 rank ({name})").trace.comparisons


def rounding(check: Check) -> dict[tuple[int, str], float]:
    """What rounding does to each value, by its step and name, in the order of one rank's run."""
    noise: dict[tuple[int, str], float] = {}
    for one in _nudged(check):
        noise[one.step, one.name] = max(one.error, noise.get((one.step, one.name), 0))
    return noise


def is_real(one: Comparison, noise: float) -> bool:
    """Whether a difference is more than rounding."""
    is_a_time = one.kind == "printed" and noise > one.limit  # or another figure that never repeats
    return not is_a_time and is_beyond_rounding(one.error, one.limit, noise)


def _may_differ(check: Check, traces: list[Trace]) -> bool:
    """Whether anything differs by more than rounding does in any model."""
    return any(one.error > one.limit and _is_decisive(check, one, t) for t in traces for one in t.comparisons)


def _is_decisive(check: Check, one: Comparison, trace: Trace) -> bool:
    if one.kind == "output":  # under `spread` they stand for the figures, which are not compared
        return trace.is_spread(check.plan)
    if one.kind == "batch":  # under `exact=False`, which values belong to which rows is only guessed
        return "inexact" not in trace.seen or one.found is not None
    return one.kind in _DECISIVE


def _ignore_own_prints(traces: list[Trace]) -> None:
    """A figure that each rank prints for itself is meant to be its own."""
    figures: dict[object, list[Comparison]] = {}
    for one in (one for trace in traces for one in trace.comparisons if one.kind == "printed"):
        figures.setdefault((one.step, one.name), []).append(one)
    for by_rank in figures.values():
        values = [one.found for one in by_rank]
        is_own = len(set(values)) > 1 or (len(values) > 1 and values[0] % 1 == 0)
        for one in by_rank:
            if is_own or (one.found, one.expected) == (len(traces), 1):  # or it is the number of ranks
                one.error = 0.0


def _seed_of_a_rank(reference: Trace, traces: list[Trace]) -> CallSite:
    """The line of the first seed that some rank sets otherwise than one rank does."""
    pairs = (pair for trace in traces for pair in zip(trace.seeds, reference.seeds, strict=False))
    return next((str(where) for (seed, where), (expected, _) in pairs if seed != expected), None)


def _cause(first: Comparison, n: int, exact: bool) -> str:
    if first.kind == "batch" and first.found is not None:
        return "data"
    if first.kind != "setting" and not exact:
        return "inexact"
    found, expected = (first.factor, 1) if first.factor else (first.found, first.expected)
    if isinstance(found, int | float) and isinstance(expected, int | float) and expected:
        powers = (n, 1 / n, math.sqrt(n)) if first.kind == "setting" else (n, 1 / n)
        if any(math.isclose(found / expected, power, rel_tol=10 * first.limit) for power in powers):
            return "world size"
    return {"batch": "samples", "local_map": "local_map"}.get(first.kind, "rank" if exact else "inexact")


def _unseeded(check: Check, n: int, one: Comparison) -> Finding:
    values = describe(one, n, "two runs on one rank", 0)
    return explain(check, n, "unseeded", one.step, one.what, one.where, values)


def describe(one: Comparison, n: int, runs: str, noise: float) -> str:
    """How two values differ, in words. `runs` says whose they are."""
    if isinstance(one.found, int | float):
        return f"{one.found:.7g} on {n} ranks, {one.expected:.7g} on one"
    if one.factor:
        return f"on {n} ranks it is {one.factor:.3g} times that on one"
    if one.error == math.inf:
        return f"{runs} disagree in shape, or in what is None, zero or NaN"
    return f"{runs} are {one.error:.1e} apart (relative); rounding explains {max(noise, one.limit):.0e}"


def explain(
    check: Check,
    n: int,
    cause: str,
    step: int,
    what: str,
    where: CallSite,
    values: str,
    seed: CallSite = None,
) -> Finding:
    """The finding for a difference on `n` ranks, which is also entered in the summary."""
    cause = "path" if check.trace.is_spread(check.plan) and cause != "local_map" else cause
    explanation, hint = _CAUSES[cause]
    explanation += f" ({seed})" if cause == "seed" else ""
    check.summary.ranks = n
    check.summary.difference = {
        "step": step + 1,
        "what": what,
        "where": where,
        "values": values,
        "cause": cause,
    }
    check.summary.difference |= {"explanation": explanation, "hint": hint}
    message = f"{what} differs at step {step + 1}{f' ({values})' if values else ''}: {explanation}"
    return Finding(cause, message, where, hint)
