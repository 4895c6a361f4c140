"""What each process of a run is told, and what it leaves behind."""

import json
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from onemesh._util import callsite
from onemesh._util.callsite import place

Facts = dict[str, Any]
RECORD = "many"


@dataclass(frozen=True)
class Plan:
    """One run of the script.

    Attributes:
        label: `RECORD` for the several ranks; any other run replays that one.
        ranks: The ranks of the recorded run.
        steps: The optimizer steps after which epochs are cut short.
        gpus: The virtual GPUs; 0 on real ones.
        alone: Start one process, with no launcher's variables: the script starts the ranks.
        in_turn: Replay the ranks' batches one after the other, since the script accumulates more on one rank.
        padded: Replay the rows that pad an evaluation too.
        nudged: Change the last bits of the weights, to see what rounding does.
        asks: Hear the comparisons of the user's code.
        trial: The site of a comparison that gets `answer` on all ranks, or for None, the opposite on one.
        brief: End after `steps`, and not after some epochs more.
    """

    folder: Path
    label: str
    ranks: int
    steps: int
    gpus: int
    alone: bool = False
    in_turn: bool = False
    padded: bool = False
    nudged: bool = False
    asks: bool = True
    trial: str | None = None
    answer: bool | None = None
    brief: bool = False

    @property
    def records(self) -> bool:
        return self.label == RECORD

    @property
    def size(self) -> int:
        return self.ranks if self.records else 1

    def path(self, *parts: object, label: str | None = None) -> Path:
        return self.folder / "-".join(map(str, (label or self.label, *parts)))


@dataclass
class Step:
    """One optimizer step on one rank, with all that led to it.

    Attributes:
        start: A checksum of some weights before it.
        batch: The indices or the checksums of the last batch before its first backward call.
        backwards: The line of each backward call.
        terms: Each reduction of a tensor to a part of the loss.
        calls: Each outermost forward pass with gradients.
        gathers: Each gather of features.
        draws: By place, the line, checksum and size of random numbers.
        unmatched: On one rank, why this step's random numbers or rows are not those of the ranks.
        divisors: The plain numbers that parts of the loss were divided by, with their lines.
        scale: On one rank, the factor from its gradient to the ranks'; `rest` is the share that it leaves.
        norm: The norm of the gradients before they were clipped.
        parameters: The optimizer's, each with its name, origin and checksums or error.
    """

    where: str | None = None
    start: int | None = None
    batch: list[int] | None = None
    backwards: list[str | None] = field(default_factory=list)
    terms: list[Facts] = field(default_factory=list)
    calls: list[Facts] = field(default_factory=list)
    gathers: list[Facts] = field(default_factory=list)
    draws: dict[str, Facts] = field(default_factory=dict)
    unmatched: Facts | None = None
    divisors: list[tuple[float, str | None]] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    norm: float | None = None
    clipped_at: str | None = None
    parameters: list[Facts] = field(default_factory=list)
    buffers: dict[str, Facts] = field(default_factory=dict)
    scale: float | None = None
    rest: float | None = None


@dataclass(eq=False)
class Pass:
    """One loop over a loader on one rank.

    Attributes:
        marks: For each batch that the script got, a checksum of each sample.
        indices: For each of those, the samples' indices, in a map-style data set.
        stirs: For each, the state after it of a generator from which reading it has drawn.
        cut_at: The batches that were given before the pass was sent to its last one.
        whole: Whether the file of its indices holds the entire epoch.
        after: The optimizer steps before it.
        trains: Whether a backward call used it.
        trimmed: Whether the framework drops the rows that pad it.
        draws: Whether the script drew random numbers during or after it.
        combined: The calls between ranks during or after it, each with the numbers that this rank gave.
        figures: The numbers that the script took from tensors or printed, from its end to the next pass.
    """

    loader: str
    number: int
    where: str | None
    after: int
    marks: list[list[int]] = field(default_factory=list)
    indices: list[Any] = field(default_factory=list)
    stirs: list[int | None] = field(default_factory=list)
    cut_at: int | None = None
    whole: bool = False
    ended: bool = False
    trains: bool = False
    evaluates: bool = False
    trimmed: bool = False
    draws: bool = False
    combined: list[Facts] = field(default_factory=list)
    figures: list[Facts] = field(default_factory=list)


@dataclass
class Trace:
    """All that one rank did. `seen` holds what counts only the first time, by kind."""

    steps: list[Step] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)
    loaders: dict[str, Facts] = field(default_factory=dict)
    questions: dict[str, Facts] = field(default_factory=dict)
    seen: dict[str, Facts] = field(default_factory=dict)

    def see(self, kind: str, **facts: Any) -> None:
        if kind not in self.seen:
            self.seen[kind] = {"where": line(), "step": len(self.steps), **facts}

    def see_dtype(self, dtype: torch.dtype) -> None:
        if dtype in (torch.float16, torch.bfloat16) and "half" not in self.seen:
            self.see("half", eps=torch.finfo(dtype).eps, name=str(dtype).removeprefix("torch."))

    def write(self, plan: Plan, rank: int) -> None:
        draft = plan.path(rank, "draft")  # the rank may be stopped at any time
        draft.write_text(json.dumps(self, default=vars))
        draft.replace(plan.path(rank, "trace"))

    @classmethod
    def read(cls, plan: Plan, label: str | None = None) -> "list[Trace]":
        """Those of all ranks of a run."""
        traces = []
        for rank in range(plan.ranks if label == RECORD else plan.size):
            path = plan.path(rank, "trace", label=label)
            stored = json.loads(path.read_text()) if path.exists() else {}
            stored["steps"] = [Step(**step) for step in stored.get("steps", ())]
            stored["passes"] = [Pass(**one) for one in stored.get("passes", ())]
            traces.append(cls(**stored))
        return traces


