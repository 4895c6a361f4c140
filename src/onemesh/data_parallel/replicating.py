"""Copy a module to each device, so that gradients flow back to the original."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import comm

from onemesh._torch.replicas import replica_of


def _broadcast(tensors: Sequence[torch.Tensor], devices: list[torch.device]) -> list[torch.Tensor]:
    """Copies on every device but the first, device by device, in a few large transfers."""
    if not tensors:
        return []
    copies = comm.broadcast_coalesced([tensor.detach() for tensor in tensors], devices)
    return [
        torch.view_as_complex(copy) if tensor.is_complex() else copy
        for on_device in copies[1:]
        for tensor, copy in zip(tensors, on_device, strict=True)
    ]


class _Broadcast(torch.autograd.Function):
    """As torch's `Broadcast`, but a weight that no replica used gets None: weight decay would move it."""

    @staticmethod
    def forward(ctx: Any, devices: list[torch.device], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.device, ctx.count = devices[0], len(tensors)
        return tuple(_broadcast(tensors, devices))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        totals = []
        for index in range(ctx.count):
            parts = [grad.to(ctx.device) for grad in grads[index :: ctx.count] if grad is not None]
            totals.append(sum(parts[1:], parts[0]) if parts else None)
        return None, *totals


def replicate(module: nn.Module, devices: list[torch.device]) -> list[nn.Module]:
    """The module itself for the first device, where it is, and a replica for each of the others."""
    tensors = [*module.parameters(), *module.buffers()]
    trained = [tensor for tensor in tensors if tensor.requires_grad and torch.is_grad_enabled()]
    fixed = [tensor for tensor in tensors if not (tensor.requires_grad and torch.is_grad_enabled())]
    linked = _Broadcast.apply(devices, *trained) if trained else ()  # type: ignore[no-untyped-call]
    copies: list[dict[torch.Tensor, torch.Tensor]] = [{} for _ in devices[1:]]
    for originals, made in ((trained, linked), (fixed, _broadcast(fixed, devices))):
        for index, copy in enumerate(made):
            device, position = divmod(index, len(originals))
            copies[device][originals[position]] = copy
    return [module, *(replica_of(module, on_device.__getitem__) for on_device in copies)]
