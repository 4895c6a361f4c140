"""Decide from the ranks' statuses whether a job is over, and why. It does no I/O."""

import dataclasses
import math
import signal
from collections.abc import Callable, Iterable, Sequence

from onemesh.job.monitor.failure import signal_name
from onemesh.job.monitor.hints import LONE_READ, READ
from onemesh.job.monitor.report_text import IN_HANDLER, OUT_OF_STEP, FailureReport
from onemesh.job.monitor.status import (
    ASLEEP,
    CALL,
    COLLECTIVE,
    DEBUGGED,
    LINGERING,
    LoggedCall,
    Status,
    Verdict,
    ranks_in,
)

# All in seconds.
_QUIET = 0.15  # without work: the rank's last status said so, and is no accident of timing
_SURE = 1.0  # without work, before calls that cannot pair end the job
_LIKELY = 2.5  # the same, where the evidence is only a stack, or a process that is stopped
_SETTLE, _SETTLE_AT_MOST = 2.0, 10.0  # for other ranks to run into the same error
_SILENT = 2.0  # before a machine is blamed for the connections that others have lost
_LINGER = 15.0  # without work, for the ranks that are left when others have ended
_PATIENCE = 10  # times the timeout, for a rank under `main_first` that shows no sign of work


class Diagnosis:
    """Reviews the statuses of one attempt at a job, over time.

    Args:
        timeout: Overrides the ranks' own.
        lost_after: Seconds of silence after which a machine is lost.
        notify: Prints a note, once for each wait that outlasts the timeout while another rank works, and
            once for ranks that linger.

    Attributes:
        lingers: The verdict is that ranks linger: they are frozen, though the others have ended.
    """

    def __init__(
        self,
        timeout: float | None = None,
        lost_after: float = math.inf,
        notify: Callable[[str], None] | None = None,
    ) -> None:
        self.lingers, self._notify = False, notify
        self._timeout, self._lost_after = timeout, lost_after
        self._now, self._read_at = 0.0, math.inf
        self._work: dict[int, tuple[int, float]] = {}
        self._stopped: dict[int, float] = {}
        self._failed: dict[int, float] = {}
        self._noted: set[object] = set()

    def review(self, statuses: Sequence[Status], clock: float) -> Verdict | None:
        """The verdict, or None while the job should go on. `clock` is monotonic, in seconds."""
        verdict = self._decide(statuses, clock)
        return _with_handled(verdict, statuses) if verdict and verdict.code else verdict

    def _decide(self, statuses: Sequence[Status], clock: float) -> Verdict | None:
        # Time for which the whole job was suspended (Ctrl-Z) does not count.
        self._now += min(max(clock - self._read_at, 0), 1)
        self._read_at = clock
        for status in statuses:
            if self._work.get(status.rank, (-1,))[0] != status.work:
                self._work[status.rank] = (status.work, self._now)
            if not status.stopped:
                self._stopped[status.rank] = self._now
            if status.failure:
                self._failed.setdefault(status.rank, self._now)
        if self._failed:
            return self._after_failure(statuses)
        if all(status.ended for status in statuses):
            return (
                _success(statuses) if all(status.exited for status in statuses) else self._lingering(statuses)
            )
        running = [status for status in statuses if status.running]
        lost = [status for status in running if status.silent > self._lost_after]
        if lost:
            return _lost(statuses, lost)
        verdict = self._out_of_step(statuses, running) or self._stalled(statuses, running)
        return verdict or self._lingering(statuses)

    def is_stuck(self, status: Status, seconds: float = _SURE) -> bool:
        """Whether a rank has been waiting inside torch or onemesh for that long."""
        return bool(status.inside or status.stopped) and self._idle(status) >= seconds

    def _idle(self, status: Status) -> float:
        return self._now - self._work.get(status.rank, (0, self._now))[1]

    def _after_failure(self, statuses: Sequence[Status]) -> Verdict | None:
        """Give the other ranks time to fail too, and find the first failure that is no lost connection."""
        first, last = (self._now - pick(self._failed.values()) for pick in (min, max))
        # Where several of many ranks have failed, the rest may only be waiting for a core.
        crowd = max(1, len(statuses) / 8) if len(self._failed) > 1 else 1
        out_of_time = last > _SETTLE * crowd or first > _SETTLE_AT_MOST
        settled = all(not s.running or (s.stack and self.is_stuck(s, _QUIET)) for s in statuses)
        causes = [(s, s.failure or s.cause) for s in statuses if s.failure or s.cause]
        real = [(s, failure) for s, failure in causes if failure and not failure.lost_peer]
        if real and (settled or out_of_time):
            shown = [pair for pair in real if not pair[1].interrupted] or real
            status, failure = min(shown, key=lambda pair: pair[1].time)
            left = failure.interrupted and bool(status.leaving)
            return Verdict(failure.code, FailureReport(statuses).failures(shown), status.rank, machines=left)
        if real:
            return None
        silent = [status for status in statuses if status.running and status.silent > _SILENT]
        if silent:
            return _lost(statuses, silent)
        if any(status.ended for status in statuses) and (settled or out_of_time):
            return _left_early(statuses)
        if first < 2 * _SETTLE:  # the rank that closed its connections may be about to say why
            return None
        status, failure = next((s, s.failure) for s in statuses if s.failure)
        report = FailureReport(statuses)
        lines = [report.failures([(status, failure)]), *report.positions(stacks=False)]
        return Verdict(1, "\n".join(lines), status.rank)

    def _out_of_step(self, statuses: Sequence[Status], running: Sequence[Status]) -> Verdict | None:
        """Find waits that can never end, without waiting for the timeout."""
        stuck = [status for status in running if self.is_stuck(status)]
        if not stuck:
            return None
        report = FailureReport(statuses)
        ended = [status for status in statuses if status.ended]
        quiet = [status for status in running if self.is_stuck(status, _QUIET)]
        # Only the stuck ranks are proof, but one that began to wait a moment later belongs in the report.
        clash = _clash([*quiet, *ended]) if _clash([*stuck, *ended]) else _circle(stuck)
        calm = all(self._idle(status) >= _LIKELY for status in statuses)
        all_stuck = calm and len(stuck) == len(running)
        causes = [(status, status.cause) for status in quiet if status.cause]
        if causes and (clash or all_stuck):
            others = [status for status in running if not status.cause]
            lines = [report.failures(causes), *report.positions(False, others)]
            return Verdict(1, "\n".join(lines), causes[0][0].rank)
        if clash:
            lines = ["onemesh: the ranks are in different calls", *report.calls(clash)]
            named = {status.rank for status, _ in clash}
            rest = [status for status in statuses if status.rank not in named]
            hint = LONE_READ if any(call.kind == READ for _, call in clash) else OUT_OF_STEP
            return _hang([*lines, *report.positions(False, rest)], "the ranks are out of step", hint)
        if ended and _await_any(stuck, ended):
            return _left_early(statuses)
        if ended and all_stuck and all(status.inside == COLLECTIVE for status in running):
            return _left_early(statuses)
        stopped = [s for s in running if self._now - self._stopped.get(s.rank, 0) > _LIKELY]
        if stopped and any(not status.stopped for status in stuck):
            lines = [f"onemesh: {report.who(stopped)} stopped running", *report.positions(stacks=False)]
            hint = "SIGSTOP, or a read from the terminal in a background job, stops a process."
            return _hang(lines, "the other ranks cannot go on", hint, stopped[0].rank)
        return None

    def _lingering(self, statuses: Sequence[Status]) -> Verdict | None:
        """Name the ranks that are idle after the others' end. If they are frozen, end the job."""
        left = [status for status in statuses if not status.exited]
        any_ended = any(status.ended for status in statuses)
        if not any_ended and not (len(left) > 1 and all(status.frozen for status in left)):
            return None
        if any(self._idle(s) < _LINGER or s.state == DEBUGGED or not s.beat for s in left):
            return None
        report = FailureReport(statuses)
        after = ", though the others have ended" if len(left) < len(statuses) else ""
        heading = f"onemesh: {report.who(left)} did nothing for {_LINGER:g} s{after}"
        if any_ended and all(s.frozen > _LINGER / 2 or (s.ended and s.silent > _LINGER) for s in left):
            self.lingers = True
            hint = "it is blocked in native code, such as a destructor that holds the GIL and joins a thread."
            return _hang([heading, *report.positions(False, left)], "a rank does not end", hint, left[0].rank)
        if not all(map(_is_asleep, left)):
            self._note_once("lingers", f"{heading}; the job ends at its timeout", report, left)
        return None

    def _stalled(self, statuses: Sequence[Status], running: Sequence[Status]) -> Verdict | None:
        """End a job in which no rank has worked for the timeout."""
        timeout = self._timeout or min(status.timeout for status in running)
        stuck = [status for status in running if self.is_stuck(status, timeout)]
        # Where no rank waits for another, a sleep is no stall, since it ends by itself. Nor is a slow start.
        if not stuck and any(_is_asleep(status) or not status.beat for status in running):
            return None
        if (len(statuses) == 1 and not self._timeout) or any(status.state == DEBUGGED for status in running):
            return None
        report = FailureReport(statuses)
        awaited = [status for status in running if status.inside not in (CALL, COLLECTIVE)]
        patient = awaited and any(s.waiting and s.waiting.kind.startswith("main_first") for s in stuck)
        idle = min(self._idle(status) for status in statuses)
        if idle >= timeout * (_PATIENCE if patient else 1):
            lines = [f"onemesh: no rank has done anything for {idle:.0f} s", *report.positions(stacks=True)]
            hint = "start with the ranks listed first."
            if any(status.state == LINGERING for status in running):
                hint = "Python waits for a thread that is no daemon: stop it, or make it with `daemon=True`."
            hint += " If the wait is meant, raise the timeout: "
            hint += "`om.Run(timeout=...)` or `onemesh run --timeout`."
            message = f"the job stalled (timeout: {timeout:g} s)"
            return _hang(lines, message, hint, (awaited or running)[0].rank)
        if stuck and (patient or idle < timeout / 2):
            places = frozenset(status.where for status in stuck)
            heading = f"onemesh: {report.who(stuck)} waited for {timeout:g} s"
            self._note_once(places, f"{heading}; the job goes on while others work", report)
        return None

    def _note_once(
        self, key: object, heading: str, report: FailureReport, only: list[Status] | None = None
    ) -> None:
        """Tell where all ranks are, or `only` some with their stacks."""
        if self._notify and key not in self._noted:
            self._noted.add(key)
            self._notify("\n".join([heading, *report.positions(bool(only), only)]))


