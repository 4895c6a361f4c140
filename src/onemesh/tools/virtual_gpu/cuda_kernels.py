"""Where CUDA's kernels differ from the CPU's: in their dtypes, their derivatives and their determinism.
Only a dispatch mode sees the kernel in which a function ends.

The tables of dtypes are the differences between `dtypes` and `dtypesIfCUDA` in torch's own list of operators
(torch/testing/_internal/common_methods_invocations.py).
"""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from onemesh._torch import dispatch_modes, operators
from onemesh._torch.patches import Patches
from onemesh.errors import UnimplementedError
from onemesh.tensor.norm_math import across, along, input_gradient, merge, update_running, wide
from onemesh.tools.virtual_gpu.device_rules import RECURRENT
from onemesh.tools.virtual_gpu.labels import tensors_in
from onemesh.tools.virtual_gpu.virtual_machine import machine

_WHOLE = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_HALF = (torch.float16, torch.bfloat16)
_CUDNN_DTYPES = (torch.float16, torch.float32, torch.float64)
_NAMES = dict(zip(_WHOLE, ("Byte", "Char", "Short", "Int", "Long"), strict=True))
_NAMES |= {torch.float16: "Half", torch.bfloat16: "BFloat16", torch.float32: "Float", torch.float64: "Double"}
_NAMES |= {torch.uint16: "UInt16", torch.uint32: "UInt32", torch.uint64: "UInt64"}
_WIDEN = "call .float() on its input; CUDA's autocast does not"

# By aten operator: CUDA's name for the kernel that has no whole numbers.
NO_WHOLE_NUMBERS = {
    **dict.fromkeys(("mm", "addmm", "addbmm"), "addmm_cuda"),
    **dict.fromkeys(("bmm", "baddbmm", "_trilinear"), "baddbmm_cuda"),
    **dict.fromkeys(("mv", "addmv"), "addmv_impl_cuda"),
    **dict.fromkeys(("dot", "vdot"), "dot"),
    "convolution": "convolution",
    "avg_pool2d": "avg_pool2d_out_cuda_frame",
    "avg_pool3d": "avg_pool3d_out_cuda",
    "max_pool2d_with_indices": "max_pool2d_with_indices_out_cuda_frame",
    "max_pool3d_with_indices": "max_pool3d_with_indices_out_frame",
    "upsample_bilinear2d": "upsample_bilinear2d_out_frame",
    "upsample_bicubic2d": "upsample_bicubic2d_out_frame",
    "_upsample_bilinear2d_aa": "upsample_bilinear2d_out_frame",
}
# The functions that may lead to those.
_PRODUCTS_AND_POOLS = (
    "mm addmm addbmm bmm baddbmm mv addmv dot vdot matmul __matmul__ __rmatmul__ linalg_matmul linear "
    "bilinear einsum inner tensordot linalg_multi_dot conv1d conv2d conv3d conv_transpose1d conv_transpose2d "
    "conv_transpose3d avg_pool1d avg_pool2d avg_pool3d max_pool2d max_pool3d interpolate"
)
# CUDA has them in neither half precision. The CPU has, or its autocast widens them and CUDA's does not.
NO_HALF = (
    "igamma igammac angle histc quantile inverse pinverse cholesky_inverse cholesky_solve svd "
    "linalg_inv linalg_det linalg_slogdet linalg_cholesky linalg_eig linalg_eigh linalg_eigvals "
    "linalg_lstsq linalg_qr linalg_solve linalg_solve_triangular linalg_matrix_rank linalg_pinv linalg_svd "
    "linalg_svdvals linalg_eigvalsh"
) + " cholesky qr" * (torch.__version__ < "2.14")  # which removed them
_TRANSFORMS = " ".join(
    f"fft_{kind}{rank}"
    for kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
    for rank in ("", "2", "n")
)
# By operator: CUDA's name for its kernel, which has no deterministic form. They are in the documentation of
# `torch.use_deterministic_algorithms`, and in torch's test_torch.py.
NONDETERMINISTIC = {
    "avg_pool3d_backward": "avg_pool3d_backward_cuda",
    "_adaptive_avg_pool2d_backward": "adaptive_avg_pool2d_backward_cuda",
    "_adaptive_avg_pool3d_backward": "adaptive_avg_pool3d_backward_cuda",
    "adaptive_max_pool2d_backward": "adaptive_max_pool2d_backward_cuda",
    "fractional_max_pool2d_backward": "fractional_max_pool2d_backward_cuda",
    "fractional_max_pool3d_backward": "fractional_max_pool3d_backward_cuda",
    "upsample_linear1d_backward": "upsample_linear1d_backward_out_cuda",
    "upsample_bicubic2d_backward": "upsample_bicubic2d_backward_out_cuda",
    "reflection_pad1d_backward": "reflection_pad1d_backward_out_cuda",
    "reflection_pad3d_backward": "reflection_pad3d_backward_out_cuda",
    "grid_sampler_2d_backward": "grid_sampler_2d_backward_cuda",
    "grid_sampler_3d_backward": "grid_sampler_3d_backward_cuda",
    "_ctc_loss_backward": "ctc_loss_backward_gpu",
    "nll_loss2d_forward": "nll_loss2d_forward_out_cuda_template",
    "bincount": "_bincount_cuda",
    "median.dim_values": "median CUDA with indices output",
}
# The arguments with which some of those are deterministic all the same.
_DETERMINISTIC_IF: dict[str, Callable[..., bool]] = {
    "_ctc_loss_backward": lambda grad, x, targets, *_: targets.dtype == torch.int32,  # cuDNN may take over
    "nll_loss2d_forward": lambda x, y, weight, reduction, *_: not reduction,
    "bincount": lambda x, weights=None, *_: weights is None,
}


