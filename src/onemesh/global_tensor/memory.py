"""Keep a view true to its base when the view needed another layout, and so is a copy.

`x[0]` of a tensor split by rows is on all ranks, but the row itself is on one. For `x[0] = 1` to work, a
write to such a copy is carried back, and a write to the base is fetched before the next read.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

Move = Callable[[torch.Tensor], torch.Tensor]


class Source(NamedTuple):
    """Where a copy came from. `fetch` turns `base` into `copy`, and `store` does the reverse."""

    memory: "Memory"
    base: torch.Tensor
    copy: torch.Tensor
    fetch: Move
    store: Move


class Memory:
    """Shared by a tensor and its views. All members see the same writes, so they act together."""

    __slots__ = ("seen", "source", "writes")

    def __init__(self, source: Source | None = None) -> None:
        self.source, self.writes = source, 0
        self.seen = source.memory.writes if source else 0

    def before_read(self) -> None:
        """Catch up with writes to the base."""
        if (source := self.source) is not None:
            source.memory.before_read()
            if self.seen != source.memory.writes:
                source.copy.copy_(source.fetch(source.base))
                self.seen = source.memory.writes
                self.writes += 1

    def after_write(self) -> None:
        """Carry a write back to the base."""
        self.writes += 1
        if (source := self.source) is not None:
            source.base.copy_(source.store(source.copy))
            source.memory.after_write()
            self.seen = source.memory.writes
