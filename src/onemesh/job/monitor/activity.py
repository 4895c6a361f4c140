"""Tell a rank that is slow from one that is stuck, without any help from its script."""

import contextlib
import linecache
import os
import re
import sys
import threading
import time

import psutil

from onemesh._util.callsite import is_library
from onemesh.job.monitor import progress, stacks
from onemesh.job.monitor.stacks import Position
from onemesh.job.monitor.status import ASLEEP, COLLECTIVE, DEBUGGED, LINGERING, TORCH

_TORCH = f"{os.sep}torch{os.sep}"
_COLLECTIVES = ("distributed_c10d.py", "rendezvous.py", "_functional_collectives.py")
# Shares of a core. A wait that polls, and the threads of gloo and of a progress bar, stay below them.
_MAIN_BUSY, _PROCESS_BUSY, _CHILDREN_BUSY = 0.01, 0.15, 0.02
_SPINNING = 0.2
_BYTES = 1024
_SLEEP = re.compile(r"\bsleep\(")
_PROMPTING = ("interaction", "dispatch_line", "dispatch_return", "dispatch_call", "dispatch_exception")
_DEBUGGER = (f"{os.sep}bdb.py", f"{os.sep}pdb.py")


class Activity:
    """Tells whether this process works. A thread other than the main one asks it."""

    def __init__(self) -> None:
        self._clock = time.pthread_getcpuclockid(threading.main_thread().ident or 0)
        self._stack: list[Position] | None = None
        self._times = self._read_times()
        self._indirect = IndirectWork(os.getpid())
        self._progress = progress.count

    def look(self, stack: list[Position], timeout: float) -> tuple[bool, str]:
        """Whether the process has worked since the last look, and what its main thread is inside."""
        moved = stack != self._stack or progress.count != self._progress
        self._stack, self._progress = stack, progress.count
        before, self._times = self._times, self._read_times()
        elapsed, main, process = (now - then for now, then in zip(self._times, before, strict=True))
        inside = _inside(stack)
        if moved:
            return True, inside
        if main > _SPINNING * elapsed and _uses_gpu():  # CUDA waits by spinning
            return False, inside or TORCH
        # Outside torch, a thread that wakes at all is taken to work: it may be reading a slow download.
        if main > (_MAIN_BUSY * elapsed if inside else 0):
            return True, inside
        if process > _PROCESS_BUSY * elapsed and not (inside and _uses_gpu()):  # so does NCCL's proxy thread
            return True, inside
        return inside != COLLECTIVE and self._indirect.worked(timeout, own_files=not inside), inside

    def _read_times(self) -> tuple[float, float, float]:
        return time.monotonic(), time.clock_gettime(self._clock), time.process_time() - time.thread_time()


