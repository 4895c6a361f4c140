"""A signal's handler runs at one place on all ranks: at the next step, sleep or reading of a clock."""

import collections
import queue
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from onemesh._torch.patches import Patches
from onemesh._util.callsite import user_frame
from onemesh.tools.sandbox.interception import Call
from onemesh.tools.spread.once import callers, feed
from onemesh.tools.spread.once.callers import Scope
from onemesh.tools.spread.once.lead import Lead

_DEFERRED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
_PATIENCE = 2.0  # seconds, beyond two steps, after which a handler runs wherever each rank is
_signals: "_Signals | None" = None


def install(lead: Lead, undo: Patches) -> None:
    global _signals
    _signals, sleep = _Signals(lead), time.sleep

    def nap(seconds: float) -> None:
        if not callers.is_inner():
            take()
        sleep(seconds)  # the monitor knows a sleep by such a line

    callers.intercept(
        {"signal:signal(number, handler)": _signals.set, "signal:getsignal(number)": _signals.get}
    )
    for number in _DEFERRED:
        if callable(handler := signal.getsignal(number)):
            signal.signal(number, handler)
    undo.set(time, sleep=nap)
    undo.callback(register_optimizer_step_post_hook(lambda *_: take_at_step()).remove)


def take() -> None:
    """A place for handlers, which all ranks pass."""
    if _signals and callers.scope() is Scope.SCRIPT:
        _signals.lead.read("signals", deliver, deliver)


def deliver() -> None:
    """From an `act` on rank 0: have all ranks run the handlers that are due."""
    while _signals and _signals.lead.leads and (due := _signals.due()):
        _signals.lead.tell_signal(due[0], _signals.handled[due[0]] + 1)


def take_at_step() -> None:
    """`take`, whoever calls it."""
    if _signals and not callers.thread.own:
        with callers.own():
            _signals.steps.append(time.monotonic())
        callers.as_the_script(take)


class _Signals:
    """A signal may come to all ranks, or to one machine's. So each counts, and the highest count holds."""

    def __init__(self, lead: Lead) -> None:
        self.lead, self.steps = lead, collections.deque([0.0, 0.0], 2)
        self._handlers: dict[int, Any] = {}
        self._received, self._heard, self.handled = (collections.Counter[int]() for _ in range(3))
        self._forced: set[int] = set()
        self._news: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._note = self._on_signal
        lead.on_signal, lead.feed.answers["signal"] = self._run, self._hear
        feed.start(self._watch)

    def set(self, call: Call) -> Any:
        number, handler = call.args
        before = call.run(handler=self._note) if number in _DEFERRED and callable(handler) else call.run()
        before = self._handlers[number] if before is self._note else before
        self._handlers[number] = handler
        return before

    def get(self, call: Call) -> Any:
        found = call.run()
        return self._handlers[call.get("number")] if found is self._note else found

    def due(self) -> list[int]:
        return [n for n in _DEFERRED if max(self._received[n], self._heard[n]) > self.handled[n]]

    def _run(self, number: int, count: int, frame: FrameType | None = None) -> None:
        if self.handled[number] < count:
            self.handled[number] = count
            if callable(handler := self._handlers.get(number)):
                handler(number, frame or user_frame())

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if callers.state.fixed:
            self._handlers[number](number, frame)
        elif number not in self._forced:
            self._received[number] += 1
            self._news.put(number)
        else:
            self._forced.discard(number)
            if self.lead.acting is not None:
                deliver()
            elif number in self.due() and not callers.thread.own:
                callers.as_the_script(self._run, number, self.handled[number] + 1, frame)

    def _hear(self, number: int, count: int) -> Iterator[None]:
        self._heard[number] = max(self._heard[number], count)
        self._news.put(number)
        return iter(())

    def _watch(self) -> None:
        """Tell rank 0 of a signal, and interrupt a script that comes to no place for handlers."""
        while number := int(self._news.get()):
            if not self.lead.leads:
                list(self.lead.feed.ask("signal", number, self._received[number]))
            while number in self.due():
                position = self.lead.feed.position()
                time.sleep(_PATIENCE + 2 * (self.steps[1] - self.steps[0] if self.steps[0] else 0))
                rests = position == self.lead.feed.position() and not self.lead.job.call_log.waiting
                if rests and number in self.due() and callable(signal.getsignal(number)):
                    self._forced.add(number)
                    signal.pthread_kill(threading.main_thread().ident or 0, number)
