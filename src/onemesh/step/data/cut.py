"""Which rows of a global batch a rank reads, and what it has of one before the ranks meet."""

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onemesh._util import pytree
from onemesh.job.devices import pinned
from onemesh.step.data import shares
from onemesh.step.data.joining import Path
from onemesh.step.data.parcels import Parcel
from onemesh.step.data.shares import Division
from onemesh.tensor.owners import Owners

# Where a source stands in its epoch, beyond the number of batches. It holds plain values, and is saved.
Cursor = dict[str, Any]


class Form(enum.IntEnum):
    """How the ranks come to one device's batch. Where one way fails, the loader takes the next."""

    OWN = 0  # each collates its own samples
    SAMPLES = 1  # each reads its own samples, and collates all
    WHOLE = 2  # each reads and collates all


class Told(NamedTuple):
    """What the other ranks need to join the rows that one has collated."""

    words: dict[str, str]  # as from `joining.outline`
    lengths: list[int]  # of each part that has the rows
    dropped: bool


@dataclass
class Share:
    """What a rank has read of one global batch. Ranks that read the same batch have the same `mark`.

    Attributes:
        data: What is collated so far. Of microbatches, each by the place of its first row.
        seed: For the collate function.
        parcel: What the other ranks need.
        paths: Under `Form.OWN`, the parts of `data` that have the rows. None if all ranks' are known to fit.
        told: Under `Form.OWN`, None if this rank could not collate by itself.
        dropped: Whether some rank's collate function has got a sample that is None.
        messages: Each rank's `message`, if they are at hand already.
        lengths: Of each sample, to guess the joined dims by.
        seconds: What it took to collate all samples.
        rows: Those of each rank, where `Cut.owners` would not know.
        refused: Whether the source must give this batch again, in the next form.
        cursor: That after this batch.
        sizes: As in `Batch`.
        sent: Gives the data, if its copy to a GPU has begun.
    """

    data: Any
    form: Form
    global_rows: int
    seed: int
    mark: str = ""
    pins: bool = True
    parcel: Parcel | None = None
    paths: list[Path] | None = None
    told: Told | None = None
    dropped: bool = False
    messages: list[Any] | None = None
    lengths: Sequence[Any] = ()
    seconds: float = 0
    rows: list[int] | None = None
    refused: bool = False
    cursor: Cursor | None = None
    sizes: dict[int, Any] = field(default_factory=dict)
    sent: Callable[[], Any] | None = None

    def pin_memory(self) -> "Share":
        """What a DataLoader's thread calls."""
        if self.pins:
            self.data = pytree.map_leaves(pinned, self.data, lambda node: hasattr(node, "pin_memory"))
        return self

    def part(self, span: range) -> tuple[Any, Sequence[Any]]:
        """As `PartLoop` wants it."""
        return self.data[span.start], self.lengths[span.start : span.stop]

    def message(self, withholds: bool) -> Any:
        """What this rank tells the others."""
        rows = self.global_rows if withholds else None
        return self.seed, self.told, self.parcel and self.parcel.message(rows)


@dataclass
class Cut:
    """How a loader divides its batches.

    Attributes:
        at_hand: Whether every rank has all samples at no cost, as those of a list or a stream.
        withholds: Whether large tensors stay on their rank. It ends where that gains nothing.
    """

    rank: int
    world_size: int
    exact: bool
    division: Division | None
    form: Form
    at_hand: bool
    withholds: bool = True

    @property
    def reads_a_part(self) -> bool:
        """Whether other ranks read other rows."""
        return self.form is Form.OWN or (self.form is Form.SAMPLES and not self.at_hand)

    def owners(self, total: int, counts: list[int] | None = None) -> Owners:
        """The rank of each row, unless each rank's `counts` are given. It has a share of every microbatch."""
        if counts is not None:
            return Owners.of(counts)
        return _owners(total, self.world_size, self.division if self.exact else None)

    def rows_of(self, rank: int, total: int) -> Sequence[int]:
        if self.division is None or not self.exact:
            return shares.share(total, rank, self.world_size)
        rows: list[int] = (self.owners(total).each() == rank).nonzero()[0].tolist()
        return rows

    def needed(self, total: int) -> Sequence[int]:
        """The rows that this rank reads. To collate by itself it needs one, if only to learn the shapes."""
        if not self.reads_a_part:
            return range(total)
        return self.rows_of(self.rank, total) or range(self.form is Form.OWN)


@functools.lru_cache(64)
def _owners(total: int, ranks: int, division: Division | None) -> Owners:
    spans = [range(total)] if division is None else division.spans(total, ranks)
    return Owners.joined([Owners.even(len(span), ranks) for span in spans])
