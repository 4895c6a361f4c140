"""What a script knows of the current batch, and of a microbatch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # a pickle that holds a batch opens without torch
    from onemesh.tensor import microbatch
    from onemesh.tensor.axis import Axis
    from onemesh.tensor.owners import Owners


@dataclass(eq=False)
class Draws:
    """The seed of a batch's random numbers, and the generators' `states` while another batch is current."""

    seed: int
    states: Any = None


@dataclass(eq=False)
class Batch:
    """The value of `run.batch`. Every rank sees the whole batch, so it is that of one rank.

    Attributes:
        rows: The rows of the batch or microbatch. Under `exact=False`, this rank's, or 0 for a filler.
        global_rows: The rows of the global batch.
        start: The place of the first of `rows` in the global batch.
    """

    rows: int
    global_rows: int
    start: int
    draws: Draws = field(repr=False)
    name: int = field(default=0, repr=False)  # equal on ranks that are at the same batch
    held: int = field(default=0, repr=False)  # the rows in its tensors, a filler included
    sizes: dict[int, tuple[Axis, Owners]] = field(default_factory=dict, repr=False)  # for `context.sizes`
    trained: bool = field(default=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "draws": Draws(self.draws.seed), "sizes": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"held": state["rows"] or 1, "sizes": {}, "trained": False} | state)


@dataclass
class Part:
    """The microbatch that is being worked on.

    Attributes:
        rows: Its rows. Under `exact=False`, this rank's.
        share: The fraction of the batch's rows that those are.
        tensors: What its sharded tensors know of it. None under `exact=False`.
        backwards: How often `backward` was called in it.
    """

    number: int
    count: int
    rows: int
    share: float
    tensors: microbatch.Part | None = None
    backwards: int = 0

    @property
    def is_last(self) -> bool:
        return self.number == self.count - 1
