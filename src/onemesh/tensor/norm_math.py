"""The arithmetic of batch normalisation over several ranks. Nothing here calls another rank."""

from typing import Any

import torch
from torch import Tensor

from onemesh._torch import compiler


def wide(x: Tensor) -> Tensor:
    """`x` in the dtype of its statistics."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def across(x: Tensor) -> list[int]:
    """The dims that a channel's statistics are taken over."""
    return [0, *range(2, x.dim())]


def along(channels: Tensor, x: Tensor) -> Tensor:
    """A number for each channel, shaped to meet `x`."""
    return channels.view(-1, *[1] * (x.dim() - 2))


def merge(means: Tensor, variances: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The whole batch's mean and biased variance, from a row for each rank and its fraction of the batch."""
    mean = (means * shares).sum(0)
    spread = means - mean
    return mean, variances.addcmul(spread, spread).mul_(shares).sum(0)


def update_running(
    running_mean: Any, running_var: Any, mean: Tensor, variance: Tensor, count: Tensor | int, momentum: float
) -> None:
    """Move the running statistics, unless they are None, towards those of a batch of `count` elements."""
    if running_mean is not None:
        _unwatched(running_mean).lerp_(mean.to(running_mean.dtype), momentum)
    if running_var is not None:
        _unwatched(running_var).lerp_((variance * (count / (count - 1))).to(running_var.dtype), momentum)


def _unwatched(buffer: Tensor) -> Tensor:
    """A buffer whose change autograd does not count, as with torch's kernel. A graph's tracer must see it."""
    return buffer if compiler.is_tracing() else buffer.data


def input_gradient(
    gradient: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, weight: Any, averages: Tensor, *, fused: bool
) -> Tensor:
    """The gradient of this rank's `x`.

    Args:
        inverse: The whole batch's inverse deviation.
        averages: Its gradients of weight and of bias, stacked, and divided by its number of elements.
        fused: Whether to use a kernel that is faster, but refuses an empty `x` and cannot be differentiated.
    """
    gain = inverse if weight is None else inverse * weight
    slope, shift = (averages * -gain).unbind()
    if fused:
        result = torch.native_batch_norm(
            x, slope * inverse, shift, mean, torch.ones_like(mean), False, 0.0, 0.0
        )[0]
        return result.addcmul_(gradient, along(gain, x))
    return (x - along(mean, x)) * along(slope * inverse, x) + along(shift, x) + gradient * along(gain, x)
