"""How fast a job goes, and how far it has come."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from onemesh.step.current.current_batch import CurrentBatch
from onemesh.step.current.step_events import Events, Loss


class Pace:
    """The throughput and progress that loggers show.

    Attributes:
        batches: The number of global batches that were trained on.
        rows: The number of their rows.
    """

    def __init__(self, current: CurrentBatch, events: Events) -> None:
        self._current, self._events = current, events
        self.rows = self.batches = 0
        self._name: int | None = None
        self._goal: Callable[[], float | None] | None = None
        self._marks: list[torch.cuda.Event] | None = None  # at the start and the end of a forward
        self._counts = False

    def start(self) -> "Pace":
        """Begin to count."""
        if not self._counts:
            self._counts = True
            self._events.loss_reduced.listen(self._trained)
            for event in self._events.batch_given, self._events.part_given:
                event.listen(lambda *_: self._mark(0))
        return self

    @property
    def reading(self) -> float:
        """The seconds spent waiting for loaders."""
        return self._current.waited

    def _trained(self, loss: Loss) -> None:
        batch = self._current.batch
        if batch is None or batch.name != self._name:
            self._name, self.batches = batch.name if batch else None, self.batches + 1
            self.rows += batch.global_rows if batch else 0

    @contextlib.contextmanager
    def towards(self, fraction: Callable[[], float | None]) -> Iterator[None]:
        """A block around a loop, of which `fraction()` is done. The outermost such loop counts."""
        outermost, self._goal = self._goal is None, self._goal or fraction
        try:
            yield
        finally:
            self._goal = None if outermost else self._goal

    def fraction(self) -> float | None:
        """How much of the training is done, if a loop knows."""
        return self._goal() if self._goal else None

    def time_forward(self) -> None:
        """Have the GPU time its next forward pass."""
        if torch.cuda.is_initialized():
            self._marks = []

    def backward_begins(self) -> None:
        self._mark(1)

    def _mark(self, number: int) -> None:
        if self._marks is not None and len(self._marks) >= number and len(self._marks) < 2:
            self._marks[number:] = [torch.cuda.Event(enable_timing=True)]
            self._marks[-1].record()

    def forward(self) -> float | None:
        """The seconds of the forward pass that `time_forward` asked for, once the GPU has ended it."""
        if self._marks is None or len(self._marks) < 2 or not self._marks[1].query():
            return None
        return float(self._marks[0].elapsed_time(self._marks[1]) / 1000)
