"""Find the settings of `om.Run` or `spread` with which a script fits. Each that is listed has been run."""

import dataclasses
import functools
import math
from collections.abc import Callable, Generator, Iterator

from onemesh.job.launcher import Script, forking
from onemesh.tools.fit import job, workers
from onemesh.tools.fit.answer import Answer, Choice, Question, Refusal

Try = Callable[[Choice], Answer | Refusal]
Result = tuple[Choice, Answer | Refusal]
_MOST_SIZES = 4
_MUCH = 0.1  # of a step


def ladders(ranks: int, per_machine: int, rows: int) -> list[list[Choice]]:
    """The layouts, in lists along which one axis grows. It starts where all ranks share a batch of `rows`.

    The weights are sharded within each machine, sharded over all GPUs, or whole.
    """
    found = []
    for axis, most in (("", 1), ("context", ranks), ("tensor", per_machine)):
        sizes = [n for n in range(2, most + 1) if ranks % n == 0] if axis else [1]
        sizes = [n for n in sizes if n * (rows or ranks) >= ranks] or sizes[-1:]
        for reach in dict.fromkeys((min(per_machine, ranks), ranks)):
            ladder = []
            for size in sizes:
                shard = math.gcd(ranks // size, reach // size or 1)
                axes = {"replicate": ranks // size // shard, "shard": shard, axis: size}
                mesh = ",".join(f"{name}={n}" for name, n in axes.items() if n > 1 or name == "shard")
                ladder += [Choice(mesh, shard=True)] * (shard * size > 1)
            if ladder and ladder not in found:
                found.append(ladder)
    return [*found, [Choice()]]


def _room(answer: Answer) -> int:
    """The bytes for its tensors. A run that failed in its first step had no optimizer state at its peak."""
    state = max(moment["parts"]["optimizer"] for moment in answer.timeline)
    return int(answer.capacity - answer.overhead - max(0, state - answer.parts["optimizer"]))


def _resting(answer: Answer) -> int:
    """What stays on the GPU all through a step: no setting but `offload` makes that less."""
    return int(
        min(sum(moment["parts"].values()) - moment["parts"]["activations"] for moment in answer.timeline)
    )


def _largest_microbatch(attempt: Try, choice: Choice) -> Answer | Refusal:
    """Each size is estimated from the last, as if activations grew with the rows and nothing else did."""
    best, answer = None, attempt(choice)
    low, high = 0, math.inf  # what is known to fit, and not to
    for _ in range(_MOST_SIZES):
        if isinstance(answer, Refusal) or not (answer.seen.choice and answer.seen.choice.microbatch):
            break
        size = min(answer.seen.choice.microbatch, answer.seen.rows)
        best, low, high = (answer, size, high) if answer.fits else (best, low, size)
        each = max(1, *(moment["parts"]["activations"] for moment in answer.timeline)) / size
        estimate = size + (_room(answer) - answer.allocated) / each
        size = int(min(max(estimate, 1), answer.seen.rows, high - 1))
        if size <= low or estimate < 0.5:
            break
        even = math.ceil(answer.seen.rows / math.ceil(answer.seen.rows / size))  # as many parts, but smaller
        if even <= low:
            break
        answer = attempt(dataclasses.replace(choice, microbatch=even))
    return answer if isinstance(answer, Answer) and answer.fits else best or answer


def explore(attempt: Try, layout: Choice, can_offload: bool) -> Answer | Refusal:
    """A layout with the first setting that fits, of none, `recompute`, `offload` and both; else the last."""
    plain = answer = _largest_microbatch(attempt, layout)
    if isinstance(plain, Refusal) or plain.fits:
        return plain
    recompute, offload = {"recompute": True}, {"shard": True, "offload": True}
    for setting, may_fit in (
        (recompute, _resting(plain) < _room(plain)),
        (offload, can_offload and plain.parts["activations"] / _rows(plain) < _room(plain)),
        (offload | recompute, can_offload),
    ):
        if may_fit:
            answer = _largest_microbatch(attempt, dataclasses.replace(layout, **setting))  # type: ignore[arg-type]
            if isinstance(answer, Refusal) or answer.fits:
                break
    return answer


def _rows(answer: Answer) -> int:
    """By how much smaller microbatches could divide the activations."""
    return max(1, min((answer.seen.choice and answer.seen.choice.microbatch) or 1, answer.seen.rows))


def _climb(script: Script, question: Question, ladder: list[Choice]) -> Iterator[Result]:
    """It ends where a longer axis has made a step slower, or could only add traffic."""

    def attempt(choice: Choice) -> Answer | Refusal:
        return job.attempt(script, dataclasses.replace(question, choice=choice)).result

    before = None
    for layout in ladder:
        yield layout, (answer := explore(attempt, layout, layout.shard or question.ranks == 1))
        if isinstance(answer, Answer) and answer.fits and (choice := answer.seen.choice):
            waiting, step = answer.timing.waiting_seconds or 0, answer.timing.step_seconds or 0
            on_network = question.ranks > question.per_machine and waiting > _MUCH * step
            if (before and cost(answer) > before) or not (choice.recompute or choice.offload or on_network):
                return
            before = cost(answer)


def cost(answer: Answer) -> tuple[float, ...]:
    """Time. Without it FLOPs, where they differ by more than a few in a hundred, and then traffic."""
    return answer.timing.step_seconds or 0, float(f"{answer.flops:.1e}"), answer.sent + answer.copied


def search(script: Script, question: Question, given: Answer) -> Generator[Result, None, None]:
    """Each layout that was tried, with what came of it. `given` is the answer for the script as it is."""
    forking.load(given.seen.imports)
    found = ladders(question.ranks, question.per_machine, given.seen.batch)
    found.sort(key=len, reverse=True)  # so that all workers end at about one time
    return workers.as_they_come([functools.partial(_climb, script, question, ladder) for ladder in found])
