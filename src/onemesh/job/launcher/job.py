"""Run a script on several ranks: what `onemesh run`, `check` and `rehearse` call."""

import contextlib
import io
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onemesh.job.launcher.options import Options
from onemesh.job.launcher.script import Script
from onemesh.job.monitor.status import DEFAULT_TIMEOUT


@dataclass(frozen=True)
class Outcome:
    """How a job ended.

    Attributes:
        code: The exit status: 0, the first cause's own, or 128 plus a signal's number.
        report: The one report, for the caller to print; empty if all went well.
        results: What each of this machine's ranks handed back; None where it did not get that far.
        output: What the ranks wrote, if it was captured.
        interrupted: Ctrl-C or SIGTERM asked for the end.
        rank: The rank of the first cause.
        hang: The ranks were waiting for each other.
    """

    code: int
    report: str
    results: list[Any]
    output: str = ""
    interrupted: bool = False
    rank: int = 0
    hang: bool = False

    @property
    def ok(self) -> bool:
        return self.code == 0


def run_job(
    script: Script,
    n: int,
    *,
    prepare: Callable[[], Any] | None = None,
    collect: Callable[[], Any] | None = None,
    env: Mapping[str, str] | None = None,
    capture: bool = False,
    preload: Sequence[str] | None = None,
    timeout: float | None = None,
    restarts: int = 0,
    grace: float = 30,
    nodes: tuple[int, int] = (1, 1),
    rendezvous: tuple[str, int] | None = None,
) -> Outcome:
    """Run `script` on `n` ranks of this machine, and leave no process behind.

    Args:
        script: What each rank runs.
        n: The number of ranks on this machine.
        prepare: Called in each rank before the script. The script runs in the context manager, if any,
            that it returns.
        collect: Called in each rank after the script, even after an exception; its value goes to `results`.
        env: More variables for the ranks.
        capture: Keep the ranks' output in `output`, and show none.
        preload: Modules to import once, before the ranks are forked. By default, a guess from the script.
        timeout: Seconds after which a job in which no rank works is ended. By default, that of its `Run`.
        restarts: How often a failed job is started again.
        grace: Seconds that the ranks have to end, after SIGTERM or Ctrl-C.
        nodes: The least and the most machines.
        rendezvous: The host and port at which they meet.
    """
    from onemesh.job.launcher.forking import guess_imports
    from onemesh.job.launcher.rank import Work

    options = Options(n, dict(env or {}), timeout, restarts, grace, nodes, rendezvous)
    modules = guess_imports(script.source(), n) if preload is None else list(preload)
    return run_work(Work(script.run, prepare, collect, is_script=True), options, modules, capture)


def run_work(work: Any, options: Options, preload: list[str], capture: bool = False) -> Outcome:
    """Run a `Work` on the ranks. A script's job takes this process's signals for as long as it runs."""
    from onemesh.job.launcher.debugger import modes_restored
    from onemesh.job.launcher.fork_server import FORWARDED, ForkServer
    from onemesh.job.launcher.relay import Screen, without_torch_log

    output = io.StringIO()
    muted = without_torch_log() if options.rendezvous else contextlib.nullcontext()
    hash_seed = options.env.get("PYTHONHASHSEED")
    with modes_restored(), contextlib.closing(ForkServer(work, preload, hash_seed)) as fork_server, muted:
        from onemesh.job.launcher.agent import Agent, Interrupted

        screen = Screen(output, output) if capture else Screen(sys.stdout, sys.stderr)
        patience, failed = 2.0, True
        try:
            with contextlib.closing(Agent(fork_server, options, screen)) as agent:
                try:
                    with _handling(FORWARDED if work.is_script else (), agent.on_signal):
                        agent.run()
                except Interrupted:
                    return Outcome(
                        128 + agent.leaving, "onemesh: interrupted", [None] * options.n, interrupted=True
                    )
            if not agent.leaving:
                patience, failed = options.timeout or DEFAULT_TIMEOUT, bool(agent.verdict.code)
        finally:
            for stream in screen.close(patience, failed):
                if work.is_script:  # a command's last words would block as well
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    verdict = agent.verdict
    results = [_load(data, strict=not verdict.code) for data in agent.results]
    stopped = bool(agent.leaving)
    return Outcome(
        verdict.code, verdict.report, results, output.getvalue(), stopped, verdict.rank, verdict.hang
    )


def _load(data: bytes, strict: bool) -> Any:
    try:
        return pickle.loads(data) if data else None
    except Exception:  # the rank was killed as it wrote, or its exception cannot be rebuilt
        if strict:
            raise
        return None


@contextlib.contextmanager
def _handling(numbers: Sequence[signal.Signals], handler: Callable[[int, Any], None]) -> Iterator[None]:
    earlier = {}
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                earlier[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, usual in earlier.items():
            signal.signal(number, signal.SIG_DFL if usual is None else usual)
