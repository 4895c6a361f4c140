"""The part of the doctor that loads torch and the driver. It is a process of its own: they may crash.

Each fact is written as soon as it is known, as a line of JSON, to the file that the argument names.
"""

import contextlib
import ctypes
import json
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any


def driver() -> dict[str, Any]:
    """What NVIDIA's driver says, whatever torch was built for."""
    with contextlib.suppress(OSError, AttributeError):
        version = ctypes.c_int()
        if ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version)) == 0 and version.value:
            return {"driver_cuda": f"{version.value // 1000}.{version.value % 1000 // 10}"}
    return {}


def build() -> dict[str, Any]:
    import torch
    import torch.distributed as dist

    backends = ["gloo", "nccl", "mpi"] if dist.is_available() else []
    backends = [name for name in backends if getattr(dist, f"is_{name}_available")()]
    return {
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "backends": backends,
        "nccl": ".".join(map(str, torch.cuda.nccl.version())) if "nccl" in backends else None,
    }


def gpus() -> dict[str, Any]:
    import torch

    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return {
        "gpus": [[card.name, card.total_memory, 10 * card.major + card.minor] for card in cards],
        "architectures": torch.cuda.get_arch_list(),
    }


def all_reduce() -> dict[str, Any]:
    import torch

    from onemesh.job.launcher import launch

    backend, started = "nccl" if torch.cuda.device_count() > 1 else "gloo", time.monotonic()
    sums = launch(_add, 2, backend, timeout=20)
    return {"all_reduce": {"backend": backend, "sums": sums, "seconds": time.monotonic() - started}}


def _add(backend: str) -> float:
    import torch
    import torch.distributed as dist

    dist.init_process_group(backend)
    device = torch.device("cuda", dist.get_rank()) if backend == "nccl" else torch.device("cpu")
    value = torch.full((1024,), dist.get_rank() + 1.0, device=device)
    dist.all_reduce(value)
    return value.mean().item()


def main(path: str) -> None:
    steps: list[Callable[[], dict[str, Any]]] = [driver, build, gpus, all_reduce]
    with open(path, "w", buffering=1) as file:
        for step in steps:
            print(json.dumps({"step": step.__name__}), file=file)
            try:
                facts = step()
            except Exception as error:
                facts = {f"{step.__name__}_error": "".join(traceback.format_exception_only(error)).strip()}
            print(json.dumps(facts), file=file)
            if "build_error" in facts:
                return


if __name__ == "__main__":
    main(sys.argv[1])
