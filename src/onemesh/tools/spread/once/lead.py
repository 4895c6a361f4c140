"""Rank 0 makes a call, and the others get its result or its error."""

import atexit
import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

from onemesh._util.callsite import here
from onemesh._util.shutdown import before_shutdown
from onemesh.errors import RankError
from onemesh.job.comm import wire
from onemesh.job.comm.group import Job
from onemesh.job.monitor import heartbeat, progress
from onemesh.tools.spread.once import callers, feed
from onemesh.tools.spread.once.callers import Scope

Act = Callable[[], Any]

_VALUE, _ERROR, _SIGNAL = range(3)


class Lead:
    """One rank's part in the calls that rank 0 makes for all.

    Attributes:
        leads: This is rank 0.
        acting: The key of the call that rank 0's main thread is making, or for which another waits.
        on_signal: Runs the script's handler of a signal, unless it has run so many times.
    """

    def __init__(self, job: Job) -> None:
        self.job, self.leads, self.feed = job, job.rank == 0, feed.Feed(job)
        self.acting: int | None = None
        self.on_signal: Callable[[int, int], None] = lambda number, count: None
        before_shutdown(self._before_exit_handlers)
        atexit.register(self.end)  # after the script's own exit handlers
        if self.leads:
            feed.start(self._show_life)

    def read(self, name: str, act: Act, otherwise: Act | None = None, about: Any = None) -> Any:
        """Rank 0's outcome of `act`, which must give plain data. Not for the scopes OWN and ASIDE.

        Args:
            name: The function's.
            act: Runs on rank 0.
            otherwise: Runs on a rank that makes this call alone. Without it, the ranks have parted.
            about: Tells calls of one line apart.
        """
        in_order = callers.scope() is Scope.SCRIPT
        key = hash((name, repr(about), callers.site() if in_order else ()))
        before, self.acting = self.acting, key if in_order else self.acting
        try:
            with callers.own():
                if self.leads:
                    return self._act(key, act, in_order)
                return self._follow(key, name, otherwise, in_order)
        finally:
            if in_order:
                self.acting = before

    def change(self, name: str, act: Act, pretend: Act | None = lambda: None, about: Any = None) -> Any:
        """`read` for a call that changes something, in any scope. All ranks are done with what it replaces.

        `pretend` stands in for `act` where rank 0's outcome cannot be had. A thread's calls pair by `about`.
        """
        scope = callers.scope()
        if scope is Scope.SCRIPT:
            self.meet(name)
            return self.read(name, act)
        if scope is Scope.THREAD:
            return self.read(name, act, pretend, about)
        with callers.own():
            return act() if self.leads or scope is Scope.OWN else pretend and pretend()

    def meet(self, name: str) -> None:
        """Wait for all ranks. If one comes from another line, the monitor names both."""
        file, line = here() or ("", 0)
        with callers.own():
            self.job.barrier(f"{name.replace(':', '.')} (line {line} of {os.path.basename(file)})")

    def tell_signal(self, number: int, count: int) -> None:
        """From rank 0's `act`: have all ranks run a signal's handler now, inside this call."""
        assert self.acting is not None
        self.feed.put(self.acting, (_SIGNAL, (number, count)), True)
        self._run_handler(number, count)

    def _run_handler(self, number: int, count: int) -> None:
        before, self.acting = self.acting, None
        try:
            callers.as_the_script(self.on_signal, number, count)
        finally:
            self.acting = before

    def _act(self, key: int, act: Act, in_order: bool) -> Any:
        try:
            value = act()
        except BaseException as error:
            self.feed.put(key, (_ERROR, _describe(error)), in_order)
            raise
        self.feed.put(key, (_VALUE, value), in_order)
        return value

    def _follow(self, key: int, name: str, otherwise: Act | None, in_order: bool) -> Any:
        raised = None
        while record := self.feed.take(key, in_order, otherwise is not None):
            kind, value = record
            if kind == _VALUE:
                return value
            if kind == _ERROR:
                raise raised or _rebuild(*value)
            try:
                self._run_handler(*value)
            except BaseException as error:  # on rank 0, the call may yet catch it
                raised = error
        return otherwise() if otherwise else self._part(name, in_order)

    def _part(self, name: str, in_order: bool) -> NoReturn:
        if in_order:
            self.meet(name)
        raise RankError(f"rank {self.job.rank} called {name.replace(':', '.')}, and rank 0 did not")

    def _show_life(self) -> None:
        """A script may wait for its input, a lock or a child for as long as it likes."""
        while True:
            time.sleep(0.5)
            if self.acting is not None and self.job.call_log.waiting is None:
                progress.made()

    def _before_exit_handlers(self) -> None:
        callers.state.ending = True
        if callers.state.fixed is None and not _has_failed():
            self.job.barrier("the script's end")

    def end(self) -> None:
        """Wait for all ranks, unless this one has failed. No later call waits for any."""
        if callers.state.fixed is None:
            callers.state.fixed = Scope.ASIDE
            if not _has_failed():
                self.job.barrier("the script's exit")
            self.feed.close()


def _has_failed() -> bool:
    return bool((watching := heartbeat.current()) and watching.status.failure)


def _describe(error: BaseException) -> tuple[Any, ...]:
    """An error as data, without the parts that cannot travel."""

    def portable(value: Any) -> bytes:
        with contextlib.suppress(Exception):
            wire.loads(data := wire.dumps(value))
            return data
        return wire.dumps(str(value))

    names = {name: getattr(error, name) for name in ("errno", "strerror", "filename", "filename2", "code")
             if getattr(error, name, None) is not None}  # fmt: skip
    kinds = [(kind.__module__, kind.__qualname__) for kind in type(error).__mro__]
    return kinds, list(map(portable, error.args)), {k: portable(v) for k, v in (names | vars(error)).items()}


def _rebuild(kinds: list[tuple[str, str]], args: list[bytes], names: dict[str, bytes]) -> BaseException:
    kind: Any = next(found for each in kinds if issubclass(found := find_class(*each), BaseException))
    error: BaseException = kind.__new__(kind)
    error.args = tuple(map(wire.loads, args))
    for name, data in names.items():
        with contextlib.suppress(AttributeError):
            setattr(error, name, wire.loads(data))
    return error


def find_class(module: str, name: str) -> type:
    """A class that this rank has imported, or else `object`."""
    found = functools.reduce(
        lambda at, part: getattr(at, part, None), name.split("."), sys.modules.get(module)
    )
    return found if isinstance(found, type) else object
