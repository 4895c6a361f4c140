"""Operations on lists of tensors in one call, which torch offers only under private names."""

import torch


def lerp_(targets: list[torch.Tensor], ends: list[torch.Tensor], weight: float) -> None:
    """`lerp_` for each pair in few kernels. Without it an EMA's update launches one for each weight."""
    torch._foreach_lerp_(targets, ends, weight)


def copy_(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """`copy_` for each pair in few kernels. Without it an EMA launches one for each integer buffer."""
    torch._foreach_copy_(targets, sources)


def flatten(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The tensors' elements end to end, as in DDP's buckets. `torch.cat` would need a Python call for each.

    One contiguous tensor is not copied.
    """
    flat: torch.Tensor = torch._utils._flatten_dense_tensors(tensors)
    return flat


def unflatten(flat: torch.Tensor, likes: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Views of `flat` with the shapes of `likes`. `split` and `view` would need a Python call for each."""
    views: tuple[torch.Tensor, ...] = torch._utils._unflatten_dense_tensors(flat, likes)
    return views
