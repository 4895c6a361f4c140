"""The process that forks the ranks, reaps them, and kills what is left when its launcher is gone.

It is forked before the launcher has any thread or store, so that every attempt's ranks start clean. Where
the launcher cannot fork, it is a new interpreter. The two exchange JSON lists:

    start INDEX ENV      -> started INDEX PID, and later: exited INDEX CODE PEAK_KIB
    signal INDEX NUMBER  sends one rank a signal
    forward NUMBER       sends all ranks a signal that the launcher got
    sweep                -> swept, when no descendant is left
    quit
"""

import contextlib
import ctypes
import gc
import json
import os
import pickle
import secrets
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
import warnings
from typing import Any, NoReturn

import cloudpickle
import psutil

from onemesh._util.gc_pause import uncollected
from onemesh.errors import InvalidArgumentError
from onemesh.job.launcher import forking
from onemesh.job.launcher.debugger import Terminal
from onemesh.job.launcher.options import Work
from onemesh.job.launcher.rank_main import Files, run_rank
from onemesh.job.launcher.relay import flush_streams
from onemesh.job.monitor.activity import kill_descendants

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# Names a folder that a machine's ranks may make and share. It is removed when they have ended.
SCRATCH = "ONEMESH_SCRATCH"
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SPAWN = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from onemesh.job.launcher.fork_server import resume; resume(*map(int, sys.argv[2:]))"
)


def forwarded_signals() -> list[signal.Signals]:
    """The signals that a launcher passes on to its ranks. Under `nohup`, SIGHUP stays ignored."""
    return [each for each in _FORWARDED if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN]


class ForkServer:
    """The launcher's end of the fork server."""

    def __init__(self, work: Work, preload: list[str], hash_seed: str | None = None) -> None:
        """Start the server. Only a new interpreter can take a `hash_seed`."""
        self.channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._process: subprocess.Popen[bytes] | None = None
        flush_streams()
        with theirs:
            if hash_seed is None and forking.prepare(preload):
                # A finaliser of the launcher's garbage would run in the server, and might wait there for a
                # thread that the fork has lost.
                with uncollected():
                    self._fork(work, theirs)
            else:
                self._spawn(work, [] if forking.is_declined() else ["torch", *preload], theirs, hash_seed)

    def send(self, *message: object, files: Files | None = None) -> None:
        with contextlib.suppress(OSError):  # `receive` tells that the fork server is gone
            socket.send_fds(self.channel, [json.dumps(message).encode()], list(files or ()))

    def receive(self) -> list[Any]:
        """The fork server's next message."""
        try:
            message: list[Any] = json.loads(self.channel.recv(1 << 16) or b'["gone"]')
        except ConnectionError:
            return ["gone"]
        return message

    def kill(self) -> None:
        """Kill a fork server that may hang, and all its descendants."""
        kill_descendants(self._pid)
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)

    def close(self) -> None:
        """Have the fork server end all its descendants and itself."""
        self.send("quit")
        self.channel.close()
        if self._process:
            self._process.wait()
        else:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._pid, 0)

    def _fork(self, work: Work, channel: socket.socket) -> None:
        # Until the fork server has handlers of its own, a signal would run the launcher's in it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # of threads; see `forking.prepare`
                self._pid = os.fork()
        except BaseException:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            raise
        if self._pid == 0:
            self.channel.close()
            _Server(work, channel).serve()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _spawn(self, work: Work, preload: list[str], channel: socket.socket, hash_seed: str | None) -> None:
        """Start the server as a new interpreter, which finds `work` in a file in memory."""
        try:
            data = cloudpickle.dumps(work)
        except Exception as error:
            raise InvalidArgumentError(
                f"this process cannot fork, so the function and its arguments must pickle, but: {error}",
                hint="make what does not pickle inside the function, or launch before the first use of CUDA",
            ) from None
        with open(os.memfd_create("onemesh-work"), "w+b") as file:
            pickle.dump((preload, data), file)
            file.seek(0)
            descriptors, path = (channel.fileno(), file.fileno()), json.dumps(list(map(str, sys.path)))
            command = [sys.executable, "-c", _SPAWN, path, *map(str, descriptors)]
            env = None if hash_seed is None else os.environ | {"PYTHONHASHSEED": hash_seed}
            self._process = subprocess.Popen(command, pass_fds=descriptors, env=env)
            self._pid = self._process.pid