class IndirectWork:
    """The work that a process does through files and child processes. It is costly to read, so seldom is."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._at = time.monotonic()
        self._last: tuple[float, int, int] | None = None

    def worked(self, timeout: float, own_files: bool) -> bool:
        """Whether there was any since the last call. Its own reads and writes count with `own_files`."""
        elapsed = time.monotonic() - self._at
        if elapsed < min(timeout / 4, 5):
            return False
        # Our own reading of /proc counts as the process's, so it is kept out of the span.
        try:
            own, (cpu, moved) = self._own_bytes(), self._children()
            last, self._last, self._at = self._last, (cpu, moved, self._own_bytes()), time.monotonic()
        except (OSError, psutil.Error):  # the process is out of descriptors, or gone
            self._last, self._at = None, time.monotonic()
            return False
        if last is None:
            return False
        computed = abs(cpu - last[0]) > max(_CHILDREN_BUSY * elapsed, 0.025)
        return computed or abs(moved - last[1]) > _BYTES or (own_files and own - last[2] > _BYTES)

    def _own_bytes(self) -> int:
        return _bytes(psutil.Process(self._pid))

    def _children(self) -> tuple[float, int]:
        cpu, moved = 0.0, 0
        for child in psutil.Process(self._pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                cpu += sum(child.cpu_times()[:4])
                moved += _bytes(child)
        return cpu, moved


class ProcessProbe:
    """Watches a rank through /proc, since one that is stopped, or holds the GIL in C code, sends no status.

    Attributes:
        work: Grows whenever it has worked, which it last did at the time `worked_at`.
        stopped: A signal has stopped it.
    """

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._at = self._cpu = self.worked_at = 0.0
        self._indirect = IndirectWork(pid)
        self.work = 0
        self.stopped = False
        self._wakes, self._woke_at = -1, time.monotonic()

    def look(self) -> None:
        wakes = self._wakes
        try:
            process = psutil.Process(self._pid)
            state, cpu = process.status(), sum(process.cpu_times()[:2])
            with contextlib.suppress(NotImplementedError):  # some sandboxes do not count them
                wakes = sum(process.num_ctx_switches())
        except (psutil.Error, OSError):
            state, cpu = psutil.STATUS_DEAD, self._cpu
        self.stopped = state == psutil.STATUS_STOPPED
        now = time.monotonic()
        if wakes != self._wakes or state in (psutil.STATUS_DISK_SLEEP, psutil.STATUS_TRACING_STOP):
            self._wakes, self._woke_at = wakes, now
        if now - self._at >= 0.5:
            computes = self._cpu and cpu - self._cpu > 0.05 * (now - self._at)
            if self._indirect.worked(2, own_files=True) or computes:
                self.work, self.worked_at = self.work + 1, now
            self._at, self._cpu = now, cpu

    @property
    def frozen(self) -> float:
        """Seconds for which its main thread has slept, and not for a disk. A slow transfer wakes it."""
        return time.monotonic() - self._woke_at

    def expect_dump(self) -> None:
        """Do not count the stacks that it is about to write as work."""
        self._indirect = IndirectWork(self._pid)

    def resume(self) -> None:
        """Let the process run again, if it is stopped."""
        if self.stopped:
            with contextlib.suppress(psutil.Error):
                psutil.Process(self._pid).resume()


def kill_descendants(pid: int) -> None:
    """Send SIGKILL to all processes below one."""
    with contextlib.suppress(psutil.Error, OSError):  # it is gone, or this one is out of descriptors
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()


def _bytes(process: psutil.Process) -> int:
    try:
        counters = process.io_counters()
    except (psutil.Error, AttributeError, OSError, ValueError):  # some sandboxes have no such counters
        return 0
    return counters.read_chars + counters.write_chars


def state_of(stack: list[Position]) -> str:
    """Why a main thread with this stack is idle: `DEBUGGED`, `LINGERING`, `ASLEEP`, or "" if unknown."""
    codes = [each.code for each in stack if is_library(each.code.co_filename)]
    if any(code.co_filename.endswith(_DEBUGGER) and code.co_name in _PROMPTING for code in codes):
        return DEBUGGED
    if any(code.co_name == "_shutdown" and code.co_filename == threading.__file__ for code in codes):
        return LINGERING
    line = linecache.getline(stack[0].code.co_filename, stack[0].line) if stack else ""
    return ASLEEP if _SLEEP.search(line) else ""


def lingering() -> tuple[str, list[Position]]:
    """The name and stack of a thread that keeps this process from ending."""
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.main_thread() and thread.ident:
            return thread.name, stacks.positions(thread.ident)
    return "", []


def _inside(stack: list[Position]) -> str:
    """`COLLECTIVE`, `TORCH` or "", by the innermost frame that is neither Python's nor ours."""
    for depth, (code, _, line) in enumerate(stack):
        if _TORCH in code.co_filename and is_library(code.co_filename):
            waits = code.co_filename.endswith(_COLLECTIVES) and code.co_name != "destroy_process_group"
            return COLLECTIVE if waits else TORCH
        if not is_library(code.co_filename):
            # The handle of an asynchronous collective is C++, and leaves no frame of its own.
            return TORCH if not depth and ".wait()" in linecache.getline(code.co_filename, line) else ""
    return ""


def _uses_gpu() -> bool:
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    return bool(is_initialized and is_initialized())
