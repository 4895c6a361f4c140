"""What a logger adds by itself: speed, memory, waiting for data, and the slowest rank."""

import json
import operator
import resource
import socket
import statistics
import time
import warnings
from typing import Any, NamedTuple, Protocol

import torch

from onemesh.job.comm.group import Job
from onemesh.state.logs.metrics_file import Values

_SECONDS = 2.0  # between two comparisons of the ranks, in a job of up to 128
_SLOW, _TIMES = 1.5, 3  # a rank stays slow if it takes so much longer than the others, so many times


class Pace(Protocol):
    """The counters of `step/current/pace.py`, which this layer cannot import."""

    rows: int
    batches: int

    @property
    def reading(self) -> float: ...
    def fraction(self) -> float | None: ...
    def time_forward(self) -> None: ...
    def forward(self) -> float | None: ...


class _Counters(NamedTuple):
    seconds: float
    rows: int
    batches: int
    loading: float  # seconds in loaders
    waiting: float  # seconds in collectives


class StepStats:
    """Ranks leave their figures in the job's store, so that none ever waits for another here."""

    def __init__(self, job: Job, pace: Pace, number: int) -> None:
        self._job, self._pace, self._prefix = job, pace, f"onemesh/step_stats/{number}"
        self._interval = max(_SECONDS, job.size / 64)
        self._before = self._shared_at = self._now()
        self._seen: list[Any] = []
        self._slowest: int | None = None
        self._times_slow = self._memory = 0

    def _now(self) -> _Counters:
        pace, waiting = self._pace, self._job.call_log.waited
        return _Counters(time.perf_counter(), pace.rows, pace.batches, pace.reading, waiting)

    def since_last(self) -> Values:
        """The figures since the last call. All ranks call this, and rank 0 gets them."""
        now, before = self._now(), self._before
        if now.seconds - self._shared_at.seconds > self._interval or not self._memory:
            self._share(now)
        if self._job.rank or now.batches == before.batches:
            return {}
        self._before, seconds = now, now.seconds - before.seconds
        found = {
            "rows_per_second": round((now.rows - before.rows) / seconds, 1),
            "data_wait": round((now.loading - before.loading) / seconds, 3),
            "peak_memory_gib": round(self._memory / 2**30, 3),
        }
        return found if self._slowest is None else found | {"slowest_rank": self._slowest}

    def _share(self, now: _Counters) -> None:
        """Post this rank's seconds per batch and peak memory. Rank 0 then compares all ranks'."""
        job, store = self._job, self._job.store
        if job.device.type == "cuda":
            mine = torch.cuda.max_memory_allocated(job.device)
        else:
            mine = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        self._memory = max(self._memory, mine, 1)
        since = _Counters(*map(operator.sub, now, self._shared_at))
        if not since.batches:
            return
        self._shared_at = now
        if store is None:
            return
        # A GPU's host runs ahead and waits wherever its queue fills, so there the forward pass is timed.
        forward = self._pace.forward()
        self._pace.time_forward()
        on_gpu = forward and forward + since.loading / since.batches
        busy = (since.seconds - since.waiting) / since.batches if job.device.type == "cpu" else on_gpu
        if busy:
            store.set(f"{self._prefix}/{job.rank}", json.dumps([busy, mine, socket.gethostname()]))
        keys = [] if job.rank else [f"{self._prefix}/{rank}" for rank in range(job.size)]
        if keys and store.check(keys):
            self._compare([json.loads(entry) for entry in store.multi_get(keys)])

    def _compare(self, ranks: list[Any]) -> None:
        """Find the slowest of the ranks' [seconds, memory, host], and warn if it stays slow."""
        self._memory = max(self._memory, *(memory for _, memory, _ in ranks))
        slowest = max(range(len(ranks)), key=lambda rank: ranks[rank][0])
        busy, _, host = ranks[slowest]
        usual = statistics.median(other[0] for rank, other in enumerate(ranks) if rank != slowest)
        if ranks[slowest] != self._seen:  # or that rank has said nothing new
            before = self._times_slow if slowest == self._slowest else 0
            self._times_slow = 0 if busy < _SLOW * usual else before + 1
            if self._times_slow == _TIMES:
                warnings.warn_explicit(
                    f"rank {slowest} on {host} stays slow, and the others wait for it: it takes "
                    f"{busy * 1000:.0f} ms for what they do in {usual * 1000:.0f} ms. Look at that machine's "
                    "GPU clocks, other processes and data source, and at work that only this rank does.",
                    UserWarning,
                    "onemesh",
                    0,
                )
        self._slowest, self._seen = slowest, ranks[slowest]
