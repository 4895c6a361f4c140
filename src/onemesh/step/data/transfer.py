"""Bring a loader's batches to the device. Copies to a GPU run on a side stream, beside the step's kernels."""

import copy
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from onemesh._util import pytree
from onemesh.job.devices import DeviceCPU
from onemesh.step.current.step import Step
from onemesh.step.data.partition import Share
from onemesh.tensor.sharded import Sharded, rewrap, unwrap

# One for all loaders, since torch caches memory for each stream by itself.
_streams: weakref.WeakKeyDictionary[Step, torch.cuda.Stream] = weakref.WeakKeyDictionary()


def to_device(step: Step, data: Any) -> Any:
    """A share's data, ready for the current stream."""
    if step.device.device.type == "cuda":
        return (data if isinstance(data, _Copy) else _Copy(step, data)).wait()
    stays = type(step.device) is DeviceCPU and not torch.cuda.is_initialized()
    return data if stays else step.device.nest_to_device(data)


def prefetch(step: Step, shares: Iterator[Share]) -> Iterator[Share]:
    """`shares`, each once the copy of the next has begun."""
    waiting: list[Share] = []
    try:
        for share in shares:
            share.data = _Copy(step, share.data)
            yield from waiting
            waiting = [share]
    except Exception:  # it belongs to the batch after the one that waits
        yield from waiting
        raise
    yield from waiting


class _Copy:
    """The copy of a batch's CPU tensors to the GPU, under way on the side stream."""

    def __init__(self, step: Step, data: Any) -> None:
        self._device, self._tensors = step.device, list[torch.Tensor]()
        if step not in _streams:
            _streams[step] = torch.cuda.Stream(step.device.device)
        with torch.cuda.stream(_streams[step]):
            self._data = pytree.map_leaves(self._begin, data, _is_packed)
        self._done = _streams[step].record_event()

    def _begin(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            # A graph's `to` works in place, and would keep each part of a batch on the GPU.
            return copy.copy(leaf) if hasattr(type(leaf), "to") else leaf
        if leaf.device.type != "cpu" or leaf.layout != torch.strided or leaf.requires_grad:
            return leaf
        plain, layouts = unwrap(leaf)
        self._tensors.append(self._device.tensor_to_device(plain))
        return rewrap(self._tensors[-1], layouts)

    def wait(self) -> Any:
        """The batch. The current stream waits for the copy, and moves all else, such as objects."""
        current = torch.cuda.current_stream(self._device.device)
        current.wait_event(self._done)
        while self._tensors:  # or a later copy could take their memory while kernels still read it
            self._tensors.pop().record_stream(current)
        data, self._data = self._data, None
        return pytree.map_leaves(self._finish, data, _is_packed)

    def _finish(self, leaf: Any) -> Any:
        return leaf if type(leaf) is Sharded and leaf.is_cuda else self._device.nest_to_device(leaf)


def _is_packed(node: Any) -> bool:
    return isinstance(node, PackedSequence)
