"""`DataParallel`: one module on several GPUs, from one process."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from onemesh._torch.autograd import ready_engine
from onemesh._util import pytree
from onemesh.data_parallel.gathering import gather
from onemesh.data_parallel.replicating import replicate
from onemesh.data_parallel.rows import Sequences
from onemesh.data_parallel.scattering import count_rows, scatter, shares
from onemesh.errors import DeviceMismatchError, InvalidArgumentError, UnavailableError
from onemesh.tensor import redistribute
from onemesh.tensor.sharded import Sharded

M = TypeVar("M", bound=nn.Module)
DeviceLike = int | str | torch.device


class DataParallel(nn.Module, Generic[M]):
    """Runs a module on several GPUs, each with a share of the batch's rows. Replaces `nn.DataParallel`.

    It pads ragged outputs, and gathers numbers, arrays, `None`, strings and pytrees. Replicas can call
    `self.parameters()`. The output has the same form on any number of GPUs, and without one.

    Args:
        module: The module. It must be on the first of `device_ids` when it is called.
        device_ids: The GPUs; by default all.
        output_device: Where the output goes; by default the first of `device_ids`.
        dim: The dim of inputs and outputs that holds the rows.
        pad_value: What ragged outputs are padded with.

    Example:
        ```py
        model = om.DataParallel(FastSpeech().cuda())
        mel, frames = model(text, lengths)  # [4, 170, 80] and [4, 303, 80] become [8, 303, 80]
        ```
    """

    def __init__(
        self,
        module: M,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike | None = None,
        dim: int = 0,
        *,
        pad_value: float = 0,
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise InvalidArgumentError(f"expected an nn.Module, but got {type(module).__name__}")
        self.module, self.dim, self.pad_value = module, dim, pad_value
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        wanted = range(count) if device_ids is None or not count else device_ids
        self.device_ids = [_index(device, count) for device in wanted]
        if count and (not self.device_ids or len(set(self.device_ids)) < len(self.device_ids)):
            raise InvalidArgumentError(
                f"expected device_ids to name one or more GPUs once each, but got {device_ids}"
            )
        self.output_device: torch.device | None = None
        if count:
            to_cpu = output_device is not None and str(output_device) in ("cpu", "-1")
            index = self.device_ids[0] if output_device is None or to_cpu else _index(output_device, count)
            self.output_device = torch.device("cpu") if to_cpu else torch.device("cuda", index)
        if len(self.device_ids) == 1:
            module.to(torch.device("cuda", self.device_ids[0]))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module on each GPU's rows, and join the outputs."""
        rows = count_rows((args, kwargs), self.dim) or 0
        if not self.device_ids:
            output = self.module(*args, **kwargs)
            device = next((tensor.device for tensor in pytree.tensors((output, args))), torch.device("cpu"))
            return gather([output], [rows], device, self.dim, self.pad_value, self._sequences)
        sizes = shares(rows, len(self.device_ids))
        devices = [torch.device("cuda", index) for index in self.device_ids[: len(sizes)]]
        self._check_device(devices[0])
        if any(type(x) is Sharded for x in pytree.tensors((args, kwargs))):  # threads cannot call other ranks
            args, kwargs = pytree.map_tensors(redistribute.whole, (args, kwargs))
        calls = scatter((args, kwargs), sizes, devices, self.dim, self._sequences)
        replicas = replicate(self.module, devices) if len(devices) > 1 else [self.module]
        outputs = _call_each(replicas, calls, devices)
        return gather(
            outputs, sizes, self.output_device or devices[0], self.dim, self.pad_value, self._sequences
        )

    @functools.cached_property
    def _sequences(self) -> Sequences:
        """Made at first use, so that a module from a stored pickle has it too."""
        return Sequences()

    def _check_device(self, first: torch.device) -> None:
        for name, tensor in itertools.chain(self.module.named_parameters(), self.module.named_buffers()):
            if tensor.device != first:
                raise DeviceMismatchError(
                    f"expected the module on {first} (device_ids[0]), but {name} is on {tensor.device}",
                    hint=f"call .to('{first}') on it",
                )


def _index(device: DeviceLike, count: int) -> int:
    if not isinstance(device, int):
        parsed = torch.device(device)
        if parsed.type != "cuda":
            raise InvalidArgumentError(f"expected a GPU, such as 0 or 'cuda:0', but got {device!r}")
        device = torch.cuda.current_device() if parsed.index is None else parsed.index
    if not 0 <= device < count:
        raise UnavailableError(
            f"expected a GPU from 0 to {count - 1}, but got {device}", hint="leave device_ids out to use all"
        )
    return device


def _call_each(replicas: Sequence[nn.Module], calls: list[Any], devices: list[torch.device]) -> list[Any]:
    """Run the replicas side by side. A thread inherits none of its starter's modes, so each is set again."""
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    casting, half = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    streams = [torch.cuda.current_stream(device) for device in devices]

    def call(index: int) -> Any:
        autocast = torch.autocast("cuda", half) if casting else contextlib.nullcontext()
        with (
            torch.inference_mode(inference),
            torch.set_grad_enabled(grad),
            autocast,
            torch.cuda.device(devices[index]),
            torch.cuda.stream(streams[index]),
        ):
            args, kwargs = calls[index]
            return replicas[index](*args, **kwargs)

    ready_engine()
    with ThreadPoolExecutor(len(replicas)) as pool:
        others = [pool.submit(call, index) for index in range(1, len(replicas))]
        return [call(0), *(other.result() for other in others)]