def _is_asleep(status: Status) -> bool:
    """A rank that froze right after a sleep has not been able to say that it woke."""
    return status.state == ASLEEP and not status.frozen


def _with_handled(verdict: Verdict, statuses: Sequence[Status]) -> Verdict:
    """Add the exceptions that ranks are still handling, which they would never show once they are killed.

    They never end a job by themselves, since a sound script may do all its work in an `except` block.
    """
    told = {status.failure.message for status in statuses if status.failure}
    handled = [
        (status, error if error.interrupted else dataclasses.replace(error, verb="had an exception"))
        for status in statuses
        if not status.ended and (error := status.handling) and error.message not in told
        if verdict.hang or not error.interrupted
    ]
    if not handled:
        return verdict
    text = FailureReport(statuses).failures(handled, count_others=False)
    alike = len({(error.where, error.message) for _, error in handled}) == 1
    if not verdict.hang or (alike and len(handled) == len(statuses)):
        return dataclasses.replace(verdict, report=f"{verdict.report}\n{text}")
    report = f"{text}\n{verdict.report.replace(OUT_OF_STEP, IN_HANDLER)}"
    return dataclasses.replace(verdict, report=report, rank=handled[0][0].rank)


def _success(statuses: Sequence[Status]) -> Verdict:
    number = max(status.leaving for status in statuses)
    if not number:
        return Verdict()
    how = "Ctrl-C" if number == signal.SIGINT else signal_name(number)
    return Verdict(128 + number, f"onemesh: all ranks ended without an error after {how}")


