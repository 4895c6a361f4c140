"""Which rows of a global batch a rank reads, and what it has of the batch before the ranks meet."""

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onemesh._util import pytree
from onemesh.job.devices import pinned
from onemesh.step.data import row_slicing
from onemesh.step.data.columns import Path
from onemesh.step.data.row_slicing import Division
from onemesh.step.data.sample_pickling import PickledSamples
from onemesh.tensor.owners import Owners

# Where a source stands in its epoch, beyond the number of batches. It holds plain values, and is saved.
Cursor = dict[str, Any]


class Form(enum.IntEnum):
    """How the ranks come to one device's batch, cheapest first. Where one fails, a loader takes the next."""

    OWN = 0  # each reads and collates its own samples
    SAMPLES = 1  # each reads its own samples, and collates all
    WHOLE = 2  # each reads and collates all


@dataclass
class Partition:
    """How a loader divides its batches among the ranks.

    Attributes:
        division: How it divides them into microbatches, if it does.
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

    def owners(self, total: int) -> Owners:
        """The rank of each row. Every rank has a share of every microbatch."""
        return _owners(total, self.world_size, self.division if self.exact else None)

    def rows_of(self, rank: int, total: int) -> Sequence[int]:
        if self.division is None or not self.exact:
            return row_slicing.share(total, rank, self.world_size)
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


class Header(NamedTuple):
    """What the other ranks must know to join the rows that one rank has collated."""

    outline: dict[str, str]  # as from `columns.find`
    lengths: list[int]  # of each column
    dropped: bool  # whether a sample was None


@dataclass
class Share:
    """What a rank has of one global batch, on its way from the source to the script.

    Attributes:
        data: What is collated so far. Of microbatches, a dict of them by their first rows.
        seed: For the collate function.
        checksum: Equal on ranks that read the same batch.
        pins: False if `data` is the whole batch, of which only a shard will go to the GPU.
        pickled: The samples that the other ranks need, or under `Form.OWN` the columns that are no tensors.
        paths: Under `Form.OWN`, those of the columns. None if all ranks' are known to fit.
        header: Under `Form.OWN`, None if this rank could not collate by itself.
        messages: Each rank's `message`, if they are at hand already.
        lengths: Those of each sample's tensors, which show how to shard a dim that joins them.
        seconds: What it took to collate all samples.
        rows: The number that each rank has, where they are not divided evenly.
        refused: Whether the source must give this batch again, in the next form.
        cursor: The source's, after this batch.
        sizes: For `Batch.sizes`.
    """

    data: Any
    form: Form
    global_rows: int
    seed: int
    checksum: str = ""
    pins: bool = True
    pickled: PickledSamples | None = None
    paths: list[Path] | None = None
    header: Header | None = None
    messages: list[Any] | None = None
    lengths: Sequence[Any] = ()
    seconds: float = 0
    rows: list[int] | None = None
    refused: bool = False
    cursor: Cursor | None = None
    sizes: dict[int, Any] = field(default_factory=dict)

    def pin_memory(self) -> "Share":
        """What a DataLoader's thread calls."""
        if self.pins:
            self.data = pytree.map_leaves(pinned, self.data, lambda node: hasattr(node, "pin_memory"))
        return self

    def part(self, span: range) -> tuple[Any, Sequence[Any]]:
        """The microbatch of these rows, and their `lengths`."""
        return self.data[span.start], self.lengths[span.start : span.stop]

    def message(self, withholds: bool) -> Any:
        """What this rank sends to the others."""
        rows = self.global_rows if withholds else None
        return self.seed, self.header, self.pickled and self.pickled.message(rows)
