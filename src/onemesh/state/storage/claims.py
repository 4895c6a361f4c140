"""One job at a time saves or logs to a folder. Its claim ends with its process, however that ends."""

import contextlib
import fcntl
import os
import time
import weakref
from collections.abc import Hashable
from pathlib import Path

import psutil

from onemesh.state.storage.disk import Disk
from onemesh.state.storage.lease import Lease, taken
from onemesh.state.storage.place import Place

# Other machines may write to these too, and would not see a lock on a folder.
_SHARED = ("nfs", "lustre", "gpfs", "ceph", "cifs", "smb", "beegfs", "wekafs", "panfs", "gluster", "fuse")
_DYING = 1.0  # seconds for a process that was killed to let go

_claims: "weakref.WeakValueDictionary[Hashable, Claim]" = weakref.WeakValueDictionary()


class Claim:
    """The right to save to a folder, or to write the `log` in it, for as long as this object lives."""

    def __init__(self, folder: Place, log: Path | None = None) -> None:
        self._locks: list[int] = []
        self._lease: Lease | None = None
        weakref.finalize(self, _unlock, self._locks).atexit = False
        try:
            verb, shared = "logging" if log else "saving", not isinstance(folder, Disk) or is_shared(folder)
            # On SMB a lock on a file would keep its own writer out.
            if isinstance(folder, Disk) and not (log and shared):
                self._lock(os.open(log, os.O_RDWR) if log else os.open(folder, os.O_RDONLY), folder, verb)
            if shared:
                self._lease = Lease(folder, verb)
                weakref.finalize(self, self._lease.end).atexit = False
        except BaseException:
            _unlock(self._locks)
            raise

    def holds(self) -> bool:
        """False once another job has taken this one for dead."""
        return self._lease is None or self._lease.holds()

    def _lock(self, fd: int, folder: Disk, verb: str) -> None:
        self._locks.append(fd)
        deadline = time.monotonic() + _DYING
        while True:
            try:
                return fcntl.flock(self._locks[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise taken(folder, verb, _holder(self._locks[0])) from None
                time.sleep(0.05)
            except OSError:  # this mount has no locks
                return None


def claim(folder: Place, log: Path | None = None) -> Claim:
    """This process's claim on a folder that exists. Raises if a job that is alive has one."""
    key: Hashable = folder
    if isinstance(folder, Disk):
        found = os.stat(log or folder)
        key = found.st_dev, found.st_ino
    known = _claims.get(key)
    if known is not None and not known.holds():
        _unlock(known._locks)
        known = None
    _claims[key] = known = known or Claim(folder, log)
    return known


def claim_log(path: Path) -> Claim:
    """The same for a file, which is made if there is none."""
    os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o666))
    return claim(Disk(path.parent), path)


def is_shared(folder: Disk) -> bool:
    """Whether the folder is on a network's file system."""
    path = folder.path.resolve()
    mounts = [each for each in psutil.disk_partitions(all=True) if path.is_relative_to(each.mountpoint)]
    return bool(mounts) and max(mounts[::-1], key=lambda each: len(each.mountpoint)).fstype.startswith(
        _SHARED
    )


def _holder(fd: int) -> str:
    found = os.fstat(fd)
    name = f"{os.major(found.st_dev):02x}:{os.minor(found.st_dev):02x}:{found.st_ino}"
    with contextlib.suppress(OSError), open("/proc/locks") as locks:
        for fields in map(str.split, locks):
            if fields[1:2] == ["FLOCK"] and fields[5:6] == [name] and fields[4] != "0":
                return f"process {fields[4]} on this machine"
    return "a process on this machine"


def _unlock(locks: list[int]) -> None:
    while locks:
        os.close(locks.pop())


def _leave_to_parent() -> None:
    """A loader's worker would hold the lock on after its rank was killed."""
    for each in list(_claims.values()):
        _unlock(each._locks)
    _claims.clear()


os.register_at_fork(after_in_child=_leave_to_parent)
