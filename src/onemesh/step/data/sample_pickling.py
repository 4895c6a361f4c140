"""Pickle samples for the other ranks, without their large tensors.

A large tensor stays on its rank. The others get a sharded tensor of its shape, of which they hold nothing.
"""

import copyreg
import functools
import io
import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch.utils.data import get_worker_info

from onemesh.errors import Error, UnimplementedError
from onemesh.job.comm import wire
from onemesh.step.data.digest import as_bytes
from onemesh.tensor.axis import Axis
from onemesh.tensor.owners import Owners, Placement
from onemesh.tensor.sharded import Sharded, from_local

Tensor = torch.Tensor
Meta = tuple[torch.dtype, str, tuple[int, ...]]  # a tensor's dtype, type of device and shape

TOO_MUCH = 1 << 18  # the `volume` that no rank should hold of the other ranks' rows
_LARGE, _TINY = 1 << 10, 1 << 7


def volume(dtype: Any, shape: Sequence[int]) -> int:
    """Its elements. Tokens and masks count an eighth: they take little memory, and are often read."""
    return math.prod(shape) // _discount(dtype)


@functools.lru_cache(64)
def _discount(dtype: Any) -> int:
    return 8 if str(dtype).endswith(("int32", "int64", "bool")) else 1


def least_large(rows: int) -> int:
    """The `volume` from which a tensor of one of so many rows is worth keeping on its rank."""
    return min(_LARGE, max(_TINY, TOO_MUCH // 8 // rows))


def refuse_sharded(*_: object) -> NoReturn:
    """Raise where a rank that reads by itself meets a sharded tensor, which only all ranks can read."""
    raise UnimplementedError(
        "each rank reads its own samples, so they cannot come from an earlier batch's sharded tensor",
        hint="take `x = run.gather(x)` before making a data set of it",
    )


class Message(NamedTuple):
    """One rank's samples, as the others get them."""

    data: bytes  # a pickle, with a `_Slot` for each tensor
    metas: list[Meta]
    per_sample: int  # the tensors of each sample, or 1 if the samples differ in that
    values: dict[int, bytes]  # of the tensors that are sent, by number

    def field(self, number: int) -> tuple[object, ...]:
        """Equal for tensors that a collate function is likely to put together."""
        return number % self.per_sample, self.metas[number][0], len(self.metas[number][2])

    def withheld(self) -> list[int]:
        return [number for number in range(len(self.metas)) if number not in self.values]


@dataclass
class _Slot:
    """In place of a tensor."""

    number: int


copyreg.pickle(_Slot, lambda slot: (_Slot, (slot.number,)))  # a call, which `_Unpickler` can redirect


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: Sequence[Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors

    def find_class(self, module: str, name: str) -> Any:
        is_slot = (module, name) == (__name__, _Slot.__name__)
        return self._tensors.__getitem__ if is_slot else super().find_class(module, name)


class PickledSamples:
    """Some samples, pickled but for their tensors.

    Args:
        arrays: Whether NumPy's become tensors, as `default_collate` would make them.

    Attributes:
        fault: Why they cannot be sent, if so.
    """

    def __init__(self, samples: Sequence[Any], arrays: bool = False) -> None:
        self._tensors: list[Tensor] = []
        self._count, self.fault = len(samples), ""
        # `persistent_id` would cost a call for each object, such as each token of a list.
        reducers: dict[type, Callable[[Any], Any]] = {Tensor: self._reduce, Sharded: refuse_sharded}
        if arrays:
            reducers[np.ndarray] = lambda x: self._reduce(torch.as_tensor(x, device="cpu"))
        pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = copyreg.dispatch_table | reducers
        try:
            pickler.dump(samples)
        except Error:
            raise
        except Exception as error:  # an object's own reduction may raise anything
            self.fault, self._tensors = f"{type(error).__name__}: {error}", []
        self._data = file.getvalue()
        self._metas: list[Meta] = [(x.dtype, x.device.type, tuple(x.shape)) for x in self._tensors]

    def _reduce(self, x: Tensor) -> Any:
        if x.requires_grad:
            raise TypeError("a tensor requires a gradient")
        if x.layout != torch.strided or x.is_nested or x.is_quantized:
            return x.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        self._tensors.append(x)
        return _Slot, (len(self._tensors) - 1,)

    def flattened(self) -> "PickledSamples":
        """In a worker, join the tensors of each dtype, or each would leave through a file of its own."""
        if get_worker_info() is not None:
            groups: dict[tuple[torch.dtype, str], list[Tensor]] = {}
            for meta, x in zip(self._metas, self._tensors, strict=True):
                groups.setdefault(meta[:2], []).append(x.reshape(-1))
            self._flats, self._tensors = {kind: torch.cat(group) for kind, group in groups.items()}, []
        return self

    def tensors(self) -> list[Tensor]:
        if len(self._tensors) < len(self._metas):
            starts = dict.fromkeys(self._flats, 0)
            for dtype, device, shape in self._metas:
                start = starts[dtype, device]
                end = starts[dtype, device] = start + math.prod(shape)
                # Through `data`, or autograd would take a write to one for a write to all.
                self._tensors.append(self._flats[dtype, device][start:end].view(shape).data)
        return self._tensors

    def message(self, rows: int | None) -> Message | str:
        """What the others get, or the fault. Unless the batch's `rows` are given, it has all tensors."""
        if self.fault:
            return self.fault
        try:
            data = wire.dumps(pickle.loads(self._data), lambda _: self._data)
        except Exception as error:
            return " ".join(f"{type(error).__name__}: {error}".split())
        each, over = divmod(len(self._metas), self._count or 1)
        large, tensors = least_large(rows) if rows else math.inf, self.tensors()
        values = {
            number: _to_bytes(tensors[number])
            for number, (dtype, _, shape) in enumerate(self._metas)
            if volume(dtype, shape) < large
        }
        return Message(data, self._metas, 1 if over else each, values)


def _to_bytes(x: Tensor) -> bytes:
    try:
        return x.numpy(force=True).tobytes()
    except TypeError:  # NumPy lacks the dtype
        return as_bytes(x)


def _from_bytes(data: bytes, dtype: torch.dtype, device: str, shape: Sequence[int]) -> Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype, device=device)
    x = torch.frombuffer(bytearray(data), dtype=dtype)
    x = x if len(shape) == 1 else x.view(shape)
    return x if device == "cpu" else x.to(device)


def unpickle(message: Message, known: Mapping[int, Tensor] = {}) -> Any:
    """The samples of a message. The tensors that it lacks must be `known`."""
    tensors = [
        known[number] if number in known else _from_bytes(message.values[number], *meta)
        for number, meta in enumerate(message.metas)
    ]
    found = wire.loads(message.data, bytes)  # a pickle that is signed, or plain data
    return _Unpickler(found if isinstance(found, bytes) else pickle.dumps(found), tensors).load()


def unpickle_all(axis: Axis, mine: PickledSamples, messages: Sequence[Message]) -> list[Any]:
    """The samples of each rank.

    A field that is large in some sample is sharded in all, so that the rows of a stack stay where they are.
    """
    sharded, samples = {one.field(number) for one in messages for number in one.withheld()}, []
    for rank, message in enumerate(messages):
        known = dict(enumerate(mine.tensors())) if rank == axis.rank else {}
        for number, (dtype, device, shape) in enumerate(message.metas if sharded else ()):
            if message.field(number) in sharded:
                local = (
                    known[number] if rank == axis.rank else _from_bytes(b"", dtype, device, (0, *shape[1:]))
                )
                known[number] = from_local(local, axis, Placement(0, Owners.item(shape[0], rank)))
        samples.append(unpickle(message, known))
    return samples


def volume_sent(messages: Sequence[Message]) -> int:
    """The pickles count too, since they may hold pixels."""
    tensors = (one.metas[number] for one in messages for number in one.values)
    pickles = sum(len(one.data) // 4 for one in messages)
    return pickles + sum(volume(dtype, shape) for dtype, _, shape in tensors)


def volume_withheld(messages: Sequence[Message]) -> int:
    tensors = (one.metas[number] for one in messages for number in one.withheld())
    return sum(volume(dtype, shape) for dtype, _, shape in tensors)
