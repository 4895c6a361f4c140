"""Send samples to the other ranks, without their large tensors. Those stay sharded, with one owner each."""

import copyreg
import io
import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from onemesh._torch import autograd
from onemesh.errors import Error, UnimplementedError
from onemesh.job.comm import wire
from onemesh.tensor.axis import Axis
from onemesh.tensor.owners import Owners, Placement
from onemesh.tensor.sharded import Sharded, from_local

Tensor = torch.Tensor
Spec = tuple[str, str, tuple[int, ...]]  # a tensor's dtype, kind of device and shape
# The samples without their tensors; the spec of each tensor, and its field; and the values that are sent.
Message = tuple[bytes, list[Spec], list[int], dict[int, bytes]]

MUCH = 1 << 18  # what no rank should hold whole, as `weight` counts
_LARGE, _TINY = 1 << 10, 1 << 7


def weight(dtype: Any, shape: Sequence[int]) -> int:
    """Its elements. Tokens and masks count less: they are the least of a step's memory, and often read."""
    return math.prod(shape) // (8 if str(dtype).endswith(("int32", "int64", "bool")) else 1)


def is_large(dtype: Any, shape: Sequence[int], rows: int) -> bool:
    """Whether a tensor of one of so many rows is worth keeping on its rank."""
    return weight(dtype, shape) >= min(_LARGE, max(_TINY, MUCH // 8 // rows))


def of_a_batch() -> Error:
    return UnimplementedError(
        "each rank reads its own samples, so they cannot come from an earlier batch's sharded tensor",
        hint="take `x = run.gather(x)` before making a data set of it",
    )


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


class Parcel:
    """Some samples, pickled but for their tensors.

    Attributes:
        fault: Why they cannot be sent, if so.
    """

    def __init__(self, samples: Sequence[Any], arrays: bool = False) -> None:
        """With `arrays`, those of NumPy become tensors, as `default_collate` would make them."""
        self._tensors: list[Tensor] = []
        self._count, self.fault = len(samples), ""
        pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        reducers: dict[type, Callable[[Any], Any]] = {Tensor: self._reduce, Sharded: self._refuse}
        if arrays:
            reducers[np.ndarray] = lambda x: self._reduce(torch.as_tensor(x, device="cpu"))
        pickler.dispatch_table = copyreg.dispatch_table | reducers
        try:
            pickler.dump(samples)
        except Error:
            raise
        except Exception as error:  # an object's own reduction may raise anything
            self.fault, self._tensors = f"{type(error).__name__}: {error}", []
        self._data = file.getvalue()
        self._specs: list[Spec] = [(str(x.dtype), x.device.type, tuple(x.shape)) for x in self._tensors]

    def _reduce(self, x: Tensor) -> Any:
        if x.requires_grad:
            raise TypeError("a tensor requires a gradient")
        if x.layout != torch.strided or x.is_nested or x.is_quantized:
            return x.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        self._tensors.append(x)
        return _Slot, (len(self._tensors) - 1,)

    def _refuse(self, x: Tensor) -> Any:
        raise of_a_batch()

    def joined(self) -> "Parcel":
        """Ready to leave a worker, which would send each tensor through a file of its own."""
        groups: dict[tuple[str, str], list[Tensor]] = {}
        for spec, x in zip(self._specs, self._tensors, strict=True):
            groups.setdefault(spec[:2], []).append(x.reshape(-1))
        self._flats, self._tensors = {kind: torch.cat(group) for kind, group in groups.items()}, []
        return self

    def tensors(self) -> list[Tensor]:
        if len(self._tensors) < len(self._specs):
            starts = dict.fromkeys(self._flats, 0)
            for dtype, device, shape in self._specs:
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
        each, over = divmod(len(self._specs), self._count or 1)
        fields = [0 if over else number % each for number in range(len(self._specs))]
        values = {
            number: _bytes(x)
            for number, (x, (dtype, _, shape)) in enumerate(zip(self.tensors(), self._specs, strict=True))
            if not (rows and is_large(dtype, shape, rows))
        }
        return data, self._specs, fields, values


def _bytes(x: Tensor) -> bytes:
    try:
        return x.numpy(force=True).tobytes()
    except TypeError:  # NumPy lacks the dtype
        return (
            x.reshape(-1)
            .clone(memory_format=torch.contiguous_format)
            .cpu()
            .view(torch.uint8)
            .numpy()
            .tobytes()
        )


def _tensor(data: bytes, name: str, device: str, shape: Sequence[int]) -> Tensor:
    dtype = getattr(torch, name.removeprefix("torch."))
    if not data:
        return torch.empty(shape, dtype=dtype, device=device)
    x = torch.frombuffer(bytearray(data), dtype=dtype)
    x = x if len(shape) == 1 else x.view(shape)
    return x if device == "cpu" else x.to(device)


class Delivery:
    """The parcels of all ranks.

    A field that is large in some sample is sharded in all, so that the rows of a stack stay where they are.
    """

    def __init__(self, axis: Axis, mine: Parcel, messages: Sequence[Message]) -> None:
        self._axis, self._mine, self._messages = axis, mine, messages
        self._counted = [x for x in mine.tensors() if not x.is_inference()]
        self._writes = list(map(autograd.writes, self._counted))
        self.sharded = {
            (field, spec[0], len(spec[2]))
            for _, specs, fields, values in messages
            if len(values) < len(specs)
            for number, (spec, field) in enumerate(zip(specs, fields, strict=True))
            if number not in values
        }

    def is_written(self) -> bool:
        """Whether one of this rank's own tensors has been changed since."""
        return len(self._counted) < len(self._mine.tensors()) or self._writes != list(
            map(autograd.writes, self._counted)
        )

    def weight(self, withheld: bool) -> int:
        """That of the tensors that were `withheld`, or of all that has come. A pickle may hold pixels."""
        return sum(
            (0 if withheld else len(data) // 4)
            + sum(
                weight(dtype, shape)
                for at, (dtype, _, shape) in enumerate(specs)
                if (at in values) != withheld
            )
            for data, specs, _, values in self._messages
        )

    def samples(self) -> list[Any]:
        """Those of each rank."""
        return [opened(message, self._placed(rank, message)) for rank, message in enumerate(self._messages)]

    def _placed(self, rank: int, message: Message) -> dict[int, Tensor]:
        """By number, the tensors of a rank's message that are sharded, or that this rank has itself."""
        axis, (_, specs, fields, _) = self._axis, message
        found = dict(enumerate(self._mine.tensors())) if rank == axis.rank else {}
        for number, ((dtype, device, shape), field) in enumerate(zip(specs, fields, strict=True)):
            if (field, dtype, len(shape)) in self.sharded:
                local = found[number] if rank == axis.rank else _tensor(b"", dtype, device, (0, *shape[1:]))
                found[number] = from_local(local, axis, Placement(0, Owners.item(shape[0], rank)))
        return found


def opened(message: Message, known: Mapping[int, Tensor] = {}) -> Any:
    """The samples of a message. Tensors that it lacks must be `known`."""
    data, specs, _, values = message
    tensors = [known[at] if at in known else _tensor(values[at], *spec) for at, spec in enumerate(specs)]
    found = wire.loads(data, bytes)  # a pickle that is signed, or plain data
    return _Unpickler(found if isinstance(found, bytes) else pickle.dumps(found), tensors).load()
