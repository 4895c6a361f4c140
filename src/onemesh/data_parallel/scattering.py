"""Cut a call's arguments into one share for each replica."""

import itertools
from typing import Any

import numpy as np
import torch

from onemesh import nest
from onemesh.errors import ShapeMismatchError


def _batch_dim(leaf: Any, dim: int) -> int | None:
    """The dim of `leaf` that holds the rows. Lengths have only one, even where sequences come first."""
    if not isinstance(leaf, torch.Tensor | np.ndarray) or leaf.ndim == 0:
        return None
    return dim % leaf.ndim if -leaf.ndim <= dim < leaf.ndim else 0


def count_rows(arguments: Any, dim: int) -> int | None:
    """The size of the batch: that of the first tensor or array with more than one row."""
    found = [(leaf, _batch_dim(leaf, dim)) for _, leaf in nest.leaves(arguments)]
    sizes = [int(leaf.shape[along]) for leaf, along in found if along is not None]
    return next((size for size in sizes if size != 1), 1 if sizes else None)


def shares(rows: int, devices: int) -> list[int]:
    """Each replica's number of rows, as even as can be. No replica is left without one, but the first."""
    replicas = max(1, min(rows, devices))
    return [rows // replicas + (index < rows % replicas) for index in range(replicas)]


def scatter(arguments: Any, sizes: list[int], devices: list[torch.device], dim: int) -> list[Any]:
    """For each device, `arguments` with its rows."""
    rows = sum(sizes)

    def is_column(node: Any) -> bool:  # such as file names, one for each row
        return (
            isinstance(node, list) and len(node) == rows and not nest.tensors(node) and not _has_array(node)
        )

    columns = [
        _cut(leaf, path, sizes, dim, is_column(leaf)) for path, leaf in nest.leaves(arguments, is_column)
    ]
    return [
        nest.with_leaves(arguments, (_sent(column[index], device) for column in columns), is_column)
        for index, device in enumerate(devices)
    ]


def _has_array(node: Any) -> bool:
    return any(isinstance(leaf, np.ndarray) for _, leaf in nest.leaves(node))


def _sent(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, torch.Tensor) else value


def _cut(leaf: Any, path: str, sizes: list[int], dim: int, is_column: bool) -> list[Any]:
    edges = list(itertools.accumulate(sizes, initial=0))
    if is_column:
        return [leaf[start:stop] for start, stop in itertools.pairwise(edges)]
    along = _batch_dim(leaf, dim)
    if along is None or len(sizes) == 1 or leaf.shape[along] == 1:
        return [leaf] * len(sizes)
    each, rest = divmod(leaf.shape[along], edges[-1])
    if rest:
        name = path.replace("[0]", "args", 1) if path.startswith("[0]") else path.replace("[1]", "kwargs", 1)
        raise ShapeMismatchError(
            f"expected {name} to have the batch's {edges[-1]} rows on dim {along}, "
            f"but its shape is {list(leaf.shape)}",
            hint="to give every replica the whole of it, add a dim of size 1 there, or make it a buffer",
        )
    if isinstance(leaf, torch.Tensor):
        return list(leaf.split([size * each for size in sizes], along))
    return np.split(leaf, [edge * each for edge in edges[1:-1]], along)