def _hang(lines: list[str], message: str, hint: str, rank: int = 0) -> Verdict:
    return Verdict(1, "\n".join([*lines, f"HangError: {message}", f"hint: {hint}"]), rank, hang=True)


def _left_early(statuses: Sequence[Status]) -> Verdict:
    report = FailureReport(statuses)
    ended = [status for status in statuses if status.ended]
    lines = [f"onemesh: {report.who(ended)} ended while others wait", *report.positions(stacks=False)]
    reads = any(call.kind == READ for status in statuses if not status.ended for call in status.calls[-1:])
    return _hang(lines, "the ranks are out of step", LONE_READ if reads else OUT_OF_STEP, ended[0].rank)


def _lost(statuses: Sequence[Status], silent: Sequence[Status]) -> Verdict:
    report = FailureReport(statuses)
    lines = [
        f"onemesh: {report.who(silent)} stopped answering",
        *report.positions(stacks=False),
        "RankError: a machine, a process or the network is lost",
        "hint: see that machine's own log. With `--nodes MIN:MAX` a job goes on without a machine.",
    ]
    return Verdict(1, "\n".join(lines), silent[0].rank, machines=True)


def _logs(statuses: Sequence[Status]) -> list[list[LoggedCall]]:
    """Each call log once. Ranks that are in step share one list, so this hardly grows with the job."""
    return list({id(status.calls): status.calls for status in statuses}.values())


