"""The record of all that a run takes from its GPUs and gives back, in order."""

import collections
import dataclasses
import os
import re
import threading
from dataclasses import dataclass, field
from typing import Any

import torch

from onemesh.tools.fit import origins
from onemesh.tools.fit.allocator import Allocator, Block
from onemesh.tools.fit.work import Work
from onemesh.tools.virtual_gpu.labels import storage_of
from onemesh.tools.virtual_gpu.machine import machine


@dataclass(eq=False, slots=True)
class Allocation:
    """One tensor's memory. Its part and name may be learned later, as when it becomes a `.grad`.

    Attributes:
        more: What the rounds of a loop that were not run would have added to it. It ends with this.
    """

    gpu: int
    nbytes: int
    what: str
    kind: tuple[Any, torch.dtype] | None
    origin: origins.Origin
    part: str
    phase: str
    stream: int
    size: int = 0
    name: str | None = None
    block: Block | None = None
    more: "Allocation | None" = None
    is_more: bool = False


class Lease:
    """Lives on a storage, and ends with it."""

    __slots__ = ("allocation", "ended")

    def __init__(self, allocation: Allocation, ended: "collections.deque[Allocation]") -> None:
        self.allocation: Allocation | None = allocation
        self.ended = ended

    def __del__(self) -> None:
        if self.allocation is not None:
            self.ended.append(self.allocation)  # the garbage collector may be interrupting the allocator


@dataclass
class Ledger:
    """All allocations, each GPU's allocator, and the work of each step.

    Attributes:
        events: An allocation and whether it starts or ends; None where the cache was emptied.
        digest: Of the sizes of all allocations. Runs with equal digests made the same tensors.
        settings: What the script has told the allocator, in place of the environment.
    """

    capacity: int
    allocators: dict[int, Allocator] = field(default_factory=dict)
    events: list[tuple[Allocation, bool] | None] = field(default_factory=list)
    steps: list[Work] = field(default_factory=lambda: [Work(0)])
    digest: int = 0
    settings: str | None = None
    _ended: "collections.deque[Allocation]" = field(default_factory=collections.deque)
    _heir: tuple[Lease, Allocation] | None = None
    lock: threading.RLock = field(default_factory=threading.RLock)

    def options(self) -> dict[str, str]:
        """The allocator's options."""
        names = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
        text = self.settings or next(filter(None, map(os.environ.get, names)), "")
        return dict(re.findall(r"(\w+)\s*:\s*(\[.*?\]|[\w.]+)", text))

    def allocator(self, gpu: int) -> Allocator:
        """A GPU's allocator. It reads its options when it is first used."""
        if gpu not in self.allocators:
            self.allocators[gpu] = Allocator(
                self.capacity, self.options().get("expandable_segments") == "True"
            )
        return self.allocators[gpu]

    def charge(
        self,
        storage: Any,
        gpu: int,
        what: str,
        tensor: torch.Tensor | None = None,
        part: str | None = None,
        *,
        otherwise: str = origins.OTHER,
        heir_of: Allocation | None = None,
        origin: origins.Origin | None = None,
    ) -> None:
        """Take memory for a storage. It takes over that of `heir_of`, if that ends at once."""
        origin, stream = origin or origins.here(), machine.thread.streams.get(gpu)
        backward = torch._C._current_graph_task_id() != -1
        allocation = Allocation(
            gpu,
            storage.nbytes(),
            what,
            None if tensor is None else (tensor.shape, tensor.dtype),
            origin,
            part or origin.part or otherwise,
            "backward"
            if backward
            else "optimizer"
            if origin.part in (origins.OPTIMIZER, origins.GRADIENTS)
            else "forward",
            stream.stream_id if stream else 0,
        )
        with self.lock:
            storage._onemesh_lease = lease = Lease(allocation, self._ended)
            self.settle()
            if heir_of is not None and heir_of.nbytes == allocation.nbytes:
                self._heir = lease, heir_of
            else:
                self._start(allocation)

    def settle(self) -> None:
        """Give back the memory of the storages that have ended."""
        with self.lock:
            if self._heir is not None:
                (lease, earlier), self._heir = self._heir, None
                if earlier in self._ended:
                    self._ended.remove(earlier)
                    lease.allocation = earlier
                elif lease.allocation is not None:
                    self._start(lease.allocation)
                del lease
            while self._ended:
                allocation = self._ended.popleft()
                if allocation.block is not None:
                    self.allocators[allocation.gpu].free(allocation.block)
                    self.events.append((allocation, False))
                    allocation.block = None
                if allocation.more is not None:
                    self._ended.append(allocation.more)

    def extend(self, allocation: Allocation, nbytes: int) -> None:
        """Let an allocation stand for so many more bytes, unless it does for some."""
        with self.lock:
            if allocation.more is None:
                kind = allocation.kind and (
                    (round(nbytes / allocation.nbytes), *allocation.kind[0]),
                    allocation.kind[1],
                )
                allocation.more = dataclasses.replace(allocation, nbytes=nbytes, kind=kind, is_more=True)
                self._start(allocation.more)

    def set_aside(self, nbytes: int) -> None:
        """Another library takes memory from each GPU."""
        with self.lock:
            self.settle()
            self.capacity -= nbytes
            for allocator in self.allocators.values():
                allocator.capacity = self.capacity
                allocator.make_room(lambda: 0)

    def empty_cache(self) -> None:
        """`torch.cuda.empty_cache`."""
        with self.lock:
            self.settle()
            self.events.append(None)
            for allocator in self.allocators.values():
                allocator.empty_cache()

    def end_step(self) -> None:
        """What follows belongs to the next step."""
        self.settle()
        self.steps.append(Work(len(self.events)))
        for work in self.steps[-3:-2]:  # only the last is timed
            work.tasks.clear()

    def _start(self, allocation: Allocation) -> None:
        if allocation.nbytes:
            allocation.block = self.allocator(allocation.gpu).allocate(allocation.nbytes, allocation.stream)
            allocation.size = allocation.block.size
            self.events.append((allocation, True))
            self.digest = hash((self.digest, allocation.nbytes))


def current_stream() -> int:
    """The number of this thread's stream."""
    stream = machine.thread.streams.get(machine.thread.gpu)
    return stream.stream_id if stream else 0


def allocation_of(tensor: torch.Tensor) -> Allocation | None:
    """A tensor's memory on a GPU, or None."""
    lease: Lease | None = getattr(storage_of(tensor), "_onemesh_lease", None)
    return lease.allocation if lease else None


def assign(value: Any, part: str, name: str | None = None) -> None:
    """Say what a tensor has turned out to be."""
    if isinstance(value, torch.Tensor) and (allocation := allocation_of(value)):
        allocation.part, allocation.name = part, allocation.name or name
