"""Join the job's other ranks, or adopt the process group that the script made."""

import atexit
import os

import torch
import torch.distributed as dist

from onemesh._torch.process_groups import default_store
from onemesh.errors import set_rank
from onemesh.job.comm import bootstrap, gloo_threads, nccl, versions, wire
from onemesh.job.comm.group import Job
from onemesh.job.comm.store import FOREVER
from onemesh.job.environment import Identity, shared_gpus, who
from onemesh.job.monitor import heartbeat
from onemesh.job.monitor.in_rank import InRankMonitor
from onemesh.job.monitor.status import DEFAULT_TIMEOUT

_job: Job | None = None
_default_group: object = None


def join(device: torch.device, backend: str, timeout: float = DEFAULT_TIMEOUT) -> Job:
    """The `Job` of all ranks, with tensors on `device`. A job of one rank makes no process group.

    The groups last as long as the default one, so a later call costs nothing. They have no timeout of their
    own: the job ends when no rank has worked for `timeout` seconds.
    """
    global _job, _default_group
    me, timeout = who(), min(float(timeout), FOREVER.total_seconds())
    set_rank(me.rank)
    if watching := heartbeat.current():
        watching.status.timeout = timeout
    if me.size == 1:
        return Job(me, device)
    if _job is None or _job.device != device or _default_group is not dist.group.WORLD:
        _job = _join(me, device, backend, timeout)
        _default_group = dist.group.WORLD
    return _job


def any_job() -> Job:
    """The `Job` that this process has joined, whatever its device; else a new one on the CPU."""
    if _job is not None and _default_group is dist.group.WORLD and _job.identity == who():
        return _job
    watching = heartbeat.current()
    return join(torch.device("cpu"), "gloo", watching.status.timeout if watching else DEFAULT_TIMEOUT)


def _join(me: Identity, device: torch.device, backend: str, timeout: float) -> Job:
    """Find the store, start to watch this rank, and make a process group for tensors and one for objects."""
    adopted = dist.is_initialized()
    watching, monitor = heartbeat.current(), None
    if adopted:
        store = default_store()
    elif watching and watching.store_at:
        store = dist.TCPStore(*watching.store_at, timeout=FOREVER)
    else:
        store = bootstrap.open_store(me, timeout)
    if watching is None:
        store = bootstrap.meet(store, me, timeout)
        monitor = InRankMonitor(store, me)
        watching = monitor.heartbeat
        watching.status.timeout = timeout
    call = watching.call_log.open("om.Run()")
    store = dist.PrefixStore(f"onemesh/world/{call.number}", store)
    with call:
        versions.compare(store, me.rank, me.size)
        scripts_own = gloo_threads.gloo_threads()
        shares = backend == "nccl" and bool(shared_gpus()) and not adopted
        if not adopted:
            default = "gloo" if shares else backend
            dist.init_process_group(default, store=store, rank=me.rank, world_size=me.size, timeout=FOREVER)
        if monitor:
            monitor.hook()
        if shares:
            backend = nccl.backend_for_shared_gpus(me, device)
        tensors = dist.new_group(backend=backend, timeout=FOREVER)
        host = dist.new_group(backend="gloo", timeout=FOREVER)
    job = Job(me, device, tensors=tensors, host=host, store=store, call_log=watching.call_log)
    job.backend = backend
    if device.type == "cuda":
        atexit.register(_leave, job, adopted, os.getpid())
    # Also a barrier: a rank that ends at once would break the connections that others still make.
    wire.agree(lambda digest: job.exchange(digest, "om.Run()", frozen=True))
    gloo_threads.defer(gloo_threads.gloo_threads() - scripts_own)
    return job


def _leave(job: Job, adopted: bool, pid: int) -> None:
    """At exit, destroy NCCL's groups, unless this rank has failed or is a forked child."""
    watching = heartbeat.current()
    failed = watching is not None and watching.status.failure
    if job is _job and pid == os.getpid() and _default_group is dist.group.WORLD and not failed:
        nccl.finish(job.device, job.tensors if adopted else None)
