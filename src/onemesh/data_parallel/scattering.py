"""Cut a call's arguments into one share for each replica."""

import itertools
from typing import Any

import numpy as np
import torch

from onemesh._util import pytree
from onemesh.data_parallel.rows import PerRow, Sequences, batch_dim
from onemesh.errors import ShapeMismatchError
from onemesh.step.data.row_slicing import share


def count_rows(arguments: Any, dim: int) -> int | None:
    """The size of the batch: that of a `PerRow`, or of the first tensor or array with more than one row."""
    given = [leaf for _, leaf in pytree.leaves(arguments, lambda node: isinstance(node, PerRow))]
    if marked := [len(leaf) for leaf in given if isinstance(leaf, PerRow)]:
        return marked[0]
    found = [(leaf, batch_dim(leaf, dim)) for leaf in given]
    sizes = [int(leaf.shape[along]) for leaf, along in found if along is not None]
    return next((size for size in sizes if size != 1), 1 if sizes else None)


def shares(rows: int, devices: int) -> list[int]:
    """Each replica's number of rows, as even as can be. No replica is left without one, but the first."""
    replicas = max(1, min(rows, devices))
    return [len(share(rows, index, replicas)) for index in range(replicas)]


def scatter(
    arguments: Any, sizes: list[int], devices: list[torch.device], dim: int, sequences: Sequences
) -> list[Any]:
    """For each device, `arguments` with its rows."""

    def leaves(node: Any, path: str, is_call: bool = False) -> list[tuple[str, Any]]:
        members = pytree.children(node)
        if members is None or (not is_call and sequences.splits(node, sizes, dim, path)):
            return [(path, node)]
        return [pair for name, member in members.items() for pair in leaves(member, f"{path}[{name!r}]")]

    found = [*leaves(arguments[0], "args", True), *leaves(arguments[1], "kwargs")]
    columns = [_cut(leaf, path, sizes, dim) for path, leaf in found]
    cut = {id(leaf) for _, leaf in found}
    return [
        pytree.with_leaves(
            arguments, (_sent(column[index], device) for column in columns), lambda node: id(node) in cut
        )
        for index, device in enumerate(devices)
    ]


def _sent(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor | PerRow):
        return pytree.map_tensors(lambda tensor: tensor.to(device), value)
    return value


def _cut(leaf: Any, name: str, sizes: list[int], dim: int) -> list[Any]:
    edges = list(itertools.accumulate(sizes, initial=0))
    if isinstance(leaf, list) or type(leaf) is tuple:
        if len(leaf) != edges[-1]:
            raise ShapeMismatchError(
                f"expected {name} to have an item for each of the {edges[-1]} rows, but it has {len(leaf)}"
            )
        return [type(leaf)(leaf[start:stop]) for start, stop in itertools.pairwise(edges)]
    along = batch_dim(leaf, dim)
    if along is None or len(sizes) == 1 or leaf.shape[along] == 1:
        return [leaf] * len(sizes)
    each, rest = divmod(leaf.shape[along], edges[-1])
    if rest:
        raise ShapeMismatchError(
            f"expected {name} to have the batch's {edges[-1]} rows on dim {along}, "
            f"but its shape is {list(leaf.shape)}",
            hint="to give every replica the whole of it, add a dim of size 1 there, or make it a buffer; "
            "put a list with a tensor for each row in om.PerRow",
        )
    if isinstance(leaf, torch.Tensor):
        return list(leaf.split([size * each for size in sizes], along))
    return np.split(leaf, [edge * each for edge in edges[1:-1]], along)
