"""Turn live state into a manifest's entries and a table of tensors, without copying any."""

import json
from collections.abc import Hashable, Mapping
from typing import Any

import torch
import xxhash
from torch import nn
from torch.distributed.tensor import DTensor

from onemesh._torch.host_memory import memory_of
from onemesh.errors import CheckpointError
from onemesh.job.comm.group import Job
from onemesh.state.checkpoint import members, ownership, tensor_io, values
from onemesh.state.checkpoint.manifest import Entry
from onemesh.tensor.sharded import Sharded

# Bare tensors up to this size are compared among the ranks: a running total is likely to differ.
_COMPARED = 1 << 20


def is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


class Table:
    """The tensors to store, each once, by name.

    Attributes:
        weights: The names of those that should be finite. A buffer, such as a mask, need not be.
    """

    def __init__(self, job: Job, prefix: str = "") -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.weights: dict[str, None] = {}
        self._job, self._prefix = job, prefix
        self._names: dict[Hashable, str] = {}

    def store(self, tensor: torch.Tensor, key: str) -> str:
        """The name of `tensor`: its key, or that of the first tensor that it is tied to."""
        ownership.check_storable(self._job, tensor, key)
        identity = members.identity(tensor)
        if identity not in self._names:
            # `@` and `#` begin the suffixes that pieces and run states get, so no name of ours holds one.
            name = self._prefix + key.encode(errors="replace").decode().replace("@", "_").replace("#", "_")
            if name in self.tensors or name == "__metadata__":
                name = f"{name}#{len(self.tensors)}"
            self._names[identity], self.tensors[name] = name, tensor
        # A state dict that the script took itself has plain tensors.
        named = tensor.ndim > 1 and key.endswith(("/weight", ".weight"))
        if named or is_weight(tensor):
            self.weights[self._names[identity]] = None
        return self._names[identity]


class Capture:
    """One rank's view of what a save will hold.

    Attributes:
        entries: The state, which is the same on all ranks, with its tensors in `shared`.
        frozen: Under `trainable_only`, the weights that each module leaves out.
        run: This rank's run state, with its tensors in `own`.
    """

    def __init__(self, job: Job, state: Mapping[str, Any], run_state: Any, trainable_only: bool) -> None:
        self.shared, self.own = Table(job), Table(job, f"@{job.rank}/")
        found = members.members(state)
        # First, because a sharded model shows its optimizer's parameters only once `state_dict` has run.
        modules = {each.name: members.module_state(each.value) for each in found if each.kind == "module"}
        names = members.parameter_names(found)
        self.entries: dict[str, Entry] = {}
        self.frozen: dict[str, dict[str, torch.Tensor]] = {}
        for member in found:
            left_out: list[str] = []
            if member.kind == "module":
                value: Any = dict(modules[member.name])
                left_out = members.frozen_keys(value) if trainable_only else []
                if trainable_only:
                    self.frozen[member.name] = {key: value.pop(key) for key in left_out}
            elif member.kind == "optimizer":
                value = _by_name(member, names)
            elif member.kind == "object":
                value = members.get_state(member.value, trainable_only)
            else:
                value = member.value
            encoded = values.encode(value, member.name, self.shared.store)
            self.entries[member.name] = Entry(member.kind, type(member.value).__name__, encoded, left_out, {})
        self.run = values.encode(run_state, "run", self.own.store)

    def outline(self) -> dict[str, str]:
        """What must be the same on all ranks."""
        kinds = {name: f"a member ({entry.kind})" for name, entry in self.entries.items()}
        return dict(sorted((kinds | ownership.outline(self.shared.tensors)).items()))

    def digests(self) -> dict[str, int]:
        """For each member, a digest of its plain values and small bare tensors."""
        found = {}
        for name, entry in self.entries.items():
            digest = xxhash.xxh3_64(json.dumps(entry.state).encode())
            for key in values.tensor_names(entry.state) if entry.kind == "value" else ():
                tensor = self.shared.tensors[key]
                if not isinstance(tensor, DTensor | Sharded) and 0 < tensor.nbytes <= _COMPARED:
                    for slab in tensor_io.host_slabs(tensor.detach()):
                        digest.update(memory_of(slab))
            found[name] = digest.intdigest()
        return found


def _by_name(member: members.Member, names: dict[int, str]) -> dict[str, Any]:
    """An optimizer's state dict with names in place of positions, which change with the code."""
    packed = member.value.state_dict()
    groups = members.group_names(member.value, names)
    name_of = {
        index: name
        for group, called in zip(packed["param_groups"], groups, strict=True)
        for index, name in zip(group["params"], called, strict=True)
    }
    if strays := [key for key in packed["state"] if key not in name_of]:
        raise CheckpointError(
            f"cannot save {member.name!r}: its state has {strays[0]!r}, which is no parameter"
        )
    return {
        **packed,
        # In the order of the parameters: that of their first gradients may differ by rank.
        "state": {
            name: packed["state"][index] for index, name in name_of.items() if index in packed["state"]
        },
        "param_groups": [
            {**{key: value for key, value in group.items() if key != "param_names"}, "params": called}
            for group, called in zip(packed["param_groups"], groups, strict=True)
        ],
    }
