"""Tensors that have a shape but no memory, and the switches that their classes need."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.utils import _pytree

T = TypeVar("T", bound=torch.Tensor)

no_torch_function: Any = torch._C._disabled_torch_function_impl
functions_off: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
map_only: Callable[..., Any] = _pytree.tree_map_only
functions_on: Callable[[], Any] = torch._C._EnableTorchFunction
# `make(kind, shape, strides, offset, memory_format, dtype, layout, device)`. Keywords cost a third more.
make: Callable[..., Any] = torch._C.TensorBase._make_wrapper_subclass
# Exchanges what two tensors are to C++, and keeps what they are to Python.
swap: Callable[[Any, Any], None] = torch._C._swap_tensor_impl
CASTS = (torch.ops.aten._to_copy.default, torch.ops.aten.to.dtype)


def empty(kind: type[T], shape: Sequence[int], dtype: torch.dtype, beside: torch.Tensor, **layout: Any) -> T:
    """An instance of `kind` on the device of `beside`. All its operators go to its `__torch_dispatch__`."""
    with torch._C.DisableTorchFunction():
        return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=beside.device, **layout)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """A block whose operators no mode sees, and no subclass."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def total_norm_owner() -> tuple[Any, str]:
    """Where `clip_grad_norm_` looks up `get_total_norm`."""
    return torch.nn.utils.clip_grad, "_get_total_norm"
