"""Find the settings of `om.Run` or `spread` with which a script fits. Each that is listed has been run."""

import ctypes
import dataclasses
import functools
import math
import multiprocessing
import os
import signal
from collections.abc import Callable, Generator, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

from onemesh.errors import UnavailableError
from onemesh.job.launcher import Script, forking
from onemesh.tools.fit import attempts
from onemesh.tools.fit.answer import Answer, Question, Refusal, Settings

Try = Callable[[Settings], Answer | Refusal]
Result = tuple[Settings, Answer | Refusal]
Job = Callable[[], Iterator[Result]]

_MOST_SIZES, _MOST_AT_ONCE, _PR_SET_PDEATHSIG = 4, 4, 1
_MUCH = 0.1  # of a step


def layouts(ranks: int, per_machine: int, rows: int) -> list[list[Settings]]:
    """The layouts, in series along which one axis grows, from where all ranks share a batch of `rows`.

    The weights are sharded within each machine, sharded over all GPUs, or whole.
    """
    found = []
    for axis, most in (("", 1), ("context", ranks), ("tensor", per_machine)):
        sizes = [n for n in range(2, most + 1) if ranks % n == 0] if axis else [1]
        sizes = [n for n in sizes if n * (rows or ranks) >= ranks] or sizes[-1:]
        for reach in dict.fromkeys((min(per_machine, ranks), ranks)):
            series = []
            for size in sizes:
                shard = math.gcd(ranks // size, reach // size or 1)
                axes = {"replicate": ranks // size // shard, "shard": shard, axis: size}
                mesh = ",".join(f"{name}={n}" for name, n in axes.items() if n > 1 or name == "shard")
                series += [Settings(mesh, shard=True)] * (shard * size > 1)
            if series and series not in found:
                found.append(series)
    return [*found, [Settings()]]


def _room(answer: Answer) -> int:
    """The bytes for its tensors. A run that failed in its first step had no optimizer state at its peak."""
    state = max(moment["parts"]["optimizer"] for moment in answer.timeline)
    return int(answer.capacity - answer.overhead - max(0, state - answer.parts["optimizer"]))


def _resting(answer: Answer) -> int:
    """What stays on the GPU all through a step: no setting but `offload` makes that less."""
    moments = (moment["parts"] for moment in answer.timeline)
    return int(min(sum(parts.values()) - parts["activations"] for parts in moments))


def _largest_microbatch(attempt: Try, settings: Settings) -> Answer | Refusal:
    """Each size is estimated from the last, as if activations grew with the rows and nothing else did."""
    best, answer = None, attempt(settings)
    low, high = 0, math.inf  # what is known to fit, and not to
    for _ in range(_MOST_SIZES):
        if isinstance(answer, Refusal) or not answer.script.settings.microbatch:
            break
        size = min(answer.script.settings.microbatch, answer.script.rows)
        best, low, high = (answer, size, high) if answer.fits else (best, low, size)
        each = max(1, *(moment["parts"]["activations"] for moment in answer.timeline)) / size
        estimate = size + (_room(answer) - answer.allocated) / each
        size = int(min(max(estimate, 1), answer.script.rows, high - 1))
        if size <= low or estimate < 0.5:
            break
        even = math.ceil(
            answer.script.rows / math.ceil(answer.script.rows / size)
        )  # as many parts, but smaller
        if even <= low:
            break
        answer = attempt(dataclasses.replace(settings, microbatch=even))
    return answer if isinstance(answer, Answer) and answer.fits else best or answer


def _first_that_fits(attempt: Try, layout: Settings, can_offload: bool) -> Answer | Refusal:
    """A layout with the first setting that fits, of none, `recompute`, `offload` and both; else the last."""
    plain = answer = _largest_microbatch(attempt, layout)
    if isinstance(plain, Refusal) or plain.fits:
        return plain
    recompute, offload = {"recompute": True}, {"shard": True, "offload": True}
    for more, may_fit in (
        (recompute, _resting(plain) < _room(plain)),
        (offload, can_offload and plain.parts["activations"] / _rows(plain) < _room(plain)),
        (offload | recompute, can_offload),
    ):
        if may_fit:
            answer = _largest_microbatch(attempt, dataclasses.replace(layout, **more))  # type: ignore[arg-type]
            if isinstance(answer, Refusal) or answer.fits:
                break
    return answer


def _rows(answer: Answer) -> int:
    """By how much smaller microbatches could divide the activations."""
    return max(1, min(answer.script.settings.microbatch or 1, answer.script.rows))


def _try_series(script: Script, question: Question, series: list[Settings]) -> Iterator[Result]:
    """Try the layouts in turn, until a longer axis has made a step slower, or could only add traffic."""

    def attempt(settings: Settings) -> Answer | Refusal:
        return attempts.attempt(script, dataclasses.replace(question, forced=settings)).result

    before = None
    for layout in series:
        yield layout, (answer := _first_that_fits(attempt, layout, layout.shard or question.ranks == 1))
        if isinstance(answer, Answer) and answer.fits:
            waiting, step = answer.timing.waiting_seconds or 0, answer.timing.step_seconds or 0
            on_network = question.ranks > question.per_machine and waiting > _MUCH * step
            is_slowed = on_network or answer.script.settings.recompute or answer.script.settings.offload
            if not is_slowed or (before and cost(answer) > before):
                return
            before = cost(answer)


def cost(answer: Answer) -> tuple[float, ...]:
    """For sorting: the time; without it the FLOPs, to two digits, and then the traffic."""
    return answer.timing.step_seconds or 0, float(f"{answer.flops:.1e}"), answer.sent + answer.copied


def search(script: Script, question: Question, given: Answer) -> Generator[Result, None, None]:
    """Each layout that was tried, with what came of it. `given` is the answer for the script as it is."""
    forking.load(given.script.imports)
    found = layouts(question.ranks, question.per_machine, given.script.batch)
    found.sort(key=len, reverse=True)  # so that all workers end at about one time
    return _side_by_side([functools.partial(_try_series, script, question, series) for series in found])


def _work(job: Job, pipe: Connection, parent: int) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the job cleans up
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM), 0, 0, 0)
        if os.getppid() == parent:
            for result in job():
                pipe.send(result)
    except (Exception, KeyboardInterrupt) as error:
        pipe.send(error)


def _side_by_side(jobs: list[Job]) -> Generator[Result, None, None]:
    """All that the jobs yield or raise, from forked processes that end with this one however it ends."""
    context, waiting = multiprocessing.get_context("fork"), list(reversed(jobs))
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
