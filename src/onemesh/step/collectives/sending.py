"""`packing` for other ranks, which must not unpickle what is not signed."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import torch

from onemesh._util import packing
from onemesh.job.comm import wire


@dataclass
class _Place:
    """In place of a tensor: where it lies in the flat ones."""

    where: Any


class _Outliner(pickle.Unpickler):
    def persistent_load(self, pid: Any) -> _Place:
        return _Place(pid)


class _Repacker(pickle.Pickler):
    def persistent_id(self, obj: Any) -> Any:
        return obj.where if type(obj) is _Place else None


def pack(obj: list[Any] | dict[str, Any], device: torch.device | str = "cpu") -> tuple[bytes, packing.Flats]:
    """A message with `obj` but for its tensors, and their elements on `device`."""
    data, flats = packing.pack(obj, device)
    return wire.dumps(_Outliner(io.BytesIO(data)).load(), lambda _: data), flats


def unpack(message: bytes, flats: packing.Flats) -> Any:
    data = wire.loads(message, bytes)
    if not isinstance(data, bytes):  # the ranks share no secret, so it came as plain data
        _Repacker(file := io.BytesIO()).dump(data)
        data = file.getvalue()
    return packing.unpack(data, flats)
