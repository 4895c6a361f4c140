"""Find and replace the tensors of a batch, also inside plain objects such as a batch of graphs."""

import copy
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from onemesh._util import pytree

_PLAIN = frozenset((int, float, bool, str, bytes, type(None)))
_OBJECTS_DEEP = 3


def fields(data: Any) -> dict[str, torch.Tensor]:
    """Every tensor of a collated batch by path, such as `['graph'].x`."""
    found: dict[str, torch.Tensor] = {}
    _collect(data, "", found, ())
    return found


def _collect(node: Any, path: str, found: dict[str, torch.Tensor], inside: tuple[int, ...]) -> None:
    if isinstance(node, torch.Tensor):
        found[path] = node
    elif (members := pytree.children(node)) is not None:
        for name, member in members.items():
            if type(member) not in _PLAIN:
                _collect(member, f"{path}[{name!r}]", found, inside)
    elif len(inside) < _OBJECTS_DEEP and id(node) not in inside:
        for name, member in attributes(node).items():
            if type(member) not in _PLAIN:
                _collect(member, f"{path}.{name}", found, (*inside, id(node)))


def attributes(node: Any) -> dict[str, Any]:
    """What an object holds. Classes, modules and data sets hold nothing of a batch."""
    if isinstance(node, type | ModuleType | torch.nn.Module | torch.utils.data.Dataset):
        return {}
    slots = getattr(type(node), "__slots__", ())
    held = {name: getattr(node, name, None) for name in slots if not name.startswith("__")}
    return {**held, **getattr(node, "__dict__", {})}


def map_fields(function: Callable[[Any], Any], node: Any, is_leaf: pytree.IsLeaf, depth: int = 0) -> Any:
    """`node` with `function` applied to each tensor and each container that `is_leaf`, as a copy."""
    if type(node) in _PLAIN:
        return node
    if isinstance(node, torch.Tensor) or is_leaf(node):
        return function(node)
    if isinstance(node, torch.nn.utils.rnn.PackedSequence):
        return node
    if (members := pytree.children(node)) is not None:
        return pytree.rebuild(
            node, {name: map_fields(function, one, is_leaf, depth) for name, one in members.items()}
        )
    if hasattr(type(node), "stores"):  # torch_geometric's, whose parts point back at the whole
        return copy.copy(node).apply(function)
    held = {name: one for name, one in attributes(node).items() if depth < _OBJECTS_DEEP and fields(one)}
    twin = copy.copy(node) if held else node
    for name, one in held.items():
        object.__setattr__(twin, name, map_fields(function, one, is_leaf, depth + 1))
    return twin
