"""Work out the answer from a run's recording."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from onemesh.tools.fit import timing
from onemesh.tools.fit.allocator import Allocator
from onemesh.tools.fit.answer import Answer, Question
from onemesh.tools.fit.call_sites import ACTIVATIONS, PARTS
from onemesh.tools.fit.gpus import MARGIN, MIB, size
from onemesh.tools.fit.recording import Allocation, Recording
from onemesh.tools.fit.timing import GATHER, Step

_COLUMNS, _LARGEST, _CHUNKS = 64, 6, (8, 64)


def _history(recording: Recording, gpu: int) -> Iterator[tuple[int, Allocation, dict[str, int]]]:
    """Each allocation on a GPU, with its place among the events and the bytes of each part just after."""
    parts = dict.fromkeys(PARTS, 0)
    for index, event in enumerate(recording.events):
        if event is not None and event[0].gpu == gpu:
            allocation, starts = event
            parts[allocation.part] += allocation.size if starts else -allocation.size
            if starts:
                yield index, allocation, parts


def _fits(recording: Recording, gpu: int, allocator: Allocator, resize: Callable[[Allocation], int]) -> bool:
    """Whether the run would fit with another allocator, or with tensors of other sizes."""
    blocks = {}
    for event in recording.events:
        if event is None:
            allocator.empty_cache()
        elif event[0].gpu == gpu and event[1]:
            blocks[event[0]] = allocator.allocate(resize(event[0]), event[0].stream)
            if allocator.failures:
                return False
        elif event[0].gpu == gpu:
            allocator.free(blocks.pop(event[0]))
    return True


def _chunks(recording: Recording, gpu: int) -> int | None:
    """In how many chunks the loss would have to be computed, for the run to fit with room to spare."""
    made = (event[0] for event in recording.events if event)
    losses = [each.kind[0] for each in made if each.operator == "_log_softmax" and each.kind and each.kind[0]]
    if not losses:
        return None
    logits = max(losses, key=math.prod)

    def resize(chunks: int, each: Allocation) -> int:
        shape: Any = each.kind[0] if each.kind and each.part == ACTIVATIONS else ()
        is_logits = len(shape) > 1 and shape[-1] == logits[-1] and 2 * math.prod(shape) > math.prod(logits)
        return -(-each.nbytes // chunks) if is_logits else each.nbytes

    room, expands = int(recording.capacity * (1 - MARGIN)), recording.allocators[gpu].expandable
    for chunks in _CHUNKS:
        if _fits(recording, gpu, Allocator(room, expands), functools.partial(resize, chunks)):
            return chunks
    return None


def _largest(recording: Recording, gpu: int, until: int) -> list[dict[str, Any]]:
    """The tensors at the peak, those that one line made alike taken together."""
    live: dict[Allocation, None] = {}
    for allocation, starts in filter(None, recording.events[: until + 1]):
        if not starts:
            live.pop(allocation, None)
        elif allocation.gpu == gpu:
            live[allocation] = None
    groups = collections.defaultdict(list)
    for allocation in live:
        made = None if allocation.name else (allocation.operator, allocation.site)
        groups[allocation.part, allocation.kind, made].append(allocation)
    rows = []
    for members in groups.values():
        first = members[0]
        shape, dtype = first.kind or ((first.nbytes,), "uint8")
        rows.append(
            {
                "bytes": sum(member.size for member in members),
                "count": len(members),
                "part": first.part,
                "shape": list(shape),
                "dtype": str(dtype).removeprefix("torch."),
                "name": first.name,
                "operator": first.operator,
                "where": str(first.site),
            }
        )
    return sorted(rows, key=lambda row: -row["bytes"])[:_LARGEST]  # type: ignore[operator]


def _timeline(recording: Recording, gpu: int, step: int, peak: int) -> list[dict[str, Any]]:
    """A step in slices of equally many allocations, each at its fullest."""
    start = recording.steps[step].start
    end = recording.steps[step + 1].start if step + 1 < len(recording.steps) else len(recording.events)
    moments: list[dict[str, Any]] = [
        {"phase": allocation.phase, "parts": dict(parts), "peak": index == peak}
        for index, allocation, parts in _history(recording, gpu)
        if start <= index < end
    ]
    edges = [column * len(moments) // _COLUMNS for column in range(_COLUMNS + 1)]
    slices = (moments[low : max(high, low + 1)] for low, high in itertools.pairwise(edges))
    return [max(part, key=lambda moment: (moment["peak"], sum(moment["parts"].values()))) for part in slices]


def _growth(recording: Recording, gpu: int, steps: int, allocated: int) -> list[str]:
    """The assumption that memory stops growing, where the last step gives cause to doubt it."""
    if steps < 2:
        return []
    events = filter(None, recording.events[recording.steps[steps - 1].start : recording.steps[steps].start])
    gain = sum(each.size if starts else -each.size for each, starts in events if each.gpu == gpu)
    if gain < MIB or allocated > recording.capacity:
        return []
    return [
        f"Memory stops growing, though step {steps} ends with {size(gain)} more than step {steps - 1}. If "
        f"the script keeps that much in each step, the GPU is full by step "
        f"{steps + 1 + (recording.capacity - allocated) // gain}; a higher --steps tells."
    ]


def _gathers(step: Step) -> list[dict[str, Any]]:
    """The lines at which each rank gets all of a tensor of the batch, the most bytes first."""
    lines = collections.defaultdict(list)
    for task in step.tasks:
        if task.kind == GATHER:
            lines[str(task.site)].append(task.nbytes)
    by_size = sorted(lines.items(), key=lambda line: -sum(line[1]))
    return [{"where": where, "count": len(sizes), "bytes": sum(sizes)} for where, sizes in by_size]


def analyze(recording: Recording, question: Question, steps: int) -> Answer:
    """The answer for the fullest GPU, after so many steps."""
    allocators = recording.allocators
    gpu = max(allocators, key=lambda gpu: (allocators[gpu].failures > 0, allocators[gpu].peak_allocated))
    allocator, allocated = allocators[gpu], -1
    for index, allocation, parts in _history(recording, gpu):
        # Of equal peaks the last, which is in a step like all later ones.
        if sum(parts.values()) >= allocated:
            allocated, at, cause, at_peak = sum(parts.values()), index, allocation, dict(parts)
    step = max(number for number, each in enumerate(recording.steps) if each.start <= at)
    last, fits = recording.steps[steps - 1], not allocator.failures
    # A late group of NCCL's has had the cache emptied.
    reserved = min(allocator.peak_reserved, recording.capacity) if fits else allocator.peak_reserved
    sheet, total, price = question.gpu.sheet, question.total_steps, question.price
    timed = timing.play(last.tasks, sheet, question.network or sheet.network) if sheet else timing.Timing()
    hours = timed.step_seconds * total / 3600 if timed.step_seconds and total else None
    return Answer(
        fits=fits,
        marginal=abs(reserved - recording.capacity) <= MARGIN * question.gpu.capacity,
        gpu=question.gpu.name,
        ranks=question.ranks,
        capacity=question.gpu.capacity,
        overhead=question.gpu.capacity - recording.capacity,
        allocated=allocated,
        reserved=reserved,
        parts=at_peak,
        peak={"where": str(cause.site), "operator": cause.operator, "phase": cause.phase, "step": step + 1},
        largest=_largest(recording, gpu, at),
        steps=steps,
        flops=last.flops,
        sent=last.sent,
        copied=last.copied,
        retries=allocator.retries if fits else 0,
        fits_if_expandable=fits
        or _fits(recording, gpu, Allocator(recording.capacity, True), lambda a: a.nbytes),
        chunks=None if fits or step >= steps else _chunks(recording, gpu),
        timeline=_timeline(recording, gpu, step, at),
        gathers=_gathers(last),
        timing=timed,
        hours=hours,
        dollars=None if hours is None or price is None else hours * question.ranks * price,
        assumptions=_growth(recording, gpu, steps, allocated),
    )
