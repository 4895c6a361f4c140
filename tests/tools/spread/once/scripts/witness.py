"""Lets a script's ranks say what they saw, past all that `spread` does."""

import ctypes
import os

_libc = ctypes.CDLL(None)
PID = _libc.getpid()


def note(*values):
    """For values that the ranks must agree on."""
    _append(PID, values)


def _append(name, value):
    data = f"{value}\n".encode()
    fd = _libc.open(f"{os.environ['WITNESS']}/{name}".encode(), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    _libc.write(fd, data, len(data))
    _libc.close(fd)


def see(*values):
    """For those that are also the same under `python`."""
    print(*values)
    note(*values)


def room(file):
    """Say how many bytes this rank has really written to an open file."""
    file.flush()
    size = getattr(os.fstat, "__wrapped__", os.fstat)(file.fileno()).st_blocks * 512
    _append(f"{PID}.room", size)


def fails(function, *args):
    try:
        function(*args)
    except Exception as error:
        return f"{type(error).__name__}: {str(error).partition(os.getcwd())[0]}"
    return "no error"
