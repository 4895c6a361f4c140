"""Take apart, and put together, batches whose rows were collated apart.

A *column* is a tensor, array or list in a batch that has the rows on dim 0, and so grows with the samples.
All else, such as a list of the classes' names, must be equal in the batches that are joined.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from onemesh._util import pytree
from onemesh._util.fields import attributes
from onemesh._util.pytree import PerRow
from onemesh.errors import Error, ShapeMismatchError
from onemesh.step.data.digest import digest

Path = tuple[Any, ...]  # the keys, indices and attributes that lead to a part of a batch
Columns = dict[Path, Any]

_DEEPEST = 12
SEES_ALL = "leave out `om.local_map`, so that the function sees all samples"


def _is_array(node: Any) -> bool:
    return isinstance(node, torch.Tensor | np.ndarray)


def _is_sequence(node: Any) -> bool:
    return isinstance(node, list | tuple) and not hasattr(node, "_fields") and type(node) is not torch.Size


def _members(node: Any) -> dict[Any, Any]:
    """Those of a container, or the attributes of an object."""
    members = {} if _is_array(node) else pytree.children(node)
    return attributes(node) if members is None else members


def _name(path: Path) -> str:
    return "batch" + "".join(f"[{name!r}]" for name in path)


def find(batch: Any, is_column: Callable[[Path, Any], bool]) -> tuple[Columns, dict[str, str]]:
    """The columns of a batch; and its *outline*, which says in words all that must agree for a join."""
    columns, outline = {}, {}

    def visit(node: Any, path: Path) -> None:
        if is_column(path, node):
            columns[path] = node
            words = f"{['rows', *node.shape[1:]]} in {node.dtype}" if _is_array(node) else "a list of rows"
            outline[_name(path)] = words.replace("'rows'", "rows")
        elif len(path) <= _DEEPEST and (members := _members(node)):
            for name, member in members.items():
                visit(member, (*path, name))
        else:
            outline[_name(path)] = f"an array with checksum {digest(node)}" if _is_array(node) else repr(node)

    visit(batch, ())
    return columns, outline


def of_default_collate(path: Path, node: Any) -> bool:
    """Whether a part of what `default_collate` made is a column."""
    is_strings = _is_sequence(node) and bool(node) and isinstance(node[0], str | bytes)
    return is_strings or isinstance(node, torch.Tensor)


def of_function(known: dict[Path, bool], rows: int, twice: Callable[[], Any], path: Path, node: Any) -> bool:
    """Whether a part of what any other function made of so many `rows` is a column.

    A list may have an entry for each row, or for each field. So it is compared with what the function makes
    of `twice` as many samples. That happens once for each path, and is `known` from then on.
    """
    if not (node.ndim if _is_array(node) else _is_sequence(node) and (path or type(node) is not tuple)):
        return False
    if path not in known:
        if isinstance(node, PerRow) or not len(node) or (_is_array(node) and len(node) == rows):
            return True
        known[path] = _grows(node, at(twice(), path), path)
    return known[path]


def _grows(node: Any, twice: Any, path: Path) -> bool:
    if not isinstance(twice, type(node)) or len(twice) != len(node):
        return True
    if _is_array(node) and node.shape != twice.shape:
        raise ShapeMismatchError(
            f"a collate_fn of om.local_map must put the rows on dim 0, but {_name(path)} is "
            f"{list(node.shape)}, and {list(twice.shape)} for twice the samples",
            hint=SEES_ALL,
        )
    return _is_array(node) and digest(node) != digest(twice)


def mismatch(outlines: Sequence[dict[str, str]], among: str) -> Error | None:
    """The error for batches that cannot be joined."""
    first = outlines[0]
    for other in (one for one in outlines if one != first):
        name = next(name for name in (*first, *other) if first.get(name) != other.get(name))
        return ShapeMismatchError(
            f"what a collate_fn of om.local_map makes must agree in all but dim 0, but among {among} "
            f"{name} is {first.get(name, 'missing')} and {other.get(name, 'missing')}",
            hint=f"pad to a size that does not depend on the samples, or {SEES_ALL}",
        )
    return None


def at(batch: Any, path: Path) -> Any:
    for name in path:
        batch = _members(batch).get(name)
    return batch


def replaced(node: Any, columns: Columns, path: Path = ()) -> Any:
    """A copy of a batch with other columns."""
    if path in columns:
        return columns[path]
    if not any(one[: len(path)] == path for one in columns):
        return node
    members = {name: replaced(one, columns, (*path, name)) for name, one in _members(node).items()}
    if pytree.children(node) is not None:
        return pytree.rebuild(node, members)
    twin = copy.copy(node)
    for name, member in members.items():
        object.__setattr__(twin, name, member)
    return twin


def concatenated(pieces: Sequence[Any]) -> Any:
    if isinstance(pieces[0], torch.Tensor):
        return torch.cat(list(pieces))
    if isinstance(pieces[0], np.ndarray):
        return np.concatenate(pieces)
    return type(pieces[0])(entry for piece in pieces for entry in piece)


def sliced(batch: Any, columns: Columns, span: range) -> Any:
    """Some rows of a batch that has these columns."""
    rows = {path: column[span.start : span.stop] for path, column in columns.items()}
    return replaced(batch, rows | {at: PerRow(rows[at]) for at in rows if type(columns[at]) is PerRow})
