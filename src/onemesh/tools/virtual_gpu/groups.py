"""NCCL groups, carried by gloo under NCCL's rules."""

import datetime
import functools
import inspect
import types
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_map_only

from onemesh._torch import collectives
from onemesh._torch.patches import Patches
from onemesh.tools.virtual_gpu import arrivals, dtypes, faults, rules, uneven
from onemesh.tools.virtual_gpu.blame import attribute_of
from onemesh.tools.virtual_gpu.labels import HOST, Label, label_of, tensors_in, unseen
from onemesh.tools.virtual_gpu.machine import DEVICES, DeviceTypeError, DeviceValueError, machine

_POINT_TO_POINT = ("send", "recv", "recv_anysource")
_METHODS = (
    "allreduce allreduce_coalesced broadcast reduce gather scatter allgather allgather_coalesced "  # noqa: SIM905
    "_allgather_base all_gather_single all_gather_single_coalesced allgather_into_tensor_coalesced "
    "reduce_scatter _reduce_scatter_base reduce_scatter_single reduce_scatter_single_coalesced "
    "reduce_scatter_tensor_coalesced alltoall alltoall_base all_to_all_single".split()
)
# `ncclDataType`, in torch's NCCLUtils.hpp. gloo lacks the last four.
_FLOAT8 = (torch.float8_e5m2, torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_DTYPES = (torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16)
NCCL_DTYPES = frozenset((*_DTYPES, torch.float32, torch.float64, *_FLOAT8))
# By group name: the back end that the script asked for on each type of device.
_backends: dict[str, dict[str, str]] = {}
# The GPU that `device_id=` named. gloo must not learn of it, or it would be asked for a CUDA back end.
_bound: list[int] = []


class _ProcessGroupNCCL:
    """Lets a script build the options that it passes to a group."""

    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream = is_high_priority_stream
            self.config = types.SimpleNamespace()


def _new_group(original: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    given = call.arguments
    asked, device_id = given["backend"], given.get("device_id")
    backends: dict[str, str] = dict(c10d.BackendConfig(asked).get_device_backend_map())
    if "nccl" in backends.values():
        given.update(backend=c10d.Backend("gloo"), backend_options=None)
    if device_id is not None and device_id.type == "cuda":
        started = torch.cuda._initialized
        machine.label(machine.check(device_id.index))  # NCCL connects at once, on that GPU
        torch.cuda._initialized = started  # in C++, so Python does not learn of it
        given["device_id"] = None
        _bound[:] = [device_id.index]
    group, store = original(*call.args, **call.kwargs)
    if isinstance(group, dist.ProcessGroup):
        _backends[group.group_name] = backends
        c10d._world.pg_map[group] = (asked, store)
        c10d._world.pg_backend_config[group] = str(c10d.BackendConfig(asked))
        if not given["global_ranks_in_group"]:
            machine.tell_once("rank", rank=given["group_rank"], size=given["group_size"])
        machine.witness(
            {"event": "group", "group": group, "store": store, "default": not given["global_ranks_in_group"]}
        )
    return group, store


def _check(group_name: str, method: str, arguments: Any) -> None:
    backends = _backends.get(group_name)
    if backends is None:
        return
    with unseen():
        tensors = tensors_in(arguments)
        for tensor in tensors:
            label = label_of(tensor)
            if label is None:
                continue
            kind = DEVICES[label.place].type
            if kind not in backends:
                hint = "NCCL takes only GPU tensors: move it to this rank's GPU" if kind == "cpu" else None
                faults.stray(f"No backend type associated with device type {kind}", tensor, hint)
            if kind == "cuda" and backends[kind] == "gloo" and method in _POINT_TO_POINT:
                message = f"gloo cannot {method} a CUDA tensor (writev: Bad address)"
                faults.stray(message, tensor, "use a group with the nccl back end, or call .cpu() first")
            if (
                backends[kind] == "nccl"
                and method in ("allreduce", "broadcast", "reduce")
                and not _dense(tensor)
            ):
                faults.stray("Tensors must be contiguous", tensor, "call .contiguous()", DeviceValueError)
        rules.strict(method, tuple(tensors), {})


def _dense(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided:
        return True
    order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
    return tensor.permute(order).is_contiguous()


def functional_rule(name: str, args: rules.Args, kwargs: rules.Kwargs) -> Label | None:
    """The rule of the functional collectives, which name their group last."""
    group = next((arg for arg in reversed(args) if isinstance(arg, str | dist.ProcessGroup)), None)
    if group is not None:
        _check(group if isinstance(group, str) else group.group_name, name, args[:1])
    return rules.first(name, args, kwargs)


def _is_nccl(group: Any, arguments: Any) -> bool:
    """Whether NCCL would take these tensors. Those of unknown place get the benefit of the doubt."""
    if _backends.get(group.group_name, {}).get("cuda") != "nccl":
        return False
    with unseen():
        return all(label.place != HOST for label in filter(None, map(label_of, tensors_in(arguments))))


def _require_dtype(kind: str, tensor: torch.Tensor) -> None:
    if tensor.dtype not in NCCL_DTYPES and not tensor.is_complex():
        name, attribute = dtypes.name_of(tensor.dtype), (attribute_of(tensor) or [None])[0]
        message = f"Input tensor data type is not supported for NCCL process group: {name}"
        if kind in ("send", "recv", "gather", "scatter", "all_to_all"):
            message = f"Unconvertible NCCL type {name}"
        hint = f"{attribute or 'the tensor'} is {tensor.dtype}, which NCCL lacks; make it int32 or int64"
        machine.fault(message, hint, DeviceTypeError, "kernel", attribute=attribute)


def _admit(original: Any, call: collectives.Call, args: Any) -> Any:
    """Check a collective as NCCL would, tell the witness of it, and hand it to gloo."""
    tensors = [*call.inputs, *call.outputs]
    if call.kind == "barrier":
        arrivals.wait()
    elif _is_nccl(call.group, tensors) and (
        "cpu" not in _backends[call.group.group_name] or any(map(label_of, tensors))
    ):
        for tensor in tensors:
            _require_dtype(call.kind, tensor)
        if call.reduction in ("BAND", "BOR", "BXOR"):
            hint = "for flags, use ReduceOp.MIN or ReduceOp.MAX"
            machine.fault(f"Cannot use ReduceOp.{call.reduction} with NCCL", hint, DeviceValueError, "kernel")
        if call.reduction is None and any(tensor.dtype in _FLOAT8 for tensor in tensors):
            args = tree_map_only(torch.Tensor, lambda tensor: tensor.view(torch.uint8), args)
    machine.witness({"event": "collective", "call": call})
    return original(*args)


def _broadcast_many(original: Any, group: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """DDP joins its buffers before it sends them. Until then, one can still be named."""
    if _is_nccl(group, tensors):
        with unseen():
            for tensor in tensors:
                _require_dtype("broadcast", tensor)
    return original(group, tensors, *args, **kwargs)


def _average(group: Any, method: str, args: Any) -> Any:
    """NCCL averages whole numbers too, as Lightning's `sync_dist` asks it to, and rounds toward zero."""
    tensors, options = tensors_in(args[:1]), args[-1]
    averages = isinstance(options, dist.AllreduceOptions) and options.reduceOp.op == dist.ReduceOp.AVG  # type: ignore[attr-defined]
    if not averages or tensors[0].is_floating_point():
        return None
    options.reduceOp = dist.ReduceOp.SUM
    (work := group.allreduce(*args)).wait()
    for tensor in tensors:
        tensor.div_(group.size(), rounding_mode=None if tensor.is_complex() else "trunc")
    return work


def _checked(method: str) -> Any:
    def call(original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        _check(group.group_name, method, (*args, *kwargs.values()))
        work = None
        if _is_nccl(group, args):
            emulate = _average if method == "allreduce" else uneven.emulate
            work = emulate(group, method, args)
        return original(group, *args, **kwargs) if work is None else work

    return call


def _barrier(original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
    options = kwargs.get("opts", args[0] if args else None)
    if isinstance(options, c10d.BarrierOptions):
        for gpu in options.device_ids:
            machine.label(machine.check(gpu))
        options.device, options.device_ids = DEVICES[HOST], []
    return original(group, *args, **kwargs)


def _bound_barrier(original: Any, *args: Any, **kwargs: Any) -> Any:
    if _bound and len(args) < 3 and kwargs.get("device_ids") is None:
        kwargs["device_ids"] = list(_bound)  # or torch warns that it knows no device
    return original(*args, **kwargs)


def _device_types(original: Any, group: Any) -> Any:
    """torch decides by them where to put what it sends, such as objects."""
    asked = _backends.get(group.group_name)
    return [device for device in original.__get__(group) if asked is None or device.type in asked]


def _receive_object(original: Any, *args: Any, **kwargs: Any) -> Any:
    machine.thread.receiving = True
    try:
        return original(*args, **kwargs)
    finally:
        machine.thread.receiving = False


def _verify_parameters(original: Any, group: Any, parameters: Any, *args: Any) -> Any:
    """DDP's first collective, which C++ makes."""
    _check(group.group_name, "verify", parameters[:1])
    return original(group, parameters, *args)


def install(patches: Patches) -> None:
    """Let scripts ask for NCCL."""
    patches.callback(_backends.clear)
    patches.callback(_bound.clear)
    patches.wrap(dist, "barrier", _bound_barrier)
    patches.wrap(c10d, "_new_process_group_helper", _new_group)
    listed = functools.partial(_device_types, dist.ProcessGroup._device_types)
    patches.set(dist.ProcessGroup, _device_types=property(listed))
    collectives.intercept(patches, _admit)
    patches.wrap(dist, "_broadcast_coalesced", _broadcast_many)
    patches.wrap(c10d, "_tensor_to_object", _receive_object)
    patches.set(c10d, default_pg_nccl_timeout=datetime.timedelta(minutes=10))
    patches.set(dist, is_nccl_available=lambda: True)
    if not hasattr(dist, "ProcessGroupNCCL"):
        patches.set(dist, ProcessGroupNCCL=_ProcessGroupNCCL)
    patches.wrap(dist, "_verify_params_across_processes", _verify_parameters)
    patches.wrap(dist.ProcessGroup, "barrier", _barrier)
    for method in (*_METHODS, *_POINT_TO_POINT):
        if hasattr(dist.ProcessGroup, method):  # the names differ between versions of torch
            patches.wrap(dist.ProcessGroup, method, _checked(method))
