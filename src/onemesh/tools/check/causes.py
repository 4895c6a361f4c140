"""From the findings of all runs to the first real difference and its likely cause."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from onemesh.tools.check.findings import Finding, Log
from onemesh.tools.spread import ONE_PATH

# A difference in these changes the training. One in the others only tells where it began.
_DECISIVE = ("loss", "reduction", "printed", "gradient", "setting", "weight")
_MARGIN = 8

CAUSES = {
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


@dataclass(frozen=True)
class Difference:
    """The first place that differs, with the key of its likely cause. `noise` is what rounding does there."""

    finding: Finding
    rank: int
    cause: str
    noise: float = 0.0
    where: str | None = None


def suspects(logs: list[Log]) -> bool:
    """Whether anything differs by more than rounding does in any model."""
    return any(f.error > f.limit and _decides(f, log) for log in logs for f in log.findings)


def first_difference(reference: Log, logs: list[Log], repeats: list[Log]) -> Difference | None:
    """The first difference of the several ranks that the nudged repeats on one rank do not show too."""
    unseeded = unrepeatable(repeats)
    if unseeded is not None:
        return Difference(unseeded, 0, "unseeded")
    noise: dict[tuple[int, str], float] = {}
    for finding in (finding for log in repeats for finding in log.findings):
        noise[finding.step, finding.name] = max(finding.error, noise.get((finding.step, finding.name), 0))
    # Ranks have different numbers of microbatches, so the place in one rank's run orders the findings.
    order = {name: place for place, name in enumerate(noise)}
    real = [
        (order.get((f.step, f.name), math.inf), rank, f)
        for rank, log in enumerate(logs)
        for f in log.findings
        if _exceeds(f, noise.get((f.step, f.name), 0))
    ]
    real.sort(key=lambda entry: (entry[2].step, *entry[:2]))
    decisive = next((finding for _, _, finding in real if _decides(finding, reference)), None)
    if decisive is None:
        return None
    _, rank, first = next(entry for entry in real if entry[2].step == decisive.step)
    seed = seed_of_a_rank(reference, logs)
    cause = "seed" if seed and first.kind != "setting" else _cause(first, logs)
    return Difference(first, rank, cause, noise.get((first.step, first.name), 0), seed)


def after_resume(logs: list[Log], rounding: Callable[[], list[Log]]) -> Difference | None:
    """The first difference in the steps that a resumed script takes."""
    kinds = ("loss", "gradient", "setting", "weight")
    for rank, finding in ((rank, f) for rank, log in enumerate(logs) for f in log.findings):
        if finding.kind in kinds and finding.error > finding.limit:
            alike = (
                f
                for log in rounding()
                for f in log.findings
                if (f.step, f.name) == (finding.step, finding.name)
            )
            if _exceeds(finding, noise := max((f.error for f in alike), default=0.0)):
                return Difference(finding, rank, "resume", noise)
    return None


def drop_own_prints(logs: list[Log]) -> None:
    """A figure that each rank prints for itself is meant to be its own."""
    found: dict[object, list[float]] = {}
    for finding in (f for log in logs for f in log.findings if f.kind == "printed"):
        found.setdefault((finding.step, finding.name), []).append(finding.facts["found"])
    for finding in (f for log in logs for f in log.findings if f.kind == "printed"):
        counts_ranks = (finding.facts["found"], finding.facts["expected"]) == (len(logs), 1)
        values = found[finding.step, finding.name]
        if counts_ranks or len(set(values)) > 1 or (len(values) > 1 and values[0] % 1 == 0):
            finding.error = 0.0


def _exceeds(finding: Finding, noise: float) -> bool:
    if finding.kind == "printed" and noise > finding.limit:  # a time, say
        return False
    return finding.error > max(finding.limit, _MARGIN * noise)


def unrepeatable(repeats: list[Log]) -> Finding | None:
    """What differs between two runs on one rank, though no rounding can reach it."""
    for finding in (finding for log in repeats for finding in log.findings):
        given = finding.kind == "batch" or finding.what.startswith("the initial")
        if given and finding.error > 1000 * finding.limit:
            return finding
    return None


def by_chance(again: Log) -> Difference | None:
    """What a forward pass does otherwise when one rank runs again, from the very same weights."""
    apart = (f for f in again.findings if f.kind in ("input", "output") and f.error > f.limit)
    return next((Difference(finding, 0, "unseeded") for finding in apart), None)


def seed_of_a_rank(reference: Log, logs: list[Log]) -> str | None:
    """The line of the first seed that some rank sets otherwise than one rank does."""
    for log in logs:
        for (mine, where), (expected, _) in zip(log.seeds, reference.seeds, strict=False):
            if mine != expected:
                return str(where)
    return None


def _decides(finding: Finding, log: Log) -> bool:
    """Under `exact=False`, which values of a batch belong to which rows is only guessed."""
    if log.spread and finding.kind == "output":  # they stand for its figures, which are not compared
        return True
    return finding.kind in _DECISIVE or (finding.kind == "batch" and (log.exact or "found" in finding.facts))


def _cause(first: Finding, logs: list[Log]) -> str:
    found, expected, n = first.facts.get("found"), first.facts.get("expected"), len(logs)
    if first.kind == "batch" and found is not None:
        return "data"
    if first.kind != "setting" and not logs[0].exact:
        return "inexact"
    if factor := first.facts.get("factor"):
        found, expected = factor, 1
    if isinstance(found, int | float) and isinstance(expected, int | float) and expected:
        powers = (n, 1 / n, math.sqrt(n)) if first.kind == "setting" else (n, 1 / n)
        if any(math.isclose(found / expected, power, rel_tol=10 * first.limit) for power in powers):
            return "world size"
    return {"batch": "samples", "mapped": "local_map"}.get(first.kind, "rank" if logs[0].exact else "inexact")
