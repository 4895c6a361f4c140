"""The torch-function mode through which every call passes. torch's stack of modes has no public reader.

The rules are checked here and not at the dispatcher, where C++ makes temporaries that no label reaches.
"""

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors

from onemesh._torch import functions, operators
from onemesh._torch.patches import Patches
from onemesh.tensor import dispatch, lazy_tensors, sharded
from onemesh.tools.virtual_gpu import (
    arrivals,
    autocast,
    cuda_kernels,
    device_rules,
    moves,
    nccl_groups,
    random,
)
from onemesh.tools.virtual_gpu.device_rules import Args, Kwargs, Rule, misplaced, type_name
from onemesh.tools.virtual_gpu.labels import (
    HOST,
    Label,
    label_new,
    label_of,
    no_torch_function,
    on_gpu,
    relabel,
    storage_of,
    tensors_in,
)
from onemesh.tools.virtual_gpu.virtual_machine import DEVICES, GUESSES, machine

# These return no tensor that needs a label, and take tensors from anywhere.
_PLAIN = frozenset(
    "size dim numel nelement stride storage_offset element_size item tolist data_ptr is_contiguous "  # noqa: SIM905
    "is_floating_point is_complex untyped_storage storage requires_grad_ result_type is_set_to "
    "is_same_size _has_compatible_shallow_copy_type _set_grad_enabled __len__ __bool__ __int__ __float__ "
    "__index__ __hash__ __dir__ __reduce_ex__ __setstate__ register_post_accumulate_grad_hook "
    "_make_wrapper_subclass".split()
)
_TENSOR_ATTRIBUTES = frozenset({"grad", "_grad", "data", "T", "mT", "H", "mH", "real", "imag"})
_modes_beneath = torch._C._len_torch_function_stack
_any_autocast = torch._C._is_any_autocast_enabled


class VirtualMode(TorchFunctionMode):
    """Hands each call to `handler(func, args, kwargs)`, if `_handler_for` has one."""

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if sharded.Sharded in types:  # its rules come back with the calls on its shards
            return NotImplemented
        handler = _handler_for(func) if machine.count else None  # a thread may outlive the virtual GPUs
        if machine.copies > machine.arrived:
            return arrivals.watch(handler, func, args, kwargs or {})
        if handler is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        return handler(func, args, kwargs or {})


def _stack() -> list[Any]:
    return [torch._C._get_function_stack_at(index) for index in range(_modes_beneath())]


