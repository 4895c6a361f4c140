"""Which batch is current: that of the innermost loop over a loader, `run.split` or `run.using`."""

import contextlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from onemesh._util import pytree
from onemesh.step.current.batch import Batch, Part
from onemesh.tensor.context import context


@dataclass(eq=False)
class Holder:
    """What makes a batch current: a `loop` over a loader, one over its `parts`, a `split` or a `using`."""

    kind: str
    batch: Batch | None = None


class CurrentBatch:
    """A stack of holders. The batch of the topmost one is current.

    Attributes:
        part: The microbatch that is being worked on.
        names: The `name` of each recent batch that a loop or `split` gave. Empty until one has.
        thread: The thread that trains.
        reading: Whether a data set or a collate function is running.
        waited: The seconds spent reading so far.
        on_change: Called with the old batch and the new one.
    """

    def __init__(self) -> None:
        self.batch: Batch | None = None
        self.part: Part | None = None
        self.names: deque[int] = deque(maxlen=32)
        self.thread = threading.get_ident()
        self.on_change: Callable[[Batch | None, Batch | None], None] = lambda old, new: None
        self.reading, self.waited = False, 0.0
        self._holders: list[Holder] = []
        self._origins: dict[int, tuple[weakref.ref[torch.Tensor], Batch]] = {}

    @property
    def batches(self) -> list[Batch]:
        """The batches of all loops and blocks that are open."""
        return [holder.batch for holder in self._holders if holder.batch is not None]

    @property
    def chosen(self) -> bool:
        """Whether the script has said which batch is current, with `run.using`."""
        return bool(self._holders) and self._holders[-1].kind == "using"

    def read(self, source: Iterator[Any]) -> Any:
        """`next(source, None)`. Meanwhile draws are not keyed, and new tensors are not sharded."""
        before, self.reading, start = self.reading, True, time.perf_counter()
        guesses, context.guesses = context.guesses, False
        try:
            return next(source, None)
        finally:
            self.reading, context.guesses = before, guesses
            self.waited += 0 if before else time.perf_counter() - start

    @contextlib.contextmanager
    def in_part(self, part: Part | None) -> Iterator[None]:
        """Make `part` the microbatch inside the block."""
        before = self.part, context.part
        self.part, context.part = part, part and part.tensors
        try:
            yield
        finally:
            self.part, context.part = before

    def give(self, holder: Holder, batch: Batch | None) -> None:
        """Make `batch` current until `holder` gives another or is released."""
        self._drop(holder)
        if holder.kind == "split" and self._holders and self._holders[-1].kind == "split":
            self._holders.pop()
        if batch is not None and holder.kind in ("loop", "split"):
            self.names.append(batch.name)
            self.thread = threading.get_ident()
        holder.batch = batch
        self._holders.append(holder)
        self._changed()

    def release(self, holder: Holder) -> None:
        """Take `holder` off the stack, which makes the batch below it current again."""
        self._drop(holder)
        if holder.kind == "loop" and [earlier.kind for earlier in self._holders] == ["split"]:
            batch = self._holders[0].batch
            if batch is not None and batch.trained and self.part is None:  # its step is over
                self._holders.clear()
        self._changed()

    @contextlib.contextmanager
    def using(self, batch: Batch | None) -> Iterator[None]:
        """Make `batch` current inside the block."""
        holder = Holder("using")
        self.give(holder, batch)
        try:
            yield
        finally:
            self.release(holder)

    def note_origin(self, data: Any, batch: Batch) -> None:
        """Remember that the plain tensors in `data` belong to `batch`, for `batch_of` under `exact=False`."""
        origins = self._origins
        for tensor in pytree.tensors(data):
            name = id(tensor)
            origins[name] = weakref.ref(tensor, lambda _, name=name: origins.pop(name, None)), batch  # type: ignore[misc]

    def batch_of(self, inputs: Any) -> Batch | None:
        """The batch whose rows `inputs` are: the current one, unless they are known to come from another."""
        if self.chosen or not self._origins:
            return self.batch
        found = [self._origins[id(t)][1] for t in pytree.tensors(inputs) if id(t) in self._origins]
        return self.batch if not found or self.batch in found else found[0]

    def _drop(self, holder: Holder) -> None:
        """Remove `holder`, and the splits above it, which have no end of their own."""
        if holder in self._holders:
            at = self._holders.index(holder)
            self._holders[at:] = [later for later in self._holders[at + 1 :] if later.kind != "split"]

    def _changed(self) -> None:
        old, self.batch = self.batch, self._holders[-1].batch if self._holders else None
        if old is not self.batch:
            self.on_change(old, self.batch)
