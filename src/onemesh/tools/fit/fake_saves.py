"""Save and load fake tensors, in no time and no space."""

import contextlib
import io
import os
import pickle
import zipfile
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NoReturn

import cloudpickle
import torch
import torch.distributed.checkpoint as dcp

from onemesh._torch.patches import Patches
from onemesh.state.checkpoint.tensor_io import header
from onemesh.tools import sandbox
from onemesh.tools.fit.fake_tensors import fake_of
from onemesh.tools.sandbox.interception import Call, intercept
from onemesh.tools.virtual_gpu.labels import no_torch_function

_TOKEN = b"onemesh fit "


class FakeSaves:
    """Stands in for `torch.save`, `torch.load` and their kin. What has values is saved as ever.

    The first save of a fake tensor ends `--write`, since the script may copy or rename that file, and no real
    run could load it.
    """

    def __init__(self, refuse: Callable[[str, str], NoReturn]) -> None:
        self._refuse = refuse
        self._saved: list[tuple[bytes, list[torch.Tensor]]] = []

    def install(self, patches: Patches) -> None:
        """A distributed checkpoint would write each fake tensor whole, and wait for the other ranks."""
        intercept(
            {
                "torch:save(obj, f)": self._save,
                "torch:load(f, map_location)": self._load,
                "safetensors.torch:save_file(tensors, filename, metadata)": _save_file,
            }
        )
        patches.set(dcp, save=_save_nothing, async_save=_save_nothing_later)

    def _save(self, call: Call) -> None:
        """Keep an object with fake tensors in memory, and write only its number to the file."""
        if not call.kwargs.get("_use_new_zipfile_serialization", True):  # how pickle stores a storage
            return call.run()  # type: ignore[no-any-return]
        tensors: list[torch.Tensor] = []

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, value: Any) -> int | None:
                if not isinstance(value, torch.Tensor):
                    return None
                tensors.append(value.detach())
                return len(tensors) - 1

        Pickler(data := io.BytesIO()).dump(call.get("obj"))
        if all(map(_has_values, tensors)):
            return call.run()  # type: ignore[no-any-return]
        self._require_sandboxed(call.get("f"))
        sandbox.current().permits.withdraw()
        self._saved.append((data.getvalue(), [tensor.to("cpu", copy=True) for tensor in tensors]))
        with _opened(call.get("f"), "wb") as file:
            file.write(_TOKEN + b"%08d" % (len(self._saved) - 1))

    def _require_sandboxed(self, file: Any) -> None:
        with contextlib.suppress(AttributeError, OSError):  # a path, or a buffer
            path = os.readlink(f"/proc/self/fd/{file.fileno()}")
            if path.startswith(tuple(f"{folder}/" for folder in sandbox.current().permits.folders)):
                self._refuse(
                    f"the script saves tensors without values to {path}, which --write has let it open",
                    "give --write only the folder of what the script downloads or prepares",
                )

    def _load(self, call: Call) -> Any:
        """Load what `_save` has kept. A real file is mapped, and so takes no memory until it is read."""
        f, map_location = call.get("f"), call.get("map_location")
        with _opened(f, "rb") as file:
            start, head = file.tell(), file.read(len(_TOKEN) + 8)
            file.seek(start)
        if not head.startswith(_TOKEN):
            can_map = isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f)
            return call.run(mmap=True) if can_map else call.run()
        data, tensors = self._saved[int(head[len(_TOKEN) :])]
        device = map_location if isinstance(map_location, str | torch.device) else "cpu"

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> torch.Tensor:
                return tensors[number].to(device, copy=True)

        return Unpickler(io.BytesIO(data)).load()


def leave_folder(path: Any) -> None:
    """Make the folder of a save that a fit leaves out, since a script may put files beside it."""
    sandbox.current().permits.withdraw()
    if isinstance(path, str | os.PathLike) and "://" not in os.fspath(path):
        os.makedirs(os.path.expanduser(path), exist_ok=True)


def _save_file(call: Call) -> None:
    """A safetensors file with holes where values are missing."""
    tensors = {name: tensor.detach() for name, tensor in call.get("tensors").items()}
    if all(map(_has_values, tensors.values())):
        return call.run()  # type: ignore[no-any-return]
    sandbox.current().permits.withdraw()
    metas = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
    start, offsets, size = header(metas, call.get("metadata") or {})
    with open(call.get("filename"), "wb") as file:
        file.write(start)
        for name in (name for name, tensor in tensors.items() if _has_values(tensor)):
            file.seek(offsets[name])
            file.write(tensors[name].cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
        file.truncate(size)


def _save_nothing(*args: Any, checkpoint_id: Any = None, **kwargs: Any) -> None:
    leave_folder(checkpoint_id)


def _save_nothing_later(*args: Any, **kwargs: Any) -> Future[None]:
    _save_nothing(*args, **kwargs)
    future: Future[None] = Future()
    future.set_result(None)
    return future


def _has_values(tensor: torch.Tensor) -> bool:
    with no_torch_function():
        return type(tensor) is torch.Tensor and fake_of(tensor) is None


def _opened(file: Any, mode: str) -> Any:
    return open(file, mode) if isinstance(file, str | os.PathLike) else contextlib.nullcontext(file)
