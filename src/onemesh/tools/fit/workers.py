"""Run generators side by side, in forked processes that end with this one however it ends."""

import ctypes
import multiprocessing
import os
import signal
from collections.abc import Callable, Generator, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from onemesh.errors import UnavailableError

T = TypeVar("T")
_MOST_AT_ONCE, _PR_SET_PDEATHSIG = 4, 1


def _work(task: Callable[[], Iterator[Any]], pipe: Connection, parent: int) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the task cleans up
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM), 0, 0, 0)
        if os.getppid() == parent:
            for result in task():
                pipe.send(result)
    except KeyboardInterrupt as interrupt:
        pipe.send(interrupt)
    except Exception as error:
        pipe.send(error)


def as_they_come(tasks: Sequence[Callable[[], Iterator[T]]]) -> Generator[T, None, None]:
    """All that the tasks yield. What one raises is raised here."""
    context, waiting = multiprocessing.get_context("fork"), list(reversed(tasks))
    running: dict[Any, Any] = {}
    try:
        while waiting or running:
            while waiting and len(running) < min(len(os.sched_getaffinity(0)), _MOST_AT_ONCE):
                ours, theirs = context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(waiting.pop(), theirs, os.getpid()))
                with theirs:
                    process.start()
                    running[ours] = process
            ready: list[Any] = wait(list(running))
            for pipe in ready:
                try:
                    result = pipe.recv()
                except EOFError:
                    (process := running.pop(pipe)).join()
                    if process.exitcode:
                        message = f"a process of the search ended with status {process.exitcode}"
                        raise UnavailableError(message, hint="see whether memory has run out") from None
                else:
                    if isinstance(result, BaseException):
                        raise result
                    yield result
    finally:
        for process in running.values():
            process.terminate()
        for process in running.values():
            process.join()
