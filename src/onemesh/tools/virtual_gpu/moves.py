"""The mode's handlers for the calls that ask where a tensor is, move it, or need it on the CPU."""

from collections.abc import Callable
from typing import Any

import torch

from onemesh.tools.virtual_gpu import arrivals
from onemesh.tools.virtual_gpu.device_rules import Args, Kwargs, misplaced, type_name, where
from onemesh.tools.virtual_gpu.labels import HOST, Label, label_new, label_of, on_gpu, relabel, storage_of
from onemesh.tools.virtual_gpu.virtual_machine import DEVICES, GUESSES, DeviceTypeError, machine

Handler = Callable[[Any, Args, Kwargs], Any]


def copy_to(tensor: torch.Tensor, label: Label) -> torch.Tensor:
    """A differentiable copy of `tensor` with that label."""
    if torch.nn.parameter.is_lazy(tensor):  # it refuses clone()
        return relabel(torch.empty(0, dtype=tensor.dtype), label).as_subclass(type(tensor))
    copy = relabel(machine.run(label, tensor.clone), label)
    if copy.grad_fn is not None:
        # The gradient crosses back, so it needs a storage of its own to carry the other label.
        copy.grad_fn.register_hook(lambda grads, _: tuple(g if g is None else g.clone() for g in grads))
    return copy


def move(tensor: torch.Tensor, place: int | None, converted: torch.Tensor | None = None) -> torch.Tensor:
    """`tensor` at `place`, or where it is for None. `converted` is the same after a change of dtype."""
    result = tensor if converted is None else converted
    label = label_of(tensor)
    if place is None or (label is not None and label.place == place):
        label_new(result, label)
        return result
    if label is None and place == machine.thread.guess:
        label_new(result, machine.label(place))
        return result
    if on_gpu(tensor) and machine.in_bad_fork():
        machine.refuse_fork()
    return copy_to(result, machine.label(place))