def _least_counts(statuses: Sequence[Status], calls: Iterable[LoggedCall]) -> dict[str, float]:
    """For the members of each call, the number of calls that all those among `statuses` have reached."""
    counts, least = {status.rank: status.counts for status in statuses}, {}
    for members in {call.members for call in calls}:
        ranks = (rank for rank in ranks_in(members) if rank in counts) if members else counts
        least[members] = min((counts[rank].get(members, 0) for rank in ranks), default=math.inf)
    return least


def _await_any(statuses: Sequence[Status], others: Sequence[Status]) -> bool:
    """Whether one has made a call that one of `others` is a member of, and has not reached."""
    calls = [call for log in _logs(statuses) for call in log]
    least = _least_counts(others, calls)
    return any(call.number > least[call.members] for call in calls)


def _clash(statuses: Sequence[Status]) -> list[tuple[Status, LoggedCall]]:
    """The ranks' calls of the earliest number to which they gave different kinds."""
    kinds: dict[tuple[int, str], set[str]] = {}
    for log in _logs(statuses):
        for call in log:
            kinds.setdefault((call.number, call.members), set()).add(call.kind)
    first = min((key for key, found in kinds.items() if len(found) > 1), default=None)
    if first is None:
        return []
    return [(s, call) for s in statuses for call in s.calls if (call.number, call.members) == first]


def _circle(statuses: Sequence[Status]) -> list[tuple[Status, LoggedCall]]:
    """Ranks that wait, in calls among different members, for each other."""
    waiting = [(status, status.waiting) for status in statuses if status.waiting]
    if len({call.members for _, call in waiting}) < 2:
        return []
    while True:
        least = _least_counts([status for status, _ in waiting], (call for _, call in waiting))
        blocked = [(status, call) for status, call in waiting if call.number > least[call.members]]
        if len(blocked) == len(waiting):
            return blocked
        waiting = blocked
