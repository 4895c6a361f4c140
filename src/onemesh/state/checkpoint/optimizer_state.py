"""An optimizer's state dict, keyed by parameter name: positions change with the code, and names do not."""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from onemesh._torch.module_state import plain_names
from onemesh.errors import CheckpointError
from onemesh.state.checkpoint import encoding
from onemesh.state.checkpoint.load_planner import LoadPlanner, key_differences
from onemesh.state.checkpoint.members import Member

# These choose an implementation for the device at hand, so the script's choice stands.
_IMPLEMENTATION = ("foreach", "fused", "capturable")


def parameter_names(members: list[Member]) -> dict[int, str]:
    """By `id`, the names of the state's parameters: `model/layer.weight`, or that of a bare tensor."""
    names: dict[int, str] = {}
    for member in members:
        if isinstance(member.value, nn.Module):
            named = dict(member.value.named_parameters())
            for name, parameter in zip(plain_names(named), named.values(), strict=True):
                names.setdefault(id(parameter), f"{member.name}/{name}")
        elif isinstance(member.value, torch.Tensor):
            names.setdefault(id(member.value), member.name)
    return names


def _group_names(optimizer: torch.optim.Optimizer, names: dict[int, str]) -> list[list[str]]:
    """The names in each group. A parameter that is not in the state is named by its position: `#0.3`."""
    return [
        [names.get(id(parameter), f"#{number}.{index}") for index, parameter in enumerate(group["params"])]
        for number, group in enumerate(optimizer.param_groups)
    ]


def by_name(member: Member, names: dict[int, str]) -> dict[str, Any]:
    """The optimizer's state dict, with names in place of positions."""
    packed = member.value.state_dict()
    groups = list(zip(packed["param_groups"], _group_names(member.value, names), strict=True))
    name_of = {at: name for group, called in groups for at, name in zip(group["params"], called, strict=True)}
    if unknown := [key for key in packed["state"] if key not in name_of]:
        message = f"cannot save {member.name!r}: its state has {unknown[0]!r}, which is no parameter"
        raise CheckpointError(message)
    return {
        **packed,
        # In the order of the parameters: that of their first gradients may differ by rank.
        "state": {name: packed["state"][at] for at, name in name_of.items() if at in packed["state"]},
        "param_groups": [
            {**{key: value for key, value in group.items() if key != "param_names"}, "params": called}
            for group, called in groups
        ],
    }


def restore(member: Member, node: Any, names: dict[int, str], planner: LoadPlanner) -> None:
    """Load the optimizer, which may have no state yet. In the dry run, note how it does not fit."""
    optimizer, nodes = member.value, dict(node["dict"])
    state_nodes, group_nodes = dict(nodes.pop("state")["dict"]), nodes.pop("param_groups")
    groups = _group_names(optimizer, names)
    rest = {key: encoding.decode(each, None, planner.new) for key, each in nodes.items()}
    saved_groups = encoding.decode(group_nodes, optimizer.param_groups, planner.reuse)
    if len(saved_groups) != len(groups):
        planner.differences.append(
            f"{member.name!r} has {len(saved_groups)} parameter groups in the file, but {len(groups)} here"
        )
        return
    state = {}
    parameters: list[torch.Tensor] = []
    for number, (group, live) in enumerate(zip(saved_groups, optimizer.param_groups, strict=True)):
        theirs, ours, owner = set(group["params"]), set(groups[number]), f"group {number} of {member.name!r}"
        planner.differences += key_differences(owner, sorted(ours - theirs), sorted(theirs - ours))
        group.update({key: live[key] for key in _IMPLEMENTATION if key in live})
        group["params"] = list(range(len(parameters), len(parameters) + len(live["params"])))
        parameters += live["params"]
        for index, name, parameter in zip(group["params"], groups[number], live["params"], strict=True):
            if name in state_nodes:
                old = optimizer.state.get(parameter)
                state[index] = _state_of(parameter, name, state_nodes[name], old, planner)
    if planner.dry_run:
        return
    optimizer.load_state_dict({**rest, "state": state, "param_groups": saved_groups})
    # torch casts all state to its parameter's dtype, which would round float32 moments of bf16 weights.
    for index, loaded in state.items():
        taken = optimizer.state[parameters[index]]
        for key, value in loaded.items() if isinstance(loaded, dict) else ():
            cast = taken.get(key)
            if isinstance(cast, torch.Tensor) and key != "step" and cast.dtype != value.dtype:
                taken[key] = value


def _state_of(parameter: torch.Tensor, name: str, node: Any, old: Any, planner: LoadPlanner) -> Any:
    """One parameter's state: in the tensors of its `old` state where they fit, else sharded like it."""

    def fetch(stored: str, live: Any) -> torch.Tensor:
        if isinstance(live, torch.Tensor) and not planner.compare(name, stored, live):
            return planner.reuse(stored, live)
        if planner.dry_run or stored in counters:
            return planner.new(stored, None)
        return planner.new(stored, _template(parameter, planner.tensors[stored].shape))

    pairs = dict(node["dict"]) if isinstance(node, dict) and "dict" in node else {}
    counters = encoding.tensor_names(pairs.get("step"))
    if name.startswith("#"):  # only a position says that this is the same parameter
        shapes = [planner.tensors[each].shape for each in encoding.tensor_names(node)]
        if any(shapes) and not any(_could_be_state_of(parameter, shape) for shape in shapes):
            planner.differences.append(
                f"parameter {name} has shape {max(shapes)} in the file, but {tuple(parameter.shape)} here"
            )
    return encoding.decode(node, old, fetch)


def _could_be_state_of(parameter: torch.Tensor, shape: tuple[int, ...]) -> bool:
    """Whether `shape` is the parameter's, or is factored or flattened, as Adafactor's and LBFGS's are."""
    if len(shape) != parameter.ndim:
        return 0 < len(shape) < parameter.ndim
    return all(length in (1, full) for length, full in zip(shape, parameter.shape, strict=True))


def _template(parameter: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor | None:
    """A tensor with the device and placements that the optimizer would give state of this shape."""
    if shape != parameter.shape and not shape:
        return None
    if not isinstance(parameter, DTensor):
        return parameter
    return torch.zeros_like(parameter) if shape == parameter.shape else parameter.detach().new_zeros(shape)