def cpp_name(dtype: torch.dtype) -> str:
    """What C++ calls a dtype."""
    return _NAMES.get(dtype) or str(dtype).removeprefix("torch.").capitalize()


def refuse(message: str, hint: str) -> NoReturn:
    """Raise what CUDA raises for a kernel that it lacks."""
    machine.fault(message, hint, UnimplementedError, "kernel")


class _NoWholeNumbers(dispatch_modes.Mode):
    """A dispatch mode, since only the kernel decides: `einsum` takes whole numbers if it sums none."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kernel, tensors = NO_WHOLE_NUMBERS.get(func.overloadpacket.__name__), tensors_in(args)
        if kernel and all(tensor.numel() and tensor.dtype in _WHOLE for tensor in tensors):
            hint = "CUDA has it for floating-point numbers only: call .float() or .double() on the operands"
            refuse(f"\"{kernel}\" not implemented for '{cpp_name(tensors[0].dtype)}'", hint)
        return func(*args, **(kwargs or {}))


def _first_dtype(args: Any, kwargs: Any) -> torch.dtype | None:
    tensors = tensors_in(args[:1]) or tensors_in((*args, *kwargs.values()))
    return tensors[0].dtype if tensors else None


def _floating(name: str, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _first_dtype(args, kwargs) not in _WHOLE:
        return func(*args, **kwargs)
    with _NoWholeNumbers():  # type: ignore[no-untyped-call]
        return func(*args, **kwargs)


def _not_half(name: str, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (dtype := _first_dtype(args, kwargs)) in _HALF:
        refuse(f"\"{name}\" not implemented for '{cpp_name(dtype)}'", _WIDEN)
    return func(*args, **kwargs)


def _absent(name: str, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    refuse(
        f"Could not run 'aten::{name}' with arguments from the 'CUDA' backend.", "call .cpu() on its input"
    )


def _unscale(name: str, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """GradScaler's kernel (ATen's AmpKernels.cu)."""
    if _first_dtype(args, kwargs) == torch.bfloat16:
        hint = "bfloat16 needs no GradScaler: pass it `enabled=False`"
        refuse(f"\"{name}cuda\" not implemented for 'BFloat16'", hint)
    return func(*args, **kwargs)


def _widened(name: str, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Only CUDA has it in half precision, so the CPU computes it in float32."""
    if not args or args[0].dtype not in _HALF or torch.is_autocast_enabled("cuda"):
        return func(*args, **kwargs)
    return func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)


