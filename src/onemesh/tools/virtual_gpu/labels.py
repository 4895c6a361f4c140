"""A tensor's device, kept as a label on its storage so that views, `.data` and saved tensors agree.

A tensor without a label was made inside C++. Its device is unknown, and it may meet any other: a false alarm
is worse than a miss. Call these functions beneath the mode, or under `no_torch_function()`.
"""

from typing import Any, NamedTuple

import torch

from onemesh._util.callsite import Line
from onemesh.tensor.sharded import Sharded

HOST = -1
no_torch_function = torch._C.DisableTorchFunction

_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
_storage = torch._C.TensorBase.untyped_storage


class Label(NamedTuple):
    """Where a tensor is.

    Attributes:
        place: As `tensor.get_device()`: a GPU's index, or HOST.
        origin: The line that put it there. Results share their input's label, so a mask that is cut from a
            table still points at the table.
    """

    place: int
    origin: Line | None


def name_of(place: int) -> str:
    """`cpu` or `cuda:1`."""
    return "cpu" if place == HOST else f"cuda:{place}"


def storage_of(tensor: torch.Tensor) -> Any:
    """The storage that holds the tensor's values, or None."""
    if type(tensor) in _PLAIN:
        try:
            return _storage(tensor)
        except NotImplementedError:
            pass
    with no_torch_function():
        return _inner_storage(tensor)


def _inner_storage(tensor: Any) -> Any:
    """A wrapper, such as a DTensor or what `vmap` passes on, is where the tensor inside it is."""
    if type(tensor) is Sharded:
        return storage_of(tensor._local)
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return next((storage_of(part) for part in inner if isinstance(part, torch.Tensor)), None)
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or tensor.is_mkldnn:
        return None
    if torch._C._functorch.is_legacy_batchedtensor(tensor):  # from is_grads_batched
        return None
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return storage_of(torch._C._functorch.get_unwrapped(tensor))
    if tensor.layout != torch.strided:
        return _storage(tensor._values() if tensor.is_sparse else tensor.detach().values())
    return _storage(tensor)


def label_of(tensor: torch.Tensor) -> Label | None:
    """The tensor's label, or None if its device is unknown."""
    return getattr(storage_of(tensor), "_onemesh_label", None)


def on_gpu(tensor: torch.Tensor) -> bool:
    """Whether the tensor is known to be on a GPU."""
    label = label_of(tensor)
    return label is not None and label.place != HOST


def relabel(tensor: torch.Tensor, label: Label) -> torch.Tensor:
    """Label a tensor, whatever label it had."""
    if (storage := storage_of(tensor)) is not None:
        storage._onemesh_label = label
    return tensor


def label_new(result: Any, label: Label | None) -> None:
    """Label those tensors in a call's result that have no label yet."""
    if label is None:
        return
    if isinstance(result, torch.Tensor):
        if (storage := storage_of(result)) is not None:
            storage.__dict__.setdefault("_onemesh_label", label)
    elif isinstance(result, (tuple, list)):
        for member in result:
            label_new(member, label)


def tensors_in(values: Any) -> list[torch.Tensor]:
    """The tensors among a call's arguments. Every call pays for this, so it is not `pytree.tensors`."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += tensors_in(value)
    return found
