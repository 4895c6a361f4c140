"""Child programs, pools of processes and databases run once, on rank 0."""

import concurrent.futures
import itertools
import multiprocessing.pool
import os
import re
import subprocess
from collections.abc import Iterator
from typing import Any

from onemesh._torch.patches import Patches
from onemesh.errors import UnimplementedError
from onemesh.job.launcher.resources import cores
from onemesh.tools.sandbox.interception import Call
from onemesh.tools.spread.once import callers
from onemesh.tools.spread.once.callers import Scope
from onemesh.tools.spread.once.entropy import pid
from onemesh.tools.spread.once.proxy import Proxy, on_rank_zero, proxy_instances, real
from onemesh.tools.spread.once.rank_zero import rank_zero
from onemesh.tools.spread.once.signals import signals

_PACKAGES = ("multiprocessing", "multiprocess")
# These would otherwise go file by file, and copy through a placeholder.
_COPIES = ("copyfile", "copy", "copy2", "copytree", "move", "rmtree", "make_archive", "unpack_archive")
_REFUSED = (
    *(f"{package}.process:BaseProcess.start(self)" for package in _PACKAGES),
    *(f"os:{name}()" for name in ("fork", "forkpty", "posix_spawn", "posix_spawnp", "execv", "execve")),
    *(f"asyncio:create_subprocess_{name}()" for name in ("exec", "shell")),
)
# Each rank has its own of these, which its loader's workers can use. A pool would change only rank 0's.
_CHANNELS = ("Queue", "SimpleQueue", "JoinableQueue", "Pipe", "Value", "Array", "RawValue", "RawArray")
_channels: list[str] = []


def install(patches: Patches) -> None:
    """Each rank's tokenizers would start a thread for every core of the machine, so they get their share."""
    callers.intercept(
        {
            ("os:system()", "os:killpg()", "shutil:disk_usage()", *_of_contexts("Manager")): on_rank_zero,
            tuple(f"shutil:{name}(src, dst)" for name in _COPIES): _copy,
            _REFUSED: _refuse,
            _of_contexts(*_CHANNELS): _note_channel,
            _of_contexts("Pool"): lambda call: _may_pool() and on_rank_zero(call),
            "joblib:Parallel.__call__(self)": _parallel,
            "sqlite3:connect(database)": _connect,
            ("os:kill(pid)", "signal:raise_signal()"): _kill,
            "os:_exit()": _exit,
            "concurrent.futures:as_completed(fs)": _as_completed,
            "concurrent.futures:wait(fs)": _wait,
        }
    )
    proxy_instances(subprocess.Popen)
    proxy_instances(concurrent.futures.ProcessPoolExecutor, lambda kind: _may_pool())
    proxy_instances(multiprocessing.pool.Pool, lambda kind: kind is multiprocessing.pool.Pool and _may_pool())
    if "RAYON_NUM_THREADS" not in os.environ:
        patches.put(
            os.environ, "RAYON_NUM_THREADS", str(max(cores() // rank_zero.job.identity.local_size, 1))
        )


def _of_contexts(*names: str) -> tuple[str, ...]:
    """The signatures of `multiprocessing.NAME` and of `get_context().NAME`."""
    forms = ("{}:{}()", "{}.context:BaseContext.{}(self)")
    return tuple(form.format(package, name) for package in _PACKAGES for name in names for form in forms)


def _refuse(call: Call) -> Any:
    """A library may fork for itself, but must not replace the rank or start a program through asyncio."""
    is_refused = callers.is_user() or "exec" in call.name or "asyncio" in call.name
    if is_refused and callers.scope() is not Scope.LOCAL:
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


def _may_pool() -> bool:
    if _channels and callers.scope() is not Scope.LOCAL:
        raise UnimplementedError(
            f"under onemesh spread, a pool's processes cannot share the script's `{_channels[0]}`",
            hint="take it from a `multiprocessing.Manager()`, or return the values from the pool's function",
        )
    return True


def _parallel(call: Call) -> Any:
    """joblib's threads may change the script's objects, and so run on every rank. Only it knows its kind."""
    parallel = call.get("self")
    in_place = getattr(parallel._backend, "supports_sharedmem", False) or parallel._effective_n_jobs() == 1
    return call.run() if in_place else on_rank_zero(call)


def _copy(call: Call) -> Any:
    return on_rank_zero(call, lambda: call.get("dst"))


def _connect(call: Call) -> Any:
    """Each rank opens a database that is in memory or only read. Any other is rank 0's."""
    name = os.fsdecode(call.get("database"))
    if name in ("", ":memory:") or any(each in name for each in ("mode=ro", "mode=memory", "immutable=1")):
        return call.run()
    return on_rank_zero(call)


def _kill(call: Call) -> Any:
    """A script that signals itself signals every rank, and its handler runs before the next line."""
    if call.name != "os:kill" or callers.state.forked:
        call.run()
    elif call.get("pid") == pid.shown:
        call.run(pid=pid.real)
    else:
        return on_rank_zero(call, lambda: None)
    return signals.take()


@callers.script_only
def _exit(call: Call) -> None:
    """`os._exit` skips the exit handler in which the ranks wait for each other."""
    rank_zero.end()
    call.run()


@callers.script_only
def _as_completed(call: Call) -> Iterator[Any]:
    """In rank 0's order, also for threads, of which each rank has its own."""
    futures = list(dict.fromkeys(call.get("fs")))
    index = {id(real(future)): number for number, future in enumerate(futures)}
    order = call.run(fs=list(map(real, futures)))
    for _ in futures:
        yield _finished(futures[rank_zero.read(call.name, lambda: index[id(next(order))])])


@callers.script_only
def _wait(call: Call) -> Any:
    """The futures that are done on rank 0 count as done. `wait` returns a named tuple with no public name."""
    futures = list(dict.fromkeys(call.get("fs")))

    def act() -> list[bool]:
        done = call.run(fs=list(map(real, futures))).done
        return [real(future) in done for future in futures]

    done = set(map(_finished, itertools.compress(futures, rank_zero.read(call.name, act))))
    return concurrent.futures._base.DoneAndNotDoneFutures(done, set(futures) - done)


def _finished(future: Any) -> Any:
    """Wait for this rank's own counterpart of a future that is done on rank 0."""
    if type(future) is not Proxy:
        with callers.local():
            concurrent.futures.wait([future])
    return future
