"""Work out the answer from a run's ledger."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from onemesh.tools.fit import timing
from onemesh.tools.fit.allocator import Allocator
from onemesh.tools.fit.answer import Answer, Question
from onemesh.tools.fit.gpus import MARGIN, MIB, size
from onemesh.tools.fit.ledger import Allocation, Ledger
from onemesh.tools.fit.origins import ACTIVATIONS, PARTS
from onemesh.tools.fit.work import GATHER, Work

_COLUMNS, _LARGEST, _CHUNKS = 64, 6, (8, 64)


def _history(ledger: Ledger, gpu: int) -> Iterator[tuple[int, Allocation, dict[str, int]]]:
    """Each allocation on a GPU, with its place among the events and the bytes of each part just after."""
    parts = dict.fromkeys(PARTS, 0)
    for index, event in enumerate(ledger.events):
        if event is not None and event[0].gpu == gpu:
            allocation, starts = event
            parts[allocation.part] += allocation.size if starts else -allocation.size
            if starts:
                yield index, allocation, parts


def _fits(ledger: Ledger, gpu: int, allocator: Allocator, resize: Callable[[Allocation], int]) -> bool:
    """Whether the run would fit with another allocator, or with tensors of other sizes."""
    blocks = {}
    for event in ledger.events:
        if event is None:
            allocator.empty_cache()
        elif event[0].gpu == gpu and event[1]:
            blocks[event[0]] = allocator.allocate(resize(event[0]), event[0].stream)
            if allocator.failures:
                return False
        elif event[0].gpu == gpu:
            allocator.free(blocks.pop(event[0]))
    return True


def _chunks(ledger: Ledger, gpu: int) -> int | None:
    """In how many chunks the loss would have to be computed, for the run to fit with room to spare."""
    made = (event[0] for event in ledger.events if event)
    losses = [each.kind[0] for each in made if each.what == "_log_softmax" and each.kind and each.kind[0]]
    if not losses:
        return None
    logits = max(losses, key=math.prod)

    def resize(chunks: int, each: Allocation) -> int:
        shape: Any = each.kind[0] if each.kind and each.part == ACTIVATIONS else ()
        is_logits = len(shape) > 1 and shape[-1] == logits[-1] and 2 * math.prod(shape) > math.prod(logits)
        return -(-each.nbytes // chunks) if is_logits else each.nbytes

    room, expands = int(ledger.capacity * (1 - MARGIN)), ledger.allocators[gpu].expandable
    fitting = (
        n for n in _CHUNKS if _fits(ledger, gpu, Allocator(room, expands), functools.partial(resize, n))
    )
    return next(fitting, None)


def _largest(ledger: Ledger, gpu: int, until: int) -> list[dict[str, Any]]:
    """The tensors at the peak, those that one line made alike taken together."""
    live: dict[Allocation, None] = {}
    for allocation, starts in filter(None, ledger.events[: until + 1]):
        if not starts:
            live.pop(allocation, None)
        elif allocation.gpu == gpu:
            live[allocation] = None
    groups = collections.defaultdict(list)
    for allocation in live:
        made = None if allocation.name else (allocation.what, allocation.origin)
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
                "operator": first.what,
                "where": str(first.origin),
            }
        )
    return sorted(rows, key=lambda row: -row["bytes"])[:_LARGEST]  # type: ignore[operator]


def _timeline(ledger: Ledger, gpu: int, step: int, peak: int) -> list[dict[str, Any]]:
    """A step in slices of equally many allocations, each at its fullest."""
    start = ledger.steps[step].start
    end = ledger.steps[step + 1].start if step + 1 < len(ledger.steps) else len(ledger.events)
    moments: list[dict[str, Any]] = [
        {"phase": allocation.phase, "parts": dict(parts), "peak": index == peak}
        for index, allocation, parts in _history(ledger, gpu)
        if start <= index < end
    ]
    edges = [column * len(moments) // _COLUMNS for column in range(_COLUMNS + 1)]
    slices = (moments[low : max(high, low + 1)] for low, high in itertools.pairwise(edges))
    return [max(part, key=lambda moment: (moment["peak"], sum(moment["parts"].values()))) for part in slices]


def _growth(ledger: Ledger, gpu: int, steps: int, allocated: int) -> list[str]:
    """The assumption that memory stops growing, where the last step gives cause to doubt it."""
    if steps < 2:
        return []
    events = filter(None, ledger.events[ledger.steps[steps - 1].start : ledger.steps[steps].start])
    gain = sum(each.size if starts else -each.size for each, starts in events if each.gpu == gpu)
    if gain < MIB or allocated > ledger.capacity:
        return []
    return [
        f"Memory stops growing, though step {steps} ends with {size(gain)} more than step {steps - 1}. If "
        f"the script keeps that much in each step, the GPU is full by step "
        f"{steps + 1 + (ledger.capacity - allocated) // gain}; a higher --steps tells."
    ]


def _gathers(work: Work) -> list[dict[str, Any]]:
    """The lines at which each rank gets all of a tensor of the batch, the most bytes first."""
    lines = collections.defaultdict(list)
    for task in work.tasks:
        if task.kind == GATHER:
            lines[str(task.origin)].append(task.nbytes)
    by_size = sorted(lines.items(), key=lambda line: -sum(line[1]))
    return [{"where": where, "count": len(sizes), "bytes": sum(sizes)} for where, sizes in by_size]


def summarize(ledger: Ledger, question: Question, steps: int) -> Answer:
    """The answer for the fullest GPU, after so many steps."""
    gpu, allocator = max(
        ledger.allocators.items(), key=lambda pair: (pair[1].failures > 0, pair[1].peak_allocated)
    )
    allocated = -1
    for index, allocation, parts in _history(ledger, gpu):
        if (
            sum(parts.values()) >= allocated
        ):  # of equal peaks the last, which is in a step like all later ones
            allocated, at, cause, at_peak = sum(parts.values()), index, allocation, dict(parts)
    step = max(number for number, work in enumerate(ledger.steps) if work.start <= at)
    work, fits = ledger.steps[steps - 1], not allocator.failures
    # A late group of NCCL's has had the cache emptied.
    reserved = min(allocator.peak_reserved, ledger.capacity) if fits else allocator.peak_reserved
    sheet, total, price = question.gpu.sheet, question.total_steps, question.price
    timed = timing.play(work.tasks, sheet, question.network or sheet.network) if sheet else timing.Timing()
    hours = timed.step_seconds * total / 3600 if timed.step_seconds and total else None
    return Answer(
        fits=fits,
        marginal=abs(reserved - ledger.capacity) <= MARGIN * question.gpu.capacity,
        gpu=question.gpu.name,
        ranks=question.ranks,
        capacity=question.gpu.capacity,
        overhead=question.gpu.capacity - ledger.capacity,
        allocated=allocated,
        reserved=reserved,
        parts=at_peak,
        peak={"where": str(cause.origin), "operator": cause.what, "phase": cause.phase, "step": step + 1},
        largest=_largest(ledger, gpu, at),
        steps=steps,
        flops=work.flops,
        sent=work.sent,
        copied=work.copied,
        retries=allocator.retries if fits else 0,
        fits_if_expandable=fits or _fits(ledger, gpu, Allocator(ledger.capacity, True), lambda a: a.nbytes),
        chunks=None if fits or step >= steps else _chunks(ledger, gpu),
        timeline=_timeline(ledger, gpu, step, at),
        gathers=_gathers(work),
        timing=timed,
        hours=hours,
        dollars=None if hours is None or price is None else hours * question.ranks * price,
        assumptions=_growth(ledger, gpu, steps, allocated),
    )
