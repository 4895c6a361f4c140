"""Walk trees of mappings, sequences and dataclasses, keeping their types.

torch's pytree treats every unregistered class as a leaf, among them users' dataclasses and
tokenizers' `BatchEncoding`, and registering them would change torch for the whole process.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import torch

IsLeaf = Callable[[Any], bool]


class PerRow(list[Any]):
    """A list with one item for each row, such as an image's boxes. Each item is kept whole.

    `run.gather` joins such lists, `run.split` and `run.microbatches` cut them, and `om.DataParallel`
    does both.

    Example:
        ```py
        detections = run.gather(om.PerRow(detector(images)))  # one dict for each image of the global batch
        ```
    """


def children(node: Any) -> dict[Any, Any] | None:
    """A container's members by key, index or field name; None for anything else."""
    if isinstance(node, torch.Tensor | torch.Size):
        return None
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if isinstance(node, Mapping):
        return dict(node.items())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def rebuild(node: Any, members: dict[Any, Any]) -> Any:
    """A container like `node` that holds `members`, which has the keys of `children(node)`."""
    kind = type(node)
    if kind is dict:
        return members
    if isinstance(node, list | tuple):
        return kind(*members.values()) if hasattr(node, "_fields") else kind(list(members.values()))
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return kind(members)
    twin = _own_copy(node)
    for key, value in members.items():
        if isinstance(twin, MutableMapping):
            twin[key] = value
        else:
            object.__setattr__(twin, key, value)  # frozen dataclasses too
    return twin


def _own_copy(node: Any) -> Any:
    """A shallow copy in which members can be replaced, wherever a mapping keeps them."""
    twin, held = copy.copy(node), getattr(node, "__dict__", {})
    if held is node:  # a dict whose items are its attributes
        object.__setattr__(twin, "__dict__", twin)
    elif held and isinstance(node, MutableMapping) and not isinstance(node, dict):
        inner = {name: one for name, one in held.items() if isinstance(one, dict)}
        vars(twin).update({name: copy.copy(one) for name, one in inner.items()})
    return twin


def map_leaves(function: Callable[[Any], Any], tree: Any, is_leaf: IsLeaf | None = None) -> Any:
    """`tree` with each leaf replaced by `function(leaf)`. Containers that `is_leaf` accepts are leaves."""
    members = None if is_leaf and is_leaf(tree) else children(tree)
    if members is None:
        return function(tree)
    return rebuild(tree, {key: map_leaves(function, value, is_leaf) for key, value in members.items()})


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """`tree` with each tensor replaced by `function(tensor)`."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


def leaves(tree: Any, is_leaf: IsLeaf | None = None, path: str = "") -> list[tuple[str, Any]]:
    """Each leaf with its path, such as `['audio'][0]`, in the order of `map_leaves`."""
    members = None if is_leaf and is_leaf(tree) else children(tree)
    if members is None:
        return [(path, tree)]
    return [pair for key, value in members.items() for pair in leaves(value, is_leaf, f"{path}[{key!r}]")]


def nodes(tree: Any, path: str = "") -> list[tuple[str, Any]]:
    """Each container and each leaf with its path, outermost first."""
    members = (children(tree) or {}).items()
    return [(path, tree), *(pair for key, value in members for pair in nodes(value, f"{path}[{key!r}]"))]


def tensors(tree: Any) -> list[torch.Tensor]:
    """The tensors in `tree`, in order."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    members = tree if isinstance(tree, list | tuple) else (children(tree) or {}).values()
    return [tensor for member in members for tensor in tensors(member)]


def with_leaves(tree: Any, values: Iterable[Any], is_leaf: IsLeaf | None = None) -> Any:
    """`tree` with its leaves replaced by `values`, in order."""
    supply = iter(values)
    return map_leaves(lambda _: next(supply), tree, is_leaf)
