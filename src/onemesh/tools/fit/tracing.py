"""Enter each operator, copy and wait among the tasks of its step."""

import contextlib
import functools
from typing import Any

import torch
import torch.distributed as dist

from onemesh._torch.patches import Patches
from onemesh.tools.fit import hollow, origins, work
from onemesh.tools.fit.ledger import Ledger, allocation_of, current_stream
from onemesh.tools.fit.origins import Origin
from onemesh.tools.fit.shapes import Plan, Traits
from onemesh.tools.fit.work import Task
from onemesh.tools.virtual_gpu.labels import HOST, storage_of, tensors_in, unseen
from onemesh.tools.virtual_gpu.streams import Event, Stream

Tensors = list[torch.Tensor]

# They touch only as much of their largest operand as their others, or their result, pick.
_PICKING = frozenset(
    "embedding index index_select gather nll_loss_forward nll_loss_backward index_put_ index_add_ "  # noqa: SIM905
    "index_copy_ scatter_ scatter_add_".split()
)
_OVERWRITING = frozenset(
    ["copy_", "_foreach_copy_", "fill_", "zero_", "_foreach_zero_", "normal_", "uniform_", "bernoulli_"]
)
_KINDS = {"flash": work.FLASH, "efficient": work.EFFICIENT, "conv": work.CONVOLUTION, "": work.PRODUCT}
_next_node = torch._C._autograd._get_sequence_nr


def _bytes(tensor: torch.Tensor) -> int:
    """An expanded tensor is read once."""
    stride = tensor.stride()
    return hollow.span(tensor.shape, stride, tensor.dtype) if 0 in stride else tensor.nbytes


def _traffic(traits: Traits, tensors: Tensors, written: Tensors, plan: Plan | None) -> int:
    """The bytes that an operator reads and writes."""
    read = [] if traits.like else list(map(_bytes, tensors))
    if plan is None:  # in place
        if traits.name in _PICKING:
            return 3 * sum(read[1:])
        return sum(read) + (0 if traits.name in _OVERWRITING else sum(map(_bytes, written)))
    made = 0 if written else sum(outline.nbytes for outline in plan.outlines)
    return made + sum(read) - (max(0, max(read) - made) if traits.name in _PICKING else 0)


def _precision(kind: str, dtype: torch.dtype) -> str:
    backend: Any = torch.backends.cudnn.conv if kind == work.CONVOLUTION else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    if dtype == torch.float32 and backend.fp32_precision == "tf32":
        return "tf32"
    return "float8" if dtype.itemsize == 1 else str(dtype).removeprefix("torch.")


def due(tensors: Tensors) -> tuple[Task, ...]:
    """The copies and collectives that were last to fill some tensors, and that no stream waits for itself."""
    return tuple([task for x in tensors if (task := getattr(storage_of(x), "_onemesh_due", None))])


def fills(task: Task, tensors: Tensors) -> None:
    """Have what uses these tensors wait for `task`."""
    for storage in map(storage_of, tensors):
        if storage is not None:
            storage._onemesh_due = task


class Tracer:
    """Makes the tasks. Call it beneath the modes."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._nodes: dict[int, Origin] = {}  # by an autograd node's number, the line that made it

    def operator(
        self,
        traits: Traits,
        tensors: Tensors,
        written: Tensors,
        plan: Plan | None,
        place: int,
        origin: Origin,
    ) -> Task | None:
        """Enter a call whose result goes to `place`. Returns it if it is a copy to the host."""
        name, tasks = traits.name, self._ledger.steps[-1].tasks
        if "empty" in name:
            return None
        if name in ("clone", "copy_") and (allocation_of(tensors[-1]) is None) != (
            on_host := allocation_of(tensors[0]) is None if written else place == HOST
        ):
            kind = work.DOWNLOAD if on_host else work.UPLOAD
            tasks.append(Task(kind, current_stream(), tensors[0].nbytes, needs=due(tensors)))
            return tasks[-1] if on_host else None
        if place == HOST:  # only work on weights counts, since loaders have processes of their own
            size = _traffic(traits, tensors, written, plan) if any(map(hollow.blank_of, tensors)) else 0
            if (needs := due(tensors)) or size:
                tasks.append(Task(work.KERNEL, None, size, needs=needs))
            return None
        size, node = _traffic(traits, tensors, written, plan), torch._C._current_autograd_node()
        flops = plan.flops if plan else 0
        repeats = node is not None and (origins.is_recomputing() if flops else torch.is_grad_enabled())
        if node is None:
            self._nodes.setdefault(_next_node() - 1, origin)
        elif not repeats:
            origin = self._nodes.get(node._sequence_nr(), origin)
        tasks.append(task := Task(work.KERNEL, current_stream(), size, name, origin, due(tensors), flops))
        if flops:
            task.kind = next(kind for word, kind in _KINDS.items() if word in name)
            task.precision = _precision(task.kind, tensors[0].dtype)
            # Of the five products in attention's backward, one makes the scores again.
            task.useful = 0 if repeats else flops * 4 // 5 if name.endswith("attention_backward") else flops
        return None

    def read(self, tensors: Tensors) -> None:
        """The host waits for these tensors' values."""
        needs = due(tensors)
        self._mark(
            None, (self._mark(current_stream(), needs),) if any(map(allocation_of, tensors)) else needs
        )

    def _mark(self, stream: int | None, needs: tuple[Task, ...] = ()) -> Task:
        self._ledger.steps[-1].tasks.append(task := Task(work.MARK, stream, needs=needs))
        return task

    def install(self, patches: Patches) -> None:
        """Hear of what makes a stream, or the host, wait."""

        def record(original: Any, event: Any, stream: Stream | None = None) -> None:
            original(event, stream)
            event.marks = (self._mark(current_stream() if stream is None else stream.stream_id),)

        def wait(event: Any, stream: Stream | None = None) -> None:
            self._mark(current_stream() if stream is None else stream.stream_id, getattr(event, "marks", ()))

        def wait_stream(stream: Stream, other: Stream) -> None:
            self._mark(stream.stream_id, (self._mark(other.stream_id),))

        def synchronize(marks: Any, original: Any, *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            self._mark(None, marks(*args))

        def wait_work(original: Any, collective: Any, *args: Any, **kwargs: Any) -> Any:
            with unseen(), contextlib.suppress(RuntimeError):  # not all have a future
                self._mark(current_stream(), due(tensors_in([collective.get_future().value()])))
            return original(collective, *args, **kwargs)

        patches.wrap(Event, "record", record)
        patches.set(Event, wait=wait)
        patches.set(Stream, wait_event=lambda stream, event: wait(event, stream), wait_stream=wait_stream)
        patches.wrap(dist.Work, "wait", wait_work)
        for owner, marks in (
            (Event, lambda event: getattr(event, "marks", ())),
            (Stream, lambda stream: (self._mark(stream.stream_id),)),
            (torch.cuda, lambda *device: (self._mark(current_stream()),)),
        ):
            patches.wrap(owner, "synchronize", functools.partial(synchronize, marks))