def resume(channel: int, payload: int) -> NoReturn:
    """The start of a fork server that is a new interpreter."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
    with open(payload, "rb") as file:
        preload, data = pickle.load(file)
    forking.load(preload)
    os.set_inheritable(channel, False)
    _Server(data, socket.socket(fileno=channel)).serve()


class _Server:
    """The fork server's own end."""

    def __init__(self, work: Work | bytes, channel: socket.socket) -> None:
        self._work, self._channel = work, channel
        self._ranks: dict[int, int] = {}
        self._received: dict[int, float] = {}
        self._scratch = os.path.join(os.environ.get("TMPDIR", "/tmp"), f"onemesh-{secrets.token_hex(16)}")

    def serve(self) -> NoReturn:
        try:
            gc.freeze()  # else each rank's first collection would copy all the pages that hold objects
            gc.enable()
            _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans, such as a dead rank's loader workers, become ours
            self._terminal = Terminal()
            self._wakeup_reader, self._wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)
            for number in (*forwarded_signals(), signal.SIGCHLD):
                signal.signal(number, lambda got, _: self._received.update({got: time.monotonic()}))
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            self._serve_requests(os.getppid())
        finally:
            try:
                self._sweep()
            finally:
                os._exit(0)

    def _serve_requests(self, launcher: int) -> None:
        poller = select.poll()
        poller.register(self._channel, select.POLLIN)
        poller.register(self._wakeup_reader, select.POLLIN)
        while os.getppid() == launcher:
            ready = dict(poller.poll(500))
            if self._wakeup_reader in ready:
                os.read(self._wakeup_reader, 4096)
            self._reap()
            if self._channel.fileno() not in ready:
                continue
            data, descriptors, _, _ = socket.recv_fds(self._channel, 1 << 18, len(Files._fields))
            match json.loads(data or b'["quit"]'):
                case ["start", index, env]:
                    self._start(index, env, Files(*descriptors))
                case ["forward", number]:
                    # Ctrl-C reaches the whole group, and a second one would break into a rank's clean-up.
                    if time.monotonic() - self._received.pop(number, -2) > 1:
                        for pid in self._ranks:
                            os.kill(pid, number)
                case ["signal", index, number]:
                    for pid in (pid for pid, rank in self._ranks.items() if rank == index):
                        os.kill(pid, number)
                case ["sweep"]:
                    self._sweep()
                    self._tell("swept")
                case _:
                    return

    def _start(self, index: int, env: dict[str, str], files: Files) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
        pid = os.fork()
        if pid == 0:
            try:
                _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                signal.set_wakeup_fd(-1)
                self._channel.close()
                os.close(self._wakeup_reader)
                os.close(self._wakeup_writer)
                os.environ.update(env | {SCRATCH: self._scratch})
                forking.own_progress_bars()
                # Only now, since a GPU tensor among the arguments would start CUDA, which cannot be forked.
                work = pickle.loads(self._work) if isinstance(self._work, bytes) else self._work
                self._terminal.install(env["RANK"])
                run_rank(work, files)
            except BaseException as error:
                os.write(files.stderr, f"onemesh: the rank could not start: {error!r}\n".encode())
            finally:
                os._exit(1)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        for descriptor in files:
            os.close(descriptor)
        self._ranks[pid] = index
        self._tell("started", index, pid)

    def _reap(self) -> bool:
        """Report the ranks that have exited. False if no descendant is left."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid in self._ranks:
                self._tell("exited", self._ranks.pop(pid), os.waitstatus_to_exitcode(status), usage.ru_maxrss)

    def _sweep(self) -> None:
        """End all descendants. SIGTERM comes first, so that multiprocessing can free its shared memory."""
        started = time.monotonic()
        while self._reap() and (waited := time.monotonic() - started) < 10:
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.send_signal(
                        signal.SIGKILL if waited > 0.5 or child.pid in self._ranks else signal.SIGTERM
                    )
            time.sleep(0.01)
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _tell(self, *message: object) -> None:
        with contextlib.suppress(OSError):
            self._channel.send(json.dumps(message).encode(), socket.MSG_NOSIGNAL)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
