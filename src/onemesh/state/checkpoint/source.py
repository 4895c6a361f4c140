"""Where the tensors of a checkpoint go: into the live tensor in their place, or into a new one."""

from collections.abc import Hashable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from onemesh._torch import local_parts
from onemesh.state.checkpoint import fitting, members
from onemesh.state.checkpoint.pieces import Stored
from onemesh.state.checkpoint.tensor_io import Reader
from onemesh.tensor.sharded import peel


class Source:
    """Serves a checkpoint's tensors. Until `reader` is set it reads none, and notes what does not fit.

    Attributes:
        differences: How the checkpoint does not fit the live state.
        targets: By stored name, the live tensor that is to be filled.
    """

    def __init__(self, tensors: dict[str, Stored], device: torch.device) -> None:
        self.tensors, self.device = tensors, device
        self.reader: Reader | None = None
        self.differences: list[str] = []
        self.targets: dict[str, torch.Tensor] = {}
        self._claims: dict[Hashable, str] = {}
        self._kept: list[torch.Tensor] = []

    def claim(self, name: str, live: torch.Tensor) -> str | None:
        """Reserve a live tensor for a stored one. Returns the name of a different one that has it."""
        self._kept.append(live)  # its address is its identity, and must not be used again
        self.targets[name] = live
        first = self._claims.setdefault(members.identity(live), name)
        return (
            None if first == name or _content(self.tensors[first]) == _content(self.tensors[name]) else first
        )

    def require(self, key: str, name: str, live: torch.Tensor) -> None:
        """Note it if the stored tensor cannot be copied into `live`."""
        self.differences += fitting.difference(key, self.tensors[name], live)
        if other := self.claim(name, live):
            self.differences.append(f"{name!r} and {other!r} are tied here, but differ in the file")

    def fill(self, tensor: torch.Tensor, stored: Stored) -> None:
        """Overwrite `tensor`, unless this is the trial."""
        if self.reader is not None:
            if local_parts.local(tensor).is_meta:
                fitting.materialise(tensor, self.device)
            self.reader.fill(tensor, stored)

    def reuse(self, name: str, live: Any) -> torch.Tensor:
        """The stored tensor, in the memory of `live` if that fits."""
        stored = self.tensors[name]
        fits = isinstance(live, torch.Tensor) and not fitting.difference(name, stored, live)
        fits = fits and live.layout == torch.strided and 0 not in peel(live)[0].stride()
        if fits and not self.claim(name, live):
            self.fill(live, stored)
            return live  # type: ignore[no-any-return]
        return self.new(name, live)

    def new(self, name: str, live: Any) -> torch.Tensor:
        """The stored tensor in new memory, on the device and in the layout of `live`."""
        stored = self.tensors[name]
        if isinstance(live, DTensor) and live.shape != stored.shape:
            self.differences += fitting.difference(name, stored, live)
        if self.reader is None:
            return torch.empty(stored.shape, dtype=stored.dtype, device="meta")
        device = torch.device("cpu") if stored.on_host else self.device
        if isinstance(live, torch.Tensor) and not local_parts.local(live).is_meta:
            device = local_parts.local(live).device
        if isinstance(live, DTensor):
            tensor = local_parts.empty_like(live, stored.dtype, device)
        else:
            tensor = torch.empty(stored.shape, dtype=stored.dtype, device=device)
        self.reader.fill(tensor, stored)
        return tensor


def _content(stored: Stored) -> Any:
    return stored.dtype, sorted(piece[2:] for piece in stored.pieces)