class State:
    """What the parts of a probe share.

    Attributes:
        recorded: In a replay, the traces of the several ranks.
        step: The step that is under way.
        current: The pass that gave the last batch.
        given: The batches so far.
        blamed: The user's line for what a framework is doing on its behalf, if that is known.
        begins: Called at the first batch of each pass before the first step.
        looked: Whether the last forward pass since then was not one of training.
    """

    def __init__(self, plan: Plan, rank: int) -> None:
        self.plan, self.trace, self.step = plan, Trace(), Step()
        self.recorded = [] if plan.records else Trace.read(plan, RECORD)
        self.current: Pass | None = None
        self.blamed: str | None = None
        self.given = 0
        self.rank, self.looked, self._thread = rank, False, threading.local()
        self.begins: Callable[[], None] = lambda: None
        self._fresh: list[Pass] = []
        self._before: list[Pass] = []

    def give(self, one: Pass) -> None:
        """A pass gives the script a batch."""
        self.settle()
        if not self.number and not self.step.backwards and self.current is not one:
            self.begins()
        self.current, self.given = one, self.given + 1
        self._fresh.append(one)

    def settle(self) -> None:
        """The script is done with the last batch."""
        if self.looked and self.current is not None and not self.current.trains:
            self.current.evaluates = True
        self.looked = False

    def train(self) -> None:
        """A backward call has used the last batch, and that of each pass that keeps step with it."""
        used = [one for one in self._fresh if not one.evaluates]
        for one in used:
            one.trains |= one is used[-1] or any(one is earlier for earlier in self._before)
        self.current = used[-1] if used else self.current
        self._before, self._fresh, self.looked = used, [], False

    @property
    def hidden(self) -> int:
        """Above 0 in a thread in which the probe itself, a loader or an optimizer runs."""
        return getattr(self._thread, "hidden", 0)

    @hidden.setter
    def hidden(self, depth: int) -> None:
        self._thread.hidden = depth

    @property
    def number(self) -> int:
        return len(self.trace.steps)

    def __enter__(self) -> None:
        self.hidden += 1

    def __exit__(self, *_: object) -> None:
        self.hidden -= 1


def same_dataset(traces: list[Trace], loader: str) -> bool:
    """Whether an index means the same row on all ranks that have this loader."""
    found = [trace.loaders[loader] for trace in traces if loader in trace.loaders]
    if any(facts.get(name) != found[0].get(name) for facts in found for name in ("size", "content")):
        return False
    return bool(found[0].get("content") or found[0].get("divided") or not found[0]["own"])


def divides_batches(traces: list[Trace]) -> bool:
    """Whether ranks are meant to read the same batch: they divide the model, or each takes its own slice."""
    first = next((one.marks[0] for one in traces[0].passes if one.trains), [])
    rows = [trace.steps[0].calls[0]["rows"] for trace in traces if trace.steps and trace.steps[0].calls]
    slices = len(rows) > 1 and rows[0] != rows[1] and sum(map(len, rows)) <= len(first)
    return slices or "tensor parallel" in traces[0].seen


def drifts(traces: list[Trace]) -> Iterator[tuple[int, list[Step], list[tuple[Facts, ...]]]]:
    """Each step after which finite weights differ: its number, the ranks' steps, and their facts of those."""
    for number, steps in enumerate(zip(*(trace.steps for trace in traces), strict=False)):
        if len({str([facts["shape"] for facts in step.parameters]) for step in steps}) > 1:
            return  # each rank has its own part of the model
        columns = zip(*(step.parameters for step in steps), strict=True)
        apart = [column for column in columns if len({facts["weight"] for facts in column}) > 1]
        if apart and all(facts["finite"] for column in apart for facts in column):
            yield number, list(steps), apart


def line(least: int = 2) -> str | None:
    """The innermost line of the user's own files, or with `least` 1, of any package but torch and onemesh."""
    outermost = None
    for frame in callsite.frames():
        owner = callsite.owner(frame.f_code.co_filename)
        if owner >= least:
            return place(frame.f_code.co_filename, frame.f_lineno)
        if owner and frame.f_globals.get("__name__") == "__main__":  # an installed program
            outermost = outermost or place(frame.f_code.co_filename, frame.f_lineno)
    return outermost


def store(tensors: dict[str, torch.Tensor], path: Path) -> None:
    save_file({name: t.detach().to("cpu", copy=True).contiguous() for name, t in tensors.items()}, path)


def fetch(path: Path) -> dict[str, torch.Tensor]:
    return load_file(path) if path.exists() else {}
