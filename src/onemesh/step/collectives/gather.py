"""`run.gather` of the ranks' own values."""

import numbers
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from onemesh._util import pytree
from onemesh._util.pytree import PerRow
from onemesh._util.wording import by_rank
from onemesh.errors import ShapeMismatchError
from onemesh.step.collectives import own_values, per_row
from onemesh.step.collectives.own_values import Header, TensorMeta
from onemesh.step.collectives.per_row import PackedItems
from onemesh.step.current.step import Step

_WALKED = "a list that holds tensors is gathered member by member; `om.PerRow(items)` is joined"


def gather(step: Step, x: Any, pad_value: float, warns: bool = True) -> Any:
    """All ranks' own rows, in rank order, which is that of the global batch. Fillers are left out.

    Only all ranks together can tell which lists have an item for each row. If some do, the leaves are others
    than were first told, and the headers travel once more.
    """
    is_filler, lists = step.batch is not None and not step.batch.rows, dict(per_row.candidates(step, x))
    leaves, is_leaf = _leaves(step, x, [])
    headers, others = _exchange(step, leaves, (is_filler, lists))
    if paths := per_row.lists_of_rows(step, [lists for _, lists in others], warns):
        leaves, is_leaf = _leaves(step, x, paths)
        headers, _ = _exchange(step, leaves, None)
    own_values.require_same_structure("gather", headers, _WALKED)
    real = [not is_filler for is_filler, _ in others]
    results = {
        path: _join(step, path, leaves[path], [one.leaves[path] for one in headers], real, pad_value)
        for path in headers[0].leaves  # one order, though the ranks' dicts may have several
    }
    return pytree.with_leaves(x, [results[path] for path in leaves], is_leaf)


def _leaves(step: Step, x: Any, lists_of_rows: list[str]) -> tuple[dict[str, Any], pytree.IsLeaf]:
    """What is joined by itself, by path; and the `is_leaf` that finds it."""
    named = {id(node) for path, node in pytree.nodes(x) if path in lists_of_rows} if lists_of_rows else ()

    def has_items(node: Any) -> bool:
        return isinstance(node, PerRow) or id(node) in named

    def is_leaf(node: Any) -> bool:
        return has_items(node) or _is_column(node, step.batch.held if step.batch else None)

    device, leaves = step.device.device, pytree.leaves(x, is_leaf)
    return {path: PackedItems(leaf, device) if has_items(leaf) else leaf for path, leaf in leaves}, is_leaf


def _is_strings(node: Any) -> bool:
    """`default_collate` makes a tuple of each field that is a string."""
    return type(node) is tuple and bool(node) and all(isinstance(entry, str | bytes) for entry in node)


def _is_column(node: Any, rows: int | None) -> bool:
    """Whether it is a tuple of strings, or a list without tensors that is no list of such fields."""
    if type(node) is not list:
        return _is_strings(node)
    has_fields = node and len(node) != rows and all(_is_strings(one) and len(one) == rows for one in node)
    return not (has_fields or pytree.tensors(node))


def _exchange(step: Step, leaves: dict[str, Any], extra: Any) -> tuple[list[Header], list[Any]]:
    """Each rank's header, and its `extra`."""
    mine = own_values.header(step, "gather", leaves)
    frozen = all(leaf is None or isinstance(leaf, TensorMeta) for leaf in mine.leaves.values())
    found = step.mesh.rows.exchange((mine, extra), "gather", frozen=frozen)
    own_values.require_same_batch(step, "gather", headers := [header for header, _ in found])
    return headers, [extra for _, extra in found]


def _describe(part: Any) -> str:
    if isinstance(part, TensorMeta | np.ndarray):
        return f"a {len(part.shape)}-dim {'tensor' if isinstance(part, TensorMeta) else 'array'}"
    if isinstance(part, numbers.Number | np.bool_):
        return "a number"
    if isinstance(part, PackedItems):
        return "an om.PerRow"
    return "a list" if isinstance(part, list | tuple) else "None" if part is None else "an object"


def _join(step: Step, path: str, leaf: Any, parts: list[Any], real: list[bool], pad_value: float) -> Any:
    """One leaf. `parts` has what each rank's header says of it, and `real` whether the rank has rows."""
    kinds = [_describe(part) for part in parts]
    if len(set(kinds)) > 1:
        raise ShapeMismatchError(
            f"run.gather needs one kind of value on all ranks, but x{path} is {by_rank(kinds)}",
            hint="a bare `.squeeze()` drops the row dim on a rank that holds one row: name the dim",
        )
    if isinstance(leaf, torch.Tensor):
        return _join_tensors(step, leaf, parts, real, pad_value)
    if isinstance(leaf, PackedItems):
        return leaf.join(step, parts, real)
    values = [part for part, counts in zip(parts, real, strict=True) if counts]
    if isinstance(leaf, list | tuple):
        return type(leaf)(entry for value in values for entry in value)
    if isinstance(leaf, np.ndarray):
        return _join_arrays([np.atleast_1d(value) for value in values], pad_value)
    if kinds[0] == "a number":
        return torch.as_tensor(np.array(values), device=step.device.device)
    return None if leaf is None else values


def _join_arrays(arrays: list[Any], pad_value: float) -> Any:
    widest = np.max([x.shape for x in arrays], axis=0)
    for at, x in enumerate(arrays):
        if x.shape[1:] != tuple(widest[1:]):
            gaps = [(0, gap) for gap in widest[1:] - x.shape[1:]]
            arrays[at] = np.pad(x, [(0, 0), *gaps], constant_values=pad_value)
    return np.concatenate(arrays)


def _join_tensors(
    step: Step, x: torch.Tensor, metas: list[TensorMeta], real: list[bool], pad_value: float
) -> torch.Tensor:
    """[2, 5] on one rank and [3, 7] on another -> [5, 7]."""
    shapes = {rank: meta.shape or (1,) for rank, meta in enumerate(metas) if real[rank]}
    counts = [shapes[rank][0] if rank in shapes else 0 for rank in range(len(metas))]
    widest = [max(sizes) for sizes in zip(*shapes.values(), strict=True)]
    value = torch.atleast_1d(x).to(step.device.device, own_values.common_dtype(metas))
    value = value[tuple(slice(size) for size in widest)]  # a filler may be wider than any real row
    gaps = [gap for size, wide in zip(value.shape[1:], widest[1:], strict=True) for gap in (wide - size, 0)]
    if any(gaps):
        value = F.pad(value, gaps[::-1], value=pad_value)
    return own_values.all_gather(step, value, counts, any(meta.requires_grad for meta in metas)).to(x.device)
