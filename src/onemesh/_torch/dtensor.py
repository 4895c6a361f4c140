"""What global tensors need from DTensor, the dispatcher and autograd beyond their public APIs.

A subclass of DTensor must build DTensor's specs, which have no public name.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.optim import optimizer
from torch.utils import _foreach_utils

from onemesh._torch import autograd
from onemesh._torch.operators import Op
from onemesh._torch.patches import Patches

new_dtensor: Callable[..., Any] = DTensor.__new__
"""`(cls, piece, spec, requires_grad=)`. It leaves out `__init__`, which only costs time."""

FOREACH_TYPES: list[Any] = [optimizer._foreach_supported_types, _foreach_utils._foreach_supported_types]
"""The lists of the tensor types for which optimizers and clipping take their multi-tensor paths."""

replicates_implicitly: Callable[[], bool] = torch._C._get_dtensor_allow_implicit_replication


def spec(
    mesh: DeviceMesh, placements: Iterable[Placement], shape: Sequence[int], stride: Any, dtype: torch.dtype
) -> DTensorSpec:
    """DTensor's description of a tensor."""
    return DTensorSpec(mesh, tuple(placements), TensorMeta(torch.Size(shape), stride, dtype))


def unconnected_mesh(device_type: str, ranks: list[Any], rank: int) -> DeviceMesh:
    """A mesh as `rank` sees it, without process groups."""
    return DeviceMesh(device_type, ranks, _init_backend=False, _rank=rank)


def connected_mesh(device_type: str, ranks: list[Any], backend: str) -> DeviceMesh:
    """A mesh whose groups use `backend`, whatever the default group's is. All ranks of the job call this."""
    grid = torch.tensor(ranks, device="cpu")
    if dist.get_backend() == backend:
        return DeviceMesh(device_type, grid)
    return DeviceMesh(device_type, grid, backend_override=((backend, None),) * grid.ndim)


def set_geometry(wrapper: torch.Tensor, shape: Sequence[int], stride: Sequence[int]) -> None:
    """Change the shape and strides that a wrapper reports, for `t_()`. torch's own helper does likewise."""
    with torch.utils._mode_utils.no_dispatch(), torch._C.DisableTorchFunction():
        included = torch._C._meta_in_tls_dispatch_include()
        torch._C._set_meta_in_tls_dispatch_include(True)  # the CPU and CUDA kernels would allocate
        try:
            torch.ops.aten.set_.source_Storage_storage_offset(
                wrapper, wrapper.untyped_storage(), 0, shape, stride
            )
        finally:
            torch._C._set_meta_in_tls_dispatch_include(included)


def counting_writes() -> Any:
    """A block in `__torch_dispatch__` whose writes change their tensors' versions, as they do above it."""
    return torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.ADInplaceOrView, False)


def accumulating_leaf() -> torch.Tensor | None:
    """The leaf whose `.grad` autograd is writing, if any. A public hook would be needed on every leaf."""
    return getattr(autograd.running_node(), "variable", None)


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` at the end of the running backward pass, as DDP does. No public hook runs then."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@functools.cache
def register_subclass(cls: type[DTensor]) -> None:
    """Have optimizers and the dispatcher treat this subclass of DTensor as one of their own."""
    for kinds in FOREACH_TYPES:
        kinds.append(cls)
    if torch.__version__ < "2.12":
        _redirect_operators(cls)


def _redirect_operators(cls: type[DTensor]) -> None:
    """Before torch 2.12, C++ skips a subclass's `__torch_dispatch__`, but does look for a custom handler."""

    def handle(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for arg in (*args, *kwargs.values()):
            if isinstance(arg, cls) or (
                isinstance(arg, list | tuple) and any(isinstance(a, cls) for a in arg)
            ):
                return cls.__torch_dispatch__(op, (cls,), args, kwargs)
        return NotImplemented

    operators = []
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        operators.append(
            getattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None)
        )
    patches = Patches()  # never closed: global tensors may live as long as the process
    patches.dtensor_operators((op for op in operators if op is not None), handle)
