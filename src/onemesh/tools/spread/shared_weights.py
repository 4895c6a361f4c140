"""Keep one copy for each machine of the large tensors that all its ranks have made alike on the host.

The ranks map the first one's values copy-on-write. So each still has plain tensors of its own, and one that
is missed here costs only memory.
"""

import contextlib
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from onemesh._torch import changeable
from onemesh._torch.patches import Original, Patches
from onemesh.job.comm.group import Job

Tensor = torch.Tensor

_LARGE = 1 << 20  # bytes
_KIND = "sharing weights on the host"
_BEFORE_TORCHS = 9  # among the functions that restore a storage


class HostMemory:
    """Shares weights as the script builds, initialises, converts and loads them.

    Args:
        on_all_ranks: Whether all ranks are running the present line.
    """

    def __init__(self, job: Job, on_all_ranks: Callable[[], bool], patches: Patches) -> None:
        """Weights are shared one at a time, so each way of writing to one on the host is hooked."""
        self._job, self._on_all_ranks, self._active = job, on_all_ranks, job.size > 1
        self._last: weakref.ref[Tensor] | None = None
        patches.callback(setattr, self, "_active", False)
        patches.kernels(dict.fromkeys(("normal_", "uniform_"), self._drawn), ["CPU"])
        patches.wrap(nn.Module, "_load_from_state_dict", self._loaded)
        torch.serialization.register_package(_BEFORE_TORCHS, lambda storage: None, self._restored)
        patches.put(os.environ, "HF_DEACTIVATE_ASYNC_LOAD", "1")  # its threads would read all weights ahead

    def written(self, parameter: Tensor) -> None:
        """A parameter is getting its values. It is shared once the script goes on to another."""
        if self._is_large(parameter) and not (self._last and self._last() is parameter):
            self.settle()
            self._last = parameter.untyped_storage().parameter = weakref.ref(parameter)  # type: ignore[attr-defined]

    def settle(self) -> None:
        """Share the parameter that was written last."""
        last, self._last = self._last, None
        if last is None:
            return
        parameter, storage = last(), None
        if parameter is not None and self._is_large(parameter):  # it may be gone on some ranks only
            storage = parameter.untyped_storage()
            if not (storage.resizable() or hasattr(storage, "is_copy")):  # it maps a file of the script's
                storage = None
        shared = self._shared(storage)
        if parameter is not None and shared is not None and changeable.is_only_user(parameter):
            parameter.data = _over(shared, parameter)
            shared.parameter = last

    def share(self, x: Tensor) -> Tensor:
        """A tensor that nothing else has yet, with shared memory."""
        shared = self._shared(x.untyped_storage()) if self._is_large(x) else None
        return x if shared is None else _over(shared, x)

    def _is_large(self, x: Tensor) -> bool:
        plain = type(x) in (Tensor, changeable.Parameter) and x.is_cpu and x.layout == torch.strided
        return plain and self._active and x.numel() * x.itemsize >= _LARGE and self._on_all_ranks()

    def _drawn(self, kernel: Original, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """An initialiser writes to a weight, which gives each rank its own pages again. No hook tells."""
        if (parameter := getattr(x.untyped_storage(), "parameter", lambda: None)()) is not None:
            self.written(parameter)
        return kernel(x, *args, **kwargs)

    def _loaded(self, original: Original, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        """A load writes to the weights. Each is shared again at once, or all would be copies at its end."""
        original(module, *args, **kwargs)
        for parameter in module.parameters(recurse=False):
            self.written(parameter)

    def _restored(self, storage: Any, location: str) -> Any:
        """The deserializer that shares what `torch.load` reads."""
        read = location == "cpu" and storage.nbytes() >= _LARGE
        return self._shared(storage) if read and self._active and self._on_all_ranks() else None

    def _shared(self, storage: torch.UntypedStorage | None) -> Any:
        """A copy-on-write map of the machine's first rank's `storage`, or None. It is a collective."""
        job, size = self._job, 0 if storage is None else storage.nbytes()
        with contextlib.ExitStack() as stack:
            path, shared = "", None
            if storage is not None and not job.identity.local_rank:
                stack.callback(os.close, descriptor := os.memfd_create("onemesh weights"))
                path = f"/proc/{os.getpid()}/fd/{descriptor}"
                torch.UntypedStorage.from_file(path, True, size).copy_(storage)
            path, theirs = job.exchange((path, size), _KIND)[job.rank - job.identity.local_rank]
            if path and theirs == size:
                with contextlib.suppress(RuntimeError):  # a sandbox hides the other processes
                    shared = torch.UntypedStorage.from_file(path, False, size)
                    shared.is_copy = True  # type: ignore[union-attr]
            job.barrier(_KIND)
        return shared


def _over(storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    empty = torch.empty(0, dtype=like.dtype, device="cpu")
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())
