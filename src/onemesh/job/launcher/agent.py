"""One machine's launcher: it starts the ranks, watches them, and starts them again."""

import contextlib
import os
import signal
import time

import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import WorkerGroup

from onemesh._torch.elastic import ElasticLoop
from onemesh.job.comm import versions
from onemesh.job.comm.store import within
from onemesh.job.launcher import resources
from onemesh.job.launcher.fork_server import ForkServer
from onemesh.job.launcher.options import Options
from onemesh.job.launcher.ranks import Ranks
from onemesh.job.launcher.relay import Screen
from onemesh.job.launcher.rendezvous import Machines, OneMachine
from onemesh.job.monitor.diagnosis import Diagnosis
from onemesh.job.monitor.failure import RAISING, interruption
from onemesh.job.monitor.report import Report
from onemesh.job.monitor.status import DEFAULT_TIMEOUT, Status, Verdict
from onemesh.job.monitor.status_exchange import StatusExchange

_REVIEW_EVERY = 0.1
_LOST_AFTER = 30.0  # seconds of silence from a machine, unless the timeout is shorter


class Interrupted(BaseException):
    """A signal came while no rank ran."""


class Agent(ElasticLoop):
    """Runs a job to its end. On several machines the first diagnoses, and all follow its verdict.

    Attributes:
        verdict: How the last attempt ended.
        results: What each local rank handed back in it.
        leaving: The signal that asked this launcher to end, or 0.
    """

    def __init__(self, fork_server: ForkServer, options: Options, screen: Screen) -> None:
        self._meeting = Machines(options, options.rendezvous) if options.rendezvous else OneMachine()
        super().__init__(self._meeting, options.n)
        self.verdict, self.leaving = Verdict(), 0
        self.results: list[bytes] = []
        self._fork_server, self._options, self._screen = fork_server, options, screen
        self._lost_after = max(min(options.timeout or DEFAULT_TIMEOUT, _LOST_AFTER), 3)
        self._ranks: Ranks | None = None
        self._exchange: StatusExchange | None = None
        self._restarts = 0
        self._deadline = self._reviewed = 0.0

    def on_signal(self, number: int, frame: object = None) -> None:
        """Pass a signal on to the ranks. One that asks for the end starts the grace period."""
        if number not in (signal.SIGUSR1, signal.SIGUSR2):
            again = self.leaving == number == signal.SIGINT
            if again or not self.leaving:
                self._deadline = time.monotonic() + (0 if again else self._options.grace)
            self.leaving = self.leaving or number
            if self._ranks is None:
                raise Interrupted
            self._ranks.leaving = self.leaving
        self._fork_server.send("forward", number)

    def close(self) -> None:
        self._meeting.shutdown()
        self.drop_store()

    def start(self, group: WorkerGroup) -> None:
        index, count = group.group_rank or 0, group.group_world_size or 1
        self._size, self._leads = group.workers[0].world_size, index == 0
        self._diagnosis = Diagnosis(self._options.timeout, self._lost_after)
        if count > 1 and (store := group.store) is not None:
            mine = [worker.global_rank for worker in group.workers]
            self._compare_versions(store, index, count, mine)
            self._exchange = StatusExchange(store, index, count, reads=self._leads)
        defaults = {**self._meeting.variables(), **RAISING, "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
        shared = {
            **{name: value for name, value in defaults.items() if name not in os.environ},
            **resources.thread_variables(self._options.n),
            **self._options.env,
            "WORLD_SIZE": self._size,
            "ROLE_WORLD_SIZE": self._size,
            "LOCAL_WORLD_SIZE": self._options.n,
            "GROUP_RANK": index,
            "GROUP_WORLD_SIZE": count,
            "MASTER_ADDR": group.master_addr,
            "MASTER_PORT": group.master_port,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_RUN_ID": self._meeting.name,
            "TORCHELASTIC_RESTART_COUNT": self._meeting.attempt,
            "TORCHELASTIC_MAX_RESTARTS": self._options.restarts,
        }
        self._ranks = Ranks(self._fork_server, self._screen, self._options.timeout)
        for worker in group.workers:
            own = {
                "RANK": worker.global_rank,
                "ROLE_RANK": worker.global_rank,
                "LOCAL_RANK": worker.local_rank,
            }
            self._ranks.start({name: str(value) for name, value in {**shared, **own}.items()})

    def poll(self) -> bool:
        ranks = self._ranks
        assert ranks is not None
        ranks.pump(_REVIEW_EVERY)
        if time.monotonic() - self._reviewed < _REVIEW_EVERY and not (
            ranks.all_exited and not self._exchange
        ):
            return True
        self._reviewed = time.monotonic()
        local = ranks.statuses()
        verdict = self._review(local)
        if self.leaving:
            verdict = self._while_leaving(local, verdict)
        if verdict is None:
            return True
        self.verdict = verdict
        self._meeting.again = verdict.again and not self.leaving
        return self._meeting.again

    def stop(self) -> None:
        if self._exchange:
            self._exchange.close(0.5)
            self._exchange = None
        if self._ranks:
            self.results = self._ranks.stop()
            self._ranks = None
            if self._meeting.again:
                self._screen.say(self.verdict.report)
                if self.leaving:
                    raise Interrupted

    def _review(self, local: list[Status]) -> Verdict | None:
        exchange, statuses = self._exchange, local
        if exchange:
            exchange.post(local)
            if exchange.verdict:
                return exchange.verdict
            if exchange.broken or (exchange.silence > self._lost_after and not self._leads):
                return self._without_first_machine(local)
            if exchange.proposal and exchange.silence > self._lost_after:  # the store will not pass it on
                return exchange.proposal
        if exchange and self._leads:
            known = {**exchange.read(), **{status.rank: status for status in local}}
            absent = time.monotonic() - exchange.opened
            statuses = [known.get(rank) or Status(rank, silent=absent) for rank in range(self._size)]
        verdict = self._diagnosis.review(statuses, time.monotonic())
        if not self._leads:
            return None
        if self._diagnosis.notice:
            self._screen.say(self._diagnosis.notice)
            self._diagnosis.notice = ""
        if verdict is None and not self.leaving and self._meeting.has_newcomer():
            verdict = Verdict(1, "onemesh: another machine has come", machines=True)
        if verdict is None or (self.leaving and self._is_saving(local)):
            return None
        if self._diagnosis.lingers and self._ranks and not (exchange and exchange.proposal):
            heading, _, rest = verdict.report.partition("\nHangError")
            verdict.report = "\n".join([heading, *self._ranks.frozen_stacks(local), f"HangError{rest}"])
        if exchange is None:
            return self._with_restart(verdict, statuses)
        if not exchange.proposal:
            exchange.propose(self._with_restart(verdict, statuses))
        return None

    def _with_restart(self, verdict: Verdict, statuses: list[Status]) -> Verdict:
        least, most = self._options.nodes
        saved = all(status.ended for status in statuses)
        if saved or self.leaving:
            return verdict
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
        """The ranks may use the grace period, for as long as any of them can get on."""
        late = time.monotonic() > self._deadline
        if not late and self._is_saving(local):
            return None
        if verdict and not verdict.again:
            return verdict
        running = [status for status in local if status.running]
        if not (late or verdict or (running and self.leaving == signal.SIGINT)):
            return None
        ends = [(s, s.failure or interruption(self.leaving, s.where)) for s in local]
        report = Report(local).failures([pair for pair in ends if not pair[1].lost_peer] or ends)
        if late and running and self.leaving != signal.SIGINT:
            report += f"\nonemesh: the grace period of {self._options.grace:g} s ran out; --grace sets it"
        return Verdict(128 + self.leaving, report)

    def _without_first_machine(self, local: list[Status]) -> Verdict:
        host, port = self._options.rendezvous or ("", 0)
        failed = [(s, s.failure) for s in local if s.failure and not s.failure.lost_peer]
        lines = [Report(local).failures(failed)] if failed else []
        lines += [
            f"onemesh: lost the machine at {host}:{port}, which holds the rendezvous",
            "hint: a job cannot go on without that one; see its own output, and start the job again.",
        ]
        return Verdict(1, "\n".join(lines))

    def _compare_versions(self, store: dist.Store, index: int, count: int, ranks: list[int]) -> None:
        try:
            within(self._lost_after, lambda: versions.compare(store, index, count, ranks))
        except (TimeoutError, dist.DistError):
            pass  # a machine is lost already, which the exchange will tell
        except Exception:
            with contextlib.suppress(RuntimeError):  # the store ends with the first machine
                store.add("versions/read", 1)
                deadline = time.monotonic() + 2
                while index == 0 and store.add("versions/read", 0) < count and time.monotonic() < deadline:
                    time.sleep(0.02)
            raise
