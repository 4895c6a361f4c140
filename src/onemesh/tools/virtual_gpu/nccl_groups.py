"""NCCL process groups, carried by gloo. They refuse what NCCL refuses, and do what only NCCL does."""

import datetime
import functools
import inspect
import types
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from onemesh._torch import collective_hooks
from onemesh._torch.patches import Patches
from onemesh._util import pytree
from onemesh.tools.virtual_gpu import arrivals, blame, cuda_kernels, device_rules
from onemesh.tools.virtual_gpu.device_rules import Args, Kwargs, misplaced
from onemesh.tools.virtual_gpu.labels import HOST, Label, label_of, no_torch_function, tensors_in
from onemesh.tools.virtual_gpu.virtual_machine import DEVICES, DeviceTypeError, DeviceValueError, machine

Tensors = list[torch.Tensor]

# `ncclDataType`, in torch's NCCLUtils.hpp. gloo lacks those of 8 bits.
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
    """Every group is made here. Make it with gloo, and have torch report the back end that was asked for."""
    call = inspect.signature(original).bind(*args, **kwargs)
    given = call.arguments
    asked, device_id, default = given["backend"], given.get("device_id"), not given["global_ranks_in_group"]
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
        if default:
            machine.emit_once("rank", rank=given["group_rank"], size=given["group_size"])
        machine.listener({"event": "group", "group": group, "store": store, "default": default})
    return group, store


def check(call: collective_hooks.Call) -> None:
    """Raise what the back end that the script asked for would raise. Call it beneath the mode."""
    if call.kind == "barrier":
        return
    tensors = call.outputs + call.inputs
    _check_devices(call.group.group_name, call.kind, tensors)
    if _is_nccl(call.group, tensors) and (
        "cpu" not in _backends[call.group.group_name] or any(map(label_of, tensors))
    ):
        _check_dtypes(call.kind, tensors)
        if call.reduction in ("BAND", "BOR", "BXOR"):
            hint = "for flags, use ReduceOp.MIN or ReduceOp.MAX"
            machine.fault(f"Cannot use ReduceOp.{call.reduction} with NCCL", hint, DeviceValueError, "kernel")


def _is_nccl(group: Any, tensors: Tensors) -> bool:
    """Whether NCCL would take these tensors. One without a label may be on a GPU."""
    labels = filter(None, map(label_of, tensors))
    return _backends.get(group.group_name, {}).get("cuda") == "nccl" and all(x.place != HOST for x in labels)


def _check_devices(group_name: str, kind: str, tensors: Tensors) -> None:
    if (backends := _backends.get(group_name)) is None:
        return
    for tensor in filter(label_of, tensors):
        device = DEVICES[machine.place_of(tensor)].type
        if device not in backends:
            hint = "NCCL takes only GPU tensors: move it to this rank's GPU" if device == "cpu" else None
            misplaced(f"No backend type associated with device type {device}", tensor, hint)
        if device == "cuda" and backends[device] == "gloo" and kind in ("send", "recv"):
            message = f"gloo cannot {kind} a CUDA tensor (writev: Bad address)"
            misplaced(message, tensor, "use a group with the nccl back end, or call .cpu() first")
        if (
            backends[device] == "nccl"
            and kind in ("all_reduce", "broadcast", "reduce")
            and not _dense(tensor)
        ):
            misplaced("Tensors must be contiguous", tensor, "call .contiguous()", DeviceValueError)
    device_rules.strict(kind, tuple(tensors), {})


