"""This machine's ranks during one attempt: their output, their statuses and their end."""

import contextlib
import dataclasses
import json
import os
import re
import selectors
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path

from onemesh._util.wording import name_ranks
from onemesh.errors import HangError, RankError
from onemesh.job.launcher.fork_server import ForkServer
from onemesh.job.launcher.rank_main import DUMP_SIGNAL, Files
from onemesh.job.launcher.relay import Pipe, Screen
from onemesh.job.monitor.activity import ProcessProbe
from onemesh.job.monitor.failure import from_exit
from onemesh.job.monitor.stacks import STACK_LINES, read_dump, show, user_place
from onemesh.job.monitor.status import DEFAULT_TIMEOUT, Failure, Status

_SILENT = 0.8  # seconds without a status, after which a rank is looked at from outside
_EXIT_WITHIN = 2.0  # seconds for a rank's exit handlers, once the job is over
_LEAST_START = 60.0  # seconds for a rank to start, however short the timeout: it may have to import torch


class Rank:
    """The launcher's end of one rank.

    Attributes:
        status: The last one that it sent, at the time `heard`.
        dumped: When it was last asked for its stacks.
        code: Its exit code, once it has exited; negative for a signal.
        death: What that code means, if it is not 0.
    """

    def __init__(self, env: dict[str, str], screen: Screen) -> None:
        self.status = Status(int(env["RANK"]), int(env["LOCAL_RANK"]), socket.gethostname())
        self.pipes = [
            Pipe(screen, stream, self.status.rank == 0) for stream in (screen.stdout, screen.stderr)
        ]
        self.link, theirs = socket.socketpair()
        self.link.setblocking(False)
        dump, result = os.memfd_create("onemesh-stack"), os.memfd_create("onemesh-result")
        self.files = Files(self.pipes[0].theirs, self.pipes[1].theirs, theirs.detach(), dump, result)
        self.probe: ProcessProbe | None = None
        self.heard = self.dumped = time.monotonic()
        self.code: int | None = None
        self.death: Failure | None = None
        self._unread = b""

    def listen(self) -> bool | None:
        """Take in the rank's statuses. None if there were none, and False once it can send no more."""
        try:
            data = self.link.recv(1 << 20)
        except BlockingIOError:
            return None
        except ConnectionError:
            return False
        *lines, self._unread = (self._unread + data).split(b"\n")
        if lines:
            self.status, self.heard = Status.of(json.loads(lines[-1])), time.monotonic()
        return bool(data)

    def dump(self) -> str:
        """The last of what faulthandler wrote."""
        start = max(os.fstat(self.files.dump).st_size - (1 << 18), 0)
        return os.pread(self.files.dump, 1 << 18, start).decode(errors="replace")

    def result(self) -> bytes:
        with open(self.files.result, "rb", closefd=False) as file:
            file.seek(0)
            return file.read()

    def close(self) -> None:
        for pipe in self.pipes:
            pipe.close()
        self.link.close()
        os.close(self.files.dump)
        os.close(self.files.result)


