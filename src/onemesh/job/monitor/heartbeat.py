"""The thread in each rank that sends the rank's `Status`."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable

from onemesh._util.callsite import Line, is_library, place
from onemesh.job.comm.call_log import CallLog, Members
from onemesh.job.environment import Identity
from onemesh.job.monitor import stacks
from onemesh.job.monitor.activity import Activity, lingering, state_of
from onemesh.job.monitor.failure import before_loss, from_exception
from onemesh.job.monitor.stacks import STACK_LINES, show, stack_of, user_place
from onemesh.job.monitor.status import (
    CALL,
    DEBUGGED,
    LINGERING,
    TICK,
    Failure,
    LoggedCall,
    Status,
    name_members,
)

_current: "Heartbeat | None" = None


def current() -> "Heartbeat | None":
    """This process's heartbeat. A forked child, such as a loader worker, has none."""
    return _current if _current is not None and _current.status.pid == os.getpid() else None


class Heartbeat:
    """Sends this rank's status, every `TICK` and when it fails or ends. It makes no collective.

    Attributes:
        call_log: The log that all groups of this process share.
        status: What was sent last.
        await_report: Returns once a rank that has failed may exit without loss of the report.
        store_at: The address of our launcher's store. A script may change MASTER_ADDR and MASTER_PORT.
    """

    def __init__(self, me: Identity, send: Callable[[Status], None]) -> None:
        global _current
        self.call_log = CallLog()
        self.status = Status(me.rank, me.local_rank, socket.gethostname(), os.getpid())
        self.store_at: tuple[str, int] | None = None
        self.await_report: Callable[[], None] = lambda: None
        self._send = send
        self._activity = Activity()
        self._lock = threading.Lock()
        self._over = threading.Event()
        _current = self
        self._publish()
        threading.Thread(target=self._run, name="onemesh-watch", daemon=True).start()

    def fail(self, failure: Failure, error: BaseException | None = None) -> None:
        """Say that this rank cannot go on, because of `error` if there is one."""
        with self._lock:
            self.status.handling = _handling(before_loss(error)) if error else None
            self.status.failure = failure
            self._finish(failure.where)

    def end(self, where: str = "") -> None:
        """Say that this rank's script has ended well, at `where` if it called `sys.exit`."""
        with self._lock:
            if self.status.running:
                self.status.ended = True
                self._finish(where)

    def _finish(self, where: str) -> None:
        self._over.set()
        status = self.status
        status.work += 1
        status.where, status.inside, status.state, status.stack, status.waiting = where, "", "", [], None
        status.counts, status.calls = self._counts(), self._calls()
        self._publish()

    def _run(self) -> None:
        while not self._over.wait(TICK):
            with self._lock:
                if not self._over.is_set():
                    with contextlib.suppress(Exception):  # such as a lack of descriptors or memory, for now
                        self._look()
                    self._publish()

    def _look(self) -> None:
        """Fill in the status from the call log and the main thread's stack."""
        status, call = self.status, self.call_log.waiting
        positions, counts = stacks.positions(), self._counts()
        worked, inside = (False, CALL) if call else self._activity.look(positions, status.timeout)
        waiting = _logged(call.members, call.number, call.kind, call.line) if call else None
        worked = worked or counts != status.counts or waiting != status.waiting
        status.state, thread = state_of(positions), ""
        worked = worked or status.state == DEBUGGED
        if status.state == LINGERING:
            thread, positions = lingering()
        stack = stack_of(positions)
        if call:  # its kind says more than our own frames would
            stack = [step for step in stack if not is_library(step.filename)] or stack
        status.work += worked
        status.inside, status.counts, status.where = inside, counts, user_place(stack)
        status.stack, status.calls = ([], []) if worked else (show(stack, STACK_LINES), self._calls())
        if thread and status.stack:
            status.stack.insert(0, f"    Thread {thread!r}:")
        if waiting != status.waiting:
            status.cause = from_exception(call.cause) if call and call.cause else None
        status.waiting = waiting
        if worked or status.cause:
            status.handling = None
        elif status.handling is None:
            status.handling = _handling(stacks.handled())

    def _publish(self) -> None:
        self.status.beat += 1
        with contextlib.suppress(OSError):  # the launcher is gone, and this rank is about to be killed
            self._send(self.status)

    def _counts(self) -> dict[str, int]:
        return {name_members(members): count for members, count in self.call_log.counts.copy().items()}

    def _calls(self) -> list[LoggedCall]:
        return [_logged(*call) for call in self.call_log.recent.copy()]


def _handling(error: BaseException | None) -> Failure | None:
    """An exception that a rank is handling, if a report should show it."""
    if error is None or isinstance(error, GeneratorExit):
        return None
    if isinstance(error, SystemExit) and not error.code:
        return None
    failure = from_exception(error)
    # Without a line of the script, it is one that a library has raised and caught by itself.
    return failure if failure.where and not failure.lost_peer else None


def _logged(members: Members, number: int, kind: str, line: Line | None) -> LoggedCall:
    return LoggedCall(name_members(members), number, kind, place(*line) if line else "")
