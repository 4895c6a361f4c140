"""Bring a loader's batches to the device. Copies to a GPU run on a side stream, beside the step's kernels."""

import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from onemesh._util import pytree
from onemesh.job.devices import DeviceCPU
from onemesh.step.current.step import Step
from onemesh.step.data.cut import Share
from onemesh.tensor.sharded import Sharded, dress, peel

# One for all loaders, since torch caches memory for each stream by itself.
_streams: weakref.WeakKeyDictionary[Step, torch.cuda.Stream] = weakref.WeakKeyDictionary()


def on_device(step: Step, share: Share) -> Any:
    """A share's data, ready for the current stream."""
    if step.device.device.type != "cuda":
        stays = type(step.device) is DeviceCPU and not torch.cuda.is_initialized()
        return share.data if stays else step.device.nest_to_device(share.data)
    arrive, share.sent = share.sent or _send(step, share.data), None
    return arrive()


def one_ahead(step: Step, shares: Iterator[Share]) -> Iterator[Share]:
    """`shares`, each once the copy of the next has begun."""
    waiting = None
    try:
        for share in shares:
            share.sent = _send(step, share.data)
            if waiting is not None:
                yield waiting
            waiting = share
    except Exception:  # it belongs to the batch after this one
        if waiting is not None:
            yield waiting
        raise
    if waiting is not None:
        yield waiting


def _send(step: Step, data: Any) -> Callable[[], Any]:
    """Begin to copy the host's tensors in `data`. The result makes the current stream wait for them."""
    device, copies = step.device, []
    if step not in _streams:
        _streams[step] = torch.cuda.Stream(device.device)

    def begin(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            # A graph's `to` works in place, and would keep each part of a batch on the GPU.
            return copy.copy(leaf) if hasattr(type(leaf), "to") else leaf
        if leaf.device.type != "cpu" or leaf.layout != torch.strided or leaf.requires_grad:
            return leaf
        plain, layouts = peel(leaf)
        copies.append(device.tensor_to_device(plain))
        return dress(copies[-1], layouts)

    def rest(leaf: Any) -> Any:
        """All else moves on the current stream."""
        return leaf if type(leaf) is Sharded and leaf.is_cuda else device.nest_to_device(leaf)

    with torch.cuda.stream(_streams[step]):
        sent = pytree.map_leaves(begin, data, _is_packed)
    done = _streams[step].record_event()

    def arrive() -> Any:
        current = torch.cuda.current_stream(device.device)
        current.wait_event(done)
        for tensor in copies:
            tensor.record_stream(current)  # or a later copy could take its memory while kernels still read it
        return pytree.map_leaves(rest, sent, _is_packed)

    return arrive


def _is_packed(node: Any) -> bool:
    return isinstance(node, PackedSequence)
