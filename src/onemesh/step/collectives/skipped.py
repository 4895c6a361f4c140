"""Name the ranks that skipped a batch, once it is clear that the ranks are on different ones."""

import json
import time

from onemesh._util.wording import name_ranks
from onemesh.errors import RankError
from onemesh.job.comm.group import Group
from onemesh.step.current.step import Step
from onemesh.tensor.context import context

_HINT = (
    "look for a `continue` or `break` that only some ranks take; decide on one rank, as "
    "`if run.broadcast(skip):`, or from the batch or the loss, where all ranks see those whole"
)
_PATIENCE = 5  # seconds


def explain_reads(step: Step) -> None:
    """Have a read of a sharded tensor, such as `loss.item()`, raise `different_batches` too."""
    context.other_batches = lambda group: different_batches(step, group, "read a tensor", context.mark)


def different_batches(
    step: Step, group: Group, action: str, name: int, where: str | None = None
) -> RankError:
    """The error for ranks that came to `action` on different batches. `name` is this rank's batch."""
    given = list(step.current.names)
    earlier = given[: given.index(name)] if name in given else []
    told = _ask(step, group, name, earlier)
    current = {theirs for _, theirs, _ in told}
    if ahead := [rank for rank, _, before in told if current.intersection(before)]:
        found = f"{name_ranks(ahead)} skipped one"
    else:
        groups = ([rank for rank, theirs, _ in told if theirs == each] for each in current)
        found = " and ".join(map(name_ranks, sorted(groups))) + " have different ones"
    found = found if len(current) > 1 else "they do not"
    return RankError(f"all ranks must {action} on the same batch, but {found}", hint=_HINT, where=where)


def _ask(step: Step, group: Group, name: int, earlier: list[int]) -> list[tuple[int, int, list[int]]]:
    """Each rank with its batch and those before. Through the store: GPU ranks notice at different times."""
    job = step.mesh.job
    if job.store is None:
        return []
    turn = job.store.add(f"skipped/turn/{job.rank}", 1)
    key = f"skipped/{turn}/{group.members}"
    job.store.append(key, json.dumps([job.rank, name, earlier]) + "\n")  # type: ignore[attr-defined]
    count, deadline = job.store.add(f"{key}/count", 1), time.monotonic() + _PATIENCE
    while count < group.size and time.monotonic() < deadline:
        time.sleep(0.02)
        count = job.store.add(f"{key}/count", 0)
    return [json.loads(line) for line in job.store.get(key).splitlines()]
