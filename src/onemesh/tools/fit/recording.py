"""The record of a run: each allocation and free on its GPUs, in order, and the tasks of each step."""

import collections
import dataclasses
import os
import re
import threading
from dataclasses import dataclass
from typing import Any

import torch

from onemesh._torch import autograd
from onemesh._torch.patches import Patches
from onemesh.tools.fit import call_sites
from onemesh.tools.fit.allocator import Allocator, Block
from onemesh.tools.fit.call_sites import GRADIENTS, OPTIMIZER, OTHER, CallSite
from onemesh.tools.fit.gpus import Gpu
from onemesh.tools.fit.timing import Step, Task
from onemesh.tools.virtual_gpu.labels import storage_of
from onemesh.tools.virtual_gpu.virtual_machine import machine


@dataclass(eq=False, slots=True)
class Allocation:
    """One storage's memory. Its part and name may be learned later, as when it becomes a `.grad`.

    Attributes:
        nbytes: What was asked for; `size` is that of the allocator's block.
        operator: The operator or autograd node that made it.
        kind: The shape and dtype of its first tensor.
        block: None once it is freed.
        more: What the rounds of a loop that were not run would have added to it. It is freed with this.
        is_more: It is another's `more`.
    """

    gpu: int
    nbytes: int
    operator: str
    kind: tuple[Any, torch.dtype] | None
    site: CallSite
    part: str
    phase: str
    stream: int
    size: int = 0
    name: str | None = None
    block: Block | None = None
    more: "Allocation | None" = None
    is_more: bool = False


@dataclass(eq=False, slots=True)
class DataPtr:
    """As in c10: it lives on a storage, and frees the allocation when that storage ends."""

    allocation: Allocation
    freed: "collections.deque[Allocation]"

    def __del__(self) -> None:
        self.freed.append(self.allocation)  # for later: the garbage collector may interrupt the allocator


