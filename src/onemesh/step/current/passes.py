"""How far the backward passes have come."""

from collections import deque
from typing import Any

from onemesh._torch import autograd
from onemesh._util import pytree
from onemesh.step.current.batch import Batch


class Passes:
    """Counts the backward passes.

    Attributes:
        done: The batches whose gradient is complete.
        running: Whether autograd is working on a pass whose gradients will be summed.
    """

    def __init__(self) -> None:
        self.done, self.running = 0, False
        self._forwards: deque[tuple[set[int], Batch]] = deque(maxlen=256)

    def note_forward(self, output: Any, batch: Batch) -> None:
        """Under `exact=False`, a loss is weighed by the batch that its forward saw."""
        births = {autograd.birth(x.grad_fn) for x in pytree.tensors(output) if x.grad_fn is not None}
        if births:
            self._forwards.append((births, batch))

    def batch_under(self, nodes: set[Any]) -> Batch | None:
        """That of the earliest forward that some autograd nodes come from."""
        births = set(map(autograd.birth, nodes))
        return next((batch for theirs, batch in self._forwards if theirs & births), None)
