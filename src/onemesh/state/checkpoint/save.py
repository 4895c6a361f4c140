"""One save: encode the state, compare it among the ranks, write a data file on each, and commit."""

import contextlib
import json
from collections.abc import Hashable, Mapping
from typing import Any

import torch
import xxhash
from torch.distributed.tensor import DTensor

from onemesh._util import seeds
from onemesh._util.wording import some
from onemesh.errors import Error
from onemesh.job.comm.group import Job
from onemesh.state.checkpoint import (
    encoding,
    frozen,
    manifest,
    members,
    optimizer_state,
    save_planner,
    tensor_io,
    version_2,
)
from onemesh.state.checkpoint.all_ranks import AllRanks
from onemesh.state.checkpoint.folder import Draft, SaveFolder, last_finite
from onemesh.state.storage.files import Place
from onemesh.tensor.sharded import Sharded

# Bare tensors up to this size are compared among the ranks: a running total is likely to differ.
_COMPARED = 1 << 20


class Save:
    """A save that all ranks have agreed on. Making it touches no file.

    Attributes:
        file: This rank's data file. Its `views` are all that still refers to the live state.
    """

    def __init__(self, ranks: AllRanks, state: Mapping[str, Any], run_state: Any, trainable_only: bool):
        job = ranks.job
        found, differing = ranks.compare(
            lambda: _Encoded(job, state, run_state, trainable_only), _Encoded.digests
        )
        if None in differing:
            raise save_planner.disagreement(ranks, found.outline())
        if differing:
            ranks.warn(f"the ranks hold different values of {some(differing)}; the checkpoint has rank 0's")
        for name in sorted(found.frozen):
            found.entries[name].fingerprints.update(frozen.fingerprints(ranks, found.frozen[name]))
        self._entries, self._weights = found.entries, found.shared.weights

        def plan() -> version_2.DataFile:
            tensors = dict(sorted(found.shared.tensors.items()))  # the ranks' dicts may differ in order
            file = version_2.DataFile(tensors, save_planner.my_parts(job, tensors))
            file.add_run_state(found.run_state, found.own.tensors)
            return file

        self.file = ranks.run(plan)

    def write(self, ranks: AllRanks, folder: SaveFolder, draft: Draft, keep: int | None) -> None:
        """Write and commit the checkpoint, then delete old ones. After a failure nothing of it is left."""
        job = ranks.job

        def write_file() -> version_2.Written:
            if not draft.renames:  # a mounted bucket shows an empty folder only on the machine that made it
                draft.folder.mkdir()
            return self.file.write(draft.folder / version_2.data_name(job.rank), self._weights)

        try:
            written = job.collect(ranks.run(write_file), ranks.kind)  # empty on the other ranks
            found = {name for each in written for name in each.not_finite}
            not_finite = [name for name in self._weights if name in found]
            ranks.on_main(lambda: self._commit(folder, draft, written, not_finite))
        except Exception:
            with contextlib.suppress(OSError, Error):
                if job.rank == 0 and folder.is_claimed():
                    draft.discard()
            raise
        if keep is not None:
            AllRanks(job, f"{ranks.kind} (deleting old checkpoints)").on_main(lambda: folder.prune(keep))
        if not_finite:
            message = not_finite_message(draft.final, not_finite)
            with contextlib.suppress(OSError, Error):
                if finite := last_finite(draft.final.parent):
                    message += f"; the last with finite weights is {finite}, which `resume` takes"
            ranks.warn(message)

    def _commit(
        self, folder: SaveFolder, draft: Draft, written: list[version_2.Written], not_finite: list[str]
    ) -> None:
        catalog = version_2.join(self.file.described, written)
        names = list(map(version_2.data_name, range(len(written))))
        folder.commit(draft, names, manifest.dumps(self._entries, not_finite, catalog, folder.spared))


def not_finite_message(path: Place, names: list[str]) -> str:
    return f"{path} has weights that are not finite: {some(names)}"


class _TensorTable:
    """The tensors to store, each once, by name.

    Attributes:
        weights: The names of those that should be finite. A buffer, such as a mask, need not be.
    """

    def __init__(self, job: Job, prefix: str = "") -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.weights: dict[str, None] = {}
        self._job, self._prefix = job, prefix
        self._names: dict[Hashable, str] = {}

    def add(self, tensor: torch.Tensor, key: str) -> str:
        """Return the name of `tensor`: its key, or that of the first tensor that it is tied to."""
        save_planner.require_storable(self._job, tensor, key)
        identity = members.identity(tensor)
        if identity not in self._names:
            # `@` and `#` begin the suffixes that pieces and run states get, so no name of ours holds one.
            name = self._prefix + key.encode(errors="replace").decode().replace("@", "_").replace("#", "_")
            if name in self.tensors or name == "__metadata__":
                name = f"{name}#{len(self.tensors)}"
            self._names[identity], self.tensors[name] = name, tensor
        # In a state dict that the script took itself, only its key shows that a tensor is a weight.
        if members.is_weight(tensor) or (tensor.ndim > 1 and key.endswith(("/weight", ".weight"))):
            self.weights[self._names[identity]] = None
        return self._names[identity]


class _Encoded:
    """One rank's state as JSON that names its tensors. No tensor is copied.

    Attributes:
        entries: The manifest's entries, which are the same on all ranks, with their tensors in `shared`.
        frozen: Under `trainable_only`, the weights that each module leaves out.
        run_state: What only this rank has, with its tensors in `own`.
    """

    def __init__(self, job: Job, state: Mapping[str, Any], run_state: Any, trainable_only: bool) -> None:
        self.shared, self.own = _TensorTable(job), _TensorTable(job, f"@{job.rank}/")
        found = members.flatten(state)
        # First, because a sharded model shows its optimizer's parameters only once `state_dict` has run.
        modules = {m.name: dict(members.module_state(m.value)) for m in found if m.kind == "module"}
        self.frozen = {name: frozen.pop(each) for name, each in modules.items()} if trainable_only else {}
        names = optimizer_state.parameter_names(found)
        self.entries: dict[str, manifest.Entry] = {}
        for member in found:
            value = member.value
            if member.kind == "module":
                value = modules[member.name]
            elif member.kind == "optimizer":
                value = optimizer_state.by_name(member, names)
            elif member.kind == "object":
                value = members.get_state(value, trainable_only)
            node = encoding.encode(value, member.name, self.shared.add)
            left_out = list(self.frozen.get(member.name, ()))
            entry = manifest.Entry(member.kind, type(member.value).__name__, node, left_out, {})
            self.entries[member.name] = entry
        self.run_state = encoding.encode(run_state, "run", self.own.add)

    def outline(self) -> dict[str, str]:
        """What must be the same on all ranks: the members, and their tensors' shapes and placements."""
        kinds = {name: f"a member ({entry.kind})" for name, entry in self.entries.items()}
        return dict(sorted((kinds | save_planner.outline(self.shared.tensors)).items()))

    def digests(self) -> dict[str | None, int]:
        """For each member, a digest of its plain values and small bare tensors. For None, the outline's."""
        found: dict[str | None, int] = {None: seeds.key(self.outline())}
        for name, entry in self.entries.items():
            digest = xxhash.xxh3_64(json.dumps(entry.state).encode())
            for key in encoding.tensor_names(entry.state) if entry.kind == "value" else ():
                tensor = self.shared.tensors[key]
                if not isinstance(tensor, DTensor | Sharded) and 0 < tensor.nbytes <= _COMPARED:
                    for _, memory in tensor_io.chunks(tensor.detach()):
                        digest.update(memory)
            found[name] = digest.intdigest()
        return found
