"""Tell a sequence with one item for each row from one with fixed members, such as one for each layer.

A length that equals the number of rows may do so by chance. Where neither the type, the shares nor an earlier
call tells, the call is refused.
"""

from typing import Any

import numpy as np
import torch

from onemesh._util import pytree
from onemesh._util.pytree import PerRow
from onemesh.errors import InvalidArgumentError

__all__ = ["PerRow", "Sequences", "batch_dim"]  # stored pickles look for PerRow here


def batch_dim(leaf: Any, dim: int) -> int | None:
    """The dim of `leaf` that holds the rows. Lengths have only one, even where sequences come first."""
    if not isinstance(leaf, torch.Tensor | np.ndarray) or leaf.ndim == 0:
        return None
    return dim % leaf.ndim if -leaf.ndim <= dim < leaf.ndim else 0


def _arrays(node: Any) -> list[Any]:
    return [leaf for _, leaf in pytree.leaves(node) if isinstance(leaf, torch.Tensor | np.ndarray)]


def _has_rows(array: Any, rows: int, dim: int) -> bool:
    along = batch_dim(array, dim)
    return along is not None and array.shape[along] == rows


def _is_plain(node: Any) -> bool:
    return isinstance(node, list) or type(node) is tuple  # a named tuple's members are fixed


def _unclear(path: str, node: Any) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"om.DataParallel cannot tell whether {path} holds an item for each row: it is a "
        f"{type(node).__name__} of {len(node)}, and there are {len(node)} rows, perhaps by chance",
        hint="put an item for each row in `om.PerRow(items)`, and fixed members in a dict, a named tuple or "
        "a `torch.Size`",
    )


class Sequences:
    """Decides which of the lists and tuples that one module takes and returns have an item for each row."""

    def __init__(self) -> None:
        # The path and length of each that had another length than the rows. A short last batch may match it.
        self._fixed: set[tuple[str, int]] = set()

    def splits(self, node: Any, sizes: list[int], dim: int, path: str) -> bool:
        """Whether an argument holds an item for each row, such as a file name."""
        rows = sum(sizes)
        if isinstance(node, PerRow):
            return True
        if not _is_plain(node):
            return False
        if len(node) != rows:
            self._fixed.add((path, len(node)))
        if (path, len(node)) in self._fixed or len(sizes) == 1:
            return False
        if arrays := _arrays(node):
            if isinstance(node, tuple) and all(_has_rows(array, rows, dim) for array in arrays):
                return False  # such as an LSTM's state
            raise _unclear(path, node)
        may_be_size = isinstance(node, tuple) and all(isinstance(item, int | float) for item in node)
        # In a square of lists, `default_collate` puts the rows innermost, and a script outermost.
        if may_be_size or all(_is_plain(item) and len(item) == rows for item in node):
            raise _unclear(path, node)
        return True

    def joins(self, outputs: list[Any], rows: list[int], dim: int, path: str) -> bool:
        """Whether the replicas' sequences are to be put end to end."""
        if all(isinstance(output, PerRow) for output in outputs):
            return True
        if not all(map(_is_plain, outputs)):
            return False
        lengths = [len(output) for output in outputs]
        fits, lists = lengths == rows, all(isinstance(output, list) for output in outputs)
        if fits and len(set(rows)) > 1:  # fixed members would be as many in each replica
            return True
        texts = all(isinstance(item, str | bytes) for output in outputs for item in output)
        if texts and any(output != outputs[0] for output in outputs):
            return fits or lists
        if not fits and len(set(lengths)) == 1:
            self._fixed.add((path, lengths[0]))
        if not fits or not (lists or texts) or (path, lengths[0]) in self._fixed:
            return False
        if len(outputs) > 1:
            raise _unclear(path, outputs[0])
        arrays = _arrays(outputs)  # of one replica, both ways give the same values
        return not (arrays and all(_has_rows(array, rows[0], dim) for array in arrays))
