"""Be rank 0 of many, alone, on torch's fake process group. The other ranks are taken to be like this one.
torch keeps that group among its testing tools, and has no public way to make a finished `Work`.
"""

import inspect
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
import torch.testing._internal.distributed.fake_pg  # it registers the back end
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]
from torch.distributed import distributed_c10d as c10d

from onemesh._torch import collective_hooks, operators
from onemesh._torch.patches import Patches
from onemesh.tools.fit import tracing
from onemesh.tools.fit.fake_tensors import UNKNOWN, fake_of, set_fake
from onemesh.tools.fit.gpus import NCCL
from onemesh.tools.fit.recording import Recording, allocation_of
from onemesh.tools.fit.timing import GroupSize, Task
from onemesh.tools.rehearsal.rehearsing import LAUNCHER_VARIABLES
from onemesh.tools.virtual_gpu import nccl_groups
from onemesh.tools.virtual_gpu.labels import HOST
from onemesh.tools.virtual_gpu.virtual_machine import machine


def _sent(call: collective_hooks.Call, ranks: int) -> float:
    """The bytes that each rank sends, in a ring."""
    inputs, outputs = (sum(t.numel() * t.itemsize for t in side) for side in (call.inputs, call.outputs))
    share = (ranks - 1) / ranks
    if call.kind == "all_reduce":
        return 2 * share * inputs
    if call.kind == "all_gather":
        return share * outputs
    if call.kind in ("reduce_scatter", "all_to_all", "scatter"):
        return share * inputs
    return inputs


def _deliver(call: collective_hooks.Call, ranks: int) -> None:
    """Give the outputs what ranks that all hold these inputs would get."""
    inputs, outputs = call.inputs, call.outputs
    if call.kind in ("broadcast", "all_reduce", "reduce"):
        for tensor in outputs:
            if call.reduction == "SUM" and fake_of(tensor) is None and tensor.dtype != torch.bool:
                tensor.mul_(ranks)
    elif len(inputs) == 1 and not any(map(fake_of, inputs + outputs)) and not call.uneven:
        mine = inputs[0].reshape(-1)
        if call.kind in ("reduce_scatter", "all_to_all"):
            mine = mine[: len(mine) // ranks]
        mine = mine * ranks if call.reduction == "SUM" else mine
        for tensor in outputs:
            copies = tensor.numel() // max(1, len(mine))
            if copies * len(mine) == tensor.numel():
                tensor.copy_(mine.repeat(copies).view(tensor.shape))
            else:
                set_fake(tensor)
    else:
        fake = fake_of(inputs[0]) if inputs else None
        for tensor in outputs:
            set_fake(tensor, fake or UNKNOWN)


class FakeCollectives:
    """Stands in for c10d's operators. The fake group's own would copy a tensor once for each rank."""

    def __init__(self, recording: Recording, per_machine: int) -> None:
        self._recording, self._per_machine = recording, per_machine
        self._groups: dict[str, GroupSize] = {}

    def __call__(self, operator: Any, args: Any) -> Any:
        call = collective_hooks.describe(operator, args)
        nccl_groups.check(call)
        ranks, tensors = call.group.size(), call.inputs + call.outputs
        if call.kind != "barrier":
            if ranks > 1 and any(map(allocation_of, tensors)):
                task = Task(
                    call.kind, machine.stream_id(), _sent(call, ranks), needs=tracing.producers(tensors)
                )
                task.group, task.async_op = self._size(call.group), call.asynchronous
                self._recording.add_task(task)
                tracing.set_producer(call.outputs, task if task.async_op else None)
            _deliver(call, ranks)
        done: torch.futures.Future[Any] = torch.futures.Future()
        done.set_result(call.outputs)
        work, results = _create_work_from_future(done).boxed(), len(operators.schema(operator).returns)
        return (args[0], work) if results == 2 else work if results else None

    def _size(self, group: Any) -> GroupSize:
        """NCCL takes a group's buffers at its first call."""
        if group.group_name not in self._groups:
            members = dist.get_process_group_ranks(group)
            local = sum(rank < self._per_machine for rank in members)
            self._groups[group.group_name] = GroupSize(len(members), local)
            self._recording.set_aside(NCCL)
        return self._groups[group.group_name]


def _fake_group(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Every group is made here, whichever back end the script asks for."""
    call = inspect.signature(original).bind(*args, **kwargs)
    call.arguments.update(backend=c10d.Backend("fake"), backend_options=None)
    return original(*call.args, **call.kwargs)


def _rendezvous(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Iterator[Any]:
    """A real rendezvous would wait for the other ranks."""
    yield dist.HashStore(), max(rank, 0), world_size if world_size > 0 else int(os.environ["WORLD_SIZE"])


def _first_process(fn: Any, args: Any = (), *_: Any, **options: Any) -> None:
    """Of the ranks that a script spawns, only the first runs, and in this process."""
    fn(0, *args)


def _with_buckets(original: Any, *args: Any, **kwargs: Any) -> Any:
    """DDP makes its buckets in C++, where no torch function says which GPU they are for."""
    thread = machine.thread
    before, thread.guess = thread.guess, HOST if machine.starter is None else thread.gpu
    try:
        return original(*args, **kwargs)
    finally:
        thread.guess = before


def install(patches: Patches, ranks: int, per_machine: int) -> None:
    """The script must see torchrun's variables for `ranks` ranks.

    Call it before the virtual GPUs are on, so that they still learn which back end a group asks for.
    """
    if ranks == 1:
        for name in [name for name in os.environ if name.startswith(LAUNCHER_VARIABLES)]:
            patches.put(os.environ, name, None)
    else:
        sizes = {"WORLD_SIZE": ranks, "ROLE_WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": min(ranks, per_machine)}
        for name, size in (sizes | {"GROUP_WORLD_SIZE": -(-ranks // per_machine)}).items():
            patches.put(os.environ, name, str(size))
    patches.wrap(c10d, "_new_process_group_helper", _fake_group)
    patches.set(c10d, rendezvous=_rendezvous)
    patches.set(torch.multiprocessing, spawn=_first_process, start_processes=_first_process)
    patches.wrap(dist.Reducer, "__init__", _with_buckets)
    patches.wrap(dist.Reducer, "_rebuild_buckets", _with_buckets)
