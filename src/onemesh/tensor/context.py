"""What the running job tells its sharded tensors. torch calls them with no `Run` at hand, so it is global."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from onemesh.job.deferred import Deferred
from onemesh.tensor.axis import Axis
from onemesh.tensor.owners import Owners


@dataclass(slots=True)
class Context:
    """The state that all sharded tensors share.

    Attributes:
        axes: Those of the mesh that have several ranks, outermost first.
        unmapped: The axes along which plain tensors are each rank's own, as inside `local_map`.
        partial: In a backward pass: the axes along which a whole tensor's gradient is a partial sum.
        part: The `microbatch.Part` that is being worked on.
        sizes: For sizes that the current batch's dims have, how those are sharded. See `lazy_tensors`.
        rows_dim: The hint of `run.rows`: a dim, None for no dim, or `...` for no hint.
        rows_copies: How often that dim runs through the rows.
        guesses: Whether new tensors may be sharded by their sizes now.
        item_axis: That of an item which was written into a whole tensor. New tensors then wait for one.
        mark: A number that is alike on ranks that work on the same batch.
        irregular: Whether the ranks' graphs may have come to differ since the last backward pass.
        collectives: How many nodes that call other ranks were recorded since then.
        exposed: How many shards have lent their memory to a kernel. See `aliases`.
        require_all_ranks: Raises if this rank cannot meet the others now.
        other_batches: Makes the error for a group whose ranks have different marks.
        warn: Tells of a slow line, once for each topic and line.
    """

    axes: tuple[Axis, ...] = ()
    unmapped: frozenset[Axis] = frozenset()
    partial: tuple[Axis, ...] | None = None
    part: Any = None
    sizes: dict[int, tuple[Axis, Owners]] = field(default_factory=dict)
    rows_dim: Any = ...
    rows_copies: int = 1
    guesses: bool = True
    item_axis: Axis | None = None
    mark: int = 0
    irregular: bool = False
    collectives: int = 0
    exposed: int = 0
    deferred: Deferred = field(default_factory=Deferred)
    require_all_ranks: Callable[[], None] = lambda: None
    other_batches: Callable[[Any], Exception] | None = None
    warn: Callable[[str, str], None] = lambda topic, message: None

    def begin_graphs(self) -> None:
        """Start afresh after a backward pass.

        With several axes a rank cannot tell whether the graphs differ along an axis that it is not on, so it
        assumes that they do.
        """
        self.irregular, self.collectives = len(self.axes) > 1, 0

    def reset(self) -> None:
        """As in a process without a job."""
        fresh = Context(exposed=self.exposed)
        for name in self.__slots__:
            setattr(self, name, getattr(fresh, name))


context = Context()
