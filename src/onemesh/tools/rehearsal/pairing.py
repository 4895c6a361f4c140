"""Pair the ranks' collectives with each other, and describe those that cannot be paired. It does no I/O."""

from dataclasses import dataclass, field
from typing import Any

from onemesh._util.wording import name_ranks
from onemesh.tools.rehearsal.findings import Finding

_HINT = (
    "all ranks of a group must make the same calls in the same order: look for one under `if rank == 0`, or "
    "for a branch, `continue` or loop length that differs by rank"
)
_HINTS = {
    "`join`": "`join` stands in for DDP's own calls, and not for SyncBatchNorm's or the script's: give all "
    "ranks the same number of batches",
    "DDP shares the buffers": "DDP's forward is a collective. To evaluate on one rank alone, call "
    "`model.module`; if ranks have different numbers of batches, even them out or use `model.join()`",
    "FSDP": "every rank must run the same sharded modules, and take part in saving them. Shard an optional "
    "one as part of its parent, or run it on all ranks and multiply its result by 0",
}
Key = tuple[str, str, int]


@dataclass(frozen=True)
class Entry:
    """One rank's part in a collective, or in a transfer between two ranks.

    Attributes:
        world: The same for all ranks of one job, and for no others.
        channel: The group, and for a transfer its two ends.
        number: Its place among this rank's calls on the channel.
        members: The ranks that must take part.
        call: Such as `all_reduce (SUM) of 20 float32`.
        shared: What must be the same on all ranks.
        purpose: What torch makes the call for, if the script does not make it itself.
        ours: onemesh has made the group, and its monitor knows more of the call.
    """

    world: str
    rank: int
    channel: str
    number: int
    members: list[int]
    call: str
    shared: str
    purpose: str
    where: str | None
    ours: bool

    @property
    def key(self) -> Key:
        return self.world, self.channel, self.number

    def __str__(self) -> str:
        return f"{self.call} at {self.where or 'no line of the script'}" + f" ({self.purpose})" * bool(
            self.purpose
        )


@dataclass
class Calls:
    """Reads what the ranks have written, in order.

    Attributes:
        open: The calls that some member has yet to make, by rank.
        pids: Each rank's process.
        waiting: The ranks that have said that they wait, and have done nothing since.
    """

    open: dict[Key, dict[int, Entry]] = field(default_factory=dict)
    pids: dict[tuple[str, int], int] = field(default_factory=dict)
    waiting: set[tuple[str, int]] = field(default_factory=set)
    _last: dict[tuple[str, int], Entry] = field(default_factory=dict)
    _odd: dict[str, list[Entry]] = field(default_factory=dict)

    def read(self, line: dict[str, Any]) -> None:
        """Take one line: a rank's process, whether it waits, or an entry."""
        who = line["world"], line["rank"]
        (self.waiting.add if line.get("waits") else self.waiting.discard)(who)
        if "pid" in line:
            self.pids[who] = line["pid"]
        elif "call" in line:
            entry = self._last[who] = Entry(**line)
            made = self.open.setdefault(entry.key, {})
            made[entry.rank] = entry
            if len(made) == len(entry.members) and _agree(made):
                del self.open[entry.key]
                if entry.shared and len({other.where for other in made.values()}) > 1:
                    self._odd[entry.world] = list(made.values())

    def clash(self, key: Key) -> Finding | None:
        """The finding, if the ranks have made different calls in one place."""
        made = self.open.get(key, {})
        if _agree(made):
            return None
        return self._finding("the ranks make different calls at the same point", list(made.values()), [])

    def standstill(self, world: str, ended: set[int]) -> Finding | None:
        """The finding, if each rank that has not ended waits in a call that another has not made."""
        ranks = {rank for other, rank in self.pids if other == world}
        first = self._unanswered(world)
        if ranks - ended and all((world, rank) in self.waiting and rank in first for rank in ranks - ended):
            waiting = [first[rank] for rank in ranks - ended]
            if all(set(entry.members) <= ranks for entry in waiting):
                return self._finding("the ranks wait for each other for ever", waiting, sorted(ended))
        return None

    def abandoned(self) -> Finding | None:
        """After the job: the finding, if a rank was left alone in a call of the script's own groups."""
        for world in dict.fromkeys(key[0] for key in self.open):
            if waiting := [entry for entry in self._unanswered(world).values() if not entry.ours]:
                absent = {rank for entry in waiting for rank in entry.members} - {e.rank for e in waiting}
                return self._finding(
                    "some ranks never make a call that others wait in", waiting, sorted(absent)
                )
        return None

    def _unanswered(self, world: str) -> dict[int, Entry]:
        """Each rank's last call that is not complete."""
        calls = (made for key, made in self.open.items() if key[0] == world)
        return {rank: entry for made in calls for rank, entry in made.items()}

    def _finding(self, headline: str, entries: list[Entry], ended: list[int]) -> Finding:
        entries = sorted(entries, key=lambda entry: entry.rank)
        world, sides = entries[0].world, {entry.rank: str(entry) for entry in entries}
        for rank in ended:
            last = self._last.get((world, rank))
            sides[rank] = f"ended, after {last}" if last else "ended"
        lines = [headline, *_by_rank(sides)]
        if odd := self._odd.get(world):
            lines += ["before that, calls from different lines were paired:"]
            lines += _by_rank({entry.rank: str(entry) for entry in odd})
        hints = (hint for start, hint in _HINTS.items() if any(e.purpose.startswith(start) for e in entries))
        return Finding("out-of-step", "\n  ".join(lines), entries[0].where, next(hints, _HINT), sorted(sides))


def _agree(made: dict[int, Entry]) -> bool:
    return len({entry.shared for entry in made.values() if not entry.ours}) < 2


def _by_rank(sides: dict[int, str]) -> list[str]:
    groups: dict[str, list[int]] = {}
    for rank, text in sorted(sides.items()):
        groups.setdefault(text, []).append(rank)
    return [f"  {name_ranks(ranks)}: {text}" for text, ranks in groups.items()]
