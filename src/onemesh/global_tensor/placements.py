"""Which ranks hold a global tensor, and on which kind of device."""

import functools
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from onemesh._util.wording import name_ranks
from onemesh.errors import PlacementError
from onemesh.job.environment import who


@dataclass(frozen=True)
class Placement:
    """A grid of ranks and a kind of device. Make one with `om.placement`.

    Attributes:
        type: "cpu" or "cuda".
        shape: The sizes of the grid.
        members: Its ranks, row by row.
    """

    type: str
    shape: tuple[int, ...]
    members: tuple[int, ...]

    @property
    def ranks(self) -> list[Any]:
        """The ranks as nested lists."""
        return list(np.reshape(self.members, self.shape).tolist())

    @functools.cached_property
    def coordinates(self) -> dict[int, tuple[int, ...]]:
        """Each rank's place in the grid."""
        return dict(zip(self.members, itertools.product(*map(range, self.shape)), strict=True))

    def line(self, rank: int, dims: Sequence[int]) -> list[int]:
        """The members, in order, whose place in the grid differs from that of `rank` only along `dims`."""
        fixed = [(dim, index) for dim, index in enumerate(self.coordinates[rank]) if dim not in dims]
        return [other for other, place in self.coordinates.items() if all(place[d] == i for d, i in fixed)]

    def __contains__(self, rank: object) -> bool:
        return rank in self.members

    def __repr__(self) -> str:
        return f'placement("{self.type}", {self.ranks})'


def placement(type: str | torch.device, ranks: Any = None) -> Placement:
    """Name the ranks that hold a global tensor. This calls no other rank.

    Args:
        type: "cpu" or "cuda". With "cuda", each rank uses its local rank's GPU.
        ranks: A list of ranks, nested lists for a grid, or `{node: [devices]}`. Default: all ranks.

    Returns:
        A value that can be compared, hashed and printed, with `type` and `ranks`.

    Example:
        ```py
        pair = om.placement("cuda", [0, 1])
        grid = om.placement("cuda", ranks=[[0, 1], [2, 3]])
        ```
    """
    if str(type) not in ("cpu", "cuda"):
        raise PlacementError(
            f'a placement\'s type must be "cpu" or "cuda", but got {type!r}',
            hint='name the devices by rank, as in `om.placement("cuda", [0, 1])`',
        )
    size = who().size
    if isinstance(ranks, Mapping):
        ranks = _from_nodes(ranks)
    grid = _as_grid(range(size) if ranks is None else ranks)
    result = Placement(str(type), grid.shape, tuple(grid.flatten().tolist()))
    if repeated := [rank for rank, count in Counter(result.members).items() if count > 1]:
        raise PlacementError(f"{result} repeats {name_ranks(repeated)}", hint="name each rank once")
    check_fits(result, size)
    return result


def rank() -> int:
    """This process's rank in the job; 0 without a launcher. This calls no other rank."""
    return who().rank


def check_fits(where: Placement, size: int) -> None:
    """Raise unless a job of `size` ranks has all the ranks of a placement."""
    needed = max(where.members) + 1
    if needed > size:
        error = PlacementError(f"{where} needs {needed} ranks, but this job has {size}")
        script = error.where.rpartition(":")[0] if error.where else "train.py"
        error.hint = f"start it with `onemesh run -n {needed} {script}`"
        raise error


def _as_grid(ranks: Any) -> np.ndarray[Any, Any]:
    try:
        grid = np.asarray(ranks)
    except ValueError:  # rows of different lengths
        grid = np.empty(0)
    if grid.ndim == 0 or grid.size == 0 or grid.dtype.kind not in "iu" or grid.min() < 0:
        raise PlacementError(
            f"a placement's ranks must be a list of ranks, or lists of one length, but got {ranks!r}",
            hint="write `[0, 1]`, or `[[0, 1], [2, 3]]` for a grid",
        )
    return grid


def _from_nodes(devices: Mapping[Any, Any]) -> list[int]:
    me = who()
    ranks = []
    for node, given in devices.items():
        indices = _as_grid([given] if isinstance(given, int) else given).flatten().tolist()
        # On one node, too few ranks get the plainer error about the job's size.
        beyond = max(indices) >= me.local_size and (me.size > me.local_size or list(devices) != [0])
        if not isinstance(node, int) or node < 0 or beyond:
            raise PlacementError(
                f"{{{node!r}: {given!r}}} must name a node's devices, but this job has "
                f"{me.size // me.local_size} node(s) of {me.local_size} rank(s)",
                hint="write `{0: [0, 1]}` for devices 0 and 1 of node 0, and start a rank for each device",
            )
        ranks += [node * me.local_size + index for index in indices]
    return ranks
