"""Carry statuses to the process that diagnoses the job, and its verdict back, through the job's store."""

import json
import math
import threading
import time
from collections.abc import Sequence

import torch.distributed as dist

from onemesh.job.monitor.status import TICK, Status, Verdict, encode


class StatusExchange:
    """One member's view of the exchange. A member is a machine's launcher or, where that is not ours, a rank.

    A thread makes all calls to the store, so that a store that is lost or silent blocks nobody.

    Args:
        store: A connection that nothing else uses, since a blocking call would hold this one up.
        index: This member's, of `count`.
        reads: Whether this member fetches the others' posts.
        on_alarm: Fetch them only while some member is `idle`. That spares the store of a large job.

    Attributes:
        verdict: The job's verdict, once there is one.
        proposal: The verdict that this member has proposed, if any.
        proposed: The job's verdict is this member's own.
        broken: The store is gone.
        idle: Set by the member while it makes no progress.
        is_current: The posts are being fetched.
    """

    def __init__(
        self, store: dist.Store, index: int, count: int, reads: bool, *, on_alarm: bool = False
    ) -> None:
        self.idle, self.is_current = False, not on_alarm
        self._on_alarm, self._alarms, self._alarmed = on_alarm, 0, -math.inf
        self.verdict: Verdict | None = None
        self.proposal: Verdict | None = None
        self.proposed = self.broken = False
        self._store, self._index, self._count, self._reads = store, index, count, reads
        self._mine = "[]"
        self._posts: dict[int, tuple[bytes, float]] = {}
        self._parsed: dict[int, tuple[bytes, list[Status]]] = {}
        self._opened = self._heard = time.monotonic()
        self._wake, self._closing = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="onemesh-status", daemon=True)
        self._thread.start()

    @property
    def silence(self) -> float:
        """Seconds since the store last answered."""
        return time.monotonic() - self._heard

    def post(self, statuses: Sequence[Status]) -> None:
        """Set the statuses that the thread sends next."""
        first, self._mine = self._mine == "[]", encode(statuses)
        if first:  # it tells where the ranks run, which a diagnosis needs if they fall silent
            self._wake.set()

    def read(self, size: int) -> list[Status]:
        """The last status of each of `size` ranks. One that has posted none is silent from the start."""
        statuses, age = {}, time.monotonic() - self._opened
        for index, (data, changed) in self._posts.copy().items():
            if self._parsed.get(index, (b"",))[0] != data:
                self._parsed[index] = data, list(map(Status.of, json.loads(data.partition(b" ")[2] or b"[]")))
            for parsed in self._parsed[index][1]:
                status = statuses[parsed.rank] = object.__new__(Status)  # `copy` takes three times as long
                status.__dict__ = {**vars(parsed), "silent": max(parsed.silent, self._heard - changed)}
        return [statuses.get(rank) or Status(rank, silent=age) for rank in range(size)]

    def propose(self, verdict: Verdict) -> None:
        """Make `verdict` the job's, unless another member was first. `proposed` then tells whose it is."""
        self.proposal = verdict
        self._wake.set()

    def close(self, seconds: float = 2) -> None:
        """Send the last post, and stop."""
        self._closing = True
        self._wake.set()
        self._thread.join(seconds)

    def _run(self) -> None:
        try:
            keys = [f"post/{index}" for index in range(self._count)]
            for key in keys if self._reads else ():
                self._store.compare_set(key, "", "0 ")  # reading a key that is not there would block
            beat = 0
            while self.verdict is None:
                closing, beat = self._closing, beat + 1
                if closing and self._on_alarm:
                    self._store.add("alarms", 1)
                self._store.set(keys[self._index], f"{'last' if closing else beat} {self._mine}")
                if closing:  # the store may end as soon as that post is read
                    break
                self._fetch(keys)
                if self.verdict is None:
                    self._wake.wait(TICK + self._count / 500)
                    self._wake.clear()
        except RuntimeError:
            self.broken = True

    def _fetch(self, keys: list[str]) -> None:
        """Read the posts, offer the proposal, and look for the verdict."""
        fetches = not self._on_alarm or self._is_alarmed()
        posts = self._store.multi_get(keys) if self._reads and fetches else []
        if not fetches:
            self.is_current, self._posts = False, {}
        # A reader that was itself suspended has no grounds to call others silent.
        pause = max(self.silence - 2 - self._count / 500, 0)
        self._heard = now = time.monotonic()
        for index, data in enumerate(posts):
            known, changed = self._posts.get(index, (b"", now))
            self._posts[index] = (data, now if data != known else changed + pause)
        self.is_current = fetches
        if self.proposal is not None:
            mine = encode([self._index, self.proposal])
            self._store.compare_set("verdict", "", mine)
        if self._store.check(["verdict"]):
            author, fields = json.loads(self._store.get("verdict"))
            self.proposed = author == self._index
            self._store.add("informed", 1)
            if self.proposed:
                self._await_readers()
            self.verdict = Verdict(**fields)

    def _is_alarmed(self) -> bool:
        if self.idle or self._reads:
            alarms = self._store.add("alarms", int(self.idle))
            if alarms != self._alarms:
                self._alarms, self._alarmed = alarms, time.monotonic()
        return time.monotonic() - self._alarmed < 2 + self._count / 250

    def _await_readers(self) -> None:
        """The store may end with this member, so give those that still post the time to read."""
        deadline = time.monotonic() + 2
        listening = sum(
            self._heard - changed < 1 + self._count / 500 and not data.startswith(b"last ")
            for data, changed in self._posts.values()
        )
        while self._store.add("informed", 0) < listening and time.monotonic() < deadline:
            time.sleep(0.02)