class LocalRanks:
    """Starts ranks through the fork server, and reads all that they send in one thread.

    Attributes:
        leaving: The signal that asked this launcher to end, or 0.
    """

    def __init__(self, fork_server: ForkServer, screen: Screen, timeout: float | None) -> None:
        self.leaving = 0
        self._fork_server, self._screen, self._timeout = fork_server, screen, timeout
        self._ranks: list[Rank] = []
        self._swept = self._orphaned = False
        self._memory_kills = _memory_kills()
        self._selector = selectors.DefaultSelector()
        self._selector.register(fork_server.channel, selectors.EVENT_READ, self._hear_fork_server)

    def start(self, env: dict[str, str]) -> None:
        rank = Rank(env, self._screen)
        self._ranks.append(rank)
        self._fork_server.send("start", len(self._ranks) - 1, env, files=rank.files)
        for descriptor in rank.files[:3]:
            os.close(descriptor)
        self._selector.register(rank.link, selectors.EVENT_READ, rank.listen)
        for pipe in rank.pipes:
            self._selector.register(pipe.ours, selectors.EVENT_READ, pipe.read)
        self.pump(0)

    def pump(self, seconds: float) -> None:
        """Handle what the ranks and the fork server send, waiting at most that long for the first of it."""
        for key, _ in self._selector.select(seconds):
            if key.data() is False:
                self._selector.unregister(key.fileobj)
        for pipe in self._ranks[0].pipes if self._ranks else ():
            pipe.tick()

    @property
    def all_exited(self) -> bool:
        return all(rank.code is not None for rank in self._ranks)

    def statuses(self) -> list[Status]:
        """What each rank said last, and what can be seen of it from outside."""
        if self._orphaned:
            raise RankError("the fork server, which is the ranks' parent, was killed, and they with it")
        self._require_started()
        statuses = []
        for index, rank in enumerate(self._ranks):
            status = dataclasses.replace(rank.status, leaving=self.leaving, exited=rank.code is not None)
            if rank.code is not None:
                status.failure = status.failure or rank.death
                status.ended = status.failure is None
            elif rank.probe and not status.failure and time.monotonic() - rank.heard > _SILENT:
                self._look_at(index, status, rank.probe)
            status.work += rank.probe.work if rank.probe else 0
            statuses.append(status)
        return statuses

    def frozen_stacks(self, statuses: list[Status]) -> list[str]:
        """The stacks of the frozen ranks. A signal may wake them, so the job must be over."""
        silent = {index: self._ranks[index] for index, status in enumerate(statuses) if status.frozen}
        for index in silent:
            self._fork_server.send("signal", index, DUMP_SIGNAL)
        self._wait(lambda: all(read_dump(rank.dump()) for rank in silent.values()), 1)
        stacks = {
            tuple(show(read_dump(rank.dump()), STACK_LINES)): rank.status.rank
            for rank in reversed(silent.values())
        }
        return [line for stack, rank in stacks.items() if stack for line in (f"  rank {rank} is in:", *stack)]

    def stop(self) -> list[bytes]:
        """End the ranks and all that they started, and return what each handed back."""
        try:
            for index, rank in enumerate(self._ranks):
                with contextlib.suppress(OSError):
                    rank.link.shutdown(socket.SHUT_WR)  # lets a failed rank go
                if rank.code is None and not rank.status.failure:
                    stopped = rank.probe is not None and rank.probe.stopped
                    self._fork_server.send("signal", index, signal.SIGKILL if stopped else signal.SIGTERM)
            self._wait(lambda: self.all_exited, _EXIT_WITHIN)
            self._fork_server.send("sweep")
            self._wait(lambda: self._swept, 15)
            return [rank.result() for rank in self._ranks]
        finally:
            self._selector.close()
            for rank in self._ranks:
                rank.close()
            self._screen.finish()

    def _require_started(self) -> None:
        """A process that hangs before its first status is in no call, so no diagnosis would end the job."""
        limit = max(self._timeout or DEFAULT_TIMEOUT, _LEAST_START)
        silent = [rank for rank in self._ranks if not rank.status.beat and rank.code is None]
        if late := [rank.status.rank for rank in silent if time.monotonic() - rank.heard > limit]:
            self._fork_server.kill()
            raise HangError(
                f"{name_ranks(late)} did not start within {limit:g} s",
                hint="a fork can inherit a lock that another thread held; set ONEMESH_START=spawn",
            )

    def _wait(self, done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not done() and not self._orphaned and time.monotonic() < deadline:
            self.pump(0.05)

    def _look_at(self, index: int, status: Status, probe: ProcessProbe) -> None:
        """Bring the `status` of a rank that sends none up to date."""
        rank = self._ranks[index]
        probe.look()
        status.stopped = probe.stopped
        if probe.stopped:
            return
        # It holds the GIL in C code, so what it said last is out of date.
        status.inside, status.waiting, status.frozen = "", None, probe.frozen
        # A signal can cut a system call short, so it is sent only when the stack is about to be needed.
        idle = time.monotonic() - max(rank.heard, probe.worked_at)
        has_dumped = rank.dumped > rank.heard + _SILENT
        if not has_dumped and status.beat and idle > 0.7 * (self._timeout or status.timeout):
            rank.dumped = time.monotonic()
            probe.expect_dump()
            self._fork_server.send("signal", index, DUMP_SIGNAL)
        if has_dumped and (frames := read_dump(rank.dump())):
            status.stack, status.where = show(frames, STACK_LINES), user_place(frames)

    def _hear_fork_server(self) -> bool:
        match self._fork_server.receive():
            case ["started", index, pid]:
                self._ranks[index].probe = ProcessProbe(pid)
            case ["exited", index, code, peak]:
                rank = self._ranks[index]
                while rank.listen():
                    pass
                rank.pipes[1].read()
                rank.code = code
                if code:
                    status = dataclasses.replace(rank.status, leaving=self.leaving)
                    starved = _memory_kills() > self._memory_kills
                    rank.death = from_exit(status, code, rank.dump(), rank.pipes[1].tail, peak, starved)
            case ["swept"]:
                self._swept = True
            case _:
                self._orphaned = True
        return not self._orphaned


def _memory_kills() -> int:
    """How many processes the kernel has killed for lack of memory."""
    with contextlib.suppress(OSError):
        if match := re.search(r"oom_kill (\d+)", Path("/proc/vmstat").read_text()):
            return int(match[1])
    return 0
