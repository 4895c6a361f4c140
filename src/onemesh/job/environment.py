"""This process's place in a job, as its launcher's variables tell it."""

import contextlib
import math
import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from onemesh.errors import InvalidArgumentError

LOOPBACK = "127.0.0.1"
SHARED_GPUS = "ONEMESH_SHARED_GPUS"
# Larger ids name a batch script or the shell of `salloc`, which are no tasks of a step.
_SLURM_LAST_STEP = 0xFFFFFFF0

MOST_RANKS, MOST_LOCAL_RANKS, MOST_MACHINES = 1 << 20, 1024, 1 << 17
_LONGEST_NAME = 253  # as in DNS

Variables = Mapping[str, str]


@dataclass(frozen=True)
class Identity:
    """A rank's number and the world's size, in the job and on this machine.

    Attributes:
        launcher: Whose variables said so: torchrun (ours are the same), paddle, mpirun, srun, or "".
    """

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    launcher: str = field(default="", compare=False)

    def gpu(self, visible: int) -> int:
        """The index of this rank's GPU among the `visible` ones. A cluster may show a task only its own."""
        if shared := shared_gpus():
            if self.local_rank >= len(shared):
                raise InvalidArgumentError(
                    f"{SHARED_GPUS} names {len(shared)} GPUs, but this is local rank {self.local_rank}",
                    hint="unset it; `onemesh run --devices 0,0` sets it for its ranks",
                )
            return shared[self.local_rank]
        if self.launcher == "torchrun":  # whose variables also come, without the local ones, to a pod
            own = self.local_rank == self.rank and not os.environ.get("LOCAL_RANK")
        else:
            own = self.launcher == "srun" or "CUDA_VISIBLE_DEVICES" in os.environ
        return 0 if visible == 1 and own and self.launcher else self.local_rank


def shared_gpus() -> list[int]:
    """Each local rank's GPU, if the launcher was told that some share one."""
    indices = os.environ.get(SHARED_GPUS, "").split(",")
    return [whole_number(index, f"a GPU in {SHARED_GPUS}", MOST_LOCAL_RANKS) for index in indices if index]


def shares_over_gloo() -> bool:
    """Whether the user wants no NCCL among ranks that share a GPU."""
    choice = os.environ.get("ONEMESH_SHARED_BACKEND") or "nccl"
    if choice not in ("gloo", "nccl"):
        raise InvalidArgumentError(f"ONEMESH_SHARED_BACKEND must be gloo or nccl, but is {choice!r:.80}")
    return choice == "gloo"


def identity(env: Variables | None = None) -> Identity:
    """What the launcher's variables say; a world of one where there is no launcher."""
    env = os.environ if env is None else env
    found = identities(env)
    if found:
        return found[0]
    local_rank = _number(env, "PADDLE_RANK_IN_NODE", 0)
    return Identity(local_rank=local_rank, local_size=local_rank + 1)


def who() -> Identity:
    """This process's place in the job, without joining it. A process group that the script made decides."""
    import torch.distributed as dist

    found = identity()
    if dist.is_initialized() and (dist.get_rank(), dist.get_world_size()) != (found.rank, found.size):
        rank, size = dist.get_rank(), dist.get_world_size()
        return Identity(rank, size, _number(os.environ, "LOCAL_RANK", rank), size)
    return found


