"""The text of the one report."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from onemesh._util.wording import name_ranks
from onemesh.job.monitor.status import COLLECTIVE, LINGERING, TORCH, Failure, LoggedCall, Status

K = TypeVar("K", bound=Hashable)

_IN_FULL = 4  # distinct failures or stacks; any further one gets a single line
_NUMBER = re.compile(r"(0x[0-9a-f]+|\d+(?:\.\d+)?)")
OUT_OF_STEP = (
    "every rank must make the same calls in the same order. Look for a call under `if run.is_main`, "
    "or a `continue`, `break` or `return` that only some ranks take. "
    "Put work of one rank under `with run.alone():`."
)
IN_HANDLER = (
    "an exception on some ranks took them into an `except` or `finally` block, where they wait for ranks "
    "that never come. Mend its cause; `with run.together():` inside the `try` raises it on all ranks."
)


def _group(statuses: Iterable[Status], key: Callable[[Status], K]) -> dict[K, list[Status]]:
    groups: dict[K, list[Status]] = {}
    for status in statuses:
        groups.setdefault(key(status), []).append(status)
    return groups


class FailureReport:
    """Writes the parts of a report, from the statuses of all of a job's ranks."""

    def __init__(self, statuses: Sequence[Status]) -> None:
        self._all = statuses
        self._name_hosts = len({status.host for status in statuses} - {""}) > 1

    def who(self, statuses: Sequence[Status]) -> str:
        """`ranks 2-3`, and in a job on several machines `ranks 2-3 on node7`."""
        hosts = sorted({status.host for status in statuses} - {""})
        names = ", ".join(hosts) if len(hosts) <= 3 else f"{len(hosts)} machines"
        return name_ranks([s.rank for s in statuses]) + (f" on {names}" if self._name_hosts and hosts else "")

    def failures(self, failed: Sequence[tuple[Status, Failure]], count_others: bool = True) -> str:
        """Each distinct failure once, the earliest first, and a count of the other ranks."""
        by_rank = {status.rank: failure for status, failure in failed}
        in_order = [status for status, _ in sorted(failed, key=lambda pair: pair[1].time)]
        groups = _group(in_order, lambda status: _signature(by_rank[status.rank]))
        lines: list[str] = []
        shown: list[object] = []
        for index, statuses in enumerate(groups.values()):
            failure = by_rank[statuses[0].rank]
            message = _merge([(status, by_rank[status.rank].message) for status in statuses])
            heading = f"onemesh: {self.who(statuses)} {failure.verb}{_at(failure.where)}"
            if index >= _IN_FULL:
                lines.append(f"{heading}: {(message.splitlines() or [''])[0]}".removesuffix(": "))
                continue
            lines += [heading, *(failure.trace if failure.trace not in shown else ()), message]
            if failure.hint and failure.hint not in shown:
                lines.append(f"hint: {failure.hint}")
            shown += [failure.trace, failure.hint]
        others = sum(status.rank not in by_rank and not status.ended for status in self._all)
        if others and count_others:
            count = "1 other rank was" if others == 1 else f"{others} other ranks were"
            lines.append(f"onemesh: {count} stopped, or only lost a peer")
        return "\n".join(line for line in lines if line)

    def calls(self, calls: Sequence[tuple[Status, LoggedCall]]) -> list[str]:
        """One line for each kind of call and place, with the ranks that made it."""
        by_rank = {status.rank: call for status, call in calls}
        groups = _group(
            (status for status, _ in calls),
            lambda s: (by_rank[s.rank].kind, by_rank[s.rank].where or s.where),
        )
        return [f"  {self.who(ranks)}: {kind}{_at(where)}" for (kind, where), ranks in groups.items()]

    def positions(self, stacks: bool, statuses: Sequence[Status] | None = None) -> list[str]:
        """Where the ranks are, grouped; those that others wait for come first."""
        chosen = self._all if statuses is None else statuses
        ordered = sorted(chosen, key=lambda s: (bool(s.inside or s.failure) and not s.stopped, s.rank))
        lines = []
        groups = _group(ordered, lambda status: (_doing(status), tuple(status.stack) if stacks else ()))
        for index, ((doing, stack), ranks) in enumerate(groups.items()):
            lines += [f"  {self.who(ranks)}: {doing}", *(stack if index < 2 * _IN_FULL else ())]
        return lines


def _at(where: str) -> str:
    return f" at {where}" if where else ""


def _doing(status: Status) -> str:
    last = status.calls[-1] if status.calls else None
    if status.ended:
        after = f"; last call: {last.kind}{_at(last.where)}" if last else ""
        return f"ended without an exception{_at(status.where)}{after}"
    if status.failure:
        kind = f" in {last.kind}" if last and last.where == status.failure.where else ""
        return f"waiting{kind}{_at(status.failure.where)}" if status.failure.lost_peer else "failed"
    if status.stopped:
        return f"stopped by a signal{', last seen' if status.where else ''}{_at(status.where)}"
    if status.silent > 2:
        return f"not answering{', last seen' if status.where else ''}{_at(status.where)}"
    if status.state == LINGERING:
        return f"past the end of its script, and kept by a thread that is still running{_at(status.where)}"
    if status.waiting:
        return f"waiting in {status.waiting.kind}{_at(status.waiting.where or status.where)}"
    state = {COLLECTIVE: "waiting in torch.distributed", TORCH: "waiting in torch"}.get(status.inside)
    return f"{state or 'in no call to other ranks,'}{_at(status.where)}".removesuffix(",")


def _signature(failure: Failure) -> Hashable:
    """Equal for failures that differ in numbers alone."""
    trace = tuple(line for line in failure.trace if line.startswith("    File"))
    return failure.verb, failure.where, trace, tuple(_NUMBER.split(failure.message)[::2])


def _merge(messages: Sequence[tuple[Status, str]]) -> str:
    """One message for all: `<rank>` stands for a number that is each rank's own."""
    statuses = [status for status, _ in messages]
    own = ([str(s.rank) for s in statuses], [str(s.local_rank) for s in statuses])
    parts, varies = [], False
    for column in zip(*(_NUMBER.split(message) for _, message in messages), strict=True):
        if len(set(column)) > 1 and list(column) in own:
            parts.append("<rank>")
        else:
            parts.append(column[0])
            varies |= len(set(column)) > 1
    note = f"\n  (the numbers are those of rank {statuses[0].rank}, and differ on others)" if varies else ""
    return "".join(parts) + note
