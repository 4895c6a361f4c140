"""Operations on lists of tensors in one call."""

import torch


def lerp_(targets: list[torch.Tensor], ends: list[torch.Tensor], weight: float) -> None:
    """`target.lerp_(end, weight)` for each pair."""
    torch._foreach_lerp_(targets, ends, weight)


def copy_(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """`target.copy_(source)` for each pair."""
    torch._foreach_copy_(targets, sources)
