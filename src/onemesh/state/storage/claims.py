"""Only one job at a time may save or log to a folder. Its claim ends with its process, however that ends.

On a local disk the claim is an `flock`. Where other machines reach the folder it is a lease: a small file
that the job renews for as long as it lives.
"""

import contextlib
import fcntl
import json
import os
import re
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import psutil

from onemesh._util.shutdown import before_shutdown
from onemesh.errors import CheckpointError
from onemesh.state.storage.disk import Disk
from onemesh.state.storage.files import DamageError, Place

# Other machines may write to these file systems too, and would not see a lock on a folder.
_SHARED = ("nfs", "lustre", "gpfs", "ceph", "cifs", "smb", "beegfs", "wekafs", "panfs", "gluster", "fuse")
_DYING = 1.0  # seconds for a process that was killed to let go of its lock
# In seconds. A lease that was not renewed for `_LAPSE` is a dead job's. Clocks may differ by `_SKEW`.
_RENEWAL, _LAPSE, _SKEW = 10.0, 30.0, 120.0
_LEASE_BYTES = 4096
_LEASE_FIELDS = {"host": str, "pid": int, "machine": str, "time": float, "started": float}

_claims: "weakref.WeakValueDictionary[Hashable, Claim]" = weakref.WeakValueDictionary()


class Claim:
    """The right to save to a folder, or to write the file `log` in it, for as long as this object lives."""

    def __init__(self, folder: Place, log: Path | None = None) -> None:
        verb, shared = "logging" if log else "saving", not isinstance(folder, Disk) or _is_shared(folder.path)
        with contextlib.ExitStack() as opened:
            # On SMB a lock on a file would keep its own writer out.
            if isinstance(folder, Disk) and not (log and shared):
                fd = os.open(log, os.O_RDWR) if log else os.open(folder.path, os.O_RDONLY)
                opened.callback(os.close, fd)
                if not _lock(fd):
                    raise _taken(folder, verb, _lock_holder(fd))
            self._lease = _Lease(folder, verb, "log" if log else "job") if shared else None
            self.unlock = opened.pop_all().close
        weakref.finalize(self, self.unlock).atexit = False
        if self._lease:
            weakref.finalize(self, self._lease.end).atexit = False

    def holds(self) -> bool:
        """False once another job has taken this one for dead."""
        return self._lease is None or self._lease.holds()


def claim(folder: Place, log: Path | None = None) -> Claim:
    """This process's claim on a folder that exists. Raises if a job that is alive has one."""
    key: Hashable = folder
    if isinstance(folder, Disk):
        found = os.stat(log or folder.path)
        key = found.st_dev, found.st_ino
    known = _claims.get(key)
    if known is not None and not known.holds():
        known.unlock()
        known = None
    _claims[key] = known = known or Claim(folder, log)
    return known


def claim_log(path: Path) -> Claim:
    """This process's claim on a log file, which is made if there is none."""
    os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o666))
    return claim(Disk(path.parent), path)


def _leave_to_parent() -> None:
    """Close inherited locks: a loader's worker would hold them on after its rank was killed."""
    for each in list(_claims.values()):
        each.unlock()
    _claims.clear()


os.register_at_fork(after_in_child=_leave_to_parent)


def _taken(folder: Place, verb: str, holder: str) -> CheckpointError:
    return CheckpointError(
        f"another job is {verb} to {folder}: {holder}",
        hint="give each job a folder of its own, or end that one first; this job has changed nothing there",
    )


def _is_shared(folder: Path) -> bool:
    """Whether the folder is on a network's file system. Of two mounts at one point, the later counts."""
    path = folder.resolve()
    mounts = [each for each in psutil.disk_partitions(all=True) if path.is_relative_to(each.mountpoint)]
    mounts.sort(key=lambda each: len(each.mountpoint))
    return bool(mounts) and mounts[-1].fstype.startswith(_SHARED)


def _lock(fd: int) -> bool:
    """Take the `flock`, and return False if another process keeps it."""
    deadline = time.monotonic() + _DYING
    while True:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        except OSError:  # this mount has no locks
            return True


def _lock_holder(fd: int) -> str:
    found = os.fstat(fd)
    name = f"{os.major(found.st_dev):02x}:{os.minor(found.st_dev):02x}:{found.st_ino}"
    with contextlib.suppress(OSError), open("/proc/locks") as locks:
        for fields in map(str.split, locks):
            if fields[1:2] == ["FLOCK"] and fields[5:6] == [name] and fields[4] != "0":
                return f"process {fields[4]} on this machine"
    return "a process on this machine"


