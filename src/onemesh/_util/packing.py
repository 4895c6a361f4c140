"""Send any object to another process as one pickle and one flat tensor per dtype.

A plain pickle would hold the whole storage of each view, cut the autograd graph and name the sender's GPU.
"""

import io
import math
import pickle
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from onemesh._util import pytree

Flats = dict[torch.dtype, torch.Tensor]


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: dict[torch.dtype, list[torch.Tensor]] = defaultdict(list)
        self._lengths: dict[torch.dtype, int] = defaultdict(int)

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) not in (torch.Tensor, torch.nn.Parameter) or obj.layout != torch.strided:
            return None
        start = self._lengths[obj.dtype]
        self._lengths[obj.dtype] += obj.numel()
        self.tensors[obj.dtype].append(obj)
        return obj.dtype, start, tuple(obj.shape), obj.device.type == "cpu", obj.requires_grad


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, flats: Flats) -> None:
        super().__init__(io.BytesIO(data))
        self._flats = flats

    def persistent_load(self, pid: Any) -> torch.Tensor:
        dtype, start, shape, on_cpu, requires_grad = pid
        flat = self._flats[dtype] if requires_grad else self._flats[dtype].detach()
        return (
            flat[start : start + math.prod(shape)].view(shape).to("cpu" if on_cpu else flat.device, copy=True)
        )


class _Slot:
    """A tensor's place in the flats."""

    def __init__(self, pid: Any) -> None:
        self.pid = pid


def pack(
    obj: Any, device: torch.device | str = "cpu", dumps: Callable[[Any], bytes] | None = None
) -> tuple[bytes, Flats]:
    """The pickle of `obj` without its tensors, and their elements on `device`. `dumps` replaces pickle."""
    packer = _Packer(file := io.BytesIO())
    if dumps is None:
        packer.dump(obj)
    else:
        file.write(
            dumps(pytree.map_tensors(lambda t: _Slot(pid) if (pid := packer.persistent_id(t)) else t, obj))
        )
    flats = {dtype: torch.cat([t.reshape(-1).to(device) for t in ts]) for dtype, ts in packer.tensors.items()}
    return file.getvalue(), flats


def unpack(data: bytes, flats: Flats, loads: Callable[[bytes], Any] | None = None) -> Any:
    """What was packed. Tensors that were not on the CPU come to the device of `flats`."""
    unpacker = _Unpacker(data, flats)
    if loads is None:
        return unpacker.load()
    return pytree.map_leaves(
        lambda x: unpacker.persistent_load(x.pid) if type(x) is _Slot else x, loads(data)
    )
