"""Blocks in which ranks take turns, work alone or fail together, and the broadcast of an object."""

import contextlib
import io
from collections.abc import Iterable, Iterator
from typing import Any

import cloudpickle
import torch

from onemesh._util import pytree
from onemesh._util.strides import is_expanded
from onemesh.errors import RankError
from onemesh.job.comm import wire
from onemesh.step.current import generators
from onemesh.step.current.step import Step
from onemesh.tensor.context import context
from onemesh.tensor.redistribute import whole
from onemesh.tensor.sharded import is_sharded


def broadcast(step: Step, obj: Any) -> Any:
    """Rank 0's `obj`. Its GPU tensors arrive on each rank's own GPU."""
    job = step.mesh.job
    if job.size == 1:
        return obj
    if any(map(is_sharded, pytree.tensors(obj))):
        obj = pytree.map_tensors(whole, obj)
    data = bytearray(wire.dumps(obj, _save) if job.rank == 0 else 0)
    data = data.ljust(job.fold(len(data), max, "broadcast"), b"\0")
    job.broadcast(torch.frombuffer(data, dtype=torch.uint8), "broadcast")
    if job.rank == 0:
        return obj
    places = {f"cuda:{index}": str(job.device) for index in range(torch.cuda.device_count())}
    return wire.loads(
        data, lambda body: torch.load(io.BytesIO(body), map_location=places, weights_only=False)
    )


def _save(obj: Any) -> bytes:
    torch.save(obj, buffer := io.BytesIO(), pickle_module=cloudpickle)
    return buffer.getvalue()


@contextlib.contextmanager
def main_first(step: Step) -> Iterator[None]:
    """Rank 0 runs the block, then the others do."""
    job = step.mesh.job
    if step.alone or step.active.taking_turns:
        yield
        return
    # Filling a cache may draw numbers that reading it does not, so all go on from rank 0's state.
    state = job.exchange(None, "main_first")[0] if job.rank else None
    step.active.taking_turns = True
    try:
        yield
    finally:
        step.active.taking_turns = False
    if state is None:
        job.exchange(generators.state_dict(step.device), "main_first")
    else:
        generators.load_state_dict(step.device, state)
    job.barrier("main_first (its end)")


@contextlib.contextmanager
def alone(step: Step, models: Iterable[torch.nn.Module]) -> Iterator[None]:
    """A world of one. Random state and buffers, which the ranks must agree on, are put back at its end."""
    seeding, axes = step.seeding.state_dict(), context.axes
    buffers = [
        (module, name, buffer, buffer.clone())
        for model in models
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        with step.active.by_itself(), step.current.in_part(None), step.current.using(None):
            random_state, context.axes = generators.state_dict(step.device), ()
            try:
                yield
            finally:
                generators.load_state_dict(step.device, random_state)
    finally:
        step.seeding.load_state_dict(seeding)
        context.axes = axes
        for module, name, buffer, value in buffers:
            if not is_expanded(buffer):
                buffer.data.copy_(value)  # through `data`, or a pending backward would refuse the buffer
            if getattr(module, name, None) is not buffer:
                setattr(module, name, buffer)


@contextlib.contextmanager
def together(step: Step) -> Iterator[None]:
    """Raise on all ranks the exception of the lowest rank that had one."""
    job = step.mesh.job
    if job.size == 1:
        yield
        return
    error: Exception | None = None
    try:
        yield
    except Exception as caught:
        error = caught
    mine = None if error is None else (job.rank, _pack(error, job.rank))
    if lowest := job.fold(mine, lambda found: next(filter(None, found), None), "together", error):
        rank, first = lowest[0], wire.loads(lowest[1])
        if error is not None and (rank == job.rank or type(error) is type(first)):
            raise error
        first.raised_by_rank = rank
        raise first from error


def _pack(error: Exception, rank: int) -> bytes:
    """The exception, pickled. One that would not unpickle keeps its class and its text."""
    for form in (error, _Bare(error)):
        with contextlib.suppress(Exception):
            data = wire.dumps(form, cloudpickle.dumps)
            wire.loads(data)
            return data
    return wire.dumps(RankError(f"rank {rank} raised {type(error).__name__}: {error}"))


class _Bare:
    """Unpickles as an exception whose own `__init__` is not called."""

    def __init__(self, error: Exception) -> None:
        self._kind, self._text = type(error), str(error)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._kind.__new__, (self._kind, self._text)
