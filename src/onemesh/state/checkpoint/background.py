"""`save(wait=False)`: copy the tensors to host memory, and write in a thread whose failure is never lost."""

import atexit
import contextlib
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist

from onemesh._util.callsite import user_line
from onemesh._util.shutdown import before_shutdown
from onemesh.errors import CheckpointError, Error
from onemesh.job.comm.group import Job
from onemesh.job.comm.store import FOREVER
from onemesh.job.monitor import heartbeat
from onemesh.job.monitor.failure import from_exception
from onemesh.state.checkpoint.all_ranks import reason

_GRACE = 0.5  # seconds for the script to ask for a failure, before it is printed unasked
_ALIGN = 64
_MADV_POPULATE_WRITE = 23

_side_jobs: "weakref.WeakKeyDictionary[Job, Job]" = weakref.WeakKeyDictionary()


class Staging:
    """Host memory for the copies. It is kept, so that later saves need not allocate it."""

    def __init__(self) -> None:
        self._memory: torch.Tensor | None = None

    def copy(self, views: dict[str, torch.Tensor]) -> None:
        """Replace each of `views` by its copy, so that training can go on."""
        sizes = [-(-view.nbytes // _ALIGN) * _ALIGN for view in views.values()]
        if self._memory is None or len(self._memory) < sum(sizes):
            self._memory = _allocate(sum(sizes) + sum(sizes) // 1024 + 4096)  # a run state varies in length
        offset = 0
        for (key, view), size in zip(views.items(), sizes, strict=True):
            room = self._memory[offset : offset + view.nbytes]
            views[key] = room.view(view.dtype).view(view.shape).copy_(view)
            offset += size


def _allocate(size: int) -> torch.Tensor:
    """Host memory with its pages at hand. A fault for each small page would take longer than the copy."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        for advice in (mmap.MADV_HUGEPAGE, _MADV_POPULATE_WRITE):
            with contextlib.suppress(OSError):  # this kernel lacks it
                memory.madvise(advice)
    return torch.frombuffer(memory, dtype=torch.uint8)


def side_job(job: Job) -> Job:
    """The same ranks in a new process group, so that the thread's collectives cannot cross the training's."""
    if job not in _side_jobs:
        group = dist.new_group(backend="gloo", timeout=FOREVER) if job.size > 1 else None
        _side_jobs[job] = Job(job.identity, torch.device("cpu"), tensors=group, host=group)
    return _side_jobs[job]


class BackgroundSave:
    """Runs `work` in a thread. If no one calls `finish`, a failure ends the process with status 1."""

    def __init__(self, work: Callable[[], None], what: str, *, is_main: bool) -> None:
        self._error: CheckpointError | None = None
        self._pid, self._awaited = os.getpid(), threading.Event()
        self._silent = not is_main
        where = user_line()

        def run() -> None:
            try:
                work()
            except Exception as error:
                why, hint = reason(error)
                message = f"the background save of {what} failed: {why}"
                self._error = CheckpointError(message, hint=hint, where=where)
                # The cause of one of our errors differs by rank, and would split the job's report.
                self._error.__cause__ = None if isinstance(error, Error) else error
                # Now, if the script goes on, since the job may be killed before its next save.
                if not self._awaited.wait(_GRACE):
                    self._announce(self._error)

        self._thread = threading.Thread(target=run, name="onemesh-save", daemon=False)
        self._thread.start()
        before_shutdown(self._wait)
        atexit.register(self._finish_at_exit)  # now, so that it runs before the handler that closes the Run

    def finish(self) -> None:
        """Wait for the end, and raise the failure if there was one."""
        if os.getpid() == self._pid:  # a forked child has neither the thread nor the duty
            self._wait()
            atexit.unregister(self._finish_at_exit)
            if self._error is not None:
                raise self._error

    def _wait(self) -> None:
        if os.getpid() == self._pid:
            self._awaited.set()
            self._thread.join()

    def _announce(self, error: CheckpointError) -> None:
        """Print the failure once. The loss of a rank is left to the job's report, which knows its cause."""
        if not (self._silent or (heartbeat.current() is not None and from_exception(error).lost_peer)):
            self._silent = True
            print(f"onemesh: CheckpointError: {error}", file=sys.stderr, flush=True)

    def _finish_at_exit(self) -> None:
        try:
            self.finish()
        except CheckpointError as error:
            sys.stdout.flush()
            watcher = heartbeat.current()
            if watcher is not None and watcher.status.running:
                watcher.fail(from_exception(error))
                watcher.await_report()
            else:
                self._announce(error)
            os._exit(1)  # an exception from an exit handler would leave the status at 0
