"""Carry samples from the ranks' loaders to the one rank, and join them into global batches.

Samples are any objects, so they travel as a loader's workers send them, pickled, through the check's own
temporary folder.
"""

import contextlib
import io
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import default_collate, default_convert

from onemesh._util import pytree


class Unjoinable(Exception):
    """The ranks' batches make no global batch."""


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A row must not take its whole table along, and equal values must give equal bytes."""
        if type(value) is not torch.Tensor or value.layout != torch.strided:
            return NotImplemented
        return _tensor, (_bytes(value), value.dtype, tuple(value.shape), value.is_cuda)


def _bytes(tensor: torch.Tensor) -> bytes:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.detach().reshape(-1))
    return flat.view(torch.uint8).numpy().tobytes()


def _tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...], on_gpu: bool) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
    return tensor.cuda() if on_gpu else tensor


def pack(value: Any) -> bytes:
    """A pickle that depends on the value alone."""
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def checksum(value: torch.Tensor | bytes) -> int:
    """Equal for equal values, in any process."""
    return xxhash.xxh3_64_intdigest(value if isinstance(value, bytes) else _bytes(value))


def _random_state() -> set[int]:
    return {
        checksum(pack(state)) for state in (torch.get_rng_state(), np.random.get_state(), random.getstate())
    }


class Collate:
    """A collate function that returns its batch together with the samples, also from a loader's worker.

    It returns the batch, the pickled samples, the pickled batch if making it is random (as masking words is),
    and the state of a generator from which reading it has drawn.
    """

    def __init__(self, collate: Callable[[Any], Any], batched: bool) -> None:
        self._collate, self._batched = collate, batched
        self._state: set[int] | None = None

    def note_rng_state(self) -> None:
        """Call it before a read, so that the script's own draws are not taken for the data set's."""
        self._state = _random_state()

    def __call__(self, data: Any) -> tuple[Any, list[bytes] | None, bytes, int | None]:
        samples, drawn = None, b""
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
            samples = [pack(sample) for sample in (data if self._batched else [data])]
        before = _random_state()
        batch = self._collate(data)
        earlier, self._state = self._state, _random_state()
        if samples is not None and self._collate not in (default_collate, default_convert):
            drawn = pack(pytree.tensors(batch))
            if self._state == before:  # it may have a generator of its own
                again = [pickle.loads(sample) for sample in samples]
                again = pytree.tensors(self._collate(again if self._batched else again[0]))
                drawn = b"" if pack(again) == drawn else drawn
        return batch, samples, drawn, min(self._state - (earlier or self._state), default=None)


def join(samples: list[bytes], drawn: list[bytes], collate: Callable[[Any], Any], batched: bool) -> Any:
    """One batch of all the samples, with what the ranks' collate calls drew."""
    values = [pickle.loads(sample) for sample in samples]
    if not batched:
        parts = [collate(value) for value in values]
        for part, made in zip(parts, drawn if all(drawn) else (), strict=False):
            _overwrite(pytree.tensors(part), [pickle.loads(made)])
        return parts[0] if len(parts) == 1 else _concatenate(parts)
    batch = collate(values)
    if all(drawn):
        _overwrite(pytree.tensors(batch), [pickle.loads(part) for part in drawn])
    return batch


def _concatenate(parts: list[Any]) -> Any:
    columns = list(zip(*([leaf for _, leaf in pytree.leaves(part)] for part in parts), strict=False))
    for column in columns:
        tensors = [leaf for leaf in column if isinstance(leaf, torch.Tensor) and leaf.dim()]
        if len(tensors) < len(column) or len({leaf.shape[1:] for leaf in tensors}) > 1:
            raise Unjoinable("the data set makes whole batches, which are not tensors of one shape")
    return pytree.with_leaves(parts[0], map(torch.cat, columns))


def _overwrite(fields: list[torch.Tensor], parts: list[list[torch.Tensor]]) -> None:
    """Put each rank's batch in its rows of the global one, on the side on which the two agree best."""

    def blocks(left: bool) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for whole, *pieces in zip(fields, *parts, strict=True):
            if whole.dim():
                for rows, piece in zip(whole.split([len(piece) for piece in pieces]), pieces, strict=True):
                    yield rows[tuple(slice(-n, None) if left else slice(n) for n in piece.shape)], piece

    try:
        left = min((False, True), key=lambda side: sum(int((a != b).sum()) for a, b in blocks(side)))
    except (RuntimeError, ValueError, TypeError):
        raise Unjoinable("the collate function draws random numbers, and its rows are not on dim 0") from None
    for block, piece in blocks(left):
        block.copy_(piece)


def fingerprint(dataset: Any) -> list[int] | None:
    """Checksums of some samples, whatever the random state. None if they tell nothing."""
    checksums, states = [], (np.random.get_state(), random.getstate())
    try:
        with torch.random.fork_rng([]):
            for index in (0, len(dataset) // 2, len(dataset) - 1):
                torch.default_generator.manual_seed(0)
                np.random.seed(0)
                random.seed(0)
                checksums.append(checksum(pack(dataset[index])))
    except Exception:  # it may have no length, or the script may have closed its files
        return None
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])
    return checksums if len(set(checksums)) > 1 else None
