"""Which rows a rank or a microbatch has, and how to slice them out of a collated batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from onemesh._util import pytree
from onemesh._util.fields import attributes, fields
from onemesh._util.pytree import PerRow
from onemesh.errors import InvalidArgumentError, ShapeMismatchError, require_integer

_COLLATE_APART = (
    "let the loader collate each part by itself: `run.loader(..., microbatch=k)`, in place of "
    "`run.microbatches`"
)


def share(rows: int, rank: int, world_size: int) -> range:
    """The rows of a global batch that `rank` holds. The first ranks take one more where some are over."""
    each, over = divmod(rows, world_size)
    return range(rank * each + min(rank, over), (rank + 1) * each + min(rank + 1, over))


def or_filler(rows: range) -> range:
    """`rows`, or the first row of the batch as a filler if there are none."""
    return rows or range(1)


@dataclass(frozen=True)
class Division:
    """How to cut a batch into microbatches: with at most `size` rows on a rank, or into so many `parts`."""

    size: int | None
    parts: int | None

    @classmethod
    def of(cls, size: int | None, parts: int | None, name: str) -> "Division":
        """From a script's arguments, the first of which has that `name`."""
        if (size is None) == (parts is None):
            raise InvalidArgumentError(
                f"microbatches need either {name}, the most rows on a rank, or `parts=`, their number, "
                f"but {'neither was' if size is None else 'both were'} given"
            )
        if parts is None:
            return cls(require_integer(name, size, 1), None)
        return cls(None, require_integer("parts", parts, 1))

    def __str__(self) -> str:
        return f"in {self.parts} parts" if self.parts else f"at most {self.size} on a rank"

    def spans(self, rows: int, ranks: int) -> list[range]:
        """The rows of each microbatch."""
        if self.parts is not None:
            return [share(rows, part, self.parts) for part in range(min(self.parts, rows))]
        most = (self.size or rows) * ranks
        return [range(rows)[start : start + most] for start in range(0, rows, most)]


def _is_array(node: Any) -> bool:
    return isinstance(node, torch.Tensor | np.ndarray) and node.ndim > 0


def _arrays(node: Any) -> list[Any]:
    return [leaf for _, leaf in pytree.leaves(node) if _is_array(leaf)]


def may_have_rows(batch: Any, total: int) -> bool:
    """Whether some array or sequence in a batch has `total` entries."""
    nodes = (node for _, node in pytree.nodes(batch) if _is_array(node) or isinstance(node, list | tuple))
    return any(len(node) == total for node in nodes)


def count(batch: Any) -> int:
    """The rows in a collated batch: the length of a `PerRow`, or of the first of its outermost fields."""
    for _, leaf in pytree.leaves(batch, lambda node: isinstance(node, PerRow)):
        if isinstance(leaf, PerRow):
            return len(leaf)
    level = [batch]
    while level:
        for node in level:
            if _is_array(node):
                return len(node)
        for node in level:
            plain = isinstance(node, list) and not _arrays(node)
            if plain or (isinstance(node, tuple) and node and all(isinstance(e, str) for e in node)):
                return len(node)
        lists = [node for node in level if isinstance(node, list) and node is not batch]
        for node in lists:  # one of ragged tensors, such as images, has an entry for each row
            if len({x.shape if len(lists) > 1 else len(x) for x in _arrays(node)}) > 1:
                return len(node)
        level = [child for node in level for child in (pytree.children(node) or {}).values()]
    raise InvalidArgumentError(
        f"expected a batch with rows, but this {type(batch).__name__} holds no tensor, array or list",
        hint="pass tensors whose dim 0 holds the rows, alone or in a tuple, dict or dataclass; or "
        + _COLLATE_APART,
    )


# What earlier batches showed of each sequence in them: its fixed length, or None if it has an entry per row.
Memory = dict[object, int | None]


def slice_rows(batch: Any, total: int, rows: range, memory: Memory) -> Any:
    """Some `rows` of a collated batch that has `total`. Single values and tensors of [1, ...] stay whole."""
    some, divides, found_rows = slice(rows.start, rows.stop), len(rows) < total, False

    def sliced(node: Any, path: str) -> Any:
        nonlocal found_rows
        if _is_array(node):
            if len(node) not in (1, total):
                raise ShapeMismatchError(
                    f"expected {total} rows on dim 0, but batch{path} has the shape {list(node.shape)}",
                    hint="put rows on dim 0 (transpose time-first data later), and keep shared tensors out "
                    f"of a batch; or {_COLLATE_APART}",
                )
            found_rows |= len(node) == total
            return node[some] if len(node) == total else node
        members = pytree.children(node)
        if members is None:
            if total > 1 and not isinstance(node, torch.Tensor) and _holds_rows(node, total, divides):
                raise InvalidArgumentError(
                    f"batch{path} is a {type(node).__name__} that holds rows, and onemesh cannot cut it",
                    hint=f"make it a dataclass, a dict or a tuple; or {_COLLATE_APART}",
                )
            return node
        if isinstance(node, PerRow) and len(node) != total:
            raise ShapeMismatchError(
                f"expected an item for each of the {total} rows, but the PerRow batch{path} has {len(node)}"
            )
        plain = type(node) in (list, tuple) and node
        if isinstance(node, PerRow) or (plain and _lists_rows(node, total, memory, path)):
            found_rows = True
            return type(node)(node[some])
        return pytree.rebuild(node, {name: sliced(one, f"{path}[{name!r}]") for name, one in members.items()})

    part = sliced(batch, "")
    if divides and not found_rows:
        raise ShapeMismatchError(
            f"expected {total} rows on dim 0 to cut the batch, but nothing in this "
            f"{type(batch).__name__} has as many",
            hint=_COLLATE_APART,
        )
    return part


def _holds_rows(thing: Any, total: int, deep: bool) -> bool:
    arrays = [*attributes(thing).values(), *(fields(thing).values() if deep else ())]
    return any(_is_array(array) and len(array) == total for array in arrays)


def _lists_rows(sequence: Any, total: int, memory: Memory, path: str) -> bool:
    """Whether a sequence has an entry per row, and not fields that are as many by chance."""
    name = path, type(sequence), type(sequence[0]), getattr(sequence[0], "ndim", None)
    if len(sequence) != total:
        memory[name] = len(sequence)
        return False
    if memory.get(name, -1) in (None, total):
        return memory[name] is None
    found = _looks_per_row(sequence, total, path)
    if found and total > 1:
        memory[name] = None
    return found


def _looks_per_row(sequence: Any, total: int, path: str) -> bool:
    """The same by its entries alone, where no earlier batch of another size has shown it."""
    if any(_is_array(entry) and len(entry) == total for entry in sequence):
        if not all(_is_array(entry) for entry in sequence):
            return False
        if any(len(entry) not in (1, total) for entry in sequence):
            return True
        alike = len({(entry.ndim, entry.dtype) for entry in sequence}) == 1
        if path and alike and total > 1:
            raise ShapeMismatchError(
                f"batch{path} holds {total} tensors with {total} entries each, so either could be the rows",
                hint="say which: `om.PerRow(items)` for an item per row, or a dict for fields",
            )
        return False
    columns = list if isinstance(sequence, list) else list | tuple
    arrays = _arrays(sequence)
    if arrays and all(isinstance(entry, columns) and len(entry) == total for entry in sequence):
        return False
    if arrays:
        fields = isinstance(sequence, tuple) and len({type(entry) for entry in sequence}) > 1
        return not fields and any(len(array) != total for array in arrays)
    return isinstance(sequence, list) or all(isinstance(entry, str | bytes) for entry in sequence)
