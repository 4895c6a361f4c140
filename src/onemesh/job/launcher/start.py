"""Start a job and wait for its end: what `onemesh run`, the tools and `launch` call.

Each command imports this file, so the rest of the launcher is imported only when a job starts.
"""

import contextlib
import io
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from onemesh.job.launcher.options import Options, Work
from onemesh.job.launcher.script import Script
from onemesh.job.monitor.status import DEFAULT_TIMEOUT, Verdict


@dataclass(kw_only=True)
class Outcome(Verdict):
    """The verdict of a job's last attempt, and what this machine's ranks left. The caller prints the report.

    Attributes:
        results: Under `launch`, the pickle of each rank's result or exception.
        output: What the ranks wrote, if it was captured.
        interrupted: Ctrl-C or SIGTERM asked for the end.
    """

    results: list[bytes]
    output: str
    interrupted: bool

    @property
    def ok(self) -> bool:
        return self.code == 0


def run_job(
    script: Script,
    n: int,
    *,
    prepare: Callable[[], Any] | None = None,
    capture: bool = False,
    preload: Sequence[str] | None = None,
    **options: Any,
) -> Outcome:
    """Run `script` on `n` ranks of this machine, and leave no process behind.

    Args:
        script: What each rank runs.
        n: The number of ranks on this machine.
        prepare: See `Work`.
        capture: Keep the ranks' output in `output`, and show none.
        preload: Modules to import once, before the ranks are forked. By default, a guess from the script.
        **options: See `Options`.
    """
    from onemesh.job.launcher.forking import guess_imports

    modules = guess_imports(script.source(), n) if preload is None else list(preload)
    return run_work(Work(script.run, prepare, is_script=True), Options(n, **options), modules, capture)


def run_work(work: Work, options: Options, preload: list[str], capture: bool = False) -> Outcome:
    """Run `work` on the ranks. A script's job takes over this process's signals for as long as it runs."""
    from onemesh.job.launcher.debugger import terminal_restored
    from onemesh.job.launcher.fork_server import ForkServer, forwarded_signals
    from onemesh.job.launcher.relay import Screen, without_torch_log

    output = io.StringIO()
    muted = without_torch_log() if options.rendezvous else contextlib.nullcontext()
    hash_seed = options.env.get("PYTHONHASHSEED")
    with terminal_restored(), contextlib.closing(ForkServer(work, preload, hash_seed)) as fork_server, muted:
        from onemesh.job.launcher.agent import Agent  # loads torch, while a spawned fork server does so too

        screen = Screen(output, output) if capture else Screen(sys.stdout, sys.stderr)
        agent, patience, failed = Agent(fork_server, options, screen), 2.0, True
        try:
            verdict = agent.run(forwarded_signals() if work.is_script else ())
            if not agent.leaving:
                patience, failed = options.timeout or DEFAULT_TIMEOUT, bool(verdict.code)
        finally:
            for stream in screen.close(patience, failed):
                if work.is_script:  # the command's own last lines would block as well
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return Outcome(
        **vars(verdict), results=agent.results, output=output.getvalue(), interrupted=bool(agent.leaving)
    )
