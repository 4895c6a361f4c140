"""The ranks' passes over a loader, side by side."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from onemesh.tools.check.plain.loaders import order_of
from onemesh.tools.check.plain.trace import Facts, Pass, Plan, Trace, same_dataset


@dataclass
class Epoch:
    """A pass that all ranks made, with each rank's order of indices."""

    passes: list[Pass]
    facts: list[Facts]
    orders: list[Any]
    shared: bool  # an index means the same row on all ranks

    @property
    def first(self) -> Pass:
        return self.passes[0]

    @property
    def where(self) -> str | None:
        """The line that divides the rows."""
        return (self.facts[0].get("divided") or {}).get("where") or self.facts[0]["where"]  # type: ignore[no-any-return]

    @property
    def counts(self) -> tuple[int, int]:
        """The rows that the ranks read, and how many of those differ. Zeros if that is not known."""
        known = self.shared and all(one.whole for one in self.passes)
        if not known or any(len(set(order.tolist())) < len(order) for order in self.orders[1:]):
            return 0, 0
        joined = np.concatenate(self.orders)
        return len(joined), len(np.unique(joined))

    @property
    def padding(self) -> int:
        """The rows that were read again to give all ranks as many."""
        read, different = self.counts
        most = len(self.passes) * (self.facts[0]["batch_size"] or 1)
        alike = all(np.array_equal(np.sort(order), np.sort(self.orders[0])) for order in self.orders)
        padded = different == self.facts[0]["size"] and read - different < most and not alike
        return read - different if padded else 0


def of(plan: Plan, traces: list[Trace]) -> list[Epoch]:
    found = []
    for first in traces[0].passes:
        name = first.loader, first.number
        passes = [one for trace in traces for one in trace.passes if (one.loader, one.number) == name]
        if len(passes) == len(traces) and all(one.marks for one in passes):
            orders = [order_of(plan, rank, one) for rank, one in enumerate(passes)]
            facts = [trace.loaders[first.loader] for trace in traces]
            found.append(Epoch(passes, facts, orders, same_dataset(traces, first.loader)))
    return found
