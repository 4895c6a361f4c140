"""The order in which autograd made its nodes, and whether it is running."""

from typing import Any

import torch


def clock() -> int:
    """The number that this thread's next autograd node will get."""
    return int(torch._C._autograd._get_sequence_nr())


def birth(node: Any) -> int:
    """What `clock` said when `node` was made."""
    return int(node._sequence_nr())


def in_backward() -> bool:
    """Whether autograd's engine called this code."""
    return bool(torch._C._current_graph_task_id() != -1)


def writes(tensor: torch.Tensor) -> int:
    """How often a tensor was changed in place."""
    return tensor._version
