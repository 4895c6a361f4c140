"""A pickle names a class by its module, so the modules of past releases answer for what users stored."""

import functools
import importlib
import sys
import types

_MOVED = {
    "_torch.virtual.random": ("tools.virtual_gpu.random", "GpuGenerator"),
    "_util.nest": ("_util.pytree", "PerRow"),
    "data.loader": ("step.data.loader", "Loader"),
    "devices": ("job.devices", "Device", "DeviceCPU", "DeviceGPU", "Precision"),
    "ema.average": ("state.ema.average", "EMA"),
    "exact.forward": ("step.models.forward", "before", "after"),
    "launcher.function": ("job.launcher.function", "launch"),
    "rehearsal.findings": ("tools.rehearsal.findings", "Finding"),
    "rehearsal.ledger": ("tools.rehearsal.events", "Ledger", "Process"),
    "step": ("step.current.batch", "Batch", "Draws"),
}
_RENAMED = {"Ledger": "EventLog"}


def serve_old_names() -> None:
    for old, (new, *names) in _MOVED.items():
        vars(_module(f"onemesh.{old}"))["__getattr__"] = functools.partial(_find, old, new, names)


def _find(old: str, new: str, names: list[str], name: str) -> object:
    if name not in names:
        raise AttributeError(f"module 'onemesh.{old}' has no attribute {name!r}")
    return getattr(importlib.import_module(f"onemesh.{new}"), _RENAMED.get(name, name))


def _module(name: str) -> types.ModuleType:
    """The module of that name, or an empty one, below parents that an import can find too."""
    if name not in sys.modules:
        _module(name.rpartition(".")[0])
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        return sys.modules.setdefault(name, types.ModuleType(name))
