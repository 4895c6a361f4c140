"""A placement once the job's ranks have agreed on it: its devices, its groups, and checks across ranks."""

import copy
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from onemesh._torch import dtensor
from onemesh.errors import Error, PlacementError, UnavailableError
from onemesh.global_tensor.placements import Placement, check_fits
from onemesh.global_tensor.sbp import broadcast
from onemesh.job.comm import gloo_threads
from onemesh.job.comm.agreement import require_same
from onemesh.job.comm.group import Job
from onemesh.job.comm.store import FOREVER
from onemesh.job.environment import who
from onemesh.job.join import any_job

T = TypeVar("T")

_BACKENDS = {"cpu": "gloo", "cuda": "nccl"}


class Mesh:
    """What a rank needs in order to work on a placement. There is one for each placement in use.

    Attributes:
        whole: The sbp that is broadcast along all its dims.
        index: This rank's position in `placement.members`, or None if it is not one of them.
        group: All ranks of the job, for sends and receives of tensors on `device`.
        checked: The call sites of `to_global` at which the ranks have been seen to agree.
        dims: For each dim of the placement, that of `device_mesh`.
    """

    def __init__(self, placement: Placement) -> None:
        self.placement, self.job = placement, job()
        self.ndim, self.whole = len(placement.shape), (broadcast,) * len(placement.shape)
        self.index = placement.members.index(self.job.rank) if self.job.rank in placement else None
        self._sample, self.group = torch.empty(0, device=_device(placement.type)), _group(placement.type)
        self.checked: set[object] = set()
        self.dims: Sequence[int] = range(self.ndim)
        if self.job.size == 1:
            self.device_mesh = dtensor.unconnected_mesh(placement.type, placement.ranks, 0)
        else:
            with self.job.open("placement"):
                self.device_mesh = dtensor.connected_mesh(
                    placement.type, placement.ranks, _BACKENDS[placement.type]
                )

    @property
    def device(self) -> torch.device:
        """This rank's device, as a tensor reports it: below autograd, a virtual GPU must pass for the CPU."""
        return self._sample.device

    def line(self, dim: int) -> "Mesh":
        """On a member: the mesh of this rank and its peers along `dim`. It calls no other rank."""
        ranks, line = self.placement.line(self.job.rank, [dim]), copy.copy(self)
        line.placement = Placement(self.placement.type, (len(ranks),), tuple(ranks))
        line.ndim, line.whole, line.index, line.dims = 1, (broadcast,), ranks.index(self.job.rank), [dim]
        return line


_meshes: dict[Placement, Mesh] = {}


def mesh_of(placement: Placement) -> Mesh:
    """The mesh of a placement. All ranks of the job make the first call together, after `agree`."""
    if placement not in _meshes:
        check_fits(placement, job().size)
        if placement.type != "cpu":  # so that one rank alone can call `.cpu()` later
            mesh_of(Placement("cpu", placement.shape, placement.members))
        before = gloo_threads.gloo_threads()
        _meshes[placement] = Mesh(placement)
        gloo_threads.defer(gloo_threads.gloo_threads() - before)
    return _meshes[placement]


def is_known(placement: Placement) -> bool:
    """Whether `mesh_of` can answer without the other ranks."""
    return placement in _meshes


@functools.cache
def job() -> Job:
    """The job's ranks. They meet on the host, because they have yet to agree on a kind of device."""
    return any_job()


def agree(kind: str, prepare: Callable[[], tuple[dict[str, object], T]]) -> list[T]:
    """Run `prepare` on all ranks of the job. If it raises on any, or they disagree, raise on all.

    Args:
        kind: The call that the user made.
        prepare: Checks the arguments. Returns those that all ranks must share, by name, and a value.

    Returns:
        Each rank's value.
    """
    mine: Any
    try:
        mine = prepare()
    except Error as error:
        mine = error
    answers = job().exchange(mine, kind)
    if isinstance(mine, Error):
        raise mine
    for rank, answer in enumerate(answers):
        if isinstance(answer, Error):
            raise type(answer)(f"on rank {rank}, {answer.message}", hint=answer.hint)
    hint = (
        "every rank of the job makes this call with the same arguments, whether or not the placement holds it"
    )
    for name in mine[0]:
        values = [shared.get(name) for shared, _ in answers]
        require_same(values, f"pass the same {name} to {kind}, but it is", hint, PlacementError)
    return [value for _, value in answers]


def check_placement(given: object) -> Placement:
    """`given`, if it is a placement that this rank can work on."""
    if not isinstance(given, Placement):
        raise PlacementError(
            f"placement must come from om.placement, but got {given!r}",
            hint='write `om.placement("cuda", [0, 1])`',
        )
    _device(given.type)
    return given


@functools.cache
def _device(type: str) -> torch.device:
    if type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    index = who().gpu(count)
    if index >= count:
        raise UnavailableError(
            f'a "cuda" placement needs a GPU for each rank, but local rank {index} finds {count} GPU(s)',
            hint='use a "cpu" placement, or try the script on virtual GPUs with `onemesh rehearse`',
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@functools.cache
def _group(type: str) -> Any:
    if job().size == 1:
        return None
    with job().open("placement"):
        group = dist.new_group(backend=_BACKENDS[type], timeout=FOREVER)
        if type == "cuda":  # all ranks must take part in an NCCL group's first call
            dist.all_reduce(torch.zeros(1, device=_device(type)), group=group)
    return group


def _forget() -> None:
    _meshes.clear()
    for cached in (job, _device, _group):
        cached.cache_clear()


# `om.launch` forks its ranks from a process that may have used global tensors as a world of one.
os.register_at_fork(after_in_child=_forget)
