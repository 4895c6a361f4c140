"""Where a tensor is, kept on its storage so that views, `.data` and saved tensors agree.

A tensor without a label was made inside C++. Its place is unknown, and it fits anywhere: a false alarm
is worse than a miss.
"""

from typing import Any, NamedTuple

import torch

from onemesh._util.callsite import Line
from onemesh.tensor.sharded import Sharded

HOST = -1


class Label(NamedTuple):
    """A place (a GPU's index, or HOST), and the line that put a tensor there.

    Results share their input's label, so a mask cut from a table still points at the table.
    """

    place: int
    origin: Line | None


_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
_storage = torch._C.TensorBase.untyped_storage
# Reading a label must not pass through the mode, or through a subclass's __torch_function__.
unseen = torch._C.DisableTorchFunction


def name_of(place: int) -> str:
    """`cpu` or `cuda:1`."""
    return "cpu" if place == HOST else f"cuda:{place}"


def storage_of(tensor: torch.Tensor) -> Any:
    """The storage that holds the tensor's values, or None. Call it beneath the mode."""
    if type(tensor) in _PLAIN:
        try:
            return _storage(tensor)
        except NotImplementedError:
            pass
    with unseen():
        return _inner_storage(tensor)


def _inner_storage(tensor: Any) -> Any:
    if type(tensor) is Sharded:
        return storage_of(tensor._local)
    if hasattr(tensor, "__tensor_flatten__"):  # DTensor and other wrappers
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
    """The tensor's label, or None if its place is unknown. Call it beneath the mode."""
    return getattr(storage_of(tensor), "_onemesh_label", None)


def stamp(tensor: torch.Tensor, label: Label) -> torch.Tensor:
    """Label a tensor, whatever label it had."""
    storage = storage_of(tensor)
    if storage is not None:
        storage._onemesh_label = label
    return tensor


def fill(result: Any, label: Label | None) -> None:
    """Label those tensors in a call's result that have no label yet."""
    if label is None:
        return
    if isinstance(result, torch.Tensor):
        storage = storage_of(result)
        if storage is not None:
            storage.__dict__.setdefault("_onemesh_label", label)
    elif isinstance(result, (tuple, list)):
        for member in result:
            fill(member, label)


def tensors_in(values: Any) -> list[torch.Tensor]:
    """The tensors among a call's arguments, those in lists included."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += tensors_in(value)
    return found
