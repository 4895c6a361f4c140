"""Child programs, pools of processes and databases run once, on rank 0."""

import concurrent.futures
import functools
import multiprocessing.pool
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from typing import Any

from onemesh._torch.patches import Patches
from onemesh.errors import UnimplementedError
from onemesh.job.launcher.resources import cores
from onemesh.tools.sandbox.interception import Call, Handler
from onemesh.tools.spread.once import callers, signals
from onemesh.tools.spread.once.callers import Scope
from onemesh.tools.spread.once.entropy import pid
from onemesh.tools.spread.once.lead import Lead
from onemesh.tools.spread.once.proxy import Proxy, host, host_instances, real

_PACKAGES = ("multiprocessing", "multiprocess")
# These would otherwise go file by file, and copy through a stand-in.
_COPIES = ("copyfile", "copy", "copy2", "copytree", "move", "rmtree", "make_archive", "unpack_archive")
_REFUSED = (
    *(f"{package}.process:BaseProcess.start(self)" for package in _PACKAGES),
    *(f"os:{name}()" for name in ("fork", "forkpty", "posix_spawn", "posix_spawnp", "execv", "execve")),
    *(f"asyncio:create_subprocess_{name}()" for name in ("exec", "shell")),
)
# Each rank has its own of these, which its loader's workers can use. A pool would change only rank 0's.
_CHANNELS = ("Queue", "SimpleQueue", "JoinableQueue", "Pipe", "Value", "Array", "RawValue", "RawArray")
_channels: list[str] = []


def install(lead: Lead, undo: Patches) -> None:
    def end(call: Call) -> Any:
        if callers.scope() is Scope.SCRIPT:
            lead.end()
        return call.run()

    handlers: dict[str, Handler] = dict.fromkeys(_REFUSED, _refuse) | {"os:_exit()": end}
    handlers |= dict.fromkeys(_of_contexts(_CHANNELS), _note_channel)
    for signatures, handler in (
        (["os:system()", "os:killpg()", "shutil:disk_usage()", *_of_contexts(["Manager"])], host),
        (_of_contexts(["Pool"]), lambda lead, call: _may_pool(object) and host(lead, call)),
        ([f"shutil:{name}(src, dst)" for name in _COPIES], _copy),
        (["sqlite3:connect(database)"], _connect),
        (["joblib:Parallel.__call__(self)"], _parallel),
        (["os:kill(pid)", "signal:raise_signal()"], _kill),
        (["concurrent.futures:as_completed(fs)"], _as_completed),
        (["concurrent.futures:wait(fs)"], _wait),
    ):
        handlers |= dict.fromkeys(signatures, functools.partial(handler, lead))
    callers.intercept(handlers)
    host_instances(lead, subprocess.Popen)
    host_instances(lead, concurrent.futures.ProcessPoolExecutor, _may_pool)
    host_instances(
        lead, multiprocessing.pool.Pool, lambda kind: kind is multiprocessing.pool.Pool and _may_pool(kind)
    )
    if "RAYON_NUM_THREADS" not in os.environ:  # each rank's tokenizers would take all cores
        undo.put(os.environ, "RAYON_NUM_THREADS", str(max(cores() // lead.job.identity.local_size, 1)))


def _of_contexts(names: Sequence[str]) -> list[str]:
    forms = ("{}:{}()", "{}.context:BaseContext.{}(self)")
    return [form.format(package, name) for package in _PACKAGES for name in names for form in forms]


def _refuse(call: Call) -> Any:
    if callers.scope() is not Scope.OWN and (
        callers.is_user() or "exec" in call.name or "asyncio" in call.name
    ):
        name = "Process.start" if call.parameters else call.name.replace(":", ".")
        raise UnimplementedError(
            f"under onemesh spread, `{name}` would start a process on every rank",
            hint="use `multiprocessing.Pool`, `ProcessPoolExecutor` or `subprocess`, which run once",
        )
    return call.run()


def _note_channel(call: Call) -> Any:
    if callers.is_user():
        _channels.append(re.split("[.:]", call.name)[-1])
    return call.run()


def _may_pool(kind: type) -> bool:
    if _channels and callers.scope() is not Scope.OWN:
        raise UnimplementedError(
            f"under onemesh spread, a pool's processes cannot share the script's `{_channels[0]}`",
            hint="take it from a `multiprocessing.Manager()`, or return the values from the pool's function",
        )
    return True


def _parallel(lead: Lead, call: Call) -> Any:
    """Threads may change the script's objects, and so run on every rank."""
    parallel = call.get("self")
    in_place = getattr(parallel._backend, "supports_sharedmem", False) or parallel._effective_n_jobs() == 1
    return call.run() if in_place else host(lead, call)


def _copy(lead: Lead, call: Call) -> Any:
    return host(lead, call, lambda: call.get("dst"))


def _connect(lead: Lead, call: Call) -> Any:
    name = os.fsdecode(call.get("database"))
    if name in ("", ":memory:") or any(each in name for each in ("mode=ro", "mode=memory", "immutable=1")):
        return call.run()
    return host(lead, call)


def _kill(lead: Lead, call: Call) -> Any:
    if call.name != "os:kill" or callers.state.forked:
        call.run()
    elif call.get("pid") == pid.shown:
        call.run(pid=pid.real)
    else:
        return host(lead, call, lambda: None)
    return signals.take()


def _as_completed(lead: Lead, call: Call) -> Iterator[Any]:
    """In rank 0's order, also for threads, of which each rank has its own."""
    futures = list(dict.fromkeys(call.get("fs")))
    if callers.scope() is not Scope.SCRIPT:
        yield from call.run(fs=futures)
        return
    index = {id(real(future)): number for number, future in enumerate(futures)}
    order = call.run(fs=list(map(real, futures)))
    for _ in futures:
        yield _finished(futures[lead.read(call.name, lambda: index[id(next(order))])])


def _wait(lead: Lead, call: Call) -> Any:
    futures = list(dict.fromkeys(call.get("fs")))
    if callers.scope() is not Scope.SCRIPT:
        return call.run(fs=futures)

    def act() -> list[bool]:
        done = call.run(fs=list(map(real, futures))).done
        return [real(future) in done for future in futures]

    done = {
        _finished(one) for one, is_done in zip(futures, lead.read(call.name, act), strict=True) if is_done
    }
    return concurrent.futures._base.DoneAndNotDoneFutures(done, set(futures) - done)


def _finished(future: Any) -> Any:
    if type(future) is not Proxy:
        with callers.own():
            concurrent.futures.wait([future])
    return future
