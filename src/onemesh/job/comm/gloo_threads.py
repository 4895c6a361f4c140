"""Share the cores between a rank and gloo's threads."""

import contextlib
import os
import time
from pathlib import Path
from typing import Any

_CORES = len(os.sched_getaffinity(0))
_POLLING, _SMALL = 0.005, 2 << 20  # seconds, and bytes


def gloo_threads() -> set[int]:
    """The socket threads of the groups made so far; they show only on Linux, from torch 2.13 on."""
    return threads_named(b"gloo_tcp_loop")


def threads_named(prefix: bytes) -> set[int]:
    """The ids of this process's threads whose names begin with `prefix`."""
    found = set()
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # the thread has ended
            if (thread / "comm").read_bytes().startswith(prefix):
                found.add(int(thread.name))
    return found


def defer(threads: set[int]) -> None:
    """Give threads the policy SCHED_BATCH, so that they displace no other thread when they wake.

    On a busy machine, a socket thread that displaces its rank in the middle of a send uses up a whole time
    slice, so that each small exchange takes milliseconds. Their share of the CPU stays as it is.
    """
    for thread in threads:
        with contextlib.suppress(OSError):  # the thread has ended, or a sandbox forbids it
            os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))


def worth_polling(group: Any, nbytes: int) -> bool:
    """Whether a collective is small, and its process group is gloo's, with a core for each rank."""
    return bool(nbytes <= _SMALL and group.name() == "gloo" and group.size() <= _CORES)


def poll(work: Any) -> None:
    """Busy-wait for the first milliseconds of a collective, yielding the core to gloo's threads.

    A rank that sleeps is slow to wake, and is often woken on the core of another rank.
    """
    deadline = time.perf_counter() + _POLLING
    while not work.is_completed() and time.perf_counter() < deadline:
        os.sched_yield()
