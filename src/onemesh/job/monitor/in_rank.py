"""The one report under a launcher that is not ours: the ranks diagnose the job themselves."""

import atexit
import contextlib
import dataclasses
import os
import select
import sys
import threading
import time
from types import TracebackType

import torch.distributed as dist

from onemesh.job.comm.store import with_timeout
from onemesh.job.environment import Identity
from onemesh.job.monitor import progress, stacks
from onemesh.job.monitor.activity import ProcessProbe, kill_descendants, state_of
from onemesh.job.monitor.diagnosis import Diagnosis
from onemesh.job.monitor.failure import RAISING, from_exception
from onemesh.job.monitor.heartbeat import Heartbeat
from onemesh.job.monitor.report_text import FailureReport
from onemesh.job.monitor.status import CALL, LINGERING, TICK, Failure, Status, Verdict
from onemesh.job.monitor.status_exchange import StatusExchange

_VERDICT_WITHIN = 15  # seconds that a failed rank waits for a verdict, before it speaks for itself
_STORE_LOST = 3  # seconds in a call of ours, after the store has gone
_IDLE = 2  # seconds without work
_KEPT = 10  # seconds that a failed rank waits for its threads, unless they are saving
_FEW = 16  # ranks. Of more, the statuses are read only while one of them makes no progress


class InRankMonitor:
    """Watches the job from inside a rank. The first and the last rank diagnose: either may be the cause."""

    def __init__(self, store: dist.Store, me: Identity) -> None:
        self._me, self._diagnoses = me, me.rank in (0, me.size - 1)
        self._store = store  # on rank 0 the server lasts as long as this
        own = store.clone()  # type: ignore[attr-defined]
        self._exchange = StatusExchange(own, me.rank, me.size, reads=self._diagnoses, on_alarm=me.size > _FEW)
        self.heartbeat = Heartbeat(me, lambda status: self._exchange.post([status]))
        self._diagnosis = Diagnosis(notify=None if me.rank else _say)
        self._probes: dict[int, ProcessProbe] = {}
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._run, name="onemesh-peers", daemon=True)
        self._thread.start()
        self.heartbeat.await_report = self._thread.join
        self._usual_hook = sys.excepthook
        self.hook()
        os.environ.update({name: value for name, value in RAISING.items() if name not in os.environ})
        atexit.register(self._at_exit)

    def hook(self) -> None:
        """Take over uncaught exceptions, also from the hook that `init_process_group` installs."""
        sys.excepthook = self._on_error

    def _on_error(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if os.getpid() != self.heartbeat.status.pid or not self._thread.is_alive():
            self._usual_hook(kind, error, trace)
            return
        self.heartbeat.fail(from_exception(error), error)
        self._thread.join()

    def _at_exit(self) -> None:
        if os.getpid() != self.heartbeat.status.pid:
            return
        self.heartbeat.end()
        if self._me.rank == 0:  # it may hold the store, and diagnoses those that still run
            self._thread.join()
        self._over.set()
        self._thread.join()
        self._exchange.close()
        if self._exchange.verdict and not self.heartbeat.status.failure:  # it came after the last look
            self._end_with(self._exchange.verdict, self._exchange.proposed)

    def _run(self) -> None:
        """Wait for the verdict, propose one if this rank diagnoses, and end alone if the store is lost."""
        exchange, status = self._exchange, self.heartbeat.status
        work, since, due = -1, time.monotonic(), 0.0
        while not self._over.wait(TICK / 2):
            now = time.monotonic()
            if status.work != work:
                work, since = status.work, now
            exchange.idle = not status.running or now - since > _IDLE
            if exchange.verdict is not None:
                return self._end_with(exchange.verdict, exchange.proposed)
            lost = exchange.broken or exchange.silence > min(status.timeout, _VERDICT_WITHIN)
            if status.failure:
                if lost or time.time() - status.failure.time > _VERDICT_WITHIN:
                    return self._end_with(self._own_verdict(status.failure), speak=True)
            elif lost and status.ended:
                return None
            elif lost and status.inside:
                limit = _STORE_LOST if exchange.broken and status.inside == CALL else status.timeout
                if now - since > limit:
                    return self._end_with(self._own_verdict(None), speak=True)
                continue
            if self._diagnoses and exchange.is_current and now >= due:
                if verdict := self._diagnosis.review(self._statuses(), now):
                    exchange.propose(verdict)
                due = now + min(20 * (time.monotonic() - now), 0.8)  # it takes the GIL from this rank's work
        return None

    def _statuses(self) -> list[Status]:
        """What the ranks posted, and what can be seen of those on this machine that have fallen silent."""
        statuses = self._exchange.read(self._me.size)
        for status in statuses:
            status.exited = status.ended
            if status.running and status.silent > 1 and status.host == self.heartbeat.status.host:
                probe = self._probes.setdefault(status.rank, ProcessProbe(status.pid))
                probe.look()
                status.frozen = probe.frozen
                status.stopped, status.work = probe.stopped, status.work + probe.work
        return statuses

    def _own_verdict(self, failure: Failure | None) -> Verdict:
        """What this rank can say by itself, with no store to learn more from."""
        status = dataclasses.replace(self.heartbeat.status)
        if failure and not failure.lost_peer:
            return Verdict(1, FailureReport([status]).failures([(status, failure)]))
        where = f" at {status.where}" if status.where else ""
        report = f"onemesh: rank {status.rank} lost rank 0 or the job's store{where}; the cause lies there"
        return Verdict(1, report if self._me.rank <= 1 else "")  # so that it is not printed by every rank

    def _end_with(self, verdict: Verdict, speak: bool) -> None:
        """End this rank if the job has failed. One rank `speak`s: it prints the report."""
        if not verdict.code:
            return
        if speak and verdict.report:
            _say(verdict.report)
        else:
            time.sleep(1)  # the first exit makes the launcher kill all ranks, the one that speaks too
        for probe in self._probes.values():
            probe.resume()  # it then ends by itself; srun would wait for it
        if self.heartbeat.status.failure:
            # The interpreter ends as after any uncaught exception, unless a thread keeps it.
            threading.Thread(target=_end_if_kept, args=(verdict.code,), daemon=True).start()
            return
        _end(verdict.code)


def _end_if_kept(code: int) -> None:
    """Exit once a thread that is not saving has kept the interpreter from ending for `_KEPT` seconds."""
    saved, since = progress.count, time.monotonic()
    while time.monotonic() - since < _KEPT:
        time.sleep(TICK)
        if progress.count != saved or state_of(stacks.positions()) != LINGERING:
            saved, since = progress.count, time.monotonic()
    _end(code)


def _end(code: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            with_timeout(2, stream.flush)  # its reader may have stalled
    kill_descendants(os.getpid())
    os._exit(code)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        if select.select([], [2], [], _VERDICT_WITHIN)[1]:
            os.write(2, f"{text}\n".encode(errors="replace"))
