"""Update a flat buffer of averages in few calls."""

import functools
from collections.abc import Callable, Iterator

import torch

from onemesh._torch import foreach

# Weights that need a cast or a transfer go in batches of this many elements, to bound the extra memory.
_BATCH = 1 << 22
# On the CPU, a call for a tensor up to this size costs more than to copy it next to the others.
_SMALL = 1 << 12


def is_small(weight: torch.Tensor) -> bool:
    """Whether a weight is best updated together with others like it."""
    return weight.device.type == "cpu" and weight.numel() <= _SMALL and weight.is_contiguous()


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
            # Views of large weights are not kept: they would hold on to the memory of a model that has moved.
            batch.append(weight.detach().view(-1) if small else weight)
            end += weight.numel()
            if index == len(weights) or end - begin + weights[index].numel() > _BATCH:
                yield functools.partial(_lerp_joined, flat[begin:end], batch, small)
                begin, batch = end, []


def _lerp_joined(flat: torch.Tensor, batch: list[torch.Tensor], are_flat: bool, weight: float) -> None:
    batch = batch if are_flat else [each.reshape(-1) for each in batch]
    joined = torch.cat(batch) if len(batch) > 1 else batch[0]
    flat.lerp_(joined.to(flat.device).to(flat.dtype), weight)
