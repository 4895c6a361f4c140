"""Non-blocking copies to the host, which on a GPU have not arrived until the host has waited for them.

Whatever may make the host wait counts as having done so: a false alarm is worse than a miss.
"""

import functools
from typing import Any

import torch

from onemesh._torch.operators import overloads
from onemesh._util import callsite
from onemesh.tools.virtual_gpu.blame import show
from onemesh.tools.virtual_gpu.labels import HOST, label_of, storage_of, tensors_in
from onemesh.tools.virtual_gpu.virtual_machine import machine

_READING = frozenset(
    "item tolist numpy __array__ __bool__ __int__ __float__ __index__ __repr__ __format__ __reduce_ex__ "  # noqa: SIM905
    "equal allclose".split()
)
# On a GPU's tensor these make the host wait, as do the operators whose result's size depends on values.
_WAITING = _READING | frozenset(
    "__contains__ is_nonzero unique unique_consecutive argwhere repeat_interleave one_hot backward grad "  # noqa: SIM905
    "inverse svd cholesky multinomial ctc_loss lstm gru _pack_padded_sequence".split()
)
_MOVES = frozenset({"to", "cpu", "cuda", "copy_", "type", "type_as", "tensor", "as_tensor", "new_tensor"})


def sent(host: torch.Tensor) -> None:
    """Note that a copy into `host` has started."""
    if (storage := storage_of(host)) is not None:
        machine.copies += 1
        storage._onemesh_copy = machine.copies, callsite.own_line()


def wait(until: int | None = None) -> None:
    """The host has waited for so many copies, by default for all."""
    machine.arrived = max(machine.arrived, machine.copies if until is None else until)


@functools.cache
def _waits(name: str) -> bool:
    tags = {tag for operator in overloads(name) for tag in operator.tags}
    return name in _WAITING or name.startswith("linalg_") or torch.Tag.dynamic_output_shape in tags


def watch(handler: Any, func: Any, args: Any, kwargs: Any) -> Any:
    """Make a call while copies are under way, and see whether it waits for them or reads one too early."""
    name = getattr(func, "__name__", "")
    tensors = tensors_in((*args, *kwargs.values()))
    early = [
        (storage, copy)
        for storage in map(storage_of, tensors)
        if (copy := getattr(storage, "_onemesh_copy", None)) and copy[0] > machine.arrived
    ]
    result = handler(func, args, kwargs) if handler else func(*args, **kwargs)
    results = tensors_in([result])
    gpus = [label is None or label.place != HOST for label in map(label_of, (*tensors, *results))]
    if any(gpus):
        blocking = not (kwargs.get("non_blocking") or any(arg is True for arg in args))
        crosses = not (all(gpus) and tensors) or name in ("tensor", "new_tensor")
        indexes = name in ("__getitem__", "__setitem__", "where") and not isinstance(args[-1], int | slice)
        if _waits(name) or indexes or (name in _MOVES and crosses and blocking):
            wait()
    elif early and not (name.endswith("_like") or name.startswith("new_")):
        own = {id(storage) for storage, _ in early}
        if name in _READING or any(id(storage_of(tensor)) not in own for tensor in results):
            machine.emit_once(
                "finding",
                kind="early-read",
                message=f"this reads a non-blocking copy from a GPU ({show(early[0][1][1])}) that may "
                "not have arrived, and so may get stale memory",
                hint="call torch.cuda.synchronize() first, wait for an event, or drop non_blocking=True",
            )
    return result
