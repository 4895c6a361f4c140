"""A stream of records from rank 0 to the others, and the few requests that go the other way.

A broadcast would hang a rank that makes a call alone, as on a miss in a cache of its own. Here rank 0 never
waits, and each message also has its count of collectives. So a rank that waits for a record which rank 0
never made finds that out, at the latest when rank 0 waits for it in turn.
"""

import collections
import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from onemesh.job.comm import tree, wire
from onemesh.job.comm.call_log import Call, CallLog, Members
from onemesh.job.comm.group import Job
from onemesh.tools.spread.once import callers

# All in seconds.
_TICK = 0.05
_STUCK = 20.0  # in one collective; rank 0 may then be waiting, through a third rank, for one that is alone
_PATIENCE, _LONG_PATIENCE = 1.0, 60.0  # for a rank that can go on alone, and for one that cannot

_ANY_TIME = -1  # the position of a thread's records
_REQUEST_TAG = 0x7FFFFFFF


def start_thread(work: Callable[[], None]) -> threading.Thread:
    """Start a thread of ours. It ends when a peer is lost, which the monitor reports."""

    def run() -> None:
        with callers.local(), contextlib.suppress(RuntimeError):
            work()

    thread = threading.Thread(target=run, name="onemesh-once", daemon=True)
    thread.start()
    return thread


class Channel:
    """One rank's end of the stream.

    Attributes:
        answers: On rank 0, the function for each kind of request. It yields the parts of the answer.
    """

    def __init__(self, job: Job) -> None:
        self.answers: dict[str, Callable[..., Iterator[Any]]] = {}
        self._job, self._asking, self._changed = job, threading.Lock(), threading.Condition()
        self._parent, self._children = tree.neighbours(job.rank, job.size)
        self._outbox: queue.SimpleQueue[tuple[int, int, Any] | None] = queue.SimpleQueue()
        self._inbox: dict[int, dict[int, collections.deque[Any]]] = {}
        self._reached: list[tuple[Members, int]] = []  # rank 0's calls in the groups that this rank shares
        self._is_stuck = False
        self._thread = start_thread(self._receive if job.rank else self._send)
        if job.rank == 0:
            start_thread(self._answer)

    def position(self) -> int:
        """The number of collectives of all ranks that this one has begun. Records are filed under it."""
        return self._job.call_log.counts.get(None, 0)

    def put(self, key: int, record: Any, in_order: bool) -> None:
        """On rank 0: send a record. One that is `in_order` can be taken only at the same `position`."""
        self._outbox.put((self.position() if in_order else _ANY_TIME, key, record))

    def take(self, key: int, in_order: bool, may_be_alone: bool) -> Any:
        """The next record of that key, or None if rank 0 has gone on without making one."""
        with self._changed:
            seen, since = None, 0.0
            while True:
                records = self._inbox.get(self.position() if in_order else _ANY_TIME, {})
                if key in records:
                    return records[key].popleft() if len(records[key]) > 1 else records.pop(key)[0]
                mine = self._job.call_log.counts.copy()
                is_behind = any(count > mine.get(members, 0) for members, count in self._reached)
                if is_behind and in_order:
                    return None
                # Neither is proof: rank 0's thread may be slow, and so may the rank for which it waits.
                if not (is_behind or (self._is_stuck and may_be_alone)):
                    seen = None
                elif seen != mine:
                    seen, since = mine, time.monotonic()
                elif time.monotonic() - since > (_PATIENCE if may_be_alone else _LONG_PATIENCE):
                    return None
                self._changed.wait(None if seen is None else 4 * _TICK)

    def ask(self, *request: Any) -> Iterator[Any]:
        """The parts of rank 0's answer. A thread gives it, whatever the script does meanwhile."""
        post = self._post("answer")
        with self._asking:
            self._job.host.send([torch.tensor([self._job.rank], device="cpu")], 0, _REQUEST_TAG).wait()
            post.send([(0, wire.dumps(request))])
            while part := post.expect([0])()[0]:
                yield wire.loads(part)

    def close(self) -> None:
        """Send what is left."""
        if self._job.rank == 0:
            self._outbox.put(None)
            self._thread.join(2)

    def _post(self, kind: str) -> tree.Channel:
        return tree.Channel(self._job.host, Call(CallLog(), f"spread's {kind}", None, 0))

    def _send(self) -> None:
        """Rank 0's thread. It sends new records at once, and its counts whenever they have changed."""
        post, log, batch = self._post("records"), self._job.call_log, list[Any]()
        told, call, since = None, None, 0.0
        while None not in batch:
            batch = []
            with contextlib.suppress(queue.Empty):
                batch.append(self._outbox.get(timeout=_TICK))
            if log.waiting is not call or call is None:
                call, since = log.waiting, time.monotonic()
            # All records from before these calls are in the queue by now.
            news = list(log.counts.copy().items()), time.monotonic() - since > _STUCK
            batch += [self._outbox.get() for _ in range(self._outbox.qsize())]
            if batch or news != told:
                data, told = wire.dumps((*news, list(filter(None, batch)))), news
                post.send([(child, data) for child in self._children])

    def _receive(self) -> None:
        """Another rank's thread. It passes each message down the tree, and drops the records left behind."""
        post, rank = self._post("records"), self._job.rank
        while self._parent is not None:
            data = bytes(post.expect([self._parent])()[0])
            post.send([(child, data) for child in self._children])
            counts, is_stuck, batch = wire.loads(data)
            with self._changed:
                self._reached = [pair for pair in counts if pair[0] is None or rank in pair[0]]
                self._is_stuck, position = is_stuck, self.position()
                for at, key, record in batch:
                    self._inbox.setdefault(at, {}).setdefault(key, collections.deque()).append(record)
                for at in [at for at in self._inbox if 0 <= at < position]:
                    del self._inbox[at]
                self._changed.notify_all()

    def _answer(self) -> None:
        post, asker = self._post("answer"), torch.tensor([0], device="cpu")
        while True:
            self._job.host.recv_anysource([asker], _REQUEST_TAG).wait()
            kind, *arguments = wire.loads(post.expect([rank := int(asker)])()[0])
            with contextlib.suppress(OSError):  # the asker finds the answer short
                for part in self.answers[kind](*arguments):
                    post.send([(rank, wire.dumps(part))])
            post.send([(rank, b"")])
