"""Have Linux refuse writes outside some folders, for this thread and all that it starts. See landlock(7)."""

import ctypes
import os
import struct
from collections.abc import Iterable

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _PR_SET_NO_NEW_PRIVS = 1, 1, 38
_WRITE_FILE, _REMOVE_FILE, _MAKE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 5, 1 << 8, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_SYSTEM = {
    "/dev": _WRITE_FILE | _TRUNCATE,
    "/proc": _WRITE_FILE | _TRUNCATE,  # CUDA names its threads there
    "/dev/shm": _WRITE_FILE | _TRUNCATE | _MAKE_FILE | _REMOVE_FILE,  # loaders' workers, NCCL, semaphores
}

_libc = ctypes.CDLL(None, use_errno=True)


def version() -> int:
    """The kernel's Landlock ABI: 0 for none, 2 with renames between folders, 3 with `truncate`."""
    try:
        return _call(_CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def restrict(folders: Iterable[str]) -> None:
    """Allow changes only under `folders`, for good. Without Landlock it does nothing."""
    if not (abi := version()):
        return
    handled = _WRITE_FILE | _REMOVE_AND_MAKE | _REFER * (abi >= 2) | _TRUNCATE * (abi >= 3)
    ruleset = _call(_CREATE_RULESET, struct.pack("=Q", handled), 8, 0)
    try:
        for folder, rights in (_SYSTEM | dict.fromkeys(folders, handled)).items():
            if os.path.isdir(folder):
                parent = os.open(folder, os.O_PATH)
                try:
                    _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights & handled, parent), 0)
                finally:
                    os.close(parent)
        _libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        _call(_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _call(*args: int | bytes | None) -> int:
    result: int = _libc.syscall(*(ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
