"""For the hint of a device fault: search the running objects for the tensor that is on the wrong device."""

import collections
from collections.abc import Iterator
from typing import Any

import torch

from onemesh._util import callsite
from onemesh._util.callsite import Line, place
from onemesh.tools.virtual_gpu.labels import label_of, storage_of

_SEARCH_LIMIT = 50_000


def show(line: Line | None) -> str | None:
    """`train.py:47`."""
    return place(*line) if line else None


def attribute_of(wanted: torch.Tensor) -> tuple[str, bool] | None:
    """The attribute that holds a tensor or its source, such as `Net.blocks[0].table`.

    Searches the objects whose methods are running. The flag says whether `module.to()` would move it.
    """
    storage, label = storage_of(wanted), label_of(wanted)
    source = None
    for path, tensor, registered in _attributes():
        if storage_of(tensor) is storage:
            return path, registered
        if source is None and label is not None and label.origin and label_of(tensor) is label:
            source = path, registered
    return source


def in_replica() -> bool:
    """Whether a replica of a `DataParallel` is running."""
    return any(isinstance(owner, torch.nn.Module) and "_is_replica" in vars(owner) for owner in _owners())


def state_stayed_behind() -> bool:
    """Whether a running optimizer has state that is not with its parameter. Counters may be anywhere."""
    pairs = (
        (label_of(parameter), label_of(value))
        for owner in _owners()
        if isinstance(owner, torch.optim.Optimizer)
        for parameter, state in getattr(owner, "state", {}).items()
        if isinstance(parameter, torch.Tensor) and isinstance(state, dict)
        for value in state.values()
        if isinstance(value, torch.Tensor) and value.dim()
    )
    return any(own and other and own.place != other.place for own, other in pairs)


def _owners() -> list[Any]:
    """The modules, optimizers and user's objects whose methods are running, the innermost first."""
    owners = []
    for frame in callsite.frames():
        owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
        if isinstance(owner, torch.nn.Module | torch.optim.Optimizer) or (
            owner is not None and callsite.owner(frame.f_code.co_filename) is callsite.Owner.USER
        ):
            owners.append(owner)
    return owners


def _attributes() -> Iterator[tuple[str, torch.Tensor, bool]]:
    """Breadth first, each tensor in those objects: its path, itself, and whether it is registered."""
    seen: set[int] = set()
    for owner in reversed(_owners()):  # the outermost gives the fullest path
        if isinstance(owner, torch.nn.DataParallel):
            continue
        if isinstance(owner, torch.nn.parallel.DistributedDataParallel):
            owner = getattr(owner, "module", owner)
        queue = collections.deque([(type(owner).__name__, owner, isinstance(owner, torch.nn.Module))])
        while queue and len(seen) < _SEARCH_LIMIT:
            path, node, registered = queue.popleft()
            if isinstance(node, torch.Tensor):
                yield path, node, registered
            elif id(node) not in seen:
                seen.add(id(node))
                queue += [
                    (path + step, member, registered and moves) for step, member, moves in _members(node)
                ]


def _members(node: Any) -> Iterator[tuple[str, Any, bool]]:
    if isinstance(node, list | tuple):
        yield from ((f"[{index}]", member, False) for index, member in enumerate(node[:1000]))
    elif isinstance(node, dict):
        yield from ((f"[{key!r}]", member, False) for key, member in list(node.items())[:1000])
    elif isinstance(node, torch.nn.Module) or _is_users(node):
        for name, member in list(getattr(node, "__dict__", {}).items()):
            if name in ("_parameters", "_buffers", "_modules"):
                yield from ((f".{key}", value, True) for key, value in member.items())
            elif name not in ("_flat_weights", "_former_parameters"):  # second names of parameters
                yield f".{name}", member, False


def _is_users(node: Any) -> bool:
    methods = vars(type(node)).values()
    return any(
        hasattr(method, "__code__") and callsite.owner(method.__code__.co_filename) is callsite.Owner.USER
        for method in methods
    )
