"""Where CUDA takes other kernels than the CPU, and so keeps other tensors for backward.
On fake tensors they run as meta kernels. Those of attention have only private names.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onemesh._torch.patches import Patches
from onemesh.tools.fit.fake_tensors import fake_of
from onemesh.tools.fit.recording import allocation_of
from onemesh.tools.virtual_gpu import cuda_kernels, sdpa
from onemesh.tools.virtual_gpu.labels import no_torch_function

aten = torch.ops.aten


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """As in ATen's attention.cpp, which calls these private operators. Neither keeps the scores."""
    kernel = sdpa.choose(query, key, value, attn_mask, is_causal)
    if kernel == "flash":
        width = query.shape[-1]
        inputs = [F.pad(x, (0, -width % 8)) if width % 8 else x for x in (query, key, value)]
        out = aten._scaled_dot_product_flash_attention(*inputs, dropout_p, is_causal, scale=scale)[0]
        return out[..., :width] if width % 8 else out
    if kernel is None:
        return sdpa.plain(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if (attn_mask := sdpa.additive(attn_mask, query)) is not None:
        length = attn_mask.shape[-1]
        aligned = F.pad(attn_mask, (0, -length % 8))[..., :length] if length % 8 else attn_mask
        attn_mask = aligned.expand(*query.shape[:3], key.shape[2])
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
    fused = aten._scaled_dot_product_efficient_attention
    return fused(query, key, value, attn_mask, trains, dropout_p, is_causal, scale=scale)[0]


def _dropout(x: Tensor, p: float, train: bool) -> Any:
    """It keeps a byte for each element, where the CPU keeps a number of the input's dtype."""
    return aten.native_dropout(x, p, train)[0] if train and 0 < p < 1 and x.numel() else NotImplemented


class _FusedRmsNorm(torch.autograd.Function):
    """Keeps what CUDA's kernel keeps: its input, and one float for each row."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, dims: int) -> Tensor:
        ctx.save_for_backward(x, weight, x.sum(list(range(-dims, 0)), dtype=torch.float32))
        return x.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, _ = ctx.saved_tensors
        return x * grad, weight.neg() if ctx.needs_input_grad[1] else None, None


def _rms_norm(x: Tensor, shape: Any, weight: Tensor | None = None, eps: Any = None) -> Any:
    if fake_of(x) is None or (weight is not None and weight.dtype != x.dtype):
        return NotImplemented
    return _FusedRmsNorm.apply(x, weight, len(shape))  # type: ignore[no-untyped-call]


def _one_hot(x: Tensor, classes: int = -1) -> Any:
    """The CPU reads the indices first, to check them."""
    if classes == -1:
        return NotImplemented
    return x.new_zeros(*x.shape, classes).scatter_(-1, x.unsqueeze(-1), 1)


_ON_GPU: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten.dropout.default: _dropout,
    aten.rms_norm.default: _rms_norm,
    aten.one_hot.default: _one_hot,
}


def _if_on_gpu(kernel: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    with no_torch_function():
        on_gpu = allocation_of(x) is not None
    return kernel(x, *args, **kwargs) if on_gpu else NotImplemented


COMPOSITES = {operator: functools.partial(_if_on_gpu, kernel) for operator, kernel in _ON_GPU.items()}


def _flash_workspace(grad: Tensor, query: Tensor, key: Tensor, *_: Any) -> int:
    """The query's gradient is summed in float32, and those of shared keys and values for each head."""
    rows, heads, length, width = query.shape
    shared = 2 * key.nbytes * heads // key.shape[1] if key.shape[1] != heads else 0
    return 4 * rows * heads * (length + -length % 128) * (width + -width % 32 + 1) + shared


# The bytes that a kernel takes for as long as it runs.
WORKSPACES: dict[Any, Callable[..., int]] = {
    aten._scaled_dot_product_flash_attention_backward.default: _flash_workspace,
    aten._scaled_dot_product_efficient_attention_backward.default: lambda grad, query, *_: 4 * query.numel(),
}


def install(patches: Patches) -> None:
    """CUDA's autocast widens a cross-entropy only after the softmax, and so keeps that in both dtypes."""
    cuda_kernels.replace_composites(patches, COMPOSITES)
    patches.library_kernels("aten", "AutocastCPU", {"cross_entropy_loss": torch.library.fallthrough_kernel})
    patches.enter_context(torch.backends.mkldnn.flags(enabled=False, allow_tf32=None))
