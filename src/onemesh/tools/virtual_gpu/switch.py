"""Switch the virtual GPUs on and off. torch's modules that copy names out of `torch.cuda` are imported first,
or they would keep ours for good.
"""

import contextlib
from collections.abc import Iterator

import torch
import torch._dynamo
import torch.distributed.fsdp
import torch.utils.flop_counter
from torch.nn.parallel import _functions

from onemesh._torch.patches import Patches
from onemesh.tools.virtual_gpu import (
    backward_pass,
    cuda_kernels,
    mode,
    nccl_groups,
    random,
    runtime,
    sdpa,
    storages,
    subsystems,
)
from onemesh.tools.virtual_gpu.virtual_machine import Listener, Machine, machine

_PARTS = (runtime, random, storages, backward_pass, nccl_groups, sdpa, cuda_kernels, subsystems, mode)


@contextlib.contextmanager
def switched_on(count: int, listener: Listener) -> Iterator[None]:
    """Give this process `count` new virtual GPUs, and so reset what torch remembers of its GPUs.

    `listener` is told what happens on them. Inside another such block, they replace the outer block's.
    """
    with Patches() as patches:
        if not machine.count:
            for part in _PARTS:
                part.install(patches)
        else:
            message = "a virtual_gpus block has GPUs of its own, whose use is not shown here"
            machine.emit_once("nested", message=message)
        patches.set(machine, **vars(Machine(count, listener)))
        patches.set(torch.cuda, _initialized=False, default_generators=random.new_generators(count))
        patches.set(_functions, _streams=None)
        patches.callback(_forget_default_gpu)
        yield


def _forget_default_gpu() -> None:
    """`torch.get_default_device()` would start CUDA to answer."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    if context is not None and context.device.type == "cuda":
        torch.set_default_device(None)
