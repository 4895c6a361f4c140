"""Take apart, and put together, batches whose rows were collated apart. They have the rows on dim 0."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from onemesh._util import pytree
from onemesh._util.fields import attributes
from onemesh._util.pytree import PerRow
from onemesh.errors import Error, ShapeMismatchError
from onemesh.step.data.digest import digest

Tensor = torch.Tensor
Path = tuple[Any, ...]

_DEEPEST = 12
SEES_ALL = "leave out `om.local_map`, so that the function sees all samples"


def _is_array(node: Any) -> bool:
    return isinstance(node, Tensor | np.ndarray)


def _is_sequence(node: Any) -> bool:
    return isinstance(node, list | tuple) and not hasattr(node, "_fields") and type(node) is not torch.Size


def _members(node: Any, path: Path) -> dict[Any, Any] | None:
    if _is_array(node) or len(path) > _DEEPEST:
        return None
    members = pytree.children(node)
    return attributes(node) or None if members is None else members


def _ends(node: Any, stops: Callable[[Path, Any], bool], path: Path = ()) -> Iterator[tuple[Path, Any, bool]]:
    """Each part of a batch at which the walk `stops`, and each other that has no members."""
    if stops(path, node):
        yield path, node, True
    elif members := _members(node, path):
        for name, member in members.items():
            yield from _ends(member, stops, (*path, name))
    else:
        yield path, node, False


def at(batch: Any, path: Path) -> Any:
    for depth, name in enumerate(path):
        batch = (_members(batch, path[:depth]) or {}).get(name)
    return batch


def replaced(node: Any, new: Mapping[Path, Any], path: Path = ()) -> Any:
    """A batch with other values at some paths."""
    if path in new:
        return new[path]
    if not any(one[: len(path)] == path for one in new):
        return node
    members = {name: replaced(one, new, (*path, name)) for name, one in (_members(node, path) or {}).items()}
    if pytree.children(node) is not None:
        return pytree.rebuild(node, members)
    twin = copy.copy(node)
    for name, member in members.items():
        object.__setattr__(twin, name, member)
    return twin


def by_default_collate(path: Path, node: Any) -> bool:
    """Whether a part of what `default_collate` made has the rows."""
    return isinstance(node, Tensor) or (
        _is_sequence(node) and bool(node) and isinstance(node[0], str | bytes)
    )


class Finder:
    """Tells which parts of a function's batches have the rows.

    A list may have an entry for each row, or for each field. Where there is such a doubt, it looks once at
    what the function makes of twice as many samples.
    """

    def __init__(self) -> None:
        self._known: dict[Path, bool] = {}

    def __call__(self, count: int, twice: Callable[[], Any], path: Path, node: Any) -> bool:
        if not (node.ndim if _is_array(node) else _is_sequence(node) and (path or type(node) is not tuple)):
            return False
        if path not in self._known:
            if isinstance(node, PerRow) or (_is_array(node) and len(node) == count):
                return True
            if not len(node):
                return True
            self._known[path] = _grows(node, at(twice(), path), path)
        return self._known[path]


def _grows(node: Any, twice: Any, path: Path) -> bool:
    if not isinstance(twice, type(node)) or len(twice) != len(node):
        return True
    if _is_array(node) and node.shape != twice.shape:
        raise ShapeMismatchError(
            f"a collate_fn of om.local_map must put the rows on dim 0, but {name_of(path)} is "
            f"{list(node.shape)}, and {list(twice.shape)} for twice the samples",
            hint=SEES_ALL,
        )
    return _is_array(node) and digest(node) != digest(twice)


def name_of(path: Path) -> str:
    return "batch" + "".join(f"[{name!r}]" for name in path)


def outline(batch: Any, has_rows: Callable[[Path, Any], bool]) -> tuple[dict[Path, Any], dict[str, str]]:
    """The parts that have the rows; and in words, by their names, all that must agree for a join."""
    parts, words = {}, {}
    for path, node, with_rows in _ends(batch, has_rows):
        if with_rows:
            parts[path] = node
            word = f"{['rows', *node.shape[1:]]} in {node.dtype}" if _is_array(node) else "a list of rows"
        else:
            word = f"an array with checksum {digest(node)}" if _is_array(node) else repr(node)
        words[name_of(path)] = word
    return parts, words


def disagreement(words: Sequence[dict[str, str]], among: str) -> Error | None:
    """The error for batches that cannot be joined."""
    for other in words:
        if other != words[0]:
            name = next(name for name in (*words[0], *other) if words[0].get(name) != other.get(name))
            found = [one.get(name, "missing").replace("'rows'", "rows") for one in (words[0], other)]
            return ShapeMismatchError(
                f"what a collate_fn of om.local_map makes must agree in all but dim 0, but among {among} "
                f"{name} is {found[0]} and {found[1]}",
                hint=f"pad to a size that does not depend on the samples, or {SEES_ALL}",
            )
    return None


def end_to_end(pieces: Sequence[Any]) -> Any:
    if isinstance(pieces[0], Tensor):
        return torch.cat(list(pieces))
    if isinstance(pieces[0], np.ndarray):
        return np.concatenate(pieces)
    return type(pieces[0])(entry for piece in pieces for entry in piece)


def sliced(batch: Any, paths: Collection[Path], span: range) -> Any:
    """Some rows of a batch."""
    parts = {path: at(batch, path) for path in paths}
    rows = {path: part[span.start : span.stop] for path, part in parts.items()}
    return replaced(
        batch, {path: PerRow(one) if type(parts[path]) is PerRow else one for path, one in rows.items()}
    )