def _dense(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided:
        return True
    order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
    return tensor.permute(order).is_contiguous()


def _check_dtypes(kind: str, tensors: Tensors) -> None:
    for tensor in tensors:
        if tensor.dtype not in NCCL_DTYPES and not tensor.is_complex():
            name, attribute = cuda_kernels.cpp_name(tensor.dtype), (blame.attribute_of(tensor) or [None])[0]
            message = f"Input tensor data type is not supported for NCCL process group: {name}"
            if kind in ("send", "recv", "gather", "scatter", "all_to_all"):
                message = f"Unconvertible NCCL type {name}"
            hint = f"{attribute or 'the tensor'} is {tensor.dtype}, which NCCL lacks; make it int32 or int64"
            machine.fault(message, hint, DeviceTypeError, "kernel", attribute=attribute)


def functional_rule(name: str, args: Args, kwargs: Kwargs) -> Label | None:
    """The device rule of the functional collectives, which send a copy without a label."""
    group = next((arg for arg in reversed(args) if isinstance(arg, str | dist.ProcessGroup)), None)
    if group is not None:
        with no_torch_function():
            _check_devices(group if isinstance(group, str) else group.group_name, "", tensors_in(args[:1]))
    return device_rules.first(name, args, kwargs)


def _carry(original: Any, call: collective_hooks.Call, args: Any) -> Any:
    """Check a collective as NCCL would, tell the listener of it, and hand it to gloo."""
    check(call)
    tensors = call.outputs + call.inputs
    if call.kind == "barrier":
        arrivals.wait()
    elif _is_nccl(call.group, tensors):
        with torch.no_grad():
            if (work := _emulate(call, args)) is not None:
                return args[0], work.boxed()
            if call.kind == "all_gather" and torch.is_tensor(args[0]):
                args = (*_flat_if_stacked(*args[:2]), *args[2:])
        if call.reduction is None and any(tensor.dtype in _FLOAT8 for tensor in tensors):
            args = pytree.map_tensors(lambda tensor: tensor.view(torch.uint8), args)
    machine.listener({"event": "collective", "call": call})
    return original(*args)


def _emulate(call: collective_hooks.Call, args: Any) -> Any:
    """Do at once, by other collectives, one that gloo would refuse. Returns the finished work, or None."""
    group, inputs, outputs = call.group, call.inputs, call.outputs
    if call.kind == "all_gather" and len(inputs) == 1 and _differ(outputs, group.size()):
        return _uneven_all_gather(group, outputs, inputs[0])
    if call.kind == "reduce_scatter" and len(outputs) == 1 and _differ(inputs, group.size()):
        return _uneven_reduce_scatter(group, outputs[0], inputs, getattr(dist.ReduceOp, str(call.reduction)))
    # A rank whose own sizes are even cannot know that the others' are.
    if call.kind == "all_to_all" and isinstance(args[0], list) and inputs and outputs:
        return _uneven_all_to_all(group, outputs, inputs)
    if call.kind == "all_reduce" and call.reduction == "AVG" and len(inputs) == 1:
        return None if inputs[0].is_floating_point() else _average(group, inputs[0])
    return None


def _flat_if_stacked(output: torch.Tensor, mine: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """NCCL's `all_gather_into_tensor` only counts elements, and Accelerate's gather relies on that."""
    stacked = output.dim() != mine.dim() and output.is_contiguous()
    return (output.view(-1), mine.reshape(-1)) if stacked else (output, mine)


def _differ(tensors: Tensors, ranks: int) -> bool:
    return len(tensors) == ranks and len({tensor.shape for tensor in tensors}) > 1


def _joined(tensors: Tensors) -> torch.Tensor:
    """A flat copy of the tensors, end to end."""
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _uneven_all_gather(group: Any, outputs: Tensors, mine: torch.Tensor) -> Any:
    """As in NCCL: one broadcast from each rank."""
    if mine.numel() != outputs[group.rank()].numel():
        raise ValueError("Tensor input and output of _broadcast_oop must have the same number of elements")
    for root, output in enumerate(outputs):
        buffer = _joined([mine if root == group.rank() else output])
        (work := group.broadcast(buffer, root)).wait()
        output.copy_(buffer.view(output.shape))
    return work


def _uneven_reduce_scatter(group: Any, output: torch.Tensor, inputs: Tensors, reduction: Any) -> Any:
    buffer = _joined(inputs)
    (work := group.allreduce([buffer], reduction)).wait()
    output.copy_(buffer.split([tensor.numel() for tensor in inputs])[group.rank()].view(output.shape))
    return work


def _uneven_all_to_all(group: Any, outputs: Tensors, inputs: Tensors) -> Any:
    coming, going = ([tensor.numel() for tensor in tensors] for tensors in (outputs, inputs))
    sent = _joined(inputs)
    received = sent.new_empty(sum(coming))
    (work := group.alltoall_base(received, sent, coming, going)).wait()
    for output, part in zip(outputs, received.split(coming), strict=True):
        output.copy_(part.view(output.shape))
    return work


def _average(group: Any, tensor: torch.Tensor) -> Any:
    """NCCL averages whole numbers too, as Lightning's `sync_dist` asks it to, and rounds toward zero."""
    (work := group.allreduce([tensor])).wait()
    tensor.div_(group.size(), rounding_mode=None if tensor.is_complex() else "trunc")
    return work


def _broadcast_buffers(original: Any, group: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """DDP joins its buffers before it sends them. Until then, one that NCCL refuses can still be named."""
    with no_torch_function():
        if _is_nccl(group, tensors):
            _check_dtypes("broadcast", tensors)
    return original(group, tensors, *args, **kwargs)


def _verify_parameters(original: Any, group: Any, parameters: Any, *args: Any) -> Any:
    """DDP's first collective sends a tensor that C++ makes, without a label, on the parameters' device."""
    with no_torch_function():
        _check_devices(group.group_name, "", parameters[:1])
    return original(group, parameters, *args)


def _barrier(original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
    """C++ would make the barrier's tensor on a real GPU."""
    options = kwargs.get("opts", args[0] if args else None)
    if isinstance(options, c10d.BarrierOptions):
        for gpu in options.device_ids:
            machine.label(machine.check(gpu))
        options.device, options.device_ids = DEVICES[HOST], []
    return original(group, *args, **kwargs)


def _bound_barrier(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The group was not told of its `device_id=`, so torch would warn that it knows no device."""
    if _bound and len(args) < 3 and kwargs.get("device_ids") is None:
        kwargs["device_ids"] = list(_bound)
    return original(*args, **kwargs)


def _device_types(original: Any, group: Any) -> Any:
    """torch decides by a group's devices where to put the objects that it sends."""
    asked = _backends.get(group.group_name)
    return [device for device in original.__get__(group) if asked is None or device.type in asked]


def _receive_object(original: Any, *args: Any, **kwargs: Any) -> Any:
    """A tensor inside an object arrives on its sender's GPU, which calls for a hint of its own."""
    machine.thread.receiving = True
    try:
        return original(*args, **kwargs)
    finally:
        machine.thread.receiving = False


def install(patches: Patches) -> None:
    """Scripts ask for NCCL, which a build of torch for the CPU lacks."""
    patches.callback(_backends.clear)
    patches.callback(_bound.clear)
    collective_hooks.intercept(patches, _carry)
    patches.wrap(c10d, "_new_process_group_helper", _new_group)
    patches.wrap(c10d, "_tensor_to_object", _receive_object)
    patches.wrap(dist, "_broadcast_coalesced", _broadcast_buffers)
    patches.wrap(dist, "_verify_params_across_processes", _verify_parameters)
    patches.wrap(dist, "barrier", _bound_barrier)
    patches.wrap(dist.ProcessGroup, "barrier", _barrier)
    own = dist.ProcessGroup._device_types
    patches.set(dist.ProcessGroup, _device_types=property(functools.partial(_device_types, own)))
    patches.set(c10d, default_pg_nccl_timeout=datetime.timedelta(minutes=10))
    patches.set(dist, is_nccl_available=lambda: True)
    if not hasattr(dist, "ProcessGroupNCCL"):
        patches.set(dist, ProcessGroupNCCL=_ProcessGroupNCCL)