def identities(env: Variables) -> list[Identity]:
    """What each launcher's variables say, the innermost first: `srun` may start `mpirun` or `torchrun`."""
    found = []
    if env.get("RANK") and env.get("WORLD_SIZE"):
        found.append(_read(env, "torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    if env.get("PADDLE_TRAINER_ID") and env.get("PADDLE_TRAINERS_NUM"):
        names = ("TRAINER_ID", "TRAINERS_NUM", "RANK_IN_NODE", "LOCAL_SIZE")
        found.append(_read(env, "paddle", *(f"PADDLE_{name}" for name in names)))
    if env.get("OMPI_COMM_WORLD_RANK") and env.get("OMPI_COMM_WORLD_SIZE"):
        names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
        found.append(_read(env, "mpirun", *(f"OMPI_COMM_WORLD_{name}" for name in names)))
    if _is_slurm_task(env):
        names = ("PROCID", "STEP_NUM_TASKS", "LOCALID", "TASKS_HERE")
        found.append(_read({**env, **_slurm_counts(env)}, "srun", *(f"SLURM_{name}" for name in names)))
    return found


def address(me: Identity, env: Variables | None = None) -> tuple[str, int] | None:
    """Where the job's store listens. None under `mpirun`, whose variables name no machine."""
    env = os.environ if env is None else env
    host, port = env.get("MASTER_ADDR", "").strip(), _number(env, "MASTER_PORT", 0, 65535)
    if host:
        _require_host(host, "MASTER_ADDR")
    if host and port:
        return host, port
    if me.launcher == "srun":
        nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST")
        if not host and nodes:
            first, count = read_node_list(nodes)
            host = _require_host(first, "SLURM's first node") if count > 1 else LOOPBACK
        if host:
            return host, port or _port_of(f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}")
    if me.launcher == "paddle":
        first = env.get("PADDLE_MASTER") or env.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")[0]
        if first:
            return split_address(first, "Paddle's first endpoint")
    if me.launcher == "mpirun":
        return (host, _port_of(mpi_job(env))) if host else None
    raise InvalidArgumentError(
        f"this process is rank {me.rank} of {me.size}, but MASTER_ADDR and MASTER_PORT are not both set",
        hint="start the script with `onemesh run`, or set both; to run it alone, unset the rank's variables",
    )


def mpi_job(env: Variables) -> str:
    """A name that the ranks of one `mpirun` share, and no others."""
    return env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid", "")


def split_address(text: str, what: str) -> tuple[str, int]:
    """`("node1", 29400)` from `node1:29400`. An IPv6 address stands in brackets."""
    match = re.fullmatch(r"(?:\[([^\]]+)\]|([^\s:/]+)):([0-9]{1,5})", text.strip())
    if not match or not 0 < int(match[3]) < 65536:
        raise InvalidArgumentError(f"{what} must be HOST:PORT, such as node1:29400, but is {text!r:.80}")
    return _require_host(match[1] or match[2], f"the host of {what}"), int(match[3])


def whole_number(text: str, what: str, most: int) -> int:
    """The number in `text`, from 0 to `most`."""
    digits = text.strip()
    if not digits.isdecimal():
        raise InvalidArgumentError(f"{what} must be a whole number, 0 or more, but is {text!r:.80}")
    if len(digits) > 20 or int(digits) > most:
        raise InvalidArgumentError(f"{what} must be at most {most}, but is {digits:.80}")
    return int(digits)


def read_node_list(text: str) -> tuple[str, int]:
    """The first name in a SLURM node list, and the number of names: `gpu[01-02,07],cpu1` -> ("gpu01", 4)."""
    wrong = InvalidArgumentError(f"expected a SLURM node list, such as gpu[01-03,07], but got {text!r:.80}")
    span = r"\d{1,20}(?:-\d{1,20})?"
    if not re.fullmatch(rf"(?:[^\[\]]|\[{span}(?:,{span})*\])+", text):
        raise wrong
    firsts, count = [], 0
    for item in re.findall(r"(?:[^,\[\s]|\[[^\]]*\])+", text):
        firsts.append(re.sub(r"\[(\d+)[^\]]*\]", r"\1", item))
        brackets = [re.findall(r"(\d+)-?(\d*)", each) for each in re.findall(r"\[[^\]]*", item)]
        sizes = [[int(last or first) + 1 - int(first) for first, last in spans] for spans in brackets]
        if len(firsts[-1]) > _LONGEST_NAME or any(min(each) < 1 for each in sizes):
            raise wrong
        count += math.prod(map(sum, sizes))
    if not firsts:
        raise wrong
    if count > MOST_MACHINES:
        raise InvalidArgumentError(
            f"a SLURM node list may name {MOST_MACHINES} nodes, but {text!r:.80} has more"
        )
    return firsts[0], count


def _require_host(host: str, what: str) -> str:
    with contextlib.suppress(UnicodeError):  # a part between two dots is empty, or too long
        if len(host) <= _LONGEST_NAME and host.encode("idna"):
            return host
    raise InvalidArgumentError(
        f"{what} must be an address, or a name of at most {_LONGEST_NAME} characters, but is {host!r:.80}"
    )


def _is_slurm_task(env: Variables) -> bool:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, and `srun --pty bash` runs one task of its step.
    step = env.get("SLURM_STEP_ID") or env.get("SLURM_STEPID", "")
    in_step = step.isdecimal() and len(step) <= 10 and int(step) <= _SLURM_LAST_STEP
    return in_step and "SLURM_PROCID" in env and not _is_in_slurm_shell(env)


def _is_in_slurm_shell(env: Variables) -> bool:
    """Whether this runs in the shell of `srun --pty`. A task started there inherits no terminal."""
    if "SLURM_PTY_PORT" not in env or env.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def _slurm_counts(env: Variables) -> dict[str, str]:
    counts = {"SLURM_STEP_NUM_TASKS": env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS", "1")}
    layout = env.get("SLURM_STEP_TASKS_PER_NODE") or env.get("SLURM_TASKS_PER_NODE", "")
    node = _number(env, "SLURM_NODEID", 0)
    # `2(x3),1` means 2 tasks on each of three nodes, and then 1.
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout):
        node -= whole_number(nodes or "1", "a count of nodes in SLURM_STEP_TASKS_PER_NODE", MOST_MACHINES)
        if node < 0:
            return {**counts, "SLURM_TASKS_HERE": tasks}
    return counts


def _read(env: Variables, launcher: str, rank: str, size: str, local_rank: str, local_size: str) -> Identity:
    mine, total = _number(env, rank, 0), _number(env, size, 1)
    found = Identity(mine, total, _number(env, local_rank, mine), _number(env, local_size, total), launcher)
    for name, value, limit_name, limit in (
        (rank, found.rank, size, found.size),
        (local_rank, found.local_rank, local_size if local_size in env else size, found.local_size),
    ):
        if value >= limit:
            raise InvalidArgumentError(
                f"{name} must be less than {limit_name}, but they are {value} and {limit}",
                hint="unset what an earlier job left in this shell; `onemesh doctor` lists the variables",
            )
    return found


def _number(env: Variables, name: str, default: int, most: int = MOST_RANKS) -> int:
    text = env.get(name, "").strip()
    return whole_number(text, name, most) if text else default


def _port_of(job: str) -> int:
    """A port that differs from job to job, below those that Linux hands out by itself."""
    return 15000 + zlib.crc32(job.encode()) % 14000
