"""What global tensors need from DTensor, the dispatcher and autograd beyond their public APIs.

A subclass of DTensor must build DTensor's specs and ask its sharding rules, and neither has a public name.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._ops import OpOverload
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._op_schema import OpSchema
from torch.optim import optimizer
from torch.utils import _foreach_utils, _pytree

from onemesh._torch.patches import Patches

Op = OpOverload
Placements = tuple[Placement, ...]

new_dtensor: Callable[..., Any] = DTensor.__new__
"""`(cls, piece, spec, requires_grad=)`. It leaves out `__init__`, which only costs time."""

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


def propagate(
    op: Op, args: Sequence[Any], kwargs: dict[str, Any], *, resized: bool = False
) -> tuple[list[Placements], list[Placements | None]] | None:
    """Ask DTensor's sharding propagator about a call without running it, which no public API does.

    Args:
        args: With specs in place of tensors.
        resized: Whether the caller puts the local shape in place of a global one among the arguments.

    Returns:
        The placements that each tensor among `args` must have, and those of each result. None if DTensor
        has no rule that applies.
    """
    rules = DTensor._op_dispatcher.sharding_propagator
    single_dim = getattr(rules, "op_to_schema_info_for_single_dim_strategy", {})
    info = rules.op_to_schema_info.get(op) or single_dim.get(op)
    known = op in rules.op_strategy_funcs or op in getattr(rules, "op_single_dim_strategy_funcs", ())
    if not known and sum(leaf.mesh.ndim for leaf in _pytree.tree_leaves(args) if _is_spec(leaf)) > 3:
        return None  # it would derive a rule by trying every combination of placements, which takes minutes
    try:
        answer = rules.propagate_op_sharding_non_cached(OpSchema(op, tuple(args), kwargs, schema_info=info))
    except Exception:  # rules refuse a case with errors of every kind, assertions included
        return None
    if answer.use_val_from_redistribute_schema and not resized:  # it rewrites arguments for the asking rank
        return None
    wanted = answer.redistribute_schema if answer.needs_redistribute else None
    inputs = [leaf for leaf in _pytree.tree_leaves(wanted.args_schema if wanted else args) if _is_spec(leaf)]
    outputs: list[Any] = (
        [answer.output_spec] if _is_spec(answer.output_spec) else _pytree.tree_leaves(answer.output_spec)
    )
    specs = [each for each in inputs + outputs if each is not None]
    if not all(DTensorSpec.is_default_device_order(each.shard_order) for each in specs):
        return None
    return [each.placements for each in inputs], [each and each.placements for each in outputs]


def _is_spec(value: object) -> bool:
    return isinstance(value, DTensorSpec)


def schema(op: Op) -> torch.FunctionSchema:
    """An operator's argument names, defaults and aliasing, which `OpOverload` has only privately."""
    return op._schema


def is_composite(op: Op) -> bool:
    """Whether `op.decompose` applies, as is needed in inference mode. Only the dispatcher can tell."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), torch._C.DispatchKey.CompositeImplicitAutograd
    )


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


def accumulating_leaf() -> torch.Tensor | None:
    """The leaf whose `.grad` autograd is writing, if any. A public hook would be needed on every leaf."""
    return getattr(torch._C._current_autograd_node(), "variable", None)


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` at the end of the running backward pass, as DDP does. No public hook runs then."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@functools.cache
def register_subclass(cls: type[DTensor]) -> None:
    """Optimizers take their multi-tensor paths only for listed types, so list this subclass of DTensor."""
    optimizer._foreach_supported_types.append(cls)
    _foreach_utils._foreach_supported_types.append(cls)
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
