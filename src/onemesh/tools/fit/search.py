"""Find the settings with which an `om.Run` script fits. Each that is listed has been run."""

import dataclasses
import math
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

from onemesh.job.launcher import Script, forking
from onemesh.tools.fit import job
from onemesh.tools.fit.answer import Answer, Choice, Question, Refusal
from onemesh.tools.fit.gpus import PER_MACHINE

Try = Callable[[Choice], Answer | Refusal]
_MOST_AT_ONCE, _MOST_SIZES = 4, 4


@dataclass
class Found:
    """The answers that fit, cheapest first, and the layouts that could not run, each with the reason."""

    options: list[Answer] = field(default_factory=list)
    refused: list[tuple[Choice, Refusal]] = field(default_factory=list)


def layouts(ranks: int) -> list[Choice]:
    """Whole copies, shards within a machine and shards over all, with each `tensor` that a machine holds."""
    found = [Choice()]
    for tensor in (size for size in (1, 2, 4, 8) if ranks % size == 0):
        rest = ranks // tensor
        for shard in dict.fromkeys((math.gcd(rest, PER_MACHINE // tensor), rest)):
            sizes = {"replicate": rest // shard, "shard": shard, "tensor": tensor}
            mesh = ",".join(f"{axis}={size}" for axis, size in sizes.items() if size > 1 or axis == "shard")
            if shard * tensor > 1:
                found.append(Choice(mesh, shard=True))
    return found


def _room(answer: Answer) -> int:
    return answer.capacity - answer.overhead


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
        if isinstance(answer, Refusal) or not (answer.choice and answer.choice.microbatch):
            break
        size = min(answer.choice.microbatch, answer.rows)
        best, low, high = (answer, size, high) if answer.fits else (best, low, size)
        each = max(1, *(moment["parts"]["activations"] for moment in answer.timeline)) / size
        estimate = size + (_room(answer) - answer.allocated) / each
        size = int(min(max(estimate, 1), answer.rows, high - 1))
        if size <= low or estimate < 0.5:
            break
        even = math.ceil(answer.rows / math.ceil(answer.rows / size))  # as many parts, but smaller
        if even <= low:
            break
        answer = attempt(dataclasses.replace(choice, microbatch=even))
    return answer if isinstance(answer, Answer) and answer.fits else best or answer


def explore(attempt: Try, layout: Choice, can_offload: bool) -> Iterator[Answer | Refusal]:
    """One layout's settings that fit, without those that only add cost to one that does."""
    plain = _largest_microbatch(attempt, layout)
    if isinstance(plain, Refusal) or plain.fits:
        yield plain
        return
    settings = [{"recompute": True}] * (_resting(plain) < _room(plain))
    offload = {"shard": True, "offload": True}
    if can_offload and plain.parts["activations"] / _rows(plain) < _room(plain):
        settings.append(offload)
    fitted = False
    for setting in (*settings, *[offload | {"recompute": True}] * can_offload):
        if fitted and len(setting) == 3:
            break
        answer = _largest_microbatch(attempt, dataclasses.replace(layout, **setting))  # type: ignore[arg-type]
        if isinstance(answer, Answer) and answer.fits:
            fitted = True
            yield answer


def _rows(answer: Answer) -> int:
    """By how much smaller microbatches could divide the activations."""
    return max(1, min((answer.choice and answer.choice.microbatch) or 1, answer.rows))


def _explore(script: Script, question: Question, layout: Choice) -> list[Answer | Refusal]:
    def attempt(choice: Choice) -> Answer | Refusal:
        return job.attempt(script, dataclasses.replace(question, choice=choice)).result

    return list(explore(attempt, layout, layout.shard or question.ranks == 1))


def cost(answer: Answer) -> tuple[float, int]:
    """FLOPs, where they differ by more than a few in a hundred, and then traffic."""
    return float(f"{answer.flops:.1e}"), answer.sent + answer.copied


def search(script: Script, question: Question, given: Answer, tell: Callable[[str], None]) -> Found:
    """Try all layouts, some at a time. `given` is the answer for the script as it is."""
    forking.load(given.imports)
    found, choices = Found(), layouts(question.ranks)
    workers = min(len(os.sched_getaffinity(0)), _MOST_AT_ONCE)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        runs = [pool.submit(_explore, script, question, layout) for layout in choices]
        for number, (layout, run) in enumerate(zip(choices, runs, strict=True), 1):
            for result in run.result():
                if isinstance(result, Answer):
                    found.options.append(result)
                else:
                    found.refused.append((layout, result))
            tell(f"onemesh: searched {number} of {len(choices)} layouts")
    found.options.sort(key=cost)
    return found
