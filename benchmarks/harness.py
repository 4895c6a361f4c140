"""What all benchmarks share: interleaved timing, and ratios to a peer measured in the same run.

A benchmark is a script with `measure() -> list[Result]` that ends in `harness.main(measure)`.
"""

import argparse
import dataclasses
import json
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path


@dataclasses.dataclass
class Result:
    """Samples of one quantity for onemesh and for a peer, paired by round.

    `target` is the largest ratio of ours to theirs that meets the goal; None where there is no goal.
    """

    name: str
    peer: str
    ours: list[float]
    theirs: list[float]
    target: float | None = None
    unit: str = "s"

    @property
    def ratios(self) -> list[float]:
        pairs = zip(self.ours, self.theirs, strict=True)
        return [ours / theirs if theirs else math.inf if ours else 1.0 for ours, theirs in pairs]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    @property
    def met(self) -> bool:
        return self.target is None or self.ratio <= self.target


def interleave(
    contenders: dict[str, Callable[[], object]],
    rounds: int = 9,
    repeat: int = 1,
    settle: Callable[[], object] = lambda: None,
) -> dict[str, list[float]]:
    """Seconds per call of each contender, once per round, after a round that is thrown away.

    The order turns from round to round, so that none always follows the same one. `settle` runs
    before each clock reading: pass a barrier, or a GPU's synchronize.
    """
    names = list(contenders)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds + 1):
        shift = number % len(names)
        for name in names[shift:] + names[:shift]:
            settle()
            start = time.perf_counter()
            for _ in range(repeat):
                contenders[name]()
            settle()
            if number:
                seconds[name].append((time.perf_counter() - start) / repeat)
    return seconds


def amount(samples: list[float], unit: str) -> str:
    value = statistics.median(samples)
    if unit == "distance":
        return f"{value:.0e}"
    if unit == "s" and value < 1:
        value, unit = value * 1000, "ms"
    return f"{value:.0f} {unit}".strip() if value >= 100 else f"{value:.3g} {unit}".strip()


def table(results: list[Result]) -> str:
    """A Markdown table: medians, and the quartiles of the rounds' ratios as the spread."""
    lines = ["| What | onemesh | Peer | Ratio (quartiles) | Target |", "|---|---|---|---|---|"]
    for result in results:
        ratio = f"{result.ratio:.2f}"
        if len(result.ratios) > 2:
            low, _, high = statistics.quantiles(result.ratios, n=4, method="inclusive")
            ratio += f" ({low:.2f} to {high:.2f})"
        verdict = "met" if result.met else "**missed**"
        target = "" if result.target is None else f"{result.target:.2f}, {verdict}"
        ours, theirs = amount(result.ours, result.unit), amount(result.theirs, result.unit)
        lines.append(f"| {result.name} | {ours} | {result.peer}: {theirs} | {ratio} | {target} |")
    return "\n".join(lines)


def main(measure: Callable[[], list[Result]]) -> None:
    """Run one benchmark and print its table."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--json", type=Path, help="also write the samples to this file")
    path = parser.parse_args().json
    results = measure()
    print(table(results))
    if path:
        path.write_text(json.dumps([dataclasses.asdict(result) for result in results]))
