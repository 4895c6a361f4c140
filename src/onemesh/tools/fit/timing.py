"""A step's tasks, and how long they take on the host, the streams and the links. Imports no torch."""

import collections
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onemesh.tools.fit.gpus import DataSheet

# The kinds of task. A collective's kind is its name in `_torch/collective_hooks.py`.
KERNEL, PRODUCT, CONVOLUTION, FLASH, EFFICIENT = "kernel", "product", "convolution", "flash", "efficient"
UPLOAD, DOWNLOAD, MARK, GATHER = "upload", "download", "mark", "gathered rows"

# Seconds: for the host to issue an operator, for a kernel to start, and for each doubling of a collective's
# ranks, inside a machine and between machines.
_ISSUE, _START, _NEAR, _FAR = 10e-6, 2e-6, 5e-6, 20e-6
# The shares of a data sheet's bandwidth that kernels and transfers reach.
_MEMORY, _LINK = 0.7, 0.8
# Of a large product's speed, what cuDNN's convolutions reach; of flash attention's, the kernel for masks.
_CONVOLUTION, _EFFICIENT = 0.6, 0.6
_BACKWARD = 0.75  # attention's, of the speed of its forward
_CONTENTION = 0.15  # the share of the GPU that a collective takes from the kernels beside it
_HOST = 25e9  # bytes a second, for a rank's share of the host's cores
_LINES = 5


class GroupSize(NamedTuple):
    """The ranks of a collective, and how many of them one machine has."""

    size: int
    local: int


@dataclass(eq=False, slots=True)
class Task:
    """An operator, a copy, a collective, or a mark that only waits.

    Attributes:
        stream: None for the host.
        nbytes: What a kernel reads and writes, or what a copy or a collective sends.
        useful: Those FLOPs that repeat no earlier work.
        precision: That of the FLOPs: `float8`, `float16`, `bfloat16`, `tf32`, `float32` or `float64`.
        needs: The tasks that must end first, beside those of its stream.
        group: A collective's.
        async_op: Its stream goes on meanwhile.
    """

    kind: str
    stream: int | None
    nbytes: float = 0
    name: str = ""
    site: Any = None
    needs: "tuple[Task, ...]" = ()
    flops: int = 0
    useful: int = 0
    precision: str = "float32"
    group: GroupSize | None = None
    async_op: bool = False


@dataclass
class Step:
    """One step. `start` is its place among the recording's events."""

    start: int
    tasks: list[Task] = field(default_factory=list)

    @property
    def flops(self) -> int:
        return sum(task.flops for task in self.tasks)

    @property
    def sent(self) -> int:
        """The bytes that go to other GPUs."""
        return round(sum(task.nbytes for task in self.tasks if task.group))

    @property
    def copied(self) -> int:
        """The bytes that go to and from the host."""
        return round(sum(task.nbytes for task in self.tasks if task.kind in (UPLOAD, DOWNLOAD)))


@dataclass
class Timing:
    """A step's seconds; docs/fitting.md describes the fields."""

    step_seconds: float | None = None
    compute_seconds: float | None = None
    waiting_seconds: float | None = None
    mfu: float | None = None
    lines: list[dict[str, Any]] = field(default_factory=list)


def _rate(task: Task, sheet: DataSheet) -> float:
    """FLOP a second."""
    share = sheet.products * (_CONVOLUTION if task.kind == CONVOLUTION else 1)
    if task.kind in (FLASH, EFFICIENT):
        share = sheet.attention * (_EFFICIENT if task.kind == EFFICIENT else 1)
        share *= _BACKWARD if task.name.endswith("backward") else 1
    return sheet.peak(task.precision) * share


def _kernel(task: Task, sheet: DataSheet) -> float:
    """Tiles are loaded and stored between their sums, which is why narrow products are slower."""
    arithmetic = task.flops / _rate(task, sheet) if task.flops else 0
    return _START + arithmetic + task.nbytes / (sheet.memory * _MEMORY)


def _transfer(task: Task, sheet: DataSheet, network: float) -> tuple[str, float]:
    """The link that a copy or a collective fills, and its seconds."""
    if task.group is None:
        return task.kind, _START + task.nbytes / (sheet.host * _LINK)
    size, local = task.group
    inside = task.nbytes / (sheet.link * _LINK) if local > 1 else 0
    if local == size:
        return "inside", _NEAR * math.log2(size) + inside
    # A ring leaves a machine once, over the cards of all its ranks there. An all-to-all has no such saving.
    leaving = (size - local) / (size - 1) if task.kind == "all_to_all" else 1 / local
    return "network", _FAR * math.log2(size) + max(inside, task.nbytes * leaving / (network * _LINK))


def play(tasks: list[Task], sheet: DataSheet, network: float) -> Timing:
    """The timing of a step that finds all idle. `network` is a GPU's share, in bytes a second."""
    host, ended = 0.0, dict[Task, float]()
    streams, links = collections.defaultdict[int, float](float), collections.defaultdict[str, float](float)
    spent = collections.defaultdict[tuple[Any, str], float](float)
    for task in tasks:
        if task.kind == GATHER:
            continue
        ready = max(host, *(ended.get(need, 0) for need in task.needs)) if task.needs else host
        if task.stream is None:
            host = ready + task.nbytes / _HOST
            continue
        end, taken = max(ready, streams[task.stream]), 0.0
        if task.group or task.kind in (UPLOAD, DOWNLOAD):
            link, seconds = _transfer(task, sheet, network)
            end = links[link] = max(end, links[link]) + seconds
            taken = seconds * _CONTENTION if task.group else 0
        elif task.kind != MARK:
            end += (taken := _kernel(task, sheet))
            spent[task.site, task.name] += taken
        host, ended[task] = host + _ISSUE * (task.kind != MARK), end
        if not task.async_op:
            streams[task.stream] = end
        if task.stream or task.async_op:  # all streams share one GPU
            streams[0] += taken
    compute = sum(spent.values())
    step = max(host, compute, _ISSUE, *streams.values(), *links.values())
    useful = sum(task.useful for task in tasks)
    return Timing(step, compute, step - compute, useful / step / sheet.half, _costliest(spent))


def _costliest(spent: dict[tuple[Any, str], float]) -> list[dict[str, Any]]:
    lines = collections.defaultdict[str, dict[str, float]](lambda: collections.defaultdict(float))
    for (site, name), seconds in spent.items():
        lines[str(site)][name] += seconds
    rows: list[dict[str, Any]] = [
        {"where": where, "seconds": sum(names.values()), "operator": max(names, key=names.__getitem__)}
        for where, names in lines.items()
    ]
    return sorted(rows, key=lambda row: -row["seconds"])[:_LINES]
