"""Kernels in common use that torch has for CUDA alone: those of `nn.SyncBatchNorm`, and a few dtypes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from onemesh.tensor.norm_math import across, along, input_gradient, merge, update_running, wide
from onemesh.tools.virtual_gpu.labels import HOST, Label


def _stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    var, mean = torch.var_mean(wide(x), across(x), correction=0)
    return mean, (var + eps).rsqrt()


def _gather_stats(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = counts.sum()
    mean, var = merge(means, invstds.pow(-2) - eps, (counts / total).to(means.dtype).unsqueeze(1))
    update_running(running_mean, running_var, mean, var, total, momentum)
    return mean, (var + eps).rsqrt()


def _normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    out = (x - along(mean, x)) * along(invstd if weight is None else invstd * weight, x)
    return (out if bias is None else out + along(bias, x)).to(x.dtype)


def _backward_sums(
    grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, ...]:
    total = wide(grad).sum(across(x))
    centered = (wide(grad) * (x - along(mean, x))).sum(across(x))
    return total, centered, centered * invstd, total.clone()


def _backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    total: Tensor,
    centered: Tensor,
    counts: Tensor,
) -> Tensor:
    averages = torch.stack([centered * invstd, total]) / counts.sum()
    return input_gradient(grad, x, mean, invstd, weight, averages, fused=False).to(x.dtype)


def _histc(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Mixtures of experts count their tokens with it, on integers."""
    return torch.histc(input if input.is_floating_point() else input.double(), *args, **kwargs).to(
        input.dtype
    )


KERNELS: dict[str, Callable[..., Any]] = {
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats_with_counts": _gather_stats,
    "batch_norm_elemt": _normalize,
    "batch_norm_backward_reduce": _backward_sums,
    "batch_norm_backward_elemt": _backward,
    "histc": _histc,
}


def run(name: str, label: Label | None, func: Any, args: Any, kwargs: Any) -> Any:
    """Call our kernel for GPU tensors. CPU tensors get `func`, and its error."""
    return (func if label is not None and label.place == HOST else KERNELS[name])(*args, **kwargs)
