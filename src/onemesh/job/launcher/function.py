"""Run a function on several ranks, from Python."""

import contextlib
import functools
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

from onemesh.errors import HangError, InvalidArgumentError, RankError
from onemesh.job.launcher.options import Options, Work
from onemesh.job.launcher.start import run_work

T = TypeVar("T")


class RankHangError(RankError, HangError):
    """The ranks of `launch` waited for each other. Either base catches it."""


def launch(fn: Callable[..., T], n: int, *args: Any, timeout: float | None = None) -> list[T]:
    """Call `fn(*args)` on `n` ranks of this machine, and return their results in rank order.

    It works in a notebook, and `fn` may be a closure. The ranks are forked from this process. Where that is
    not safe (CUDA or a process group has been started), they come from a new interpreter, and `fn` and `args`
    travel by cloudpickle.

    Args:
        fn: What each rank does; it usually begins with `om.Run()`. Its result must pickle.
        n: The number of ranks.
        *args: Passed to `fn`.
        timeout: Seconds after which a job in which no rank works is ended. By default, that of its `Run`.

    Returns:
        Each rank's result.

    Raises:
        RankError: A rank failed. Its text is the one report, and its `__cause__` the first cause's exception.
            If the ranks waited for each other, it is a `HangError` too.

    Example:
        ```python
        def total():
            run = om.Run()
            return run.sum(run.rank)

        om.launch(total, 3)  # [3, 3, 3]
        ```
    """
    if not callable(fn):
        raise InvalidArgumentError(
            f"launch needs a function to call, but got {fn!r}", hint="write `launch(fn, n)`"
        )
    outcome = run_work(Work(functools.partial(fn, *args)), Options(n, timeout=timeout), ["onemesh.run"])
    if outcome.ok:
        results: list[Any] = [pickle.loads(data) if data else None for data in outcome.results]
        return results
    cause = None
    with contextlib.suppress(Exception):  # the rank was killed, or its exception cannot be rebuilt
        cause = pickle.loads(outcome.results[outcome.rank])
    kind = RankHangError if outcome.hang else RankError
    error = kind(outcome.report.removeprefix("onemesh: "), rank=outcome.rank, where="")
    raise error from cause if isinstance(cause, BaseException) else None
