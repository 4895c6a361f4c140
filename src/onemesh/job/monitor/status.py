"""A rank's `Status` and a job's `Verdict`. Both travel as JSON."""

import functools
import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

DEFAULT_TIMEOUT = 600.0
TICK = 0.2  # seconds between two statuses of a rank

# What a rank's main thread is in, where that is not the script's own code.
CALL = "call"  # a call of ours to other ranks
COLLECTIVE = "collective"  # a call of torch.distributed
TORCH = "torch"  # anything else in torch: backward, a loader's queue, a wait for the GPU

# Why it is idle, where that is known.
ASLEEP = "asleep"  # in `sleep`, which ends without help
DEBUGGED = "debugged"  # at a debugger's prompt
LINGERING = "lingering"  # past the script's end, waiting for a thread


class LoggedCall(NamedTuple):
    """An entry of the call log. `members` is like `0,2` or `0:64:8`, or empty for all ranks."""

    members: str
    number: int
    kind: str
    where: str


@functools.cache
def name_members(members: tuple[int, ...] | None) -> str:
    """The `members` of a `LoggedCall`. A mesh's axis becomes a range, so that the text stays short."""
    if members and len(members) > 4:
        span = range(members[0], members[-1] + 1, members[1] - members[0])
        if members == tuple(span):
            return f"{span.start}:{span.stop}:{span.step}"
    return ",".join(map(str, members or ()))


@functools.cache
def ranks_in(members: str) -> Collection[int]:
    """The ranks that a text of `name_members` names, unless it is empty."""
    return range(*map(int, members.split(":"))) if ":" in members else set(map(int, members.split(",")))


@dataclass
class Failure:
    """Why a rank cannot go on.

    Attributes:
        message: The last part of a traceback: `ValueError: ...`.
        time: When it happened, by the clock of the rank's machine.
        where: The user's file and line.
        trace: The lines that precede `message`.
        verb: What the report's heading says that the ranks did.
        code: The exit status that the job should have.
        lost_peer: It only follows from another rank's end, which closed a connection.
        interrupted: Ctrl-C or SIGTERM caused it.
    """

    message: str
    time: float
    where: str = ""
    trace: list[str] = field(default_factory=list)
    hint: str = ""
    verb: str = "failed"
    code: int = 1
    lost_peer: bool = False
    interrupted: bool = False


@dataclass
class Status:
    """One rank at one moment.

    Attributes:
        beat: Grows with each status that the rank sends.
        work: Grows whenever the rank has done something since its last status.
        inside: `CALL`, `COLLECTIVE`, `TORCH` or "".
        state: `ASLEEP`, `DEBUGGED`, `LINGERING` or "".
        where: The user's line that it is at, or ended at.
        stack: Its main thread's stack, or that of the thread that it lingers for; sent only while it
            does no work.
        counts: The number of its calls among each set of members.
        calls: Its last calls; sent only while it does no work.
        waiting: The call that it waits in.
        cause: The exception that led it into that call.
        handling: The exception whose `except` or `finally` block it is in; sent only while it does no work.
        ended: Its script has ended well.
        exited: Its process is gone.
        stopped: A signal has stopped its process.
        frozen: For how many seconds its main thread has not woken, if it sends no status, as when it holds
            the GIL in C code.
        leaving: The signal that asked its launcher to end, or 0.
        silent: For how many seconds nothing has come from it, or from its machine's launcher.
    """

    rank: int
    local_rank: int = 0
    host: str = ""
    pid: int = 0
    timeout: float = DEFAULT_TIMEOUT
    beat: int = 0
    work: int = 0
    inside: str = ""
    state: str = ""
    where: str = ""
    stack: list[str] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    calls: list[LoggedCall] = field(default_factory=list)
    waiting: LoggedCall | None = None
    cause: Failure | None = None
    handling: Failure | None = None
    failure: Failure | None = None
    ended: bool = False
    exited: bool = False
    stopped: bool = False
    frozen: float = 0.0
    leaving: int = 0
    silent: float = 0.0

    @property
    def running(self) -> bool:
        return not (self.ended or self.failure)

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Status":
        """The status that `encode` and `json.loads` made these fields of."""
        # A rank with another version of onemesh must still be understood well enough to be named.
        status = cls(**{name: value for name, value in fields.items() if name in cls.__dataclass_fields__})
        status.calls = _parse_log(fields.get("log") or json.dumps(fields["calls"]))
        status.waiting = fields["waiting"] and LoggedCall(*fields["waiting"])
        status.cause = fields["cause"] and Failure(**fields["cause"])
        status.handling = Failure(**fields["handling"]) if fields.get("handling") else None
        status.failure = fields["failure"] and Failure(**fields["failure"])
        return status


@dataclass
class Verdict:
    """How an attempt at a job ends.

    Attributes:
        code: The exit status: 0, the first cause's own, or 128 plus a signal's number.
        report: The one report; empty if all went well.
        rank: The rank of the first cause.
        hang: The ranks were waiting for each other.
        machines: The cause is a machine that left or came, not the script.
        again: The ranks are to be started again.
    """

    code: int = 0
    report: str = ""
    rank: int = 0
    hang: bool = False
    machines: bool = False
    again: bool = False


def encode(value: object) -> str:
    """One line of JSON, from the records above and lists of them."""
    return json.dumps(value, default=_fields, separators=(",", ":"))


def _fields(record: object) -> dict[str, Any]:
    if isinstance(record, Status):  # ranks that are in step send one text, which is then parsed once
        return {**vars(record), "calls": [], "log": json.dumps(record.calls, separators=(",", ":"))}
    return vars(record)


@functools.lru_cache(maxsize=1024)
def _parse_log(log: str) -> list[LoggedCall]:
    return [LoggedCall(*call) for call in json.loads(log)]
