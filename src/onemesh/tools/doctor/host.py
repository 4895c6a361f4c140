"""The launcher's variables, and the machine's limits."""

import re
import resource
import shutil
import socket
from collections.abc import Iterator

from onemesh.errors import Error
from onemesh.job.environment import Variables, address, identities
from onemesh.tools.doctor.results import Result, problem, warning

_NAME = "variables"
_SHOWN = re.compile(
    r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|(GLOO|NCCL)_SOCKET_IFNAME|CUDA_VISIBLE_DEVICES"
    r"|OMP_NUM_THREADS|SLURM_(PROCID|LOCALID|NTASKS|STEP_ID|STEP_NUM_TASKS|STEP_NODELIST)|OMPI_COMM_WORLD_\w+"
    r"|PADDLE_(TRAINER_ID|TRAINERS_NUM|RANK_IN_NODE|MASTER)|ONEMESH_(START|TRACEBACK)"
)
_UNSET = "unset what an earlier job or a start-up file left in this shell"


def variables(env: Variables) -> list[Result]:
    """The variables that place a rank in a job, and each way in which they contradict each other."""
    shown = " ".join(f"{name}={env[name]}" for name in sorted(env) if _SHOWN.fullmatch(name))
    return [Result(_NAME, shown or "no launcher has set any"), *_contradictions(env), *_interfaces(env)]


def shared_memory(folder: str = "/dev/shm") -> Result:
    """Whether there is room for the tensors that loader workers and NCCL share."""
    cure = "loader workers and NCCL need more: `docker run --shm-size=8g`, or remount it larger"
    try:
        usage = shutil.disk_usage(folder)
    except OSError as error:
        return problem("shared memory", f"{folder}: {error.strerror}", cure)
    text = f"{usage.free >> 20} MiB free of {usage.total >> 20} in {folder}"
    return warning("shared memory", text, cure) if usage.free < 1 << 30 else Result("shared memory", text)


def open_files() -> Result:
    """Whether a process may open enough files."""
    limit, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= limit < 4096:
        wanted = most if 4096 <= most < 65536 else 65536
        cure = f"each tensor from a loader worker, and each peer, takes one: `ulimit -n {wanted}`"
        return warning("open files", f"at most {limit}", cure)
    return Result("open files", f"at most {limit}" if limit >= 0 else "no limit")


def _contradictions(env: Variables) -> Iterator[Result]:
    if bool(env.get("RANK")) != bool(env.get("WORLD_SIZE")):
        has, lacks = ("RANK", "WORLD_SIZE") if env.get("RANK") else ("WORLD_SIZE", "RANK")
        yield warning(_NAME, f"{has} is set without {lacks}, and is ignored", _UNSET)
    try:
        found = identities(env)
        where = address(found[0], env) if found and found[0].size > 1 else None
    except Error as error:
        yield problem(_NAME, error.message, error.hint or _UNSET)
        return
    if not found:
        if env.get("SLURM_NTASKS", "1") != "1":
            text = f"SLURM has {env['SLURM_NTASKS']} tasks, but this is none of them: `python` runs one rank"
            yield warning(_NAME, text, "start the script with `srun python train.py`")
        return
    me = found[0]
    for other in found[1:]:
        # One task per machine, each of which starts a launcher, is as it should be.
        nested = other.local_size == 1 and other.size <= me.size
        if (me.rank, me.size) != (other.rank, other.size) and other.size > 1 and not nested:
            text = (
                f"{me.launcher}'s say rank {me.rank} of {me.size}, "
                f"but {other.launcher}'s say rank {other.rank} of {other.size}"
            )
            yield problem(_NAME, text, f"use one launcher, or one task per machine; {_UNSET}")
    if where and me.local_size < me.size and re.fullmatch(r"localhost|127\..*|::1", where[0]):
        text = f"the job spans machines, but they are to meet at {where[0]}"
        yield problem(_NAME, text, "set MASTER_ADDR to a name of rank 0's machine that all can reach")


def _interfaces(env: Variables) -> Iterator[Result]:
    there = [name for _, name in socket.if_nameindex()]
    cure = f"unset it, or choose from {', '.join(there)}"
    if any(name not in there for name in env.get("GLOO_SOCKET_IFNAME", there[0]).split(",")):
        yield problem(_NAME, f"GLOO_SOCKET_IFNAME={env['GLOO_SOCKET_IFNAME']} is no interface here", cure)
    wanted = env.get("NCCL_SOCKET_IFNAME", "")  # prefixes; `^` excludes them, and `=` asks for whole names
    prefixes = tuple(wanted.lstrip("=").split(","))
    if not wanted.startswith("^") and not any(name.startswith(prefixes) for name in there):
        yield problem(_NAME, f"NCCL_SOCKET_IFNAME={wanted} matches no interface here", cure)
