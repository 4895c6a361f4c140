"""The parts of torch that would reach a real GPU past the mode: DataParallel, DTensor and the compilers."""

from typing import Any

import torch
from torch.distributed.tensor import _dispatch, _random, _sharding_prop

from onemesh._torch.patches import Patches
from onemesh.errors import ShapeMismatchError
from onemesh.tools.virtual_gpu import device_rules, random
from onemesh.tools.virtual_gpu.labels import HOST, label_new, no_torch_function
from onemesh.tools.virtual_gpu.mode import mode_off, with_mode
from onemesh.tools.virtual_gpu.virtual_machine import machine

Tensors = list[torch.Tensor]


def _broadcast(tensor: torch.Tensor, devices: list[int]) -> Tensors:
    return [tensor.to(device) for device in devices]


def _broadcast_coalesced(tensors: Tensors, devices: list[int], buffer_size: int) -> list[Tensors]:
    if any(tensor.get_device() != devices[0] for tensor in tensors):
        machine.fault("All tensors must be on devices[0]", "move the module to the first of device_ids")
    return [list(tensors), *([tensor.detach().to(device) for tensor in tensors] for device in devices[1:])]


def _scatter(tensor: torch.Tensor, devices: list[int], sizes: Any, dim: int, streams: Any) -> Tensors:
    chunks = tensor.chunk(len(devices), dim) if sizes is None else tensor.split(list(sizes), dim)
    return [chunk.to(device) for chunk, device in zip(chunks, devices, strict=False)]


def _gather(tensors: Tensors, dim: int, destination: int | None) -> torch.Tensor:
    hint = "replicas returned different shapes; om.DataParallel pads them"
    for index, tensor in enumerate(tensors):
        expected, shape = list(tensors[0].shape), list(tensor.shape)
        if len(shape) != len(expected):
            message = (
                "Expected all input tensors to have the same number of dimensions, but tensor at index "
                f"{index}has {len(shape)} dimensions, (expected {len(expected)})"
            )
            machine.fault(message, hint, ShapeMismatchError, "gather")
        expected[dim] = shape[dim]
        if shape != expected:
            message = f"Input tensor at index {index} has invalid shape {shape}, but expected {expected}"
            machine.fault(message, hint, ShapeMismatchError, "gather")
    device = "cuda" if destination is None else "cpu" if destination == -1 else destination
    return torch.cat([tensor.to(device, tensors[0].dtype) for tensor in tensors], dim)


def _install_data_parallel(patches: Patches) -> None:
    """Only torch's CUDA build has the copies on which `nn.DataParallel` stands (csrc/cuda/comm.cpp)."""
    patches.set(torch._C, _broadcast=_broadcast, _broadcast_coalesced=_broadcast_coalesced)
    patches.set(torch._C, _scatter=_scatter, _gather=_gather)


def _draw_shard(start: int, end: int, operator: Any, *args: Any, **kwargs: Any) -> Any:
    """DTensor gives each shard its own Philox offset, which a CPU generator lacks: reseed from it."""
    mine, after = random.philox_state(start), random.philox_state(end + 1)
    torch.cuda.set_rng_state(mine)
    try:
        return operator(*args, **kwargs)
    finally:
        torch.cuda.set_rng_state(after)


def _install_dtensor(patches: Patches) -> None:
    """DTensor's Python code runs beneath the mode, and uses the mesh's device and its generator there."""
    for name in ("dispatch", "_dispatch_get_local_results_slow_path", "_dispatch_fast_path_python_tail"):
        if hasattr(_dispatch.OpDispatcher, name):
            patches.wrap(_dispatch.OpDispatcher, name, with_mode)
    patches.wrap(_sharding_prop.ShardingPropagator, "_propagate_tensor_meta_non_cached", with_mode)
    patches.set(_random.OffsetBasedRNGTracker, _get_device_state=lambda self: random.philox_state())
    patches.set(_dispatch, run_dtensor_rng_op=_draw_shard)
    patches.set(_random, _rng_tracker=None)


def _compile(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The code will run uncompiled, which the report must say."""
    machine.emit_once("note", message="torch.compile was not rehearsed: the code ran uncompiled")
    return original(*args, **kwargs)


def _export(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Its fake tensors would be made on a real GPU, so it exports for the CPU."""
    machine.emit_once("note", message="torch.export was not rehearsed: it exported for the CPU")
    with mode_off():
        return original(*args, **kwargs)


def _call_script(original: Any, *args: Any, **kwargs: Any) -> Any:
    """TorchScript runs in C++, past the mode. Its results go to the GPU of its inputs."""
    result = original(*args, **kwargs)
    with no_torch_function():
        label = device_rules.any_gpu("", args, kwargs)
        label_new(result, label if label and label.place != HOST else None)
    return result


def _load_script(original: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """C++ would load onto a real GPU."""
    module = original(f, "cpu", *args, **kwargs)
    return module if map_location is None else module.to(map_location)


def _profile(original: Any, *args: Any, **kwargs: Any) -> None:
    """The profiler would record real CUDA events."""
    original(*args, **{key: value for key, value in kwargs.items() if key not in ("use_device", "use_cuda")})


def install(patches: Patches) -> None:
    """Keep each of these parts on the virtual GPUs, or on the CPU."""
    _install_data_parallel(patches)
    _install_dtensor(patches)
    # Compiled code would skip the mode, and generate kernels for a GPU that is not there.
    patches.enter_context(torch.compiler.set_stance("force_eager"))
    patches.wrap(torch, "compile", _compile)
    patches.wrap(torch.export, "export", _export)
    patches.wrap(torch._C.ScriptFunction, "__call__", _call_script)
    patches.wrap(torch._C.ScriptMethod, "__call__", _call_script)
    if hasattr(torch.jit, "load"):  # torch 2.16 has none
        patches.wrap(torch.jit, "load", _load_script)
    patches.wrap(torch.autograd.profiler.profile, "__init__", _profile)