def _set_stack(modes: list[Any]) -> None:
    for _ in range(_modes_beneath()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def mode_on() -> Iterator[None]:
    """Have the mode on in this thread. `with mode:` would end by popping whichever mode is on top."""
    if any(isinstance(mode, VirtualMode) for mode in _stack()):
        yield
        return
    mine = VirtualMode()
    torch._C._push_on_torch_function_stack(mine)
    try:
        yield
    finally:  # modes that were entered since, and never left, stay
        _set_stack([mode for mode in _stack() if mode is not mine])


@contextlib.contextmanager
def mode_off() -> Iterator[None]:
    """Have the mode off in this thread, so that all tensors are the CPU's."""
    before = _stack()
    _set_stack([mode for mode in before if not isinstance(mode, VirtualMode)])
    try:
        yield
    finally:
        _set_stack(before)


def with_mode(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with the mode on: a new thread has no mode, nor has Python code that C++ calls."""
    with mode_on():
        return function(*args, **kwargs)


@functools.lru_cache(maxsize=8192)
def _handler_for(func: Any) -> moves.Handler | None:
    """A function's handler, or None if it needs none."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(getattr(func.__self__, "fget", func.__self__), "__name__", "")
        if name == "__get__" and attribute in _TENSOR_ATTRIBUTES:
            return functools.partial(_compute, attribute, device_rules.first, False)
        return moves.HANDLERS.get(f"{name.strip('_')} {attribute}")
    if qualified := operators.qualified_name(func):
        namespace, name = qualified.split("::")
        if namespace in ("_c10d_functional", "_c10d_functional_autograd", "_dtensor"):
            return functools.partial(_compute, name, nccl_groups.functional_rule, False)
        if namespace != "aten":
            return functools.partial(_compute, name, device_rules.any_gpu, False)
    elif isinstance(func, torch._C.ScriptFunction | torch._C.ScriptMethod):
        return None
    elif (module := getattr(func, "__module__", None) or "torch").startswith("torch.distributed"):
        return None  # the process group checks these
    elif module.partition(".")[0] != "torch":
        return functools.partial(_compute, name, device_rules.any_gpu, False)
    if name in _PLAIN:
        return None
    if handler := _HANDLERS.get(name):
        return handler
    if name.startswith("_foreach_"):
        return functools.partial(_foreach, name)
    rule = device_rules.rule_for(name)
    differs = bool(name in cuda_kernels.CUDA_ONLY or random.draws(name) or cuda_kernels.checks_for(name))
    if isinstance(func, torch._ops.OpOverload):
        rule = device_rules.any_gpu if rule is device_rules.factory else rule
        return functools.partial(_operator, name, rule, differs)
    return functools.partial(_compute, name, rule, differs)


def _as_on(label: Label | None, name: str, func: Any) -> Any:
    """A function that differs between devices, with the kernel, generator and refusals of that label's."""
    if name in cuda_kernels.CUDA_ONLY and (label is None or label.place != HOST):
        func = cuda_kernels.CUDA_ONLY[name]
    elif random.draws(name):
        func = functools.partial(random.draw, label, func)
    if label is not None and label.place != HOST:
        for check in cuda_kernels.checks_for(name):
            func = functools.partial(check, name, func)
    return func


def _operator(name: str, rule: Rule, differs: bool, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A `__torch_dispatch__` passes on the device that C++ gave it, which is the CPU wherever a tensor is."""
    if kwargs.get("device") == DEVICES[HOST]:
        kwargs = {**kwargs, "device": GUESSES[HOST]}
    return _compute(name, rule, differs, func, args, kwargs)


def _compute(name: str, rule: Rule, differs: bool, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Check a call's inputs, run it on the CPU as its GPU would, and label the result."""
    device = kwargs.get("device") if kwargs else None
    if device is None and _modes_beneath() and func in _device_constructors():
        device = next((mode.device for mode in _stack() if isinstance(mode, DeviceContext)), None)
    if device is not None or "pin_memory" in kwargs:
        return _create(name, rule, differs, func, args, kwargs, device)
    label = rule(name, args, kwargs)
    gpu = label is not None and label[0] != HOST
    if gpu and _any_autocast():
        func = functools.partial(autocast.run, name, func)
    result = machine.run(label, _as_on(label, name, func) if differs else func, *args, **kwargs)
    if gpu and machine.in_bad_fork() and _needs_gpu(name, args, result):
        machine.refuse_fork()
    label_new(result, label)
    return result


def _copy(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Only a copy into pinned memory leaves the host free to go on."""
    result = _compute("copy_", device_rules.first, False, func, args, kwargs)
    waits = not (args[2] if len(args) > 2 else kwargs.get("non_blocking"))
    if not waits and any(map(on_gpu, tensors_in(args[1:2]))) and moves.is_pinned(result):
        arrivals.sent(result)
    return result


def _needs_gpu(name: str, args: Args, result: Any) -> bool:
    """Whether a call surely went to the driver. A view need not, but indexing selects the GPU first."""
    if name in _TENSOR_ATTRIBUTES or not isinstance(result, torch.Tensor):
        return False
    return name == "__getitem__" or all(storage_of(result) is not storage_of(arg) for arg in tensors_in(args))


def _create(name: str, rule: Rule, differs: bool, func: Any, args: Args, kwargs: Kwargs, device: Any) -> Any:
    """A call with `device=` or `pin_memory=`, or a factory under a default device."""
    kwargs = dict(kwargs)
    pinned = kwargs.pop("pin_memory", False)
    label: Label | None
    if device is None:
        label = rule(name, args, kwargs)
    else:
        place = machine.locate(device)
        label = None if place is None else machine.label(place)
        on_cpu = place is not None or getattr(device, "type", None) == "cuda"
        kwargs["device"] = DEVICES[HOST] if on_cpu else device
    if pinned and label is not None and label.place != HOST:
        machine.fault(
            "Only dense CPU tensors can be pinned", "drop pin_memory=True, or make the tensor on the CPU"
        )
    result = machine.run(label, _as_on(label, name, func) if differs else func, *args, **kwargs)
    if label is not None and isinstance(result, torch.Tensor):
        # These may return the memory that they were given: a tensor's, or an array's.
        if name in ("as_tensor", "asarray") or label_of(result) is not None:
            source = next(map(machine.place_of, tensors_in(args[:1])), HOST)
            if source != label.place or (label_of(result) or label).place != label.place:
                return moves.copy_to(result, label)
        if pinned:
            moves.pin(result)
    label_new(result, label)
    return result


def _foreach(name: str, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Lists may span devices: on CUDA, each position is then computed by itself."""
    given = (*args, *kwargs.values())
    lists = [value for value in given if isinstance(value, list | tuple) and value]
    shared = [value for value in given if isinstance(value, torch.Tensor) and value.dim() == 0]
    single = name.removeprefix("_foreach_")
    rule = device_rules.first if single == "copy_" else device_rules.elementwise
    labels = [rule(single, (*row, *shared), {}) for row in zip(*lists, strict=False)]
    result = func(*args, **kwargs)
    if not name.endswith("_"):
        for tensor, label in zip(result, labels, strict=False):
            label_new(tensor, label)
    return result


def _repr(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """torch's formatter must run above the mode, to print `device='cuda:1'`."""
    tensor = args[0]
    if machine.place_of(tensor) == HOST or (func.__name__ == "__format__" and (args[1] or not tensor.dim())):
        return func(*args, **kwargs)
    return with_mode(torch._tensor_str._str, tensor, **kwargs)


def _register_hook(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A hook's gradient is where the tensor is, and must not come back on another type of device."""
    hook, label = args[1] if len(args) > 1 else kwargs["hook"], label_of(args[0])
    # A leaf that was moved since has another storage. A weak reference to the leaf would bar swap_tensors.
    storage = weakref.ref(storage_of(args[0])) if label and args[0].is_leaf else None

    @functools.wraps(hook)
    def labelled(grad: Any) -> Any:
        if label is None or grad is None or (storage is not None and storage() is None):
            return hook(grad)
        with no_torch_function():
            label_new(grad, label)
        result = hook(grad)
        with no_torch_function():
            new = label_of(result) if isinstance(result, torch.Tensor) else None
            if new and (new.place == HOST) != (label.place == HOST) and machine.place_of(grad) == label.place:
                misplaced(
                    f"hook '{getattr(hook, '__name__', '<unknown>')}' has changed the type of value "
                    f"(was {type_name(grad)} got {type_name(result)})",
                    result,
                    "a hook's result replaces the gradient: return None, or a tensor on grad.device",
                )
        return result

    return func(args[0], labelled)


def _wrapper_subclass(func: Any, *args: Any, **kwargs: Any) -> Any:
    """A wrapper subclass names its device to C++, past the mode. Its label is that of what it wraps."""
    args = args[:7] + tuple(map(_for_cpp, args[7:8])) + args[8:]
    return func(*args, **{name: _for_cpp(value) for name, value in kwargs.items()})


def _for_cpp(value: Any) -> Any:
    return DEVICES[HOST] if isinstance(value, torch.device) and value.type == "cuda" else value


def _make_fill(original: Any, fill: lazy_tensors.LazyFactory, x: Any, placement: Any) -> None:
    """A Run gives a factory's result its storage at its first use. It keeps the label of its call site."""
    with no_torch_function():
        label = label_of(x)
    with_mode(original, fill, x, placement)
    if label is not None:
        with no_torch_function():
            relabel(x, label)


def _backward(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Keep the mode on: a Run ends a backward pass in an all-reduce, which must see GPU tensors."""
    body = functions.body(func)
    return with_mode(body, *args, **kwargs) if body else func(*args, **kwargs)


_HANDLERS: dict[str, moves.Handler] = {
    **moves.HANDLERS,
    "backward": _backward,
    "grad": _backward,
    "copy_": _copy,
    "__repr__": _repr,
    "__format__": _repr,
    "register_hook": _register_hook,
}


def label_existing_tensors() -> None:
    """Tensors that were made before the virtual GPUs are on the CPU."""
    if machine.count:  # those of an outer block keep their places
        return
    plain, label = (torch.Tensor, torch.nn.Parameter), Label(HOST, None)
    with no_torch_function():
        for tensor in [thing for thing in gc.get_objects() if type(thing) in plain]:
            relabel(tensor, label)


def install(patches: Patches) -> None:
    """Switch the mode on in this thread, and in each that starts from now on."""
    patches.wrap(threading.Thread, "_bootstrap_inner", with_mode)
    patches.wrap(torch.Tensor, "_make_wrapper_subclass", _wrapper_subclass)
    for module in (sharded, dispatch):  # for speed, they have bound it
        patches.wrap(module, "_new", _wrapper_subclass)
    patches.wrap(dispatch, "from_cpp", with_mode)
    patches.wrap(lazy_tensors.LazyFactory, "make", _make_fill)
    patches.enter_context(mode_on())
