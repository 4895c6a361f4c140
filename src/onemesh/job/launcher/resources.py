"""Share this machine's cores and GPUs among its ranks."""

import contextlib
import math
import os
import subprocess
import sys
from pathlib import Path

from onemesh.errors import InvalidArgumentError, UnavailableError
from onemesh.job.environment import MOST_LOCAL_RANKS, SHARED_GPUS, shares_over_gloo, whole_number
from onemesh.job.launcher import forking

_MOST_THREADS = 1 << 16
_COUNT = "import torch; print(torch.cuda.device_count())"


def check(devices: str | None) -> None:
    """Refuse a `--devices`, or a variable, that no machine could obey."""
    if devices is not None and not _is_cpu(devices):
        _indices(devices)
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        whole_number(threads, "OMP_NUM_THREADS", _MOST_THREADS)
    shares_over_gloo()


def cores() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    count = len(os.sched_getaffinity(0))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(
                int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files).split()
            )
            if quota > 0:
                count = min(count, math.ceil(quota / period))
    return count


def thread_variables(n: int) -> dict[str, str]:
    """Each of `n` ranks' share of the cores, unless the user has chosen."""
    if "OMP_NUM_THREADS" in os.environ or n == 1:
        return {}
    return {"OMP_NUM_THREADS": str(max(1, cores() // n))}


def count_gpus() -> int:
    """The visible GPUs. Counting may start the driver, which must not happen in a process that will fork."""
    if not forking.prepare(()):
        return int(subprocess.run([sys.executable, "-c", _COUNT], stdout=subprocess.PIPE, check=True).stdout)
    import torch

    if not torch.backends.cuda.is_built():
        return torch.cuda.device_count()
    pid = os.fork()
    if pid == 0:
        count = 0
        try:
            count = torch.cuda.device_count()
        finally:
            os._exit(count)
    return max(0, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def choose_devices(n: int | None, devices: str | None, gpus: int) -> tuple[int, dict[str, str]]:
    """The number of ranks, and the variables that show them the chosen ones of `gpus` GPUs."""
    if devices is not None and _is_cpu(devices):
        return n or 1, {"CUDA_VISIBLE_DEVICES": ""}
    env = {}
    if devices is not None:
        chosen = _indices(devices)
        if max(chosen) >= gpus:
            raise UnavailableError(
                f"--devices names GPU {max(chosen)}, but this machine shows {_gpus(gpus)}",
                hint="GPUs are counted from 0" if gpus else "leave out --devices; `onemesh doctor` says more",
            )
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")  # a scheduler's choice, which ours must stay within
        names = visible.split(",") if visible else [str(index) for index in range(gpus)]
        distinct, gpus = list(dict.fromkeys(chosen)), len(chosen)
        env = {"CUDA_VISIBLE_DEVICES": ",".join(names[index].strip() for index in distinct)}
        if len(distinct) < gpus:
            env[SHARED_GPUS] = ",".join(str(distinct.index(index)) for index in chosen)
    if n is not None and 0 < gpus < n:
        source = "--devices names" if env else "this machine shows"
        raise UnavailableError(
            f"{n} ranks need {n} GPUs, but {source} {_gpus(gpus)}",
            hint=f"use `-n {gpus}`, or `--devices cpu`, or `onemesh rehearse -n {n}` for virtual GPUs; "
            "ranks share a GPU that is named several times, as in `--devices 0,0`",
        )
    return n or gpus or 1, env


def _gpus(count: int) -> str:
    return "1 GPU" if count == 1 else f"{count or 'no'} GPUs"


def _is_cpu(devices: str) -> bool:
    return devices.strip().lower() == "cpu"


def _indices(devices: str) -> list[int]:
    parts = [part.strip().removeprefix("cuda:") for part in devices.strip().removesuffix(",").split(",")]
    if not all(part.isdecimal() for part in parts):
        raise InvalidArgumentError(f"--devices takes GPU numbers, such as 0,1, or cpu; not {devices!r:.80}")
    if len(parts) > MOST_LOCAL_RANKS:
        raise InvalidArgumentError(f"--devices may name {MOST_LOCAL_RANKS} GPUs, but names {len(parts)}")
    return [whole_number(part, "a GPU in --devices", MOST_LOCAL_RANKS) for part in parts]