class Recording:
    """Each GPU's allocator, with all that was asked of it, and the steps.

    Attributes:
        capacity: The bytes of a GPU that torch may use.
        events: An allocation, with True where it starts and False where it ends; None for `empty_cache`.
        steps: The last is the running one.
        digest: Of the sizes of all allocations. Runs with equal digests made the same tensors.
        settings: What the script has told the allocator, in place of the environment.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.digest, self.lock = capacity, 0, threading.RLock()
        self.allocators: dict[int, Allocator] = {}
        self.events: list[tuple[Allocation, bool] | None] = []
        self.steps = [Step(0)]
        self.settings: str | None = None
        self._freed = collections.deque[Allocation]()
        self._reusing: tuple[DataPtr, Allocation] | None = None

    def options(self) -> dict[str, str]:
        """The allocator's options."""
        names = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
        text = self.settings or next(filter(None, map(os.environ.get, names)), "")
        return dict(re.findall(r"(\w+)\s*:\s*(\[.*?\]|[\w.]+)", text))

    def allocator(self, gpu: int) -> Allocator:
        """A GPU's allocator. It reads its options when it is first used."""
        if gpu not in self.allocators:
            expandable = self.options().get("expandable_segments") == "True"
            self.allocators[gpu] = Allocator(self.capacity, expandable)
        return self.allocators[gpu]

    def allocate(
        self,
        storage: Any,
        gpu: int,
        operator: str,
        tensor: torch.Tensor | None = None,
        part: str | None = None,
        site: CallSite | None = None,
        reuses: Allocation | None = None,
    ) -> None:
        """Take memory for a storage. It gets that of `reuses` instead, if that is freed at once."""
        site = site or call_sites.here()
        phase = "optimizer" if site.part in (OPTIMIZER, GRADIENTS) else "forward"
        if autograd.in_backward():
            phase = "backward"
        kind, part = None if tensor is None else (tensor.shape, tensor.dtype), part or site.part or OTHER
        allocation = Allocation(
            gpu, storage.nbytes(), operator, kind, site, part, phase, machine.stream_id(gpu)
        )
        with self.lock:
            storage._onemesh_pointer = pointer = DataPtr(allocation, self._freed)
            self.flush()
            if reuses is not None and reuses.nbytes == allocation.nbytes:
                self._reusing = pointer, reuses
            else:
                self._start(allocation)

    def reallocate(self, storage: Any) -> None:
        """A storage has been resized."""
        if hasattr(storage, "_onemesh_pointer"):
            before = storage._onemesh_pointer.allocation
            self.allocate(storage, before.gpu, "resize_", part=before.part)
            storage._onemesh_pointer.allocation.kind = before.kind

    def flush(self) -> None:
        """Give back the memory of the storages that have ended."""
        with self.lock:
            if self._reusing is not None:
                (pointer, earlier), self._reusing = self._reusing, None
                if earlier in self._freed:
                    self._freed.remove(earlier)
                    pointer.allocation = earlier
                else:
                    self._start(pointer.allocation)
                del pointer  # its storage may have ended too
            while self._freed:
                allocation = self._freed.popleft()
                if allocation.block is not None:
                    self.allocators[allocation.gpu].free(allocation.block)
                    self.events.append((allocation, False))
                    allocation.block = None
                if allocation.more is not None:
                    self._freed.append(allocation.more)

    def extend(self, allocation: Allocation, nbytes: int) -> None:
        """Let an allocation stand for so many more bytes, unless it does for some."""
        with self.lock:
            if allocation.more is None:
                copies, kind = round(nbytes / allocation.nbytes), allocation.kind
                kind = kind and ((copies, *kind[0]), kind[1])
                allocation.more = dataclasses.replace(allocation, nbytes=nbytes, kind=kind, is_more=True)
                self._start(allocation.more)

    def set_aside(self, nbytes: int) -> None:
        """Another library takes memory from each GPU."""
        with self.lock:
            self.flush()
            self.capacity -= nbytes
            for allocator in self.allocators.values():
                allocator.capacity = self.capacity
                allocator.make_room(lambda: 0)

    def empty_cache(self) -> None:
        with self.lock:
            self.flush()
            self.events.append(None)
            for allocator in self.allocators.values():
                allocator.empty_cache()

    def add_task(self, task: Task) -> Task:
        self.steps[-1].tasks.append(task)
        return task

    def end_step(self) -> None:
        """What follows belongs to the next step."""
        self.flush()
        self.steps.append(Step(len(self.events)))
        for step in self.steps[-3:-2]:  # only the last is timed
            step.tasks.clear()

    def _start(self, allocation: Allocation) -> None:
        if allocation.nbytes:
            allocation.block = self.allocator(allocation.gpu).allocate(allocation.nbytes, allocation.stream)
            allocation.size = allocation.block.size
            self.events.append((allocation, True))
            self.digest = hash((self.digest, allocation.nbytes))

    def install(self, patches: Patches, gpu: Gpu) -> None:
        """A script that sizes itself by its GPU's memory must get the simulated figures from `torch.cuda`."""

        def allocator(device: Any) -> Allocator:
            self.flush()
            return self.allocator(machine.locate(device) or 0)

        def stats(device: Any = None) -> dict[str, int]:
            own = allocator(device)
            found = {"reserved_bytes.all.current": own.reserved, "reserved_bytes.all.peak": own.peak_reserved}
            for name in ("allocated_bytes", "active_bytes"):
                found |= {f"{name}.all.current": own.allocated, f"{name}.all.peak": own.peak_since_reset}
            return collections.defaultdict(int, found)

        def reset(device: Any = None) -> None:
            own = allocator(device)
            own.peak_since_reset = own.allocated

        def free_and_total(device: Any = None) -> tuple[int, int]:
            return max(0, self.capacity - allocator(device).reserved), gpu.capacity

        def properties(original: Any, index: int) -> Any:
            major, minor = gpu.capability
            card = {"name": gpu.name, "total_memory": gpu.capacity, "major": major, "minor": minor}
            return dataclasses.replace(original(index), **card)

        for module in (torch.cuda, torch.cuda.memory):
            patches.set(module, memory_stats=stats, reset_peak_memory_stats=reset)
            patches.set(module, empty_cache=self.empty_cache, mem_get_info=free_and_total)
        patches.set(torch._C, _accelerator_setAllocatorSettings=lambda text: setattr(self, "settings", text))
        patches.wrap(torch.cuda, "_get_device_properties", properties)


def allocation_of(tensor: torch.Tensor) -> Allocation | None:
    """A tensor's memory on a GPU, or None."""
    pointer: DataPtr | None = getattr(storage_of(tensor), "_onemesh_pointer", None)
    return pointer.allocation if pointer else None


def assign(value: Any, part: str, name: str | None = None) -> None:
    """Say what a tensor has turned out to be."""
    if isinstance(value, torch.Tensor) and (allocation := allocation_of(value)):
        allocation.part, allocation.name = part, allocation.name or name
