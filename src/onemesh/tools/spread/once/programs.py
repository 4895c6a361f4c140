"""Child programs, pools of processes and databases run once, on rank 0."""

import concurrent.futures
import functools
import os
import subprocess
from collections.abc import Iterator
from typing import Any

from onemesh._torch.patches import Patches
from onemesh.errors import UnimplementedError
from onemesh.job.launcher.resources import cores
from onemesh.tools.imports import when_imported
from onemesh.tools.sandbox.interception import Call, Handler, intercept
from onemesh.tools.spread.once import callers, signals
from onemesh.tools.spread.once.callers import Scope
from onemesh.tools.spread.once.entropy import pid
from onemesh.tools.spread.once.lead import Lead
from onemesh.tools.spread.once.proxy import Proxy, host, host_instances, real

_HOSTED = (
    *("os:system()", "os:killpg()", "joblib:Parallel.__call__(self)", "shutil:disk_usage()"),
    *(f"{package}.context:BaseContext.{name}(self)"
      for package in ("multiprocessing", "multiprocess") for name in ("Pool", "Manager")),
    *(f"{package}:{name}()"
      for package in ("multiprocessing", "multiprocess") for name in ("Pool", "Manager")),
)  # fmt: skip
# These would otherwise go file by file, and copy through a stand-in.
_COPIES = ("copyfile", "copy", "copy2", "copytree", "move", "rmtree", "make_archive", "unpack_archive")
_REFUSED = (
    *(f"{package}.process:BaseProcess.start(self)" for package in ("multiprocessing", "multiprocess")),
    *("os:fork()", "os:forkpty()", "os:posix_spawn()", "os:posix_spawnp()", "os:execv()", "os:execve()"),
)


def install(lead: Lead, undo: Patches) -> None:
    hosted = functools.partial(host, lead)
    handlers: dict[str, Handler] = dict.fromkeys(_HOSTED, hosted) | dict.fromkeys(_REFUSED, _refuse)
    handlers |= {f"shutil:{name}(src, dst)": functools.partial(_copy, lead) for name in _COPIES}
    handlers["sqlite3:connect(database)"] = functools.partial(_connect, lead)
    handlers["os:kill(pid, number)"] = handlers["signal:raise_signal()"] = functools.partial(_kill, lead)
    handlers["concurrent.futures:as_completed(fs)"] = functools.partial(_as_completed, lead)
    handlers["concurrent.futures:wait(fs)"] = functools.partial(_wait, lead)
    intercept(handlers)
    host_instances(lead, subprocess.Popen)
    host_instances(lead, concurrent.futures.ProcessPoolExecutor)
    when_imported("multiprocessing.pool", lambda m: host_instances(lead, m.Pool, lambda kind: kind is m.Pool))
    if "RAYON_NUM_THREADS" not in os.environ:  # each rank's tokenizers would take all cores
        undo.put(os.environ, "RAYON_NUM_THREADS", str(max(cores() // lead.job.identity.local_size, 1)))


def _refuse(call: Call) -> Any:
    if callers.scope() is not Scope.OWN and (callers.is_user() or "exec" in call.name):
        raise UnimplementedError(
            f"under onemesh spread, every rank would run `{call.name.replace(':', '.').replace('process.Base', '')}`",
            hint="use `multiprocessing.Pool`, `ProcessPoolExecutor` or `subprocess`, which run once",
        )
    with callers.own():
        return call.run()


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
