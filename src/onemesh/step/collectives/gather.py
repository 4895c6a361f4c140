"""`run.gather`."""

import contextlib
import numbers
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from onemesh._util import pytree
from onemesh._util.pytree import PerRow
from onemesh._util.wording import by_rank
from onemesh.errors import ShapeMismatchError
from onemesh.step.collectives import header, nodes, per_row
from onemesh.step.collectives.header import Header, Outline
from onemesh.step.collectives.per_row import Items
from onemesh.step.current.step import Step

_SUSPECTS = "?"  # the path under which a header tells of them


def _is_strings(node: Any) -> bool:
    return type(node) is tuple and bool(node) and all(isinstance(entry, str | bytes) for entry in node)


def _is_column(step: Step, node: Any) -> bool:
    """Whether a sequence has an entry per row. Collating gives a tuple for each field that is a string."""
    if type(node) not in (list, tuple):
        return False
    if _is_strings(node):
        return True
    if isinstance(node, tuple) or pytree.tensors(node):
        return False
    held = step.batch.held if step.batch else None
    return len(node) == held or not node or not all(_is_strings(e) and len(e) == held for e in node)


def gather(step: Step, x: Any, pad_value: float, quiet: bool = False) -> Any:
    """All ranks' own rows, in rank order, which is that of the global batch. A `quiet` one doubts nothing."""
    suspects, headers = dict(per_row.suspects(step, x)), None
    with contextlib.suppress(ShapeMismatchError):  # as for lists whose lengths follow the rows
        leaves, is_leaf = _leaves(step, x, [])
        headers = header.exchange(
            step, "gather", [*leaves.items(), *([(_SUSPECTS, suspects)] * bool(suspects))]
        )
    if headers is None or suspects:
        theirs = (
            [h.leaves[_SUSPECTS] for h in headers] if headers else step.mesh.rows.exchange(suspects, "gather")
        )
        if (lists := per_row.judge(step, theirs, quiet)) or headers is None:
            leaves, is_leaf = _leaves(step, x, lists)
            headers = _exchange(step, leaves)
    paths = [path for path in headers[0].leaves if path != _SUSPECTS]
    results = {path: _leaf(step, path, leaves[path], headers, pad_value) for path in paths}
    return pytree.with_leaves(x, [results[path] for path in leaves], is_leaf)


def _leaves(step: Step, x: Any, lists: list[str]) -> tuple[dict[str, Any], pytree.IsLeaf]:
    """What is joined by itself, by path. The sequences at the paths in `lists` have an item for each row."""
    whole = {id(node) for path, node in pytree.nodes(x) if path in lists} if lists else set()

    def has_items(node: Any) -> bool:
        return isinstance(node, PerRow) or id(node) in whole

    def is_leaf(node: Any) -> bool:
        return has_items(node) or _is_column(step, node)

    leaves = pytree.leaves(x, is_leaf)
    return {
        path: Items(leaf, step.device.device) if has_items(leaf) else leaf for path, leaf in leaves
    }, is_leaf


def _exchange(step: Step, leaves: dict[str, Any]) -> list[Header]:
    try:
        return header.exchange(step, "gather", list(leaves.items()))
    except ShapeMismatchError as error:
        error.hint = "a list that holds tensors is gathered member by member; `om.PerRow(items)` is joined"
        raise


def _describe(part: Any) -> str:
    if isinstance(part, Outline | np.ndarray):
        return f"a {len(part.shape)}-dim {'tensor' if isinstance(part, Outline) else 'array'}"
    if isinstance(part, numbers.Number | np.bool_):
        return "a number"
    if isinstance(part, Items):
        return "an om.PerRow"
    return "a list" if isinstance(part, list | tuple) else "None" if part is None else "an object"


def _leaf(step: Step, path: str, leaf: Any, headers: list[Header], pad_value: float) -> Any:
    parts = [one.leaves[path] for one in headers]
    kinds = [_describe(part) for part in parts]
    if len(set(kinds)) > 1:
        raise ShapeMismatchError(
            f"run.gather needs one kind of value on all ranks, but x{path} is {by_rank(kinds)}",
            hint="a bare `.squeeze()` drops the row dim on a rank that holds one row: name the dim",
        )
    if isinstance(leaf, torch.Tensor):
        return _tensor(step, leaf, parts, headers, pad_value)
    if isinstance(leaf, Items):
        return leaf.join(step, parts, [not one.is_filler for one in headers])
    real = [part for part, one in zip(parts, headers, strict=True) if not one.is_filler]
    if isinstance(leaf, list | tuple):
        return type(leaf)(entry for part in real for entry in part)
    if isinstance(leaf, np.ndarray):
        return _array([np.atleast_1d(part) for part in real], pad_value)
    if kinds[0] == "a number":
        return torch.as_tensor(np.array(real), device=step.device.device)
    return None if leaf is None else real


def _array(parts: list[Any], pad_value: float) -> Any:
    widest = np.max([part.shape for part in parts], axis=0)
    padded = [
        part
        if part.shape[1:] == tuple(widest[1:])
        else np.pad(part, [(0, 0), *((0, n) for n in widest[1:] - part.shape[1:])], constant_values=pad_value)
        for part in parts
    ]
    return np.concatenate(padded)


def _tensor(
    step: Step, x: torch.Tensor, parts: list[Outline], headers: list[Header], pad_value: float
) -> Any:
    shapes = [part.shape or (1,) for part in parts]
    counts = [0 if one.is_filler else shape[0] for shape, one in zip(shapes, headers, strict=True)]
    real = [shape for shape, one in zip(shapes, headers, strict=True) if not one.is_filler]
    widest = [max(sizes) for sizes in zip(*real, strict=True)]
    value = torch.atleast_1d(x).to(step.device.device, header.common_dtype(parts))
    value = value[tuple(slice(size) for size in widest)]  # a filler may be wider than any real row
    if list(value.shape[1:]) != widest[1:]:
        gaps = [
            gap for size, wide in zip(value.shape[1:], widest[1:], strict=True) for gap in (wide - size, 0)
        ]
        value = F.pad(value, gaps[::-1], value=pad_value)
    return nodes.join(step, value, counts, any(part.requires_grad for part in parts)).to(x.device)