class _Lease:
    """The file `.job-3fa9c1d2-7.json`. Each renewal has a new number: some mounts write a file only once.

    Making one takes the folder over from jobs that are dead, and raises if one is alive.
    """

    def __init__(self, folder: Place, verb: str, stem: str) -> None:
        self._folder, self._verb, self._stem, self._token = folder, verb, stem, secrets.token_hex(4)
        self._pid, self._lock, self._ended = os.getpid(), threading.Lock(), threading.Event()
        folder.delete(self._wait_for_others_to_lapse())
        self._name = self._write(0)
        if rivals := self._others():  # it began in the same moment
            folder.delete([self._name])
            raise self._taken_by(self._read(rivals[0]))
        self._thread = threading.Thread(target=self._renew, name="onemesh-lease", daemon=True)
        with contextlib.suppress(RuntimeError):  # from Python 3.12 on, an exit handler can start none
            self._thread.start()
        before_shutdown(self.end)

    def holds(self) -> bool:
        """False once another job has taken the folder. An exit handler may still save after the `end`."""
        with self._lock:
            return self._ended.is_set() or (self._folder / self._name).stat() is not None

    def end(self) -> None:
        """Give the folder up. A store that is away is not waited for: the lease will lapse."""
        if os.getpid() == self._pid and not self._ended.is_set():
            self._ended.set()
            if self._thread.is_alive() and threading.current_thread() is not self._thread:
                self._thread.join(5)

    def _others(self) -> list[str]:
        leases = re.compile(rf"\.{self._stem}-[0-9a-f]{{8}}-[0-9]+\.json")
        return [name for name in self._folder.listdir() if leases.fullmatch(name) and self._token not in name]

    def _wait_for_others_to_lapse(self) -> list[str]:
        """The other leases in the folder, once each is known to be a dead job's."""
        names, wait = self._others(), 0.0
        for holder in map(self._read, names):
            alive = _is_alive(holder)
            if alive:
                raise self._taken_by(holder)
            if alive is None:
                wait = max(wait, min(_LAPSE, holder.get("time", time.time()) + _LAPSE + _SKEW - time.time()))
        deadline = time.monotonic() + wait
        while names and time.monotonic() < deadline:
            time.sleep(_RENEWAL / 10)
            now = self._others()
            if renewed := [name for name in now if name not in names]:
                raise self._taken_by(self._read(renewed[0]))
            names = now
        return names

    def _taken_by(self, holder: dict[str, Any]) -> CheckpointError:
        who = f"process {holder['pid']} on {holder['host']}" if holder else "it has just renewed its claim"
        return _taken(self._folder, self._verb, who)

    def _read(self, name: str) -> dict[str, Any]:
        """Who holds a lease; nothing if it is being written, was just replaced, or is none of ours."""
        with contextlib.suppress(DamageError, RecursionError, ValueError):
            holder = json.loads((self._folder / name).read_bytes(_LEASE_BYTES))
            types = {key: type(holder.get(key)) for key in _LEASE_FIELDS} if isinstance(holder, dict) else {}
            if types == _LEASE_FIELDS and 0 < holder["pid"] < 2**31:
                return dict(holder)
        return {}

    def _write(self, number: int) -> str:
        holder = {"host": socket.gethostname(), "pid": self._pid, "machine": _machine(), "time": time.time()}
        holder["started"] = psutil.Process().create_time()
        name = f".{self._stem}-{self._token}-{number}.json"
        (self._folder / name).write_bytes(json.dumps(holder).encode())
        return name

    def _renew(self) -> None:
        number, stale = 0, []
        while not self._ended.wait(_RENEWAL):
            with contextlib.suppress(OSError, CheckpointError):  # the next save tells what is wrong
                if not self.holds():
                    return
                stale.append(self._name)
                with self._lock:
                    self._name = self._write(number := number + 1)
                self._folder.delete(stale)
                stale.clear()
        with contextlib.suppress(OSError, CheckpointError):
            self._folder.delete({*stale, self._name})


def _machine() -> str:
    """A name that is equal for processes that can see each other."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def _is_alive(holder: dict[str, Any]) -> bool | None:
    """Whether a lease's process is running; None if only waiting for a renewal can tell."""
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
