"""Keep gloo's socket threads from interrupting the rank that they serve."""

import contextlib
import os
from pathlib import Path


def defer_gloo_threads() -> None:
    """Have the socket threads of the groups made so far wait for a core, and not take one when they wake.

    On a busy machine, a socket thread that displaces its rank in the middle of a send uses up a whole time
    slice, so that each small exchange takes milliseconds. Their share of the CPU stays as it is.
    """
    for thread in Path("/proc/self/task").glob("*"):  # Linux only
        with contextlib.suppress(OSError):  # the thread has ended, or a sandbox forbids it
            if (thread / "comm").read_bytes().startswith(b"gloo_tcp_loop"):
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
