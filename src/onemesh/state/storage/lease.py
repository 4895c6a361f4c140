"""A claim on a folder that other machines reach: a small file, which its job renews for as long as it lives.

Each renewal has a new name, since some mounts can write a file only once.
"""

import contextlib
import json
import os
import re
import secrets
import socket
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from onemesh._util.shutdown import before_shutdown
from onemesh.errors import CheckpointError
from onemesh.state.storage.files import DamageError
from onemesh.state.storage.place import Place

# In seconds. A lease that was not renewed for `LAPSE` is a dead job's. Clocks may differ by `_SKEW`.
RENEWAL, LAPSE, _SKEW = 10.0, 30.0, 120.0
_MOST_BYTES = 4096
_FIELDS = {"host": str, "pid": int, "machine": str, "time": float, "started": float}
_STEMS = {"saving": "job", "logging": "log"}


def taken(folder: Place, verb: str, holder: str) -> CheckpointError:
    return CheckpointError(
        f"another job is {verb} to {folder}: {holder}",
        hint="give each job a folder of its own, or end that one first; this job has changed nothing there",
    )


class Lease:
    """Takes the folder over from jobs that are dead, and raises if one is alive."""

    def __init__(self, folder: Place, verb: str) -> None:
        self._verb, self._stem = verb, _STEMS[verb]
        self._folder, self._token, self._beat = folder, secrets.token_hex(4), 0
        self._pid, self._lock, self._over = os.getpid(), threading.Lock(), threading.Event()
        folder.delete(self._outlive())
        self._write()
        if rivals := self._others():  # it began in the same moment
            folder.delete([self._name])
            raise taken(folder, verb, _who(self._read(rivals[0])))
        self._thread = threading.Thread(target=self._renew, name="onemesh-lease", daemon=True)
        with contextlib.suppress(RuntimeError):  # from Python 3.12 on, an exit handler can start none
            self._thread.start()
        before_shutdown(self.end)

    def holds(self) -> bool:
        """False once another job has taken the folder. An exit handler may still save after the `end`."""
        with self._lock:
            return self._over.is_set() or (self._folder / self._name).look() is not None

    def end(self) -> None:
        """Give the folder up. A store that is away is not waited for: the lease will lapse."""
        if os.getpid() == self._pid and not self._over.is_set():
            self._over.set()
            if self._thread.is_alive() and threading.current_thread() is not self._thread:
                self._thread.join(5)

    @property
    def _name(self) -> str:
        return f".{self._stem}-{self._token}-{self._beat}.json"

    def _others(self) -> list[str]:
        leases = re.compile(rf"\.{self._stem}-[0-9a-f]{{8}}-[0-9]+\.json")
        return [name for name in self._folder.listing() if leases.fullmatch(name) and self._token not in name]

    def _outlive(self) -> list[str]:
        """The leases in the folder, once each is known to be a dead job's."""
        names, wait = self._others(), 0.0
        for holder in map(self._read, names):
            alive = _is_alive(holder)
            if alive:
                raise taken(self._folder, self._verb, _who(holder))
            if alive is None:
                wait = max(wait, min(LAPSE, holder.get("time", time.time()) + LAPSE + _SKEW - time.time()))
        deadline = time.monotonic() + wait
        while names and time.monotonic() < deadline:
            time.sleep(RENEWAL / 10)
            now = self._others()
            if renewed := [name for name in now if name not in names]:
                raise taken(self._folder, self._verb, _who(self._read(renewed[0])))
            names = now
        return names

    def _read(self, name: str) -> dict[str, Any]:
        """Who holds a lease; nothing if it is being written, was just replaced, or is none of ours."""
        with contextlib.suppress(DamageError, RecursionError, ValueError):
            holder = json.loads((self._folder / name).read_small(_MOST_BYTES))
            is_ours = isinstance(holder, dict) and {key: type(holder.get(key)) for key in _FIELDS} == _FIELDS
            if is_ours and 0 < holder["pid"] < 2**31:
                return dict(holder)
        return {}

    def _write(self, beat: int = 0) -> None:
        holder = {"host": socket.gethostname(), "pid": self._pid, "machine": _machine(), "time": time.time()}
        holder["started"] = psutil.Process().create_time()
        (self._folder / f".{self._stem}-{self._token}-{beat}.json").write_small(json.dumps(holder).encode())
        self._beat = beat

    def _renew(self) -> None:
        tried, stale = 0, []
        while not self._over.wait(RENEWAL):
            with contextlib.suppress(OSError, CheckpointError):  # the next save tells what is wrong
                if not self.holds():
                    return
                stale.append(self._name)
                with self._lock:
                    self._write(tried := tried + 1)
                self._folder.delete(stale)
                stale.clear()
        with contextlib.suppress(OSError, CheckpointError):
            self._folder.delete({*stale, self._name})


def _machine() -> str:
    """Equal for processes that can see each other."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def _is_alive(holder: dict[str, Any]) -> bool | None:
    """None if only waiting can tell."""
    if not _machine() or (holder.get("machine"), holder.get("host")) != (_machine(), socket.gethostname()):
        return None
    if holder["pid"] == os.getpid():
        return False
    try:
        process = psutil.Process(holder["pid"])
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        return abs(process.create_time() - holder["started"]) < 1 or None
    except psutil.NoSuchProcess:
        return False
    except psutil.Error:
        return None


def _who(holder: dict[str, Any]) -> str:
    return (
        f"process {holder['pid']} on {holder['host']}" if "pid" in holder else "it has just renewed its claim"
    )
