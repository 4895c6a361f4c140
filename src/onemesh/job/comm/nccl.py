"""NCCL among ranks that share a GPU, and at the end of a job."""

import contextlib
import datetime
import os
import threading
import warnings

import torch
import torch.distributed as dist

from onemesh.job.environment import Identity, shares_over_gloo

_TRIAL, _GOODBYE = datetime.timedelta(seconds=60), 5.0


def backend_for_shared_gpus(me: Identity, device: torch.device) -> str:
    """`nccl` if it can be had, else `gloo`. All ranks call this, with a default group over gloo.

    NCCL refuses two ranks on one GPU of one host, so each rank poses as a host, and they talk over sockets.
    """
    if shares_over_gloo():
        return "gloo"
    os.environ["NCCL_HOSTID"] = f"onemesh-rank-{me.rank}"
    if me.local_size == me.size:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_NET", "Socket")
    failure = ""
    try:
        trial, ones = dist.new_group(backend="nccl", timeout=_TRIAL), torch.ones(1, device=device)
        dist.all_reduce(ones, group=trial)
        failure = "" if ones.item() == me.size else "its sum was wrong"
    except (RuntimeError, ValueError) as error:
        failure = str(error).strip().splitlines()[-1]
    failures = torch.full((1,), bool(failure), dtype=torch.int64, device="cpu")
    dist.all_reduce(failures)
    if failures.item() and me.rank == 0:
        reason = failure or "it failed on another rank"
        warnings.warn(f"ranks that share a GPU talk over gloo here, and not NCCL: {reason}", stacklevel=1)
    return "gloo" if failures.item() else "nccl"


def finish(device: torch.device, group: dist.ProcessGroup | None) -> None:
    """Let the GPU do what is queued, which other ranks may wait for, and destroy `group`, or all groups."""
    if not dist.is_initialized():
        return
    torch.cuda.synchronize(device)
    # NCCL may wait here for ranks that will never come, and whose report needs this one to end.
    goodbye = threading.Thread(target=dist.destroy_process_group, args=[group], daemon=True)
    with contextlib.suppress(RuntimeError):  # from Python 3.12 on, no thread starts while it exits
        goodbye.start()
        goodbye.join(_GOODBYE)
