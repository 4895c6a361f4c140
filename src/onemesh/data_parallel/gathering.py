"""Join the outputs of replicas into the output that one device would have given."""

from typing import Any

import numpy as np
import torch

from onemesh._util.pytree import map_leaves, map_tensors, rebuild
from onemesh.data_parallel.padding import as_tensor, pad_to_largest, same_members
from onemesh.data_parallel.rows import Sequences
from onemesh.errors import ShapeMismatchError


def force_gatherable(nest: Any, device: torch.device | str | int) -> Any:
    """Make a replica's output one that `nn.DataParallel` can gather. `om.DataParallel` needs no such call.

    Args:
        nest: Any pytree. Numbers and 0-dim tensors become 1-dim tensors, and NumPy arrays become tensors.
            `None`, strings and other objects stay.
        device: Where all tensors go.

    Returns:
        A pytree of the same structure and types.

    Example:
        ```py
        return om.force_gatherable((loss, {"accuracy": 0.9}, len(x)), loss.device)
        ```
    """
    return map_leaves(lambda leaf: _gatherable(leaf, device), nest)


def _gatherable(leaf: Any, device: torch.device | str | int) -> Any:
    leaf = as_tensor(leaf)
    if isinstance(leaf, int | float | complex):
        return torch.tensor([leaf], device=device)
    if isinstance(leaf, torch.Tensor):
        return (leaf if leaf.dim() else leaf.unsqueeze(0)).to(device)
    return leaf


def gather(
    outputs: list[Any],
    rows: list[int],
    device: torch.device,
    dim: int,
    pad_value: float,
    sequences: Sequences,
    path: str = "output",
) -> Any:
    """Join `outputs`, from replicas that got `rows` rows each."""
    if sequences.joins(outputs, rows, dim, path):
        items = type(outputs[0])(item for output in outputs for item in output)
        return map_tensors(lambda tensor: tensor.to(device), items)
    members = same_members(outputs, path, "replicas' outputs")
    if members is not None:
        joined = {
            key: gather(column, rows, device, dim, pad_value, sequences, f"{path}[{key!r}]")
            for key, column in members.items()
        }
        return rebuild(outputs[0], joined)
    values = [_gatherable(output, device) for output in outputs]
    is_tensor = [isinstance(leaf, torch.Tensor) for leaf in values]
    if all(is_tensor):
        # A value for each replica, or for each row, has no other dim to be joined on.
        along = dim if -values[0].dim() <= dim < values[0].dim() else 0
        return (
            torch.cat(pad_to_largest(values, pad_value, path, along), along) if len(values) > 1 else values[0]
        )
    if any(is_tensor):
        raise ShapeMismatchError(
            f"expected {path} to be a tensor or number in every replica or in none, "
            f"but got {', '.join(type(output).__name__ for output in outputs)}",
            hint="return an empty tensor, or a zero, where a replica has no value",
        )
    if all(isinstance(leaf, np.ndarray) for leaf in values):  # of strings or objects
        return np.concatenate([np.atleast_1d(leaf) for leaf in values])
    first = values[0]
    alike = all(
        leaf is first or (isinstance(leaf, str | bytes | torch.Size) and leaf == first) for leaf in values
    )
    return first if alike else values
