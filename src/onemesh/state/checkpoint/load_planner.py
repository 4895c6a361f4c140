"""Match stored tensors to live ones, list what does not fit, and fill them: for checkpoints and weights."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from onemesh._torch import local_parts
from onemesh._torch.local_parts import local
from onemesh._torch.module_state import customises_loading, plain_names
from onemesh._util.wording import some
from onemesh.state.checkpoint import encoding, frozen, members
from onemesh.state.checkpoint.tensor_io import Reader, Stored, dtype_name
from onemesh.state.ema.assign import assign
from onemesh.tensor.sharded import unwrap


class LoadPlanner:
    """Gives out the stored `tensors`. A load goes through it twice, and the first time is a dry run.

    Attributes:
        dry_run: While it is set, no live tensor changes, and new tensors are on `meta`.
        differences: How the stored tensors do not fit the live ones.
        targets: By stored name, the live tensor that is to be filled.
        left_out: The live weights that were frozen at the save, and are not stored.
    """

    def __init__(
        self, reader: Reader, tensors: Mapping[str, Stored], device: torch.device, *, cast: bool = False
    ) -> None:
        self.reader, self.tensors, self.device, self._cast = reader, tensors, device, cast
        self.dry_run = True
        self.differences: list[str] = []
        self.targets: dict[str, torch.Tensor] = {}
        self.left_out: frozen.LeftOut = {}
        # By identity, the first stored name. The tensor is held, so that its address is not used again.
        self._reserved: dict[Hashable, tuple[str, torch.Tensor]] = {}

    def compare(self, key: str, name: str, live: torch.Tensor) -> list[str]:
        """How the shape and dtype of the stored tensor `name` differ from those of `live`, called `key`."""
        if nn.parameter.is_lazy(live):
            return []
        stored, found = self.tensors[name], []
        if stored.shape != live.shape:
            found.append(f"{key!r} has shape {stored.shape} in the file, but {tuple(live.shape)} here")
        converts = self._cast and stored.dtype.is_floating_point and live.is_floating_point()
        if stored.dtype != live.dtype and not converts:
            theirs, ours = dtype_name(stored.dtype), dtype_name(live.dtype)
            found.append(f"{key!r} is {theirs} in the file, but {ours} here")
        return found

    def require(self, key: str, name: str, live: torch.Tensor) -> None:
        """Add to `differences` unless the stored tensor can be copied into `live`."""
        self.differences += self.compare(key, name, live)
        if (other := self._reserve(name, live)) is not None:
            self.differences.append(f"{name!r} and {other!r} are tied here, but differ in the file")

    def fill(self, live: torch.Tensor, name: str) -> None:
        """Overwrite `live` with the stored tensor. One on `meta` gets memory first."""
        if self.dry_run:
            return
        if local(live).is_meta:
            _materialize(live, self.device)
        stored = self.tensors[name]
        if stored.compute is None:
            self.reader.fill(live, stored)
        else:
            assign(live, stored.compute(self._read_whole))

    def reuse(self, name: str, live: Any) -> torch.Tensor:
        """The stored tensor, in the memory of `live` if that fits."""
        if isinstance(live, torch.Tensor) and not self.compare(name, name, live):
            writable = live.layout == torch.strided and 0 not in unwrap(live)[0].stride()
            if writable and self._reserve(name, live) is None:
                self.fill(live, name)
                return live
        return self.new(name, live)

    def new(self, name: str, live: Any) -> torch.Tensor:
        """The stored tensor in new memory, on the device and with the placements of `live`."""
        stored = self.tensors[name]
        if isinstance(live, DTensor) and live.shape != stored.shape:
            self.differences += self.compare(name, name, live)
        if self.dry_run:
            return stored.empty("meta")
        device = torch.device("cpu") if stored.on_host else self.device
        if isinstance(live, torch.Tensor) and not local(live).is_meta:
            device = local(live).device
        is_global = isinstance(live, DTensor)
        tensor = local_parts.empty_like(live, stored.dtype, device) if is_global else stored.empty(device)
        self.reader.fill(tensor, stored)
        return tensor

    def _reserve(self, name: str, live: torch.Tensor) -> str | None:
        """Note that `live` gets `name`. If it is tied to a tensor that gets other values, name those."""
        self.targets[name] = live
        first, _ = self._reserved.setdefault(members.identity(live), (name, live))
        ours, theirs = self.tensors[name], self.tensors[first]
        return None if ours is theirs or self.reader.digest(ours) == self.reader.digest(theirs) else first

    def _read_whole(self, stored: Stored) -> torch.Tensor:
        self.reader.fill(tensor := stored.empty("cpu"), stored)
        return tensor


class ModuleLoad:
    """The load of one module: `plan` it in the dry run, then `apply` it.

    Attributes:
        state: The module's live state dict.
        extra_state: By key, the encoded values that only the module's `load_state_dict` can take.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module, self.state = module, members.module_state(module)
        self.extra_state: dict[str, Any] = {}
        self._tensors = dict(module.named_parameters()) | dict(module.named_buffers())
        self._own = {members.identity(t) for t in self._tensors.values() if not nn.parameter.is_lazy(t)}
        self._names: Mapping[str, str] = {}

    def missing(self, filled: Collection[str]) -> list[str]:
        """The keys that are neither in `filled` nor tied to one that is."""
        absent = [key for key in self.state if key not in filled]
        covered = self._identities(filled) if absent else set()
        return [key for key in absent if not self._identities([key]) & covered]

    def plan(
        self, planner: LoadPlanner, prefix: str, names: Mapping[str, str], left_out: Mapping[str, str | None]
    ) -> None:
        """Note what does not fit. By key, `names` has the stored names, and `left_out` the fingerprints."""
        self._names = names
        for key, name in names.items():
            planner.require(prefix + key, name, self.state[key])
        for key, fingerprint in left_out.items():
            if isinstance(self.state[key], torch.Tensor):
                planner.left_out[prefix + key] = self.state[key], fingerprint
        self._decode_extra_state(planner)
        on_meta = {name: tensor for name, tensor in self._tensors.items() if local(tensor).is_meta}
        covered = self._identities(names) if on_meta else set()
        if empty := [name for name, tensor in on_meta.items() if members.identity(tensor) not in covered]:
            advice = "call `run.model` on the model first, which gives them initial values"
            planner.differences.append(f"{some(empty)} would stay on the meta device; {advice}")

    def apply(self, planner: LoadPlanner) -> None:
        """Fill the module's tensors in place."""
        extra_state = self._decode_extra_state(planner)
        # These are made by a hook, or lazy: only `load_state_dict` knows where they belong.
        indirect = {key for key in self._names if members.identity(self.state[key]) not in self._own}
        done: set[Hashable] = set()
        for key, name in self._names.items():
            live, stored = self.state[key], planner.tensors[name]
            if key in indirect:
                like = stored.empty("meta") if nn.parameter.is_lazy(live) else live
                device = planner.device if live.is_meta else local(live).device
                self.state[key] = local_parts.empty_like(like, stored.dtype, device)
                planner.fill(self.state[key], name)
            elif members.identity(live) not in done:
                planner.fill(live, name)
                done.add(members.identity(live))  # only now has a meta tensor its address
        # Called only where it does something: its time grows with the square of a model's width.
        if extra_state or indirect or customises_loading(self.module):
            self.state.update(extra_state)
            self.module.load_state_dict(self.state)

    def _decode_extra_state(self, planner: LoadPlanner) -> dict[str, Any]:
        nodes = self.extra_state.items()
        return {key: encoding.decode(node, self.state[key], planner.new) for key, node in nodes}

    def _identities(self, keys: Collection[str]) -> set[Hashable]:
        values = (self.state[key] for key in keys)
        return {members.identity(value) for value in values if isinstance(value, torch.Tensor)}


