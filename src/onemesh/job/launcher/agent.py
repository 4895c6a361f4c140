"""One machine's launcher: meet the other machines, start the ranks, watch them, and perhaps start again."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence

from onemesh.job.launcher import resources
from onemesh.job.launcher.fork_server import ForkServer
from onemesh.job.launcher.local_ranks import LocalRanks
from onemesh.job.launcher.options import Options
from onemesh.job.launcher.relay import Screen
from onemesh.job.launcher.rendezvous import Attempt, Machines, OneMachine
from onemesh.job.monitor.diagnosis import Diagnosis
from onemesh.job.monitor.failure import RAISING, interruption
from onemesh.job.monitor.report_text import FailureReport
from onemesh.job.monitor.status import DEFAULT_TIMEOUT, Status, Verdict
from onemesh.job.monitor.status_exchange import StatusExchange

_REVIEW_EVERY = 0.1
_LOST_AFTER = 30.0  # seconds of silence from a machine, unless the timeout is shorter


class _Interrupted(BaseException):
    """A signal came while no rank ran."""


class Agent:
    """Runs a job to its end. On several machines the first diagnoses, and all follow its verdict.

    Attributes:
        results: The pickle that each local rank handed back in the last attempt.
        leaving: The signal that asked this launcher to end, or 0.
    """

    def __init__(self, fork_server: ForkServer, options: Options, screen: Screen) -> None:
        self.results: list[bytes] = []
        self.leaving = 0
        self._fork_server, self._options, self._screen = fork_server, options, screen
        self._machines = (
            Machines(options, options.rendezvous) if options.rendezvous else OneMachine(options.n)
        )
        self._lost_after = max(min(options.timeout or DEFAULT_TIMEOUT, _LOST_AFTER), 3)
        self._ranks: LocalRanks | None = None
        self._restarts, self._grace_ends = 0, 0.0

    def run(self, signals: Sequence[signal.Signals]) -> Verdict:
        """Make attempts until one is the last, and pass `signals` on to the ranks meanwhile."""
        try:
            with contextlib.closing(self._machines), self._handling(signals):
                while (verdict := self._run_attempt(self._machines.meet())).again:
                    self._screen.say(verdict.report)
                    if self.leaving:
                        raise _Interrupted
                return verdict
        except _Interrupted:
            return Verdict(128 + self.leaving, "onemesh: interrupted")

    @contextlib.contextmanager
    def _handling(self, signals: Sequence[signal.Signals]) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        earlier = {number: signal.signal(number, self._on_signal) for number in signals if is_main}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _on_signal(self, number: int, frame: object) -> None:
        """A signal that asks for the end starts the grace period, and a second Ctrl-C ends that."""
        if number not in (signal.SIGUSR1, signal.SIGUSR2):
            again = self.leaving == number == signal.SIGINT
            if again or not self.leaving:
                self._grace_ends = time.monotonic() + (0 if again else self._options.grace)
            self.leaving = self.leaving or number
            if self._ranks is None:
                raise _Interrupted
            self._ranks.leaving = self.leaving
        self._fork_server.send("forward", number)

    def _run_attempt(self, attempt: Attempt) -> Verdict:
        notify = None if attempt.machine else self._screen.say
        self._diagnosis = Diagnosis(self._options.timeout, self._lost_after, notify)
        exchange = attempt.store and StatusExchange(
            attempt.store, attempt.machine, len(attempt.ranks), reads=attempt.machine == 0
        )
        self._ranks = ranks = LocalRanks(self._fork_server, self._screen, self._options.timeout)
        try:
            for env in self._variables(attempt):
                ranks.start(env)
            verdict, due = None, 0.0
            while verdict is None:
                ranks.pump(_REVIEW_EVERY)
                if time.monotonic() < due and (exchange or not ranks.all_exited):
                    continue
                due, local = time.monotonic() + _REVIEW_EVERY, ranks.statuses()
                verdict = self._agree(attempt, exchange, local) if exchange else self._diagnose(local, local)
                if self.leaving:
                    verdict = self._while_leaving(local, verdict)
            return verdict
        finally:
            if exchange:
                exchange.close(0.5)
            self.results, self._ranks = ranks.stop(), None

    def _variables(self, attempt: Attempt) -> Iterator[dict[str, str]]:
        """Each local rank's variables: torchrun's, and a few of ours."""
        defaults = {**self._machines.variables(), **RAISING, "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
        shared = {
            **{name: value for name, value in defaults.items() if name not in os.environ},
            **resources.thread_variables(self._options.n),
            **self._options.env,
            "WORLD_SIZE": attempt.ranks[-1].stop,
            "ROLE_WORLD_SIZE": attempt.ranks[-1].stop,
            "LOCAL_WORLD_SIZE": self._options.n,
            "GROUP_RANK": attempt.machine,
            "GROUP_WORLD_SIZE": len(attempt.ranks),
            "MASTER_ADDR": attempt.master[0],
            "MASTER_PORT": attempt.master[1],
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_RUN_ID": self._machines.name,
            "TORCHELASTIC_RESTART_COUNT": self._machines.attempt,
            "TORCHELASTIC_MAX_RESTARTS": self._options.restarts,
        }
        for local_rank, rank in enumerate(attempt.ranks[attempt.machine]):
            own = {"RANK": rank, "ROLE_RANK": rank, "LOCAL_RANK": local_rank}
            yield {name: str(value) for name, value in (shared | own).items()}

    def _agree(self, attempt: Attempt, exchange: StatusExchange, local: list[Status]) -> Verdict | None:
        """The verdict that the first machine has given all, or this machine's own if the store is lost."""
        exchange.post(local)
        if attempt.machine:
            self._diagnosis.review(local, time.monotonic())  # only to learn which ranks are stuck
        elif not exchange.proposal:
            others = exchange.read(attempt.ranks[-1].stop)[len(local) :]
            if verdict := self._diagnose(local, local + others):
                exchange.propose(verdict)
        silent = exchange.silence > self._lost_after
        if not exchange.verdict and (exchange.broken or (silent and attempt.machine)):
            return self._without_first_machine(local)
        return exchange.verdict or (exchange.proposal if silent else None)

    def _diagnose(self, local: list[Status], statuses: list[Status]) -> Verdict | None:
        """The verdict from all ranks' `statuses`, on the first or only machine."""
        verdict = self._diagnosis.review(statuses, time.monotonic())
        if verdict is None and not self.leaving and self._machines.has_newcomer():
            verdict = Verdict(1, "onemesh: another machine has come", machines=True)
        if verdict is None or (self.leaving and self._is_saving(local)):
            return None
        if self._diagnosis.lingers and self._ranks:
            heading, _, rest = verdict.report.partition("\nHangError")
            verdict.report = "\n".join([heading, *self._ranks.frozen_stacks(local), f"HangError{rest}"])
        if self.leaving or all(status.ended for status in statuses):
            return verdict
        least, most = self._options.nodes
        if verdict.machines and least < most:
            note = "starting again on the machines that are there"
        elif self._restarts < self._options.restarts:
            self._restarts += 1
            note = f"starting again (restart {self._restarts} of {self._options.restarts})"
        else:
            return verdict
        verdict.again, verdict.report = True, f"{verdict.report}\nonemesh: {note}"
        return verdict

    def _is_saving(self, local: list[Status]) -> bool:
        return any(not s.exited and not s.failure and not self._diagnosis.is_stuck(s) for s in local)

    def _while_leaving(self, local: list[Status], verdict: Verdict | None) -> Verdict | None:
        """The verdict after a signal. The ranks may use the grace period while any of them makes progress."""
        late = time.monotonic() > self._grace_ends
        if not late and self._is_saving(local):
            return None
        if verdict and not verdict.again:
            return verdict
        running = [status for status in local if status.running]
        if not (late or verdict or (running and self.leaving == signal.SIGINT)):
            return None
        ends = [(s, s.failure or interruption(self.leaving, s.where)) for s in local]
        report = FailureReport(local).failures([pair for pair in ends if not pair[1].lost_peer] or ends)
        if late and running and self.leaving != signal.SIGINT:
            report += f"\nonemesh: the grace period of {self._options.grace:g} s ran out; --grace sets it"
        return Verdict(128 + self.leaving, report)

    def _without_first_machine(self, local: list[Status]) -> Verdict:
        host, port = self._options.rendezvous or ("", 0)
        failed = [(s, s.failure) for s in local if s.failure and not s.failure.lost_peer]
        lines = [FailureReport(local).failures(failed)] if failed else []
        lines += [
            f"onemesh: lost the machine at {host}:{port}, which holds the rendezvous",
            "hint: a job cannot go on without that one; see its own output, and start the job again.",
        ]
        return Verdict(1, "\n".join(lines))
