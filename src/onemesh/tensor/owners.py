"""Who holds each index of a sharded dim. Pure arithmetic: nothing here knows of tensors or process groups."""

import enum
import functools
import weakref
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Numbers = NDArray[np.int64]


class Kind(enum.Enum):
    """What the indices of a dim stand for. It steers guesses, and what a microbatch refuses."""

    ROWS = "a batch's rows, or as many entries of each"
    JOINED = "items of which each row has a number of its own, such as tokens or atoms"
    PICKED = "the same, where the step has picked or joined them, as a mask does"
    SLICED = "a slice of the rows, which may leave ranks idle"
    ITEM = "one row's own tensor, such as `x[i]`, which one rank holds whole"


class Owners:
    """The owner of each index of a dim, as runs: run `r` ends before `ends[r]`, and belongs to `holders[r]`.

    A rank stores its indices in their order. Equal maps are one object, which `Owners.of` makes.
    """

    __slots__ = ("__weakref__", "ends", "holders", "key", "kind", "size")
    _made: ClassVar["weakref.WeakValueDictionary[tuple[bytes, Kind], Owners]"] = weakref.WeakValueDictionary()

    def __init__(self, ends: Numbers, holders: Numbers, key: bytes, kind: Kind) -> None:
        self.ends, self.holders, self.key, self.kind = ends, holders, key, kind
        self.size = int(ends[-1])

    @classmethod
    def of(cls, lengths: ArrayLike, holders: ArrayLike | None = None, kind: Kind = Kind.ROWS) -> "Owners":
        """Runs of these `lengths`: `Owners.of([3, 2])` gives indices 0-2 to rank 0, and 3-4 to rank 1."""
        sizes = np.asarray(lengths, np.int64)
        names = np.arange(len(sizes)) if holders is None else np.asarray(holders, np.int64)
        if sizes.any():
            sizes, names = sizes[sizes > 0], names[sizes > 0]
            last = np.append(names[1:] != names[:-1], True)
            ends, names = sizes.cumsum()[last], names[last]
        else:  # an item without elements still has its owner
            ends, names = np.zeros(1, np.int64), np.append(names, 0)[:1] * (kind is Kind.ITEM)
        key = ends.tobytes() + names.tobytes()
        return cls._made.setdefault((key, kind), cls(ends, names, key, kind))

    @classmethod
    def of_each(cls, holders: ArrayLike, kind: Kind = Kind.ROWS) -> "Owners":
        """From the owner of every index."""
        return cls.of(np.ones(np.size(holders), np.int64), holders, kind)

    @classmethod
    def even(cls, size: int, count: int, kind: Kind = Kind.ROWS) -> "Owners":
        """One run for each of `count` owners. The first owners take the remainder."""
        return cls.of(size // count + (np.arange(count) < size % count), None, kind)

    @classmethod
    @functools.lru_cache(4096)
    def item(cls, size: int, holder: int) -> "Owners":
        """A dim that one owner holds whole, such as the first of `x[i]`."""
        return cls.of([size], [holder], Kind.ITEM)

    @classmethod
    def joined(cls, pieces: Sequence["Owners"]) -> "Owners":
        """The owners of `torch.cat` along the sharded dim: each piece keeps its own."""
        kinds = {piece.kind for piece in pieces}
        kind = next((kind for kind in (Kind.JOINED, Kind.PICKED) if kind in kinds), Kind.ROWS)
        if Kind.ITEM in kinds and kind is Kind.ROWS and any(piece.size != 1 for piece in pieces):
            kind = Kind.PICKED
        lengths, holders = zip(*((piece.lengths, piece.holders) for piece in pieces), strict=True)
        return cls.of(np.concatenate(lengths), np.concatenate(holders), kind)

    def __repr__(self) -> str:
        return f"Owners({self.lengths.tolist()}, {self.holders.tolist()}, {self.kind.name})"

    @property
    def lengths(self) -> Numbers:
        return np.diff(self.ends, prepend=0)

    def each(self) -> Numbers:
        """The owner of every index."""
        return np.repeat(self.holders, self.lengths)

    def at(self, indices: ArrayLike) -> Numbers:
        """The owners of some indices."""
        owners: Numbers = self.holders[np.searchsorted(self.ends, indices, "right")]
        return owners

    def as_kind(self, kind: Kind) -> "Owners":
        return Owners.of(self.lengths, self.holders, kind)

    def merged(self, outer: int, inner: int) -> "Owners":
        """The owners of the one dim that `[outer, this dim, inner]` flattens to."""
        if outer == inner == 1:
            return self
        return Owners.of(np.tile(self.lengths * inner, outer), np.tile(self.holders, outer), self.kind)

    def factor(self, outer: int, inner: int) -> "Owners | None":
        """The reverse of `merged`, if the owner of an index depends on its place in the middle dim alone."""
        if outer == inner == 1:
            return self
        if not outer * inner or self.size % (outer * inner):
            return None
        lengths = np.diff(np.minimum(self.ends, self.size // outer), prepend=0)
        if (lengths % inner).any():
            return None
        middle = Owners.of(lengths // inner, self.holders, self.kind)
        return middle if middle.merged(outer, inner) is self else None

    def sliced(self, span: range) -> "Owners":
        """The owners of the indices in `span`, whose step is positive."""
        if span == range(self.size):
            return self
        taken = np.clip(-((span.start - self.ends) // span.step), 0, len(span))
        idles = self.kind is Kind.ROWS and 2 * len(span) <= self.size
        return Owners.of(np.diff(taken, prepend=0), self.holders, Kind.SLICED if idles else self.kind)

    def padded(self, before: int, after: int) -> "Owners":
        """With more indices at the ends, which go to the owners of the first and the last."""
        lengths = self.lengths
        lengths[0] += before
        lengths[-1] += after
        return Owners.of(lengths, self.holders, self.kind)


class Placement(NamedTuple):
    """How a tensor is sharded along one axis: DTensor's `Shard(dim)`, with each index's owner spelled out."""

    dim: int
    owners: Owners


class Held:
    """What `rank`, one of `size`, holds of a dim. `ranks` has the rank of each of the dim's runs.

    Attributes:
        counts: How many indices each rank holds, and `count` this rank's.
        runs: The numbers of this rank's runs.
        mine: Whether this rank holds anything. An item without elements counts.
        everyone: Whether every rank does.
        in_order: Whether the shards, end to end in the order of the ranks, are the whole.
        start: Where this rank's indices begin if they follow each other, else None.
    """

    def __init__(self, owners: Owners, ranks: Numbers, rank: int, size: int) -> None:
        self.owners, self.ranks, self.runs = owners, ranks, np.flatnonzero(ranks == rank)
        lengths = owners.lengths
        self.counts: list[int] = np.bincount(ranks, lengths, size).astype(np.int64).tolist()
        self.count, self.everyone = self.counts[rank], all(self.counts)
        self.mine = self.count > 0 or (owners.kind is Kind.ITEM and len(self.runs) > 0)
        self.in_order = bool((np.diff(ranks) >= 0).all())
        self._starts, self.lengths = (owners.ends - lengths)[self.runs], lengths[self.runs]
        first = int(self._starts[0]) if self.count else 0
        self.start = first if not self.count or owners.ends[self.runs[-1]] - first == self.count else None

    @functools.cached_property
    def indices(self) -> Numbers:
        """This rank's indices."""
        before = self.lengths.cumsum() - self.lengths
        indices: Numbers = np.repeat(self._starts - before, self.lengths) + np.arange(self.count)
        return indices

    def each(self) -> Numbers:
        """The rank of every index."""
        return np.repeat(self.ranks, self.owners.lengths)

    def ranks_at(self, indices: Numbers) -> Numbers:
        ranks: Numbers = self.ranks[np.searchsorted(self.owners.ends, indices, "right")]
        return ranks

    def order(self) -> Numbers:
        """The indices as the shards have them, end to end."""
        return np.argsort(self.each(), kind="stable")

    def within(self, span: range) -> slice | None:
        """The slice of this rank's shard that lies in `span`; None if no slice gives it."""
        if span.step == 1 and self.start is not None:
            return slice(*(min(max(end - self.start, 0), self.count) for end in (span.start, span.stop)))
        indices = self.indices
        inside = (indices >= span.start) & (indices < span.stop) & ((indices - span.start) % span.step == 0)
        places = np.flatnonzero(inside)
        steps = set(np.diff(places).tolist()) or {1}
        if len(steps) > 1:
            return None
        return slice(int(places[0]), int(places[-1]) + 1, steps.pop()) if len(places) else slice(0, 0)
