"""Whether this process may be forked, and what to import first, so that the ranks need not."""

import contextlib
import ctypes
import importlib
import multiprocessing
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from onemesh._util.gc_pause import uncollected
from onemesh.errors import InvalidArgumentError
from onemesh.job.comm.gloo_threads import threads_named

_OMP_PAUSE_HARD = 2


def is_declined() -> bool:
    """Whether ONEMESH_START=spawn asks for ranks that import everything themselves."""
    choice = os.environ.get("ONEMESH_START") or "fork"
    if choice not in ("fork", "spawn"):
        raise InvalidArgumentError(f"ONEMESH_START must be fork or spawn, but is {choice!r:.80}")
    return choice == "spawn"


def guess_imports(source: str, n: int) -> list[str]:
    """The slow imports that a script with this text will make."""
    modules = ["onemesh.run"] if "onemesh" in source else []
    if n > 1 and re.search(r"optim|torch\.compile|DistributedDataParallel|transformers", source):
        modules.append("torch._dynamo")  # the first optimizer imports it
    return modules


def load(modules: Iterable[str]) -> None:
    """Import what can be imported; a rank that needs the rest will report the error."""
    with uncollected():
        for name in modules:
            with contextlib.suppress(ImportError):
                importlib.import_module(name)


def prepare(preload: Iterable[str]) -> bool:
    """Make this process ready to be forked. False if it cannot be."""
    if is_declined():
        return False
    load(["torch", *preload])
    import torch

    if torch.cuda.is_initialized() or _has_opened_gpu() or torch.distributed.is_initialized():
        return False
    # Once backward has started a thread for a device, torch refuses every backward in a forked child.
    return not threads_named(b"pt_autograd") and _end_openmp_threads()


def own_progress_bars() -> None:
    """In a fork: stop sharing tqdm's lock between processes, which exists once the parent has drawn a bar.

    A rank that is killed while it draws would never free it, and a rank of `spread` waits for rank 0's clock
    while it draws. The lock is made anew in place, since each of tqdm's subclasses may refer to it.
    """
    locks = getattr(sys.modules.get("tqdm.std"), "TqdmDefaultWriteLock", None)
    if lock := getattr(locks, "mp_lock", None):
        type(lock).__init__(lock, ctx=multiprocessing.get_context("fork"))


def _has_opened_gpu() -> bool:
    """Even `torch.cuda.is_available()` starts the driver, which then fails in a forked child."""
    for entry in os.scandir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(entry.path).startswith(("/dev/nvidia-uvm", "/dev/kfd", "/dev/dxg")):
                return True
    return False


def _end_openmp_threads() -> bool:
    """GNU OpenMP in a child would wait for ever for its parent's threads. It starts new ones when needed."""
    for path in set(re.findall(r"/.*/libgomp[^/\n]*\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.M)):
        try:
            if ctypes.CDLL(path).omp_pause_resource_all(_OMP_PAUSE_HARD) != 0:
                return False
        except (OSError, AttributeError):
            return False
    return True
