"""An axis of the mesh: the ranks among which one dim of a tensor is divided."""

import functools
from collections.abc import Sequence

import numpy as np

from onemesh.job.comm.group import Group
from onemesh.tensor.owners import Held, Owners


class Axis:
    """A dim of the mesh and its process group, as a 1-D `DeviceMesh`.

    Attributes:
        name: `rows`, `context` or `tensor`.
        depth: Its place among the axes. The shard of a tensor may itself be sharded, along a deeper one.
        share: This rank's fraction of a gradient that all ranks know. It is a power of two, so it is exact.
        alike: In a backward pass: whether no gradient has met this axis yet, so that all are such shares.
        base: The axis itself, or for that of a microbatch, the one that it was made from.
        below_autograd: Whether its tensors live for one aten operator of a global tensor. No graph is then
            recorded, no rule reads values, the ranks are known to be in step, and a sum stays `Partial`.
    """

    def __init__(self, name: str, depth: int, group: Group, below_autograd: bool = False) -> None:
        self.name, self.depth, self.group, self.base = name, depth, group, self
        self.below_autograd = below_autograd
        self.size, self.rank, self.alike = group.size, group.rank, False
        whole = 1 << (self.size.bit_length() - 1)
        self.share = 1 / whole if self.rank < 2 * whole - self.size else 0.5 / whole
        self._ranks = np.arange(self.size)
        self.held = functools.lru_cache(256)(self._held)
        self.by_row = functools.lru_cache(16)(self._by_row)

    def __repr__(self) -> str:
        return f"Axis({self.name}, {self.size} ranks)"

    def _held(self, owners: Owners) -> Held:
        return Held(owners, self._ranks[owners.holders], self.rank, self.size)

    def _by_row(self, ranks: Sequence[int]) -> "Axis":
        """The axis of a microbatch. Each row is an owner, so a mixing of rows shows on one rank too."""
        axis = Axis(self.name, self.depth, self.group)
        axis.base, axis._ranks = self, np.array(ranks)
        return axis

    def rank_of(self, owner: int) -> int:
        return int(self._ranks[owner])

    def even(self, size: int) -> Owners:
        """The owners of an even split of `size` indices, as for `Shard(dim)`."""
        if self.below_autograd:  # global tensors are cut as by `torch.chunk`
            return Owners.of(np.diff(np.minimum(np.arange(self.size + 1) * -(-size // self.size), size)))
        return Owners.even(size, len(self._ranks))

    def on_base(self, owners: Owners) -> Owners:
        """A microbatch's owners, which are rows, as the ranks that hold those rows."""
        return Owners.of(owners.lengths, self._ranks[owners.holders], owners.kind)
