"""Without `om.Run`: the ranks' passes side by side, and the runs on one rank that replay them."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from onemesh.tools.check.runner import Check, Recording
from onemesh.tools.check.trace import CallSite, Loader, Parameter, Pass, Step, Trace, same_dataset


@dataclass
class Epoch:
    """A pass that all ranks have made. Each list is by rank."""

    passes: list[Pass]
    loaders: list[Loader]
    orders: list[Any]  # the indices that the sampler gave, as an array
    shared: bool  # an index means the same row on all ranks

    @property
    def first(self) -> Pass:
        return self.passes[0]

    @property
    def loader(self) -> Loader:
        return self.loaders[0]

    @property
    def where(self) -> CallSite:
        """The line that divides the rows."""
        return (self.loader.sampler and self.loader.sampler.where) or self.loader.where

    @functools.cached_property
    def counts(self) -> tuple[int, int]:
        """The rows that the ranks read, and how many of those differ. Zeros if that is not known."""
        known = self.shared and all(one.whole for one in self.passes)
        if not known or any(len(np.unique(order)) < len(order) for order in self.orders[1:]):
            return 0, 0
        joined = np.concatenate(self.orders)
        return len(joined), len(np.unique(joined))

    @property
    def padding(self) -> int:
        """The rows that were read again to give all ranks as many."""
        read, different = self.counts
        alike = all(np.array_equal(np.sort(order), np.sort(self.orders[0])) for order in self.orders)
        is_little = read - different < len(self.passes) * self.loader.batch_size
        return read - different if different == self.loader.size and is_little and not alike else 0


@functools.lru_cache(maxsize=1)
def epochs(run: Recording) -> list[Epoch]:
    """Those of training and of evaluation, in order."""
    found = []
    for first in run.trace.passes:
        passes = [twin for trace in run.traces if (twin := trace.twin(first)) and twin.checksums]
        if len(passes) == len(run.traces):
            paths = (first.path(run.plan, rank, "order.npy") for rank in range(len(passes)))
            orders = [np.load(path) if path.exists() else np.zeros(0, int) for path in paths]
            loaders = [trace.loaders[first.loader] for trace in run.traces]
            found.append(Epoch(passes, loaders, orders, same_dataset(run.traces, first.loader)))
    return found


def each_step(traces: list[Trace]) -> Iterator[tuple[int, tuple[Step, ...]]]:
    """The number of each step that all ranks have taken, with each rank's record of it."""
    return enumerate(zip(*(trace.steps for trace in traces), strict=False))


def first_drift(traces: list[Trace]) -> tuple[int, tuple[Step, ...], list[tuple[Parameter, ...]]] | None:
    """The first step after which finite weights differ: its number, its records, and those weights'."""
    for number, steps in each_step(traces):
        if len({tuple(parameter.shape for parameter in step.parameters) for step in steps}) > 1:
            return None  # each rank has its own part of the model
        copies = zip(*(step.parameters for step in steps), strict=True)
        apart = [by_rank for by_rank in copies if len({parameter.weight for parameter in by_rank}) > 1]
        if apart and all(parameter.finite for by_rank in apart for parameter in by_rank):
            return number, steps, apart
    return None


def replay(check: Check) -> Recording | None:
    """One rank with the rows and the weights of the several, if there is something to compare."""
    many = check.recording
    evaluates_last = any(not epoch.first.trains and epoch.first.after == many.steps for epoch in epochs(many))
    if not (steps := many.steps + evaluates_last) or any("unjoinable" in t.seen for t in many.traces):
        return None
    plan = many.plan.follower("one", 1, steps=steps)
    run = check.run(plan, "running on 1 rank, with the same rows and weights")
    if (seen := run.trace.seen.get("accumulates")) and seen.step == 0:
        return check.run(plan.derive("turns", in_turn=True), "running on 1 rank, with the batches in turn")
    return run


def padded(check: Check, one: Recording) -> Trace:
    """The replay again, with the rows that pad an evaluation."""
    plan = one.plan.derive("padded", padded=True)
    return check.run(plan, "running on 1 rank, with the rows that pad the evaluation").trace


def nudged(check: Check, one: Recording) -> Trace:
    """The replay again, from weights whose last bits differ. What that changes is rounding."""
    plan = one.plan.derive("nudged", nudge=1, unnudged=one.plan)
    return check.run(plan, "telling rounding from faults, on 1 rank").trace
