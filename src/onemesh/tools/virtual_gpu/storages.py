"""Label the storages that pass no mode: those from files, other processes, NumPy and old constructors."""

import multiprocessing.reduction
from typing import Any

import torch
from torch.multiprocessing import reductions

from onemesh._torch.patches import Patches
from onemesh.errors import UnavailableError
from onemesh.tools.virtual_gpu.labels import HOST, label_new, no_torch_function
from onemesh.tools.virtual_gpu.virtual_machine import machine

_KINDS = ("Float", "Double", "Half", "BFloat16", "Byte", "Char", "Short", "Int", "Long", "Bool")


def _untyped(storage: Any) -> Any:
    return getattr(storage, "_untyped_storage", storage)


def _place(storage: Any) -> int:
    label = getattr(_untyped(storage), "_onemesh_label", None)
    return HOST if label is None else int(label.place)


def _labelled(storage: Any, place: int) -> Any:
    _untyped(storage)._onemesh_label = machine.label(place)
    return storage


def _tag(storage: Any) -> str | None:
    return None if _place(storage) == HOST else f"cuda:{_place(storage)}"


def _restore(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    index, count = int(location.partition(":")[2] or machine.thread.gpu), len(machine.visible())
    if index >= count:
        machine.fault(
            f"Attempting to deserialize object on CUDA device {index} but torch.cuda.device_count() is "
            f"{count}. Please use torch.load with map_location to map your storages to an existing device.",
            "pass map_location='cpu'",
            UnavailableError,
            "no-such-gpu",
        )
    return _labelled(storage, machine.check(index))


def _storage_to_gpu(storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
    """A `map_location` function moves a storage, and no tensor."""
    place = machine.locate(device)
    return storage if place in (None, _place(storage)) else _labelled(storage.clone(), place)


def _receive(place: int, rebuild: Any, args: Any) -> Any:
    return _labelled(rebuild(*args), machine.check(place))


def _send(storage: Any) -> Any:
    """A GPU tensor that goes to another process is on that GPU there too."""
    reduced = reductions.reduce_storage(storage)
    return reduced if _place(storage) == HOST else (_receive, (_place(storage), *reduced))


def _on_host(original: Any, *args: Any, **kwargs: Any) -> Any:
    """A tensor from a file, a loader's worker or NumPy passes no mode, and is on the CPU unless labelled."""
    tensor = original(*args, **kwargs)
    with no_torch_function():
        label_new(tensor, machine.label(HOST))
    return tensor


def _constructed(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    """`torch.Tensor(2, 3)` and `torch.Tensor([1.0])` make CPU tensors, past the mode."""
    if type(tensor) is torch.Tensor and not (args and isinstance(args[0], torch.Tensor)):
        _on_host(lambda: tensor)


class _TensorType(type):
    """Stands in for `torch.FloatTensor`, `torch.cuda.LongTensor` and their kin."""

    real: Any
    is_cuda: bool

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if not cls.is_cuda:
            return _on_host(cls.real, *args, **kwargs)
        device = kwargs.pop("device", None)
        return cls.real(*args, **kwargs).cuda(device)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch.Tensor) and instance.type() == f"{cls.__module__}.{cls.__name__}"


def _set_default_tensor_type(original: Any, kind: Any) -> None:
    """C++ knows neither our tensor types, nor that one of `torch.cuda` sets the default device."""
    if isinstance(kind, str):
        module = torch.cuda if ".cuda." in kind else torch
        kind = getattr(module, kind.rpartition(".")[2], kind)
    original(getattr(kind, "real", kind) if isinstance(kind, _TensorType) else kind)
    torch.set_default_device("cuda" if isinstance(kind, _TensorType) and kind.is_cuda else None)


def install(patches: Patches) -> None:
    """`torch.FloatTensor` and its kin pass no mode. `register_package` could not be undone."""
    registry, entry = torch.serialization._package_registry, (0, _tag, _restore)
    registry.insert(0, entry)
    patches.callback(registry.remove, entry)
    patches.set(torch.UntypedStorage, cuda=_storage_to_gpu)
    patches.put(multiprocessing.reduction.ForkingPickler._extra_reducers, torch.UntypedStorage, _send)  # type: ignore[attr-defined]

    patches.wrap(torch._utils, "_rebuild_tensor", _on_host)
    patches.wrap(torch, "from_numpy", _on_host)
    patches.set(torch.Tensor, __init__=_constructed)
    patches.wrap(torch, "set_default_tensor_type", _set_default_tensor_type)
    for name in (f"{kind}Tensor" for kind in _KINDS):
        real = getattr(torch, name)
        for module in (torch, torch.cuda):
            facts = {"real": real, "dtype": real.dtype, "layout": real.layout, "is_sparse": False}
            facts |= {"is_cuda": module is torch.cuda, "__module__": module.__name__}
            patches.set(module, **{name: _TensorType(name, (), facts)})