def match_keys(saved: Collection[str], live: Collection[str], base: str = "") -> dict[str, str]:
    """For each live key, the saved one that differs from it by wrappers' prefixes at most.

    `base` is a prefix that one side may lack: a Hugging Face model with a head has it, its backbone does not.
    """
    exact = {key: key for key in live if key in saved}
    if len(exact) == len(live):
        return exact
    ours, theirs = plain_names(live), plain_names(saved)
    options = [exact]
    for prefix in ("", "module.", *([f"{base}."] if base else [])):
        by_name = {name.removeprefix(prefix): key for name, key in zip(theirs, saved, strict=True)}
        names = (name.removeprefix(prefix) for name in ours)
        option = {key: by_name[name] for name, key in zip(names, live, strict=True) if name in by_name}
        if len(by_name) == len(saved) and len(set(option.values())) == len(option):
            options.append(option)
    return max(options, key=len)


def key_differences(owner: str, missing: list[str], unexpected: list[str]) -> list[str]:
    """The lines of an error for keys that only one side has."""
    lines = [f"{owner} has {some(missing)}, but the file does not"] if missing else []
    return lines + ([f"the file has {some(unexpected)}, but {owner} does not"] if unexpected else [])


def _materialize(tensor: torch.Tensor, device: torch.device) -> None:
    """Give a meta tensor memory. It stays the same object, so ties and optimizers still hold it."""
    real = local_parts.empty_like(tensor, tensor.dtype, device)
    if isinstance(tensor, nn.Parameter):
        real = nn.Parameter(real, tensor.requires_grad)
    real.__dict__.update(tensor.__dict__)
    torch.utils.swap_tensors(tensor, real)
