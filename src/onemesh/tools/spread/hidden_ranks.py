"""Show the script one process with one device."""

import functools
import os
import sys
from typing import Any, NoReturn

import torch.distributed as dist
import torch.multiprocessing

from onemesh._torch.patches import Original, Patches
from onemesh.errors import InvalidArgumentError
from onemesh.job.environment import Identity, identity

# All by which torch, Accelerate and Lightning recognise a launcher.
VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT"),
    *("GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE"),
    *("SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"),
)
_PREFIXES = ("TORCHELASTIC_", "OMPI_COMM_WORLD_", "PMI_", "MPI_LOCAL", "MV2_COMM_WORLD_", "PADDLE_TRAINER")
_MAY_KNOW = ("onemesh.", "torch.distributed.", "torch._dynamo.", "torch._inductor.")


def narrow_to_own_gpu(patches: Patches) -> None:
    """A script for one device says `cuda` or `cuda:0`, so this rank's GPU must be the only one it sees."""
    visible, index = os.environ.get("CUDA_VISIBLE_DEVICES"), identity().gpu(0)
    if visible is None or index < len(names := visible.split(",")):
        patches.put(os.environ, "CUDA_VISIBLE_DEVICES", str(index) if visible is None else names[index])
    patches.set(Identity, gpu=lambda me, visible: 0)


def hide_ranks(patches: Patches) -> None:
    """Frameworks that found a launcher or a process group would divide the batches a second time."""
    for name in [name for name in os.environ if name in VARIABLES or name.startswith(_PREFIXES)]:
        patches.put(os.environ, name, None)
    for name, alone in {"is_initialized": False, "get_rank": 0, "get_world_size": 1}.items():
        patches.wrap(dist, name, functools.partial(_hidden, alone))
    patches.wrap(dist, "init_process_group", _init_process_group)
    for name in "spawn", "start_processes":
        patches.wrap(torch.multiprocessing, name, _spawn)


def _may_know() -> bool:
    """Whether the caller of a patched function may know of the ranks."""
    module = str(sys._getframe(3).f_globals.get("__name__"))
    return module.startswith(_MAY_KNOW) and not module.startswith("torch.distributed.checkpoint")


def _hidden(alone: Any, original: Original, *args: Any, **kwargs: Any) -> Any:
    """All but torch.distributed and onemesh get the answer of a process without a process group."""
    return original(*args, **kwargs) if _may_know() else alone


def _init_process_group(original: Original, *args: Any, **kwargs: Any) -> None:
    """A script that makes a process group is not for one device, and is refused."""
    if not _may_know():
        refuse_own_ranks("calls `init_process_group`")
    original(*args, **kwargs)


def _spawn(*_: Any, **__: Any) -> NoReturn:
    """Every rank would start ranks of its own, so such a script is refused."""
    refuse_own_ranks("starts ranks itself")


def refuse_own_ranks(how: str) -> NoReturn:
    raise InvalidArgumentError(
        f"onemesh spread takes a script for one device, but this one {how}",
        hint="start a script that knows of ranks with `onemesh run`, or set it to one device",
    )
