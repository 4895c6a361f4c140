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
    """Looks at this process from a thread of its own."""

    def __init__(self) -> None:
        self._thread = threading.main_thread().ident or 0
        self._clock = time.pthread_getcpuclockid(self._thread)
        self._stack: list[Position] | None = None
        self._times = self._read_times()
        self._helpers = Helpers(os.getpid())
        self._progress = progress.count

    def stack(self) -> list[Position]:
        """The main thread's stack, the innermost frame first."""
        return stacks.positions(self._thread)

    def handled(self) -> BaseException | None:
        """The exception that the main thread is handling."""
        return stacks.handled(self._thread)

    def look(self, stack: list[Position], patience: float) -> tuple[bool, str]:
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
        return inside != COLLECTIVE and self._helpers.worked(patience, own_files=not inside), inside

    def _read_times(self) -> tuple[float, float, float]:
        return time.monotonic(), time.clock_gettime(self._clock), time.process_time() - time.thread_time()


class Helpers:
    """The work that a process does through files and child processes. It is costly to read, so seldom is."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._at = time.monotonic()
        self._last: tuple[float, int, int] | None = None

    def worked(self, patience: float, own_files: bool) -> bool:
        elapsed = time.monotonic() - self._at
        if elapsed < min(patience / 4, 5):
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


class Outside:
    """Looks at another process on this machine: one that is stopped, or holds the GIL, cannot speak."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._at = self._cpu = self.worked_at = 0.0
        self._helpers = Helpers(pid)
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
            if self._helpers.worked(2, own_files=True) or computes:
                self.work, self.worked_at = self.work + 1, now
            self._at, self._cpu = now, cpu

    @property
    def frozen(self) -> float:
        """Seconds for which its main thread has slept, and not for a disk. A slow transfer wakes it."""
        return time.monotonic() - self._woke_at

    def expect_dump(self) -> None:
        """The stacks that it is about to write are no work."""
        self._helpers = Helpers(self._pid)

    def resume(self) -> None:
        """Let the process run again, if it is stopped."""
        if self.stopped:
            with contextlib.suppress(psutil.Error):
                psutil.Process(self._pid).resume()


def _bytes(process: psutil.Process) -> int:
    try:
        counters = process.io_counters()
    except (psutil.Error, AttributeError, OSError, ValueError):  # some sandboxes have no such counters
        return 0
    return counters.read_chars + counters.write_chars


def state_of(stack: list[Position]) -> str:
    """What a main thread does by itself, of the things that change what its rest means."""
    codes = [each.code for each in stack if is_library(each.code.co_filename)]
    if any(code.co_filename.endswith(_DEBUGGER) and code.co_name in _PROMPTING for code in codes):
        return DEBUGGED
    if any(code.co_name == "_shutdown" and code.co_filename == threading.__file__ for code in codes):
        return LINGERING
    return (
        ASLEEP if stack and _SLEEP.search(linecache.getline(stack[0].code.co_filename, stack[0].line)) else ""
    )


def lingering() -> tuple[str, list[Position]]:
    """The name and stack of a thread that keeps this process from ending."""
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.main_thread() and thread.ident:
            return thread.name, stacks.positions(thread.ident)
    return "", []


def _inside(stack: list[Position]) -> str:
    """What the innermost frame that is neither Python's nor ours belongs to."""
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
