"""Be rank 0 of many, alone, on torch's fake process group. The other ranks are taken to be like this one."""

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

from onemesh._torch import collectives
from onemesh._torch.patches import Patches
from onemesh.tools.fit import hollow, tracing
from onemesh.tools.fit.gpus import NCCL
from onemesh.tools.fit.ledger import Ledger, allocation_of, current_stream
from onemesh.tools.fit.work import Task, Team
from onemesh.tools.rehearsal.job import LAUNCHER_VARIABLES
from onemesh.tools.virtual_gpu.labels import HOST
from onemesh.tools.virtual_gpu.machine import machine


def _sent(call: collectives.Call, ranks: int) -> float:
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


def _deliver(call: collectives.Call, ranks: int) -> None:
    """Give the outputs what ranks that all hold these inputs would get."""
    inputs, outputs = call.inputs, call.outputs
    if call.kind in ("broadcast", "all_reduce", "reduce"):
        for tensor in outputs:
            if call.reduction == "SUM" and hollow.blank_of(tensor) is None and tensor.dtype != torch.bool:
                tensor.mul_(ranks)
    elif len(inputs) == 1 and not any(map(hollow.blank_of, inputs + outputs)) and not call.uneven:
        mine = inputs[0].reshape(-1)
        if call.kind in ("reduce_scatter", "all_to_all"):
            mine = mine[: len(mine) // ranks]
        for tensor in outputs:
            copies = tensor.numel() // max(1, len(mine))
            if copies * len(mine) == tensor.numel():
                tensor.copy_(
                    (mine * ranks if call.reduction == "SUM" else mine).repeat(copies).view(tensor.shape)
                )
            else:
                hollow.forget(tensor)
    else:
        blank = hollow.blank_of(inputs[0]) if inputs else None
        for tensor in outputs:
            hollow.forget(tensor, blank or hollow.UNKNOWN)


class Collectives:
    """Stands in for c10d's operators. The fake group's own would copy a tensor once for each rank."""

    def __init__(self, ledger: Ledger, per_machine: int) -> None:
        self._ledger, self._per_machine = ledger, per_machine
        self._teams: dict[str, Team] = {}

    def __call__(self, operator: Any, args: Any) -> Any:
        call = collectives.describe(operator, args)
        ranks, tensors = call.group.size(), call.inputs + call.outputs
        if call.kind != "barrier":
            if ranks > 1 and any(map(allocation_of, tensors)):
                task = Task(call.kind, current_stream(), _sent(call, ranks), needs=tracing.due(tensors))
                task.team, task.aside = self._team(call.group), call.asynchronous
                self._ledger.steps[-1].tasks.append(task)
                tracing.fills(task, call.outputs if task.aside else [])
            _deliver(call, ranks)
        done: torch.futures.Future[Any] = torch.futures.Future()
        done.set_result(call.outputs)
        work, results = _create_work_from_future(done).boxed(), len(operator._schema.returns)
        return (args[0], work) if results == 2 else work if results else None

    def _team(self, group: Any) -> Team:
        """NCCL takes a group's buffers at its first call."""
        if group.group_name not in self._teams:
            members = dist.get_process_group_ranks(group)
            self._teams[group.group_name] = Team(
                len(members), sum(rank < self._per_machine for rank in members)
            )
            self._ledger.set_aside(NCCL)
        return self._teams[group.group_name]


def _fake_group(original: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    call.arguments.update(backend=c10d.Backend("fake"), backend_options=None)
    return original(*call.args, **call.kwargs)


def _meet(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Iterator[Any]:
    yield dist.HashStore(), max(rank, 0), world_size if world_size > 0 else int(os.environ["WORLD_SIZE"])


def _first_process(fn: Any, args: Any = (), *_: Any, **options: Any) -> None:
    fn(0, *args)


def _with_buckets(original: Any, *args: Any, **kwargs: Any) -> Any:
    """DDP makes them in C++, where no torch function says which GPU they are for."""
    thread = machine.thread
    before, thread.guess = thread.guess, HOST if machine.starter is None else thread.gpu
    try:
        return original(*args, **kwargs)
    finally:
        thread.guess = before


def install(patches: Patches, ranks: int, per_machine: int) -> None:
    """Make all process groups fake. It goes beneath the virtual GPUs, which so still apply NCCL's rules."""
    if ranks == 1:
        for name in [name for name in os.environ if name.startswith(LAUNCHER_VARIABLES)]:
            patches.put(os.environ, name, None)
    else:
        sizes = {"WORLD_SIZE": ranks, "ROLE_WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": min(ranks, per_machine)}
        for name, size in (sizes | {"GROUP_WORLD_SIZE": -(-ranks // per_machine)}).items():
            patches.put(os.environ, name, str(size))
    patches.wrap(c10d, "_new_process_group_helper", _fake_group)
    patches.set(c10d, rendezvous=_meet)
    patches.set(torch.multiprocessing, spawn=_first_process, start_processes=_first_process)
    patches.wrap(dist.Reducer, "__init__", _with_buckets)
    patches.wrap(dist.Reducer, "_rebuild_buckets", _with_buckets)
