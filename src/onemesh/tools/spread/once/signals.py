"""Run a signal's handler at one place on all ranks: at the next step, sleep or reading of a clock.

A handler that saves a checkpoint makes collectives, so it must not run wherever each rank happens to be.
"""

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
from onemesh.tools.spread.once import callers
from onemesh.tools.spread.once.callers import Scope
from onemesh.tools.spread.once.channel import start_thread
from onemesh.tools.spread.once.rank_zero import rank_zero

_DEFERRED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
_PATIENCE = 2.0  # seconds, beyond two steps, after which a handler runs wherever each rank is


class Signals:
    """A signal may come to all ranks, or to one machine's. So each counts, and the highest count holds."""

    def __init__(self) -> None:
        self._installed = False
        self._handlers: dict[int, Any] = {}  # the script's
        self._received = collections.Counter[int]()  # by this rank
        self._reported = collections.Counter[int]()  # to rank 0, by the others
        self._handled = collections.Counter[int]()
        self._forced: set[int] = set()  # those that this rank has sent itself, to interrupt the script
        self._arrivals: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._steps = collections.deque([0.0, 0.0], 2)  # the times of the last two

    def install(self, patches: Patches) -> None:
        sleep = time.sleep

        def take_and_sleep(seconds: float) -> None:
            """A script that waits in a loop of sleeps passes no other place for its handlers."""
            if not callers.is_internal():
                self.take()
            sleep(seconds)  # the monitor knows a sleep by such a line

        self._installed = True
        rank_zero.on_signal, rank_zero.channel.answers["signal"] = self._run_handler, self._note_report
        start_thread(self._watch)
        callers.intercept(
            {"signal:signal(number, handler)": self._set, "signal:getsignal(number)": self._get}
        )
        for number in _DEFERRED:
            if callable(handler := signal.getsignal(number)):
                signal.signal(number, handler)
        patches.set(time, sleep=take_and_sleep)
        patches.callback(register_optimizer_step_post_hook(lambda *_: self.take_at_step()).remove)

    def take(self) -> None:
        """Run the handlers that are due. All ranks call it at the same place."""
        if self._installed and callers.scope() is Scope.SCRIPT:
            rank_zero.read("signals", self.deliver, alone=self.deliver)

    def take_at_step(self) -> None:
        """`take` for a new batch or an optimizer step, which all ranks pass whoever the caller is."""
        if self._installed and not callers.thread.local:
            with callers.local():
                self._steps.append(time.monotonic())
            callers.as_the_script(self.take)

    def deliver(self) -> None:
        """From an `act` on rank 0: have all ranks run the handlers that are due."""
        while rank_zero.is_me and (due := self._due()):
            rank_zero.send_signal(due[0], self._handled[due[0]] + 1)

    def _set(self, call: Call) -> Any:
        number, handler = call.args
        defers = number in _DEFERRED and callable(handler)
        before = self._as_shown(number, call.run(handler=self._on_signal) if defers else call.run())
        self._handlers[number] = handler
        return before

    def _get(self, call: Call) -> Any:
        return self._as_shown(call.get("number"), call.run())

    def _as_shown(self, number: int, handler: Any) -> Any:
        return self._handlers[number] if handler == self._on_signal else handler

    def _due(self) -> list[int]:
        return [n for n in _DEFERRED if max(self._received[n], self._reported[n]) > self._handled[n]]

    def _run_handler(self, number: int, count: int, frame: FrameType | None = None) -> None:
        if self._handled[number] < count:
            self._handled[number] = count
            if callable(handler := self._handlers.get(number)):
                handler(number, frame or user_frame())

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        """The handler that Python has in place of the script's."""
        if callers.state.fixed:
            self._handlers[number](number, frame)
        elif number not in self._forced:
            self._received[number] += 1
            self._arrivals.put(number)
        else:
            self._forced.discard(number)
            if rank_zero.pending is not None:
                self.deliver()
            elif number in self._due() and not callers.thread.local:
                callers.as_the_script(self._run_handler, number, self._handled[number] + 1, frame)

    def _note_report(self, number: int, count: int) -> Iterator[None]:
        self._reported[number] = max(self._reported[number], count)
        self._arrivals.put(number)
        return iter(())

    def _watch(self) -> None:
        """Report each signal to rank 0, and interrupt a script that comes to no place for handlers."""
        channel, steps = rank_zero.channel, self._steps
        while number := int(self._arrivals.get()):
            if not rank_zero.is_me:
                list(channel.ask("signal", number, self._received[number]))
            while number in self._due():
                position = channel.position()
                time.sleep(_PATIENCE + 2 * (steps[1] - steps[0] if steps[0] else 0))
                is_idle = position == channel.position() and not rank_zero.job.call_log.waiting
                if is_idle and number in self._due() and callable(signal.getsignal(number)):
                    self._forced.add(number)
                    signal.pthread_kill(threading.main_thread().ident or 0, number)


signals = Signals()