def _transform(name: str, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """cuFFT takes float16, at lengths that are powers of two (ATen's CuFFTPlanCache.h)."""
    dtype = _first_dtype(args, kwargs)
    if dtype == torch.bfloat16:
        refuse("Unsupported dtype BFloat16", _WIDEN)
    if dtype not in (torch.float16, torch.complex32):
        return func(*args, **kwargs)
    given = dict(zip(("input", "s" if name[-1] in "2n" else "n", "dim", "norm"), args, strict=False)) | kwargs
    x = given.pop("input")
    result = func(x.to(torch.complex64 if x.is_complex() else torch.float32), **given)
    lengths = given.get("s") or ([given["n"]] if given.get("n") else None)
    dims = given.get("dim")
    if dims is None:
        dims = range(-(len(lengths or x.shape) if name[-1] == "n" else 2 if name[-1] == "2" else 1), 0)
    dims = [dims] if isinstance(dims, int) else list(dims)
    sizes = [result.shape[dim] for dim in dims]
    if name.startswith(("fft_rfft", "fft_ihfft")):  # they return half of the last dim
        sizes[-1] = lengths[-1] if lengths and lengths[-1] > 0 else x.shape[dims[-1]]
    if any(size & (size - 1) for size in sizes):
        refuse(
            "cuFFT only supports dimensions whose sizes are powers of two when computing in half precision, "
            f"but got a signal size of{sizes}",
            _WIDEN,
        )
    return result.to(torch.complex32 if result.is_complex() else torch.float16)


def once_differentiable(x: Tensor, message: str, hint: str) -> Tensor:
    """`x`, as the input of a kernel whose backward has no backward of its own."""

    def guard(grads: Any, _: Any) -> Any:
        if grads[0] is None or not grads[0].requires_grad:
            return None
        guarded = grads[0].clone()
        guarded.grad_fn.register_prehook(lambda _: refuse(message, hint))
        return (guarded,)

    if not (x.requires_grad and torch.is_grad_enabled()) or type(x) not in (Tensor, torch.nn.Parameter):
        return x
    view = x.view_as(x)
    if view.grad_fn is not None:
        view.grad_fn.register_hook(guard)
    return view


def _recurrent(name: str, func: Any, /, *args: Any) -> Any:
    """A recurrent layer, under cuDNN's rules (ATen's cudnn/RNN.cpp, and derivatives.yaml)."""
    if not (torch.backends.cudnn.enabled and torch.is_grad_enabled()) or args[0].dtype not in _CUDNN_DTYPES:
        return func(*args)
    message = (
        "the derivative for '_cudnn_rnn_backward' is not implemented. Double backwards is not supported for "
        "CuDNN RNNs due to limitations in the CuDNN API."
    )
    hint = "run the layer's forward under `torch.backends.cudnn.flags(enabled=False)`"

    def guarded(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [guarded(member) for member in value]
        return once_differentiable(value, message, hint) if isinstance(value, Tensor) else value

    result = func(*map(guarded, args))
    packed = isinstance(args[1], Tensor) and args[1].dtype == torch.int64
    if not args[7 if packed else 6]:
        cure = f"the layer ran in eval mode: call `model.train()` after validation, or {hint}"
        in_eval = "cudnn RNN backward can only be called in training mode"
        for output in result:
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(lambda _: refuse(in_eval, cure))
    return result


_CHECKS: dict[str, Callable[..., Any]] = {
    _PRODUCTS_AND_POOLS: _floating,
    NO_HALF: _not_half,
    "histogram histogramdd": _absent,
    "avg_pool3d multi_margin_loss multilabel_margin_loss": _widened,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    _TRANSFORMS: _transform,
    " ".join(RECURRENT): _recurrent,
}


@functools.cache
def checks_for(name: str) -> list[Callable[..., Any]]:
    """On a GPU, torch's function of that name runs inside each `check(name, func, *args, **kwargs)`."""
    return [check for names, check in _CHECKS.items() if name in names.split()]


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
    counts = torch.histc(input if input.is_floating_point() else input.double(), *args, **kwargs)
    return counts.to(input.dtype)


# Kernels in common use that torch has for CUDA alone. All but the last are `nn.SyncBatchNorm`'s.
CUDA_ONLY: dict[str, Callable[..., Any]] = {
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats_with_counts": _gather_stats,
    "batch_norm_elemt": _normalize,
    "batch_norm_backward_reduce": _backward_sums,
    "batch_norm_backward_elemt": _backward,
    "histc": _histc,
}


def compose(operator: Any, replacement: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run `replacement` for a composite operator, or torch's own code if that returns NotImplemented."""
    result = replacement(*args, **kwargs)
    return operators.decompose(operator, *args, **kwargs) if result is NotImplemented else result


def replace_composites(patches: Patches, replacements: Mapping[Any, Callable[..., Any]]) -> None:
    """Composite operators such as attention choose their kernel by device, and C++ calls them past the mode.

    The replacements run after autocast, and before autograd.
    """
    kernels = {op: functools.partial(compose, op, replacement) for op, replacement in replacements.items()}
    patches.library_kernels("aten", "AutogradCPU", kernels)


def _alert(name: str, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    if (
        torch.are_deterministic_algorithms_enabled()
        and not (name in _DETERMINISTIC_IF and _DETERMINISTIC_IF[name](*args))
        and machine.runs_on_gpu(tensors_in(args))
    ):
        start = f"{NONDETERMINISTIC[name]} does not have a deterministic implementation, but you set "
        start += "'torch.use_deterministic_algorithms"
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            refuse(f"{start}(True)'.", "pass `warn_only=True` to that call, or use another operator")
        warnings.warn(f"{start}(True, warn_only=True)'.", stacklevel=1)
    return kernel(*args, **kwargs)


def install(patches: Patches) -> None:
    """Most kernels without a deterministic form are called by autograd alone, which passes no mode."""
    patches.kernels({name: functools.partial(_alert, name) for name in NONDETERMINISTIC}, ["CPU"])
