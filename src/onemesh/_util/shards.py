"""Tell sharded tensors from whole ones, without importing DTensor, which takes a second."""

import torch


def is_shard(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a DTensor."""
    return hasattr(tensor, "placements")


def is_global(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a `GlobalTensor`, which is a DTensor too."""
    return getattr(type(tensor), "is_global", False)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The values of a tensor that this rank holds."""
    piece: torch.Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return piece
