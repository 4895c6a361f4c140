"""Which ranks of a job work together, for each purpose."""

import functools
import math
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from onemesh.errors import InvalidArgumentError
from onemesh.job.comm import gloo_threads, mesh_shape
from onemesh.job.comm.agreement import require_same
from onemesh.job.comm.group import Group, Job
from onemesh.job.comm.mesh_shape import Shape
from onemesh.job.comm.store import FOREVER

_made: "weakref.WeakKeyDictionary[Job, dict[Shape, Mesh]]" = weakref.WeakKeyDictionary()


class Mesh:
    """The groups of a job, by purpose. `init_mesh` makes one for several ranks.

    Attributes:
        shape: The sizes of the axes.
        job: All ranks.
        rows: The ranks among which a global batch is divided: those along `replicate` and `shard`.
        gradients: The ranks over which the gradient of a parameter that is not sharded is summed. These are
            all, so the sum counts each row `tensor.size` times, and comes out alike on all to the last bit.
        replicas: The ranks that hold the same piece of a sharded model.
        shards: The ranks that hold a block's shards between its uses: along `shard` and `context`.
        context: The ranks that hold different stretches of the same rows.
        tensor: The ranks that hold the same rows, and divide the work of a layer.
    """

    def __init__(self, job: Job, shape: Shape | None = None, backend: str = "gloo") -> None:
        self.job, self.shape, self._backend = job, shape or Shape(), backend
        self._grid = np.arange(job.size).reshape(self.shape)
        groups = functools.cache(functools.partial(_subgroup, job, backend))

        def along(*axes: int) -> Group:
            lines = np.moveaxis(self._grid, axes, range(-len(axes), 0))
            subgroups = lines.reshape(-1, math.prod(self.shape[axis] for axis in axes))
            return groups(tuple(map(tuple, subgroups.tolist())))

        self.gradients: Group = job
        self._axes = [along(axis) for axis in range(len(self.shape))]
        self.replicas, _, self.context, self.tensor = self._axes
        self.rows, self.shards = along(0, 1), along(1, 2)

    @functools.cached_property
    def devices(self) -> DeviceMesh:
        """The same as torch's `DeviceMesh`."""
        groups = dict(zip(self.shape._fields, self._axes, strict=True))
        return self._device_mesh({name: groups[name] for name in self.shape.axes}, self._grid)

    @functools.cached_property
    def weights(self) -> DeviceMesh:
        """The `DeviceMesh` of sharded weights: [replicas, tensor, shards], as FSDP shards a layer's piece.

        Axes of size 1 other than `shards` are left out, since each axis costs DTensor time.
        """
        groups = {"replicas": self.replicas, "tensor": self.tensor, "shards": self.shards}
        grid = self._grid.reshape(self.replicas.size, self.shards.size, self.tensor.size).swapaxes(1, 2)
        return self._device_mesh(
            {name: one for name, one in groups.items() if name == "shards" or one.size > 1}, grid
        )

    def _device_mesh(self, axes: dict[str, Group], grid: Any) -> DeviceMesh:
        ranks = grid.reshape([group.size for group in axes.values()]).tolist()
        groups = [group.tensors or self._own for group in axes.values()]
        return DeviceMesh.from_group(groups, self.job.device.type, ranks, mesh_dim_names=tuple(axes))

    @functools.cached_property
    def _own(self) -> Any:
        """A process group of this rank alone. It carries nothing, but a DeviceMesh has one for each axis."""
        return dist.new_group([dist.get_rank()], FOREVER, self._backend, use_local_synchronization=True)


def init_mesh(job: Job, named: Mapping[str, int], backend: str) -> Mesh:
    """The mesh with the `named` axes. All ranks call it. Its groups last as long as the job's."""
    shape = mesh_shape.fill(named, job.size)
    if job.size == 1:
        return Mesh(job)
    hint = f"give all the same `--mesh`, {mesh_shape.VARIABLE} or `om.Run(mesh=...)`"
    require_same(job.exchange(shape, "Run"), "have the same mesh, but it is", hint, InvalidArgumentError)
    meshes = _made.setdefault(job, {})
    if shape not in meshes:
        others = gloo_threads.gloo_threads()
        with job.open("om.Run()"):
            meshes[shape] = Mesh(job, shape, backend)
        gloo_threads.defer(gloo_threads.gloo_threads() - others)
    return meshes[shape]


def _subgroup(job: Job, backend: str, subgroups: tuple[tuple[int, ...], ...]) -> Group:
    """Make process groups for `subgroups`, which divide the job, and return this rank's."""
    if len(subgroups) == 1:
        return job
    mine = next(ranks for ranks in subgroups if job.rank in ranks)
    tensors, host = (
        dist.new_subgroups_by_enumeration(list(map(list, subgroups)), FOREVER, kind)[0] if mine[1:] else None
        for kind in (backend, "gloo")
    )
    return Group(mine.index(job.rank), len(mine), job.device, tensors, host, job.call_log, mine)
