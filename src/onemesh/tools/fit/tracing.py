"""Make a task of each operator, copy and wait. A backward kernel is booked to its forward's line."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch

from onemesh._torch import autograd
from onemesh._torch.patches import Patches
from onemesh.tools.fit import call_sites, timing
from onemesh.tools.fit.call_sites import CallSite
from onemesh.tools.fit.fake_tensors import FakeOperands, TensorMeta, fake_of
from onemesh.tools.fit.meta_kernels import Plan, Traits
from onemesh.tools.fit.recording import Recording, allocation_of
from onemesh.tools.fit.timing import Task
from onemesh.tools.virtual_gpu.labels import HOST, no_torch_function, storage_of, tensors_in
from onemesh.tools.virtual_gpu.virtual_machine import machine

Tensors = list[torch.Tensor]

# They touch only as much of their largest operand as their others, or their result, pick.
_PICKING = frozenset(
    "embedding index index_select gather nll_loss_forward nll_loss_backward index_put_ index_add_ "  # noqa: SIM905
    "index_copy_ scatter_ scatter_add_".split()
)
_OVERWRITING = {
    "copy_",
    "_foreach_copy_",
    "fill_",
    "zero_",
    "_foreach_zero_",
    "normal_",
    "uniform_",
    "bernoulli_",
}
_KINDS = {
    "flash": timing.FLASH,
    "efficient": timing.EFFICIENT,
    "conv": timing.CONVOLUTION,
    "": timing.PRODUCT,
}


@dataclass(slots=True)
class Call:
    """One call of an operator.

    Attributes:
        tensors: All its operands; `written` and `fakes` are among them.
        place: Where its result goes.
        site: None on the host, since it is slow to find.
    """

    func: Any
    traits: Traits
    args: Any
    kwargs: Any
    tensors: Tensors
    written: Tensors
    fakes: FakeOperands
    place: int
    site: CallSite | None

    def run(self) -> Any:
        """Compute it, on the CPU."""
        return self.func(*self.args, **self.kwargs)


def _bytes(tensor: torch.Tensor) -> int:
    """An expanded tensor is read once."""
    return TensorMeta.of(tensor).nbytes if 0 in tensor.stride() else tensor.nbytes


def _traffic(call: Call, plan: Plan | None) -> int:
    """The bytes that an operator reads and writes. One that works in place has no plan."""
    name, read = call.traits.name, [] if call.traits.like else list(map(_bytes, call.tensors))
    if plan is None:
        if name in _PICKING:
            return 3 * sum(read[1:])
        return sum(read) + (0 if name in _OVERWRITING else sum(map(_bytes, call.written)))
    made = 0 if call.written else sum(tensor.nbytes for tensor in plan.tensors)
    return made + sum(read) - (max(0, max(read) - made) if name in _PICKING else 0)


def _precision(kind: str, dtype: torch.dtype) -> str:
    backend: Any = torch.backends.cudnn.conv if kind == timing.CONVOLUTION else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    if dtype == torch.float32 and backend.fp32_precision == "tf32":
        return "tf32"
    return "float8" if dtype.itemsize == 1 else str(dtype).removeprefix("torch.")


def producers(tensors: Tensors) -> tuple[Task, ...]:
    """The downloads and asynchronous collectives that were last to fill some tensors."""
    return tuple([task for x in tensors if (task := getattr(storage_of(x), "_onemesh_producer", None))])


def set_producer(tensors: Tensors, task: Task | None) -> None:
    """Have what uses these tensors wait for `task`, if there is one."""
    for storage in map(storage_of, tensors) if task else ():
        if storage is not None:
            storage._onemesh_producer = task


class Tracer:
    """Adds the tasks to the running step. Call it beneath the modes."""

    def __init__(self, recording: Recording) -> None:
        self._add = recording.add_task
        self._forward_sites: dict[int, CallSite | None] = {}  # by the number of an autograd node

    def operator(self, call: Call, plan: Plan | None) -> Task | None:
        """Add a call's task, by autograd's node numbers at its forward's line. Returns it if it downloads."""
        name, tensors = call.traits.name, call.tensors
        if "empty" in name:
            return None
        stream, needs = machine.stream_id(), producers(tensors)
        if name in ("clone", "copy_"):
            to_host = allocation_of(tensors[0]) is None if call.written else call.place == HOST
            if to_host != (allocation_of(tensors[-1]) is None):
                kind = timing.DOWNLOAD if to_host else timing.UPLOAD
                copy = self._add(Task(kind, stream, tensors[0].nbytes, needs=needs))
                return copy if to_host else None
        if call.place == HOST:  # only work on weights counts, since loaders have processes of their own
            size = _traffic(call, plan) if any(map(fake_of, tensors)) else 0
            if needs or size:
                self._add(Task(timing.KERNEL, None, size, needs=needs))
            return None
        site, node, flops = call.site, autograd.running_node(), plan.flops if plan else 0
        recomputes = node is not None and (call_sites.is_recomputing() if flops else torch.is_grad_enabled())
        if node is None:
            self._forward_sites.setdefault(autograd.clock() - 1, site)
        elif not recomputes:
            site = self._forward_sites.get(autograd.birth(node), site)
        task = self._add(Task(timing.KERNEL, stream, _traffic(call, plan), name, site, needs, flops))
        if flops:
            task.kind = next(kind for word, kind in _KINDS.items() if word in name)
            task.precision = _precision(task.kind, tensors[0].dtype)
            if not recomputes:  # of the five products in attention's backward, one makes the scores again
                task.useful = flops * 4 // 5 if name.endswith("attention_backward") else flops
        return None

    def mark(self, stream: int | None, *after: Task | None) -> Task:
        """The waits of streams and events take time in a fit: see `Machine.mark`."""
        return self._add(Task(timing.MARK, stream, needs=tuple(filter(None, after))))

    def host_waits_for(self, tensors: Tensors) -> None:
        needs = producers(tensors)
        if any(map(allocation_of, tensors)):
            needs = (self.mark(machine.stream_id(), *needs),)
        self.mark(None, *needs)

    def _wait_for_work(self, original: Any, work: Any, *args: Any, **kwargs: Any) -> Any:
        """Waiting for a collective holds up the current stream, and is no operator."""
        with no_torch_function(), contextlib.suppress(RuntimeError):  # not all have a future
            self.mark(machine.stream_id(), *producers(tensors_in([work.get_future().value()])))
        return original(work, *args, **kwargs)

    def install(self, patches: Patches) -> None:
        patches.set(machine, mark=self.mark)
        patches.wrap(torch.distributed.Work, "wait", self._wait_for_work)
