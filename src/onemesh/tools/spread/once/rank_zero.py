"""Rank 0 makes a call, and the others get its result or its error."""

import atexit
import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from onemesh._util.callsite import here
from onemesh._util.shutdown import before_shutdown
from onemesh.errors import RankError
from onemesh.job.comm import wire
from onemesh.job.comm.group import Job
from onemesh.job.monitor import heartbeat, progress
from onemesh.tools.spread.once import callers
from onemesh.tools.spread.once.callers import Scope
from onemesh.tools.spread.once.channel import Channel, start_thread

Act = Callable[[], Any]
Convert = Callable[[Any], Any]

_VALUE, _ERROR, _SIGNAL = range(3)


def same(value: Any) -> Any:
    return value


class RankZero:
    """One rank's part in the calls that rank 0 makes for all. Like interceptions, it lasts for the process.

    Attributes:
        is_me: Whether this is rank 0.
        pending: The key of the call that rank 0's main thread is making, or for which another rank's waits.
        on_signal: Runs the script's handler of a signal, unless it has run so many times.
    """

    pending: int | None = None
    on_signal: Callable[[int, int], None]

    def start(self, job: Job) -> None:
        self.job, self.is_me, self.channel = job, job.rank == 0, Channel(job)
        before_shutdown(self._before_exit_handlers)
        atexit.register(self.end)  # after the script's own exit handlers
        if self.is_me:
            start_thread(self._report_progress)

    def read(
        self,
        name: str,
        act: Act,
        alone: Act | None = None,
        about: Any = None,
        pack: Convert = same,
        unpack: Convert = same,
    ) -> Any:
        """Rank 0's result of `act`, or its error. For `Scope.SCRIPT` and `Scope.THREAD`.

        Args:
            name: The intercepted function's.
            act: Runs on rank 0.
            alone: Runs in its place on a rank that finds that rank 0 makes no such call. Without it, that is
                an error.
            about: Tells the calls of one call site apart. A thread's calls are paired by it.
            pack: On rank 0, turns the result into plain data for the others.
            unpack: On the others, turns that data into their result.
        """
        in_order = callers.scope() is Scope.SCRIPT
        key = hash((name, repr(about), callers.call_site() if in_order else ()))
        before, self.pending = self.pending, key if in_order else self.pending
        try:
            with callers.local():
                if self.is_me:
                    return self._send(key, in_order, act, pack)
                if found := self._receive(key, in_order, may_be_alone=alone is not None):
                    return unpack(*found)
                if alone is not None:
                    return alone()
                if in_order:
                    self.barrier(name)
                raise RankError(f"rank {self.job.rank} called {name.replace(':', '.')}, and rank 0 did not")
        finally:
            if in_order:
                self.pending = before

    def change(
        self,
        name: str,
        act: Act,
        alone: Act | None = None,
        about: Any = None,
        pack: Convert = same,
        unpack: Convert = same,
    ) -> Any:
        """`read` for a call that changes something, in any scope.

        The script's calls begin with a barrier, so that no rank is still reading what they replace.
        """
        scope = callers.scope()
        if scope is Scope.SCRIPT:
            self.barrier(name)
            return self.read(name, act, None, None, pack, unpack)
        if scope is Scope.THREAD:
            return self.read(name, act, alone, about, pack, unpack)
        with callers.local():
            return act() if self.is_me or scope is Scope.LOCAL else alone and alone()

    def barrier(self, name: str) -> None:
        """Wait for all ranks. If one comes from another line, the monitor names both."""
        file, line = here() or ("", 0)
        with callers.local():
            self.job.barrier(f"{name.replace(':', '.')} (line {line} of {os.path.basename(file)})")

    def send_signal(self, number: int, count: int) -> None:
        """From rank 0's `act`: have all ranks run a signal's handler now, inside the pending call."""
        assert self.pending is not None
        self.channel.put(self.pending, (_SIGNAL, (number, count)), in_order=True)
        self._run_handler(number, count)

    def end(self) -> None:
        """Wait for all ranks, unless this one has failed. No later call waits for any."""
        if callers.state.fixed is None:
            callers.state.fixed = Scope.BACKGROUND
            if not _has_failed():
                self.job.barrier("the script's exit")
            self.channel.close()

    def _send(self, key: int, in_order: bool, act: Act, pack: Convert) -> Any:
        try:
            data = pack(result := act())
        except BaseException as error:
            self.channel.put(key, (_ERROR, _pack_error(error)), in_order)
            raise
        self.channel.put(key, (_VALUE, data), in_order)
        return result

    def _receive(self, key: int, in_order: bool, may_be_alone: bool) -> tuple[Any, ...]:
        """`(data,)`, or `()` if rank 0 has gone on without this call."""
        raised = None
        while record := self.channel.take(key, in_order, may_be_alone):
            kind, data = record
            if kind == _VALUE:
                return (data,)
            if kind == _ERROR:
                raise raised or _unpack_error(*data)
            try:
                self._run_handler(*data)
            except BaseException as error:  # on rank 0, the call may yet catch it
                raised = error
        return ()

    def _run_handler(self, number: int, count: int) -> None:
        before, self.pending = self.pending, None
        try:
            callers.as_the_script(self.on_signal, number, count)
        finally:
            self.pending = before

    def _report_progress(self) -> None:
        """Keep the monitor's timeout off a script that waits for its input, a lock or a child."""
        while True:
            time.sleep(0.5)
            if self.pending is not None and self.job.call_log.waiting is None:
                progress.made()

    def _before_exit_handlers(self) -> None:
        callers.state.ending = True
        if callers.state.fixed is None and not _has_failed():
            self.job.barrier("the script's end")


rank_zero = RankZero()


def _has_failed() -> bool:
    return bool((watching := heartbeat.current()) and watching.status.failure)


def _pack_error(error: BaseException) -> tuple[Any, ...]:
    """An error's classes, arguments and attributes. A part that cannot be sent becomes its text."""

    def portable(value: Any) -> bytes:
        with contextlib.suppress(Exception):
            wire.loads(data := wire.dumps(value))
            return data
        return wire.dumps(str(value))

    slots = ("errno", "strerror", "filename", "filename2", "code")  # `vars` lacks them
    names = {name: getattr(error, name) for name in slots if getattr(error, name, None) is not None}
    kinds = [(kind.__module__, kind.__qualname__) for kind in type(error).__mro__]
    return kinds, list(map(portable, error.args)), {k: portable(v) for k, v in (names | vars(error)).items()}


def _unpack_error(kinds: list[tuple[str, str]], args: list[bytes], names: dict[str, bytes]) -> BaseException:
    """No `__init__` is called, since few take their own `args`."""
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
