"""`torch.autocast("cuda")` for virtual GPUs: the CPU's autocast, plus the casts that only CUDA's makes.

The lists are the difference between the two in ATen/autocast_mode.h and autocast_mode.cpp.
"""

from typing import Any

import torch

from onemesh.tools.virtual_gpu.labels import tensors_in
from onemesh.tools.virtual_gpu.virtual_machine import machine

_HALF = (
    "addmv addr mv einsum chain_matmul linalg_multi_dot lstm gru rnn_tanh rnn_relu lstm_cell gru_cell "
    "rnn_tanh_cell rnn_relu_cell"
)
_FLOAT = (
    "acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow __pow__ __rpow__ "
    "__rdiv__ __rtruediv__ softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm "
    "nuclear_norm cosine_similarity dist pdist cdist renorm logsumexp interpolate normalize"
)
_FLOAT_UNLESS_TOLD = (
    "prod softmax log_softmax softmin cumprod cumsum sum norm linalg_vector_norm linalg_matrix_norm"
)
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sample index_put tensordot scatter_add"
_POLICIES = {name: names for names in (_HALF, _FLOAT, _FLOAT_UNLESS_TOLD, _WIDEST) for name in names.split()}
_ELIGIBLE = (torch.float16, torch.bfloat16, torch.float32)


def run(name: str, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `func` on GPU tensors, which CUDA's autocast governs and the CPU's does not."""
    enabled, half = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    if enabled and name == "binary_cross_entropy":
        machine.fault(
            "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.",
            "use binary_cross_entropy_with_logits or BCEWithLogitsLoss, without the sigmoid",
            kind="autocast",
        )
    if enabled and kwargs.get("out") is None and (dtype := _dtype(name, half, args, kwargs)):
        args, kwargs = _cast(args, dtype), {key: _cast(value, dtype) for key, value in kwargs.items()}
    before = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    torch.set_autocast_enabled("cpu", enabled and name not in _POLICIES)
    torch.set_autocast_dtype("cpu", half)
    try:
        return func(*args, **kwargs)
    finally:
        torch.set_autocast_enabled("cpu", before[0])
        torch.set_autocast_dtype("cpu", before[1])


def _dtype(name: str, half: torch.dtype, args: Any, kwargs: Any) -> torch.dtype | None:
    """The dtype to which only CUDA's autocast would cast this call's operands, or None."""
    policy = _POLICIES.get(name)
    if policy is _HALF:
        return half
    if policy is _WIDEST:
        return torch.float32 if any(tensor.dtype == torch.float32 for tensor in tensors_in(args)) else None
    if policy is _FLOAT_UNLESS_TOLD and any(
        isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values())
    ):
        return None
    return torch.float32 if policy else None


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.dtype in _ELIGIBLE else value
    return type(value)(_cast(member, dtype) for member in value) if type(value) in (list, tuple) else value