def _to(func: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor, rest, kwargs = args[0], list(args[1:]), dict(kwargs)
    target = rest[0] if rest else kwargs.get("device", kwargs.get("other", kwargs.get("tensor")))
    if isinstance(target, torch.Tensor):
        label = label_of(target)
        place = label and label.place
    elif target is None or isinstance(target, torch.dtype):
        place = None
    else:
        place = machine.locate(target)
        if place is not None or getattr(target, "type", None) == "cuda":
            if rest:
                rest[0] = DEVICES[HOST]
            else:
                kwargs["device"] = DEVICES[HOST]
    converted = func(tensor, *rest, **kwargs)
    if converted.is_meta:
        return converted
    result = move(tensor, place, converted)
    waits = not kwargs.get("non_blocking", next((arg for arg in rest if isinstance(arg, bool)), False))
    if not waits and place == HOST and on_gpu(tensor):
        arrivals.sent(pin(result))
    return result


def _cuda(func: Any, args: Args, kwargs: Kwargs) -> Any:
    place = machine.locate(args[1] if len(args) > 1 else kwargs.get("device"))
    if place == HOST:
        raise RuntimeError("Invalid device, must be cuda device")
    return move(args[0], place, args[0].cpu(memory_format=kwargs.get("memory_format", torch.preserve_format)))


def _cpu(func: Any, args: Args, kwargs: Kwargs) -> Any:
    return move(args[0], HOST, func(*args, **kwargs))


def _type(func: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor, kind = args[0], args[1] if len(args) > 1 else kwargs.get("dtype")
    if kind is None:
        return type_name(tensor)
    if isinstance(kind, torch.dtype):
        return move(tensor, None, tensor.type(kind))
    if kind is torch.Tensor:
        return move(tensor, HOST, tensor.type(kind))
    name, place = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}", HOST
    if ".cuda." in name and (place := machine.place_of(tensor)) == HOST:
        place = machine.check(machine.thread.gpu)
    return move(tensor, place, tensor.type(name.replace(".cuda.", ".")))


def _device(func: Any, args: Args, kwargs: Kwargs) -> Any:
    real, label = func(*args), label_of(args[0])
    if real.type != "cpu" or storage_of(args[0]) is None:
        return real
    return GUESSES[machine.thread.guess] if label is None else DEVICES[label.place]


def _get_device(func: Any, args: Args, kwargs: Kwargs) -> int:
    index = _device(lambda tensor: tensor.device, args or tuple(kwargs.values()), {}).index
    return -1 if index is None else int(index)


def _with_ordinal(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A bare number means a GPU only where torch was built with one."""
    if len(args) >= 1 and type(args[0]) is int and args[0] >= 0:
        args = (f"cuda:{args[0]}", *args[1:])
    elif type(kwargs.get("device")) is int:
        kwargs = {**kwargs, "device": f"cuda:{kwargs['device']}"}
    return func(*args, **kwargs)


def _numpy(func: Any, args: Args, kwargs: Kwargs) -> Any:
    if not on_gpu(args[0]):
        return func(*args, **kwargs)
    if kwargs.get("force"):
        return func(*args, **kwargs).copy()
    misplaced(
        f"can't convert {where(args[0])} device type tensor to numpy. "
        "Use Tensor.cpu() to copy the tensor to host memory first.",
        args[0],
        "call .detach().cpu() before NumPy, or a library built on it, reads it",
        DeviceTypeError,
    )


def _host_only(func: Any, args: Args, kwargs: Kwargs) -> Any:
    if on_gpu(args[0]):
        message = f"{func.__name__} is only implemented on CPU tensors"
        misplaced(message, args[0], "call .cpu() first", DeviceTypeError)
    return func(*args, **kwargs)


def pin(tensor: torch.Tensor) -> torch.Tensor:
    """Mark a CPU tensor's storage as pinned."""
    if (storage := storage_of(tensor)) is not None:
        storage._onemesh_pinned = True
    return tensor


def is_pinned(tensor: torch.Tensor) -> bool:
    """Whether `pin` has marked a tensor's storage."""
    return hasattr(storage_of(tensor), "_onemesh_pinned")


def _pin_memory(func: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor = args[0]
    if on_gpu(tensor):
        message = f"cannot pin '{type_name(tensor)}' only dense CPU tensors can be pinned"
        misplaced(message, tensor, "keep the data on the CPU, or pass pin_memory=False")
    machine.start()
    return tensor if is_pinned(tensor) else pin(copy_to(tensor, label_of(tensor) or machine.label(HOST)))


def _set_grad(func: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor, grad = args
    if isinstance(grad, torch.Tensor):
        own, new = label_of(tensor), label_of(grad)
        if own is not None and new is not None and own.place != new.place:
            misplaced(
                f"attempting to assign a gradient with device '{where(grad)}' to a tensor with device "
                f"'{where(tensor)}'. Please ensure that the gradient and the tensor are on the "
                "same device",
                grad,
            )
    return func(*args)


def _pack(func: Any, args: Args, kwargs: Kwargs) -> Any:
    lengths = args[1]
    if on_gpu(lengths):
        kind = lengths.type().removeprefix("torch.").removesuffix("Tensor")
        misplaced(
            "'lengths' argument should be a 1D CPU int64 tensor, "
            f"but got {lengths.dim()}D {where(lengths)} {kind} tensor",
            lengths,
            "pass lengths.cpu()",
        )
    return _unpack(func, args, kwargs)


def _unpack(func: Any, args: Args, kwargs: Kwargs) -> Any:
    data, sizes = func(*args, **kwargs)
    label_new(data, label_of(args[0]))
    label_new(sizes, machine.label(HOST))
    return data, sizes


HANDLERS: dict[str, Handler] = {
    "to": _to,
    "type_as": _to,
    "cuda": _cuda,
    "cpu": _cpu,
    "type": _type,
    "get device": _device,
    "get is_cuda": lambda func, args, kwargs: _get_device(func, args, kwargs) != HOST,
    "get is_cpu": lambda func, args, kwargs: func(*args) and _get_device(func, args, kwargs) == HOST,
    "get_device": _get_device,
    "device": _with_ordinal,
    "_parse_to": _with_ordinal,
    "numpy": _numpy,
    "__array__": _numpy,
    "apply_": _host_only,
    "map_": _host_only,
    "pin_memory": _pin_memory,
    "is_pinned": lambda func, args, kwargs: is_pinned(args[0]),
    "set grad": _set_grad,
    "_pack_padded_sequence": _pack,
    "_pad_packed_sequence": _unpack,
    "get __cuda_array_interface__": lambda func, args, kwargs: (
        func(*args) if _get_device(func, args, kwargs) == HOST else machine.limit("A pointer to GPU memory")
    ),
}
