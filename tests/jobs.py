"""Start real jobs for the tests. Launchers are forked from this process, which has imported torch."""

import contextlib
import gc
import os
import secrets
import signal
import socket
import subprocess
import sys
import textwrap
import time
import traceback
from pathlib import Path

import psutil
import pytest

from onemesh._util.gc_pause import uncollected
from onemesh.cli import main
from onemesh.job.launcher import forking

# Imported once in this process, and not again in each launcher.
PRELOAD = ["onemesh.run", "onemesh.job.launcher.agent", *(f"onemesh.cli.{name}" for name in ("run", "fit"))]
HEADER = """\
import os, signal, sys, time
import torch, torch.distributed as dist, onemesh as om
RANK = int(os.environ.get("RANK", 0))
"""


def write(folder: Path, body: str, name: str = "train.py") -> Path:
    path = folder / name
    path.write_text(HEADER + textwrap.dedent(body).lstrip("\n"))
    return path


def line_of(folder: Path, text: str, name: str = "train.py") -> str:
    """`train.py:7`, for the one line that holds `text`."""
    [number] = [n for n, line in enumerate((folder / name).read_text().splitlines(), 1) if text in line]
    return f"{name}:{number}"


def free_port() -> int:
    """One below those that Linux hands out, so that no other socket takes it before the test's job does."""
    while True:
        port = 29_600 + secrets.randbelow(3000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the awaited event did not come"
        time.sleep(0.01)
    return value


class Job:
    """`onemesh ARGS`, or any `command`, in a session of its own, with its output in files."""

    def __init__(self, folder: Path, *args, env=None, command=None, before=None):
        self.folder, self.mark = folder, secrets.token_hex(8)
        self.code = self._process = None
        self._out, self._err = (folder / f"{self.mark}.{name}" for name in ("out", "err"))
        env = {**os.environ, **(env or {})}
        with open(self._out, "w") as out, open(self._err, "w") as err:
            if command:
                options = {
                    "cwd": folder,
                    "env": env,
                    "stdout": out,
                    "stderr": err,
                    "stdin": subprocess.DEVNULL,
                }
                self._process = subprocess.Popen(command, start_new_session=True, **options)
                self.pid = self._process.pid
                return
            assert forking.prepare(PRELOAD)
            # The child must never free an earlier test's garbage. The destructor of a store would join a
            # thread that the fork has lost, for ever, and hold the GIL meanwhile.
            with uncollected():
                if (pid := os.fork()) == 0:
                    gc.freeze()
            self.pid = pid
            if pid == 0:
                self._become(args, env, out, err, before)

    def _become(self, args, env, out, err, before):
        code = 1
        try:
            os.setsid()
            forking.own_progress_bars()
            os.chdir(self.folder)
            os.environ.update(env)
            os.dup2(out.fileno(), 1)
            os.dup2(err.fileno(), 2)
            sys.stdout, sys.stderr = (open(fd, "w", 1, closefd=False) for fd in (1, 2))  # noqa: SIM115
            sys.argv = ["onemesh", *map(str, args)]
            if before:
                before()
            main()
        except SystemExit as end:
            code = end.code or 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.wait()

    @property
    def out(self) -> str:
        return self._out.read_bytes().decode()

    @property
    def err(self) -> str:
        return self._err.read_bytes().decode()

    def processes(self) -> list[psutil.Process]:
        """All that still run in the job's session."""
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                if os.getsid(pid) == self.pid and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    found.append(psutil.Process(pid))
        return found

    def is_busy(self) -> bool:
        """Whether one of its processes runs, or waits for a core."""
        with contextlib.suppress(psutil.Error):
            return any(process.status() == psutil.STATUS_RUNNING for process in self.processes())
        return True

    @property
    def reported_at(self) -> float:
        """When it last wrote to stderr."""
        return self._err.stat().st_mtime

    def listens(self) -> bool:
        return any(link.status == psutil.CONN_LISTEN for link in psutil.Process(self.pid).net_connections())

    def ended(self) -> bool:
        if self.code is None and self._process:
            self.code = self._process.poll()
        elif self.code is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.code = os.waitstatus_to_exitcode(status) if pid else None
        return self.code is not None

    def wait(self, seconds=120):
        try:
            wait_until(self.ended, seconds)
        except AssertionError:
            os.killpg(self.pid, signal.SIGKILL)
            raise AssertionError(f"the job hangs:\n{self.out}\n{self.err}") from None
        self.ended_at = time.time()
        return self


class Case:
    """A script under `onemesh run`. As a test's parameter `case`, it gives the fixture `job` its script."""

    def __init__(self, body: str, *options, n=2, **how):
        self.body, self.arguments, self.how = body, ("run", "-n", n, *options, "train.py"), how

    def start(self, folder: Path) -> list[Job]:
        write(folder, self.body)
        return [Job(folder, *self.arguments, **self.how)]


def runs(body: str, *options, **how):
    """Give a test one `Case`."""
    return pytest.mark.parametrize("case", [Case(body, *options, **how)], ids=["job"])


def run(folder: Path, body: str, *options, n=2, env=None) -> Job:
    """Run a script to its end, and check that no process stays behind."""
    [job] = Case(body, *options, n=n, env=env).start(folder)
    with job:
        job.wait()
        assert job.processes() == []
        return job
