"""Join the job's other ranks, or adopt the process group that the script made."""

import datetime

import torch
import torch.distributed as dist

from onemesh.errors import set_rank
from onemesh.world.environment import Identity, identity
from onemesh.world.gate import Gate
from onemesh.world.group import World

_world: World | None = None


def who() -> Identity:
    """This process's place in the job, without joining it."""
    found = identity()
    if dist.is_initialized() and (dist.get_rank(), dist.get_world_size()) != (found.rank, found.size):
        return Identity(dist.get_rank(), dist.get_world_size(), dist.get_rank(), dist.get_world_size())
    return found


def join(device: torch.device, backend: str, timeout: float = 600) -> World:
    """The world of all ranks, whose tensors live on `device`. A world of one makes no process group.

    The groups last as long as the process, so a later call costs nothing.
    """
    global _world
    me = who()
    set_rank(me.rank)
    if me.size == 1:
        return World(me, device)
    if _world is None or _world.device != device:
        limit = datetime.timedelta(seconds=timeout)
        if not dist.is_initialized():
            dist.init_process_group(backend, timeout=limit)
        _world = World(
            me,
            device,
            tensors=dist.new_group(backend=backend, timeout=limit),
            host=dist.new_group(backend="gloo", timeout=limit),
            store=dist.distributed_c10d._get_default_store(),
            gate=Gate(),
        )
    return _world
