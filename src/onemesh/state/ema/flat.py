"""Update a flat buffer of averages in few calls."""

import functools
from collections.abc import Callable, Iterator

import torch

from onemesh._torch import foreach
from onemesh._torch.tensor_bytes import is_dense, memory_of
from onemesh.tensor.sharded import Sharded

# Weights that need a cast or a transfer go in batches of this many elements, to bound the extra memory.
_BATCH = 1 << 22
# On the CPU, a call for a tensor up to this size costs more than to copy it next to the others.
_SMALL = 1 << 12


def is_small(weight: torch.Tensor) -> bool:
    """Whether a weight is best updated together with others like it."""
    fits = type(weight) is not Sharded and 0 < weight.numel() <= _SMALL
    return fits and is_dense(weight) and weight.data_ptr() != 0


def steps(flat: torch.Tensor, weights: list[torch.Tensor]) -> Iterator[Callable[[float], None]]:
    """The fastest calls that update a flat buffer from the weights that it has room for, in order."""
    parts = flat.split([weight.numel() for weight in weights])
    averages = [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)]
    small = all(map(is_small, weights))
    if not (flat.is_floating_point() or flat.is_complex()):
        yield lambda _: foreach.copy_(averages, weights)
    elif (flat.device, flat.dtype) == (weights[0].device, weights[0].dtype) and not small:
        yield functools.partial(foreach.lerp_, averages, weights)
    else:
        begin, end, batch = 0, 0, []
        for index, weight in enumerate(weights, 1):
            batch.append(weight)
            end += weight.numel()
            if index == len(weights) or end - begin + weights[index].numel() > _BATCH:
                yield functools.partial(_lerp, flat[begin:end], _joiner(batch, small))
                begin, batch = end, []


def _joiner(batch: list[torch.Tensor], small: bool) -> Callable[[], torch.Tensor]:
    """A function that gives the weights' current values as one vector."""
    if not small:
        return lambda: torch.cat([each.reshape(-1) for each in batch]) if batch[1:] else batch[0].reshape(-1)
    # `torch.cat` takes over twice as long on many small tensors. The views keep the memory alive.
    views = [each.detach() for each in batch]
    memory = [memory_of(view) for view in views]
    return lambda: torch.frombuffer(bytearray().join(memory), dtype=views[0].dtype)


def _lerp(flat: torch.Tensor, joined: Callable[[], torch.Tensor], weight: float) -> None:
    flat.lerp_(joined().to(flat.device).to(flat.dtype), weight)
