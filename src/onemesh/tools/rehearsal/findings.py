"""A rehearsal's kind of finding, and the findings that raise nothing on real GPUs: which rank uses which."""

from dataclasses import dataclass, field

from onemesh._util.wording import name_ranks
from onemesh.tools import report
from onemesh.tools.rehearsal.events import Process

_SELECT = "call torch.cuda.set_device(local_rank) first, and name no fixed GPU"


@dataclass
class Finding(report.Finding):
    """Something that would go wrong on real GPUs, or a limit of the rehearsal.

    Attributes:
        kind: `mismatch`, `no-such-gpu`, `forked`, `gather`, `autocast`, `kernel`, `early-read`,
            `out-of-step`, `error`, `shared-gpu`, `foreign-gpu`, `idle-gpu` or `limit`.
        message: What happened.
        where: The user's file and line, or None.
        hint: What to do, or None.
        ranks: The ranks that had it; empty for a process that is no rank.
        made_at: For a mismatch, the line that made the stray tensor, or None.
        attribute: For a mismatch, the attribute that holds the stray tensor, or None.
    """

    ranks: list[int] = field(default_factory=list)
    made_at: str | None = None
    attribute: str | None = None


def collisions(processes: list[Process]) -> list[Finding]:
    """Ranks that share a GPU, and ranks that touch another's."""
    used = {process.rank: process.gpus for process in processes if process.rank is not None}
    findings = []
    for gpu in sorted({gpu for gpus in used.values() for gpu in gpus}):
        users = [rank for rank, gpus in used.items() if gpu in gpus]
        owners = [rank for rank in users if len(used[rank]) == 1] or [gpu if gpu in users else users[0]]
        if len(owners) > 1:
            message = f"{name_ranks(owners)} share GPU {gpu}"
            findings.append(Finding("shared-gpu", message, used[owners[-1]][gpu], _SELECT, owners))
        others: dict[str | None, list[int]] = {}
        for rank in users:
            if rank not in owners:
                others.setdefault(used[rank][gpu], []).append(rank)
        for where, ranks in others.items():
            verb = "puts" if len(ranks) == 1 else "put"
            message = (
                f"{name_ranks(ranks)} {verb} tensors on GPU {gpu}, which belongs to {name_ranks(owners)}"
            )
            hint = f"pass map_location to torch.load; {_SELECT}"
            if any(process.rank in ranks and gpu in process.received for process in processes):
                hint = (
                    "a tensor in an object arrives on its sender's GPU; call .cpu() on it before it is sent"
                )
            findings.append(Finding("foreign-gpu", message, where, hint, ranks))
    return findings


def idle(processes: list[Process], gpus: int) -> list[Finding]:
    """The GPUs that no process uses, with the line where the last one chose another."""
    unused = [gpu for gpu in range(gpus) if not any(gpu in process.gpus for process in processes)]
    if not unused:
        return []
    lines = [where for process in processes for where in list(process.gpus.values())[:1]]
    if not lines:
        hint = "move the model and the data with .to(device); all of this ran on the CPU"
        return [Finding("idle-gpu", "no tensor was ever put on a GPU", None, hint)]
    message = f"no rank uses {name_ranks(unused).replace('rank', 'GPU')}"
    hint = "start one rank for each GPU, each on its own, or rehearse with fewer GPUs"
    return [Finding("idle-gpu", message, lines[-1], hint)]
