"""Which kernel CUDA takes for `scaled_dot_product_attention` (ATen's sdp_utils.cpp), and what follows."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from onemesh._torch import operators
from onemesh._torch.patches import Patches
from onemesh.tensor.random import attention as keyed
from onemesh.tensor.random import stream
from onemesh.tools.virtual_gpu import cuda_kernels
from onemesh.tools.virtual_gpu.labels import no_torch_function
from onemesh.tools.virtual_gpu.virtual_machine import machine

OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
_HINT = (
    "run this attention under `torch.nn.attention.sdpa_kernel(SDPBackend.MATH)`, which can be "
    "differentiated twice"
)


def choose(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool) -> str | None:
    """`flash`, `efficient`, or None for plain operators. cuDNN's kernel counts as one of the first two."""
    inputs, flags = (query, key, value), torch.backends.cuda
    if any(x.is_nested or x.dim() != 4 or not x.numel() or x.dtype != query.dtype for x in inputs):
        return None
    if any(len(x) != len(query) or (x.stride(-1) != 1 and x.shape[-1] > 1) for x in inputs):
        return None
    recent = torch.cuda.get_device_properties(machine.thread.gpu).major >= 8
    half = query.dtype == torch.float16 or (query.dtype == torch.bfloat16 and recent)
    cudnn = half and recent and flags.cudnn_sdp_enabled()
    if (
        (flags.flash_sdp_enabled() or cudnn)
        and half
        and recent
        and mask is None
        and query.shape[-1] == value.shape[-1] <= 256
        and (not causal or query.shape[2] == key.shape[2])
    ):
        return "flash"
    unit = 8 if half else 4 if recent else 1
    if (
        (flags.mem_efficient_sdp_enabled() or cudnn)
        and (half or query.dtype == torch.float32)
        and query.shape[1] == key.shape[1] == value.shape[1]
        and not (query.shape[-1] % unit or value.shape[-1] % unit)
    ):
        return "efficient"
    return None


def additive(mask: Tensor | None, query: Tensor) -> Tensor | None:
    """A mask as the kernels take it: 0 where it is True, and -inf elsewhere."""
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.where(mask, query.new_zeros(()), -math.inf)


def plain(query: Tensor, key: Tensor, value: Tensor, mask: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Attention by plain operators. The public function would come back to our replacement."""
    operator = torch.ops.aten._scaled_dot_product_attention_math
    return operator(query, key, value, additive(mask, query), *args, **kwargs)[0]


def _require_a_kernel(query: Tensor, mask: Tensor | None) -> None:
    """The CPU's flash kernel takes more than CUDA's, which shows where a script allows no other."""
    flags = torch.backends.cuda
    others = machine.math_attention or flags.mem_efficient_sdp_enabled() or flags.cudnn_sdp_enabled()
    if not others and (mask is not None or query.dtype not in (torch.float16, torch.bfloat16)):
        hint = "flash attention takes half precision and no mask: allow SDPBackend.EFFICIENT_ATTENTION too"
        cuda_kernels.refuse("No available kernel. Aborting execution.", hint)


def _attend(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Attention that can be differentiated twice just where it could be on CUDA."""
    with no_torch_function():
        if query.is_nested or not machine.runs_on_gpu([query]):
            return NotImplemented
        _require_a_kernel(query, args[0] if args else None)
        if not torch.is_grad_enabled():
            return NotImplemented
        kernel = choose(query, key, value, args[0] if args else None, len(args) > 2 and args[2])
    if kernel is None:
        return plain(query, key, value, *args, **kwargs)
    message = f"derivative for aten::_scaled_dot_product_{kernel}_attention_backward is not implemented"
    inputs = [cuda_kernels.once_differentiable(x, message, _HINT) for x in (query, key, value)]
    return operators.decompose(OPERATOR, *inputs, *args, **kwargs)


def _choose_for_keyed(tensors: list[Any], rate: float, causal: bool, grouped: bool) -> SDPBackend | None:
    query, key, value, mask = tensors
    kernel = choose(query, key, value, mask, causal)
    return None if kernel is None else keyed.FLASH if kernel == "flash" else keyed.EFFICIENT


def _by_row(call: Any, backend: SDPBackend, given: Any, seed: int, rows: Any) -> Any:
    """A Run's attention dropout takes CUDA's fused kernels. Here plain operators draw with their seed."""
    with stream.reserved(seed), sdpa_kernel(SDPBackend.MATH):
        return call(*given)


def install(patches: Patches) -> None:
    """Replace attention in the dispatcher, since `nn.MultiheadAttention` calls it beneath the mode."""
    cuda_kernels.replace_composites(patches, {OPERATOR: _attend})
    patches.set(keyed, choose=_choose_for_keyed, proves_itself=lambda *args: True, by_row=_by_row)
