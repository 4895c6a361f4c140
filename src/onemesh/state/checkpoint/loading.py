"""One load: check all that can be checked, and only then change the live state."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch

from onemesh._torch.local_parts import local
from onemesh._util import pytree
from onemesh._util.wording import listing, some
from onemesh.errors import CheckpointError, Error, InvalidArgumentError
from onemesh.job.comm.group import Job
from onemesh.state.checkpoint import fitting, frozen, manifest, members, optimizers, values, verify
from onemesh.state.checkpoint.capture import is_weight
from onemesh.state.checkpoint.faults import agree, attempt, on_main, reason, warn
from onemesh.state.checkpoint.source import Source
from onemesh.state.checkpoint.tensor_io import Reader
from onemesh.state.ema.average import follow_load
from onemesh.state.storage.files import DamageError

# An object may refuse its state. Those up to this size go first, and are put back if one does.
_UNDOABLE = 16 << 20


class Load:
    """A checkpoint that fits the live state. Nothing changes before `apply`, which follows `check`.

    Attributes:
        unused: The checkpoint's members that the state does not ask for.
        not_finite: Its weights that hold NaN or an infinity.
    """

    def __init__(self, job: Job, kind: str, reader: Reader, state: Mapping[str, Any]) -> None:
        self._job, self._kind, self._reader, self._path = job, kind, reader, reader.folder
        self._manifest = attempt(job, kind, lambda: manifest.read(self._path))
        catalog, entries = self._manifest.catalog, self._manifest.entries
        self._refuse_damage([on_main(job, kind, lambda: verify.check_sizes(self._path, catalog.sizes))])
        wanted = {name for names in agree(job, kind, lambda: self._try(state)) for name in names}
        self.unused = [name for name in entries if name not in wanted]
        self._names_asked = dict.fromkeys(
            values.tensor_names([each.state for name, each in entries.items() if name in wanted])
        )
        self._tensors = [catalog.tensors[name] for name in self._names_asked]
        self._leaves_out = any(entries[name].left_out for name in wanted)
        noted = self._manifest.not_finite
        self.not_finite = self._find_not_finite() if noted is None else noted

    def spoiled(self) -> list[str]:
        """The weights that would be loaded and are not finite, but for those with infinities by design."""
        names = [name for name in self.not_finite if name in self._names_asked]

        def holding(test: Callable[[torch.Tensor], torch.Tensor]) -> set[str]:
            def mine() -> list[str]:
                live = {name: local(each) for name, each in self._source.targets.items() if name in names}
                return [name for name, each in live.items() if _has_values(each) and test(each).any()]

            return {name for each in agree(self._job, self._kind, mine) for name in each}

        masks = (holding(torch.isinf) & holding(torch.isfinite)) - holding(torch.isnan) if names else set()
        return [name for name in names if name not in masks]

    def check(self, *, any_base: bool) -> None:
        """Raise unless all bytes that will be read are sound, and the weights that were left out fit."""
        job, kind, catalog, names = self._job, self._kind, self._manifest.catalog, self._names_asked
        self._refuse_damage(
            agree(job, kind, lambda: verify.check_bytes(self._reader, catalog, names, job.rank, job.size))
        )
        self._run = attempt(
            job, kind, lambda: catalog.run_state(job.rank if catalog.ranks == job.size else 0)
        )
        if self._leaves_out:
            self._check_left_out(any_base)

    def apply(self) -> Any:
        """Overwrite the live state, and return the run state for this rank."""
        job, kind = self._job, self._kind
        objects = sorted((each for each in self._members if each.kind == "object"), key=self._size)
        small = [each for each in objects if self._size(each) <= _UNDOABLE]
        undo: list[tuple[Any, Any]] = []

        def restore_objects() -> None:
            self._reader.expect(self._tensors)
            for member in objects:
                if len(undo) < len(small):
                    undo.append((member.value, pytree.map_leaves(_copy, members.get_state(member.value))))
                self._restore(member)

        def restore_rest() -> Any:
            for member in self._members:
                if member.kind != "object":
                    self._restore(member)
            follow_load([member.value for member in self._members if member.kind == "module"])
            return values.decode(self._run, None, self._source.new)

        self._source.reader = self._reader
        try:
            agree(job, kind, restore_objects)
        except Error:
            for holder, before in reversed(undo):
                members.set_state(holder, before)
            raise
        return attempt(job, kind, restore_rest)

    def _find_not_finite(self) -> list[str]:
        """Version 1 does not say, so the ranks share out the weights and read them."""
        job, tensors = self._job, self._manifest.catalog.tensors
        names = sorted(name for name, live in self._source.targets.items() if is_weight(live))

        def mine() -> list[str]:
            return [name for name in names[job.rank :: job.size] if not self._reader.is_finite(tensors[name])]

        return [name for each in agree(job, self._kind, mine) for name in each]

    def _check_left_out(self, any_base: bool) -> None:
        """Weights that the checkpoint lacks keep their live values, so those must be the saved ones."""
        job, left_out = self._job, self._left_out
        differing, unknown = frozen.changed(job, self._kind, left_out)
        if training := [key for key in differing if left_out[key][0].requires_grad]:
            raise CheckpointError(
                f"{frozen.other_base(self._path, training)}, and which are trainable here",
                hint="nothing was loaded; load those weights first, or freeze them to keep them as they are",
            )
        if differing and not any_base:
            raise CheckpointError(
                frozen.other_base(self._path, differing),
                hint="nothing was loaded; load the same base before `run.resume`. To go on with another, "
                "call `run.load(path, state, run_state=True)` in its place, once",
            )
        frozen.warn_of_other_base(job, self._path, differing)
        if training := [key for key in unknown if left_out[key][0].requires_grad]:
            message = (
                f"{self._path} leaves out {some(training)}, which are trainable here and were not loaded"
            )
            warn(job, message, always=True)

    def _refuse_damage(self, found: list[list[str]]) -> None:
        if faults := list(dict.fromkeys(fault for each in found for fault in each)):
            raise DamageError(faults[0] if len(faults) == 1 else listing(f"{self._path} is damaged", faults))

    def _size(self, member: members.Member) -> int:
        names = values.tensor_names(self._manifest.entries[member.name].state)
        return sum(self._manifest.catalog.tensors[name].nbytes() for name in names)

    def _try(self, state: Mapping[str, Any]) -> list[str]:
        """Go through the load without reading a tensor, and raise what does not fit."""
        found, entries = members.members(state), self._manifest.entries
        self._members = sorted(found, key=lambda member: manifest.KINDS.index(member.kind))
        self._modules = {each.name: fitting.LiveModule(each.value) for each in found if each.kind == "module"}
        self._names = members.parameter_names(found)
        self._left_out: dict[str, tuple[torch.Tensor, str | None]] = {}
        self._source = source = Source(self._manifest.catalog.tensors, self._job.device)
        if absent := [member.name for member in found if member.name not in entries]:
            asked = {member.name for member in found}
            source.differences += fitting.key_differences("the state", absent, sorted(entries.keys() - asked))
        for member in self._members:
            entry, live = entries.get(member.name), type(member.value).__name__
            if entry is None:
                continue
            # Neither an optimizer nor a scheduler notices that it was given another kind's state.
            typed = isinstance(member.value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler)
            if entry.kind != member.kind or (typed and entry.type != live):
                source.differences.append(
                    f"{member.name!r} is of type {entry.type} in the file, but {live} here"
                )
            else:
                self._restore(member)
        if source.differences:
            raise CheckpointError(
                listing(f"{self._path} does not fit the state", source.differences),
                hint="nothing was loaded; `onemesh inspect` shows what the checkpoint holds",
            )
        return [member.name for member in found]

    def _restore(self, member: members.Member) -> None:
        entry, source = self._manifest.entries[member.name], self._source
        if member.kind == "module":
            self._restore_module(member.name, entry)
        elif member.kind == "optimizer":
            optimizers.restore(member, entry, self._names, source)
        elif member.kind == "object":
            self._restore_object(member, entry)
        elif isinstance(member.value, torch.Tensor) and (name := _tensor_name(entry.state)):
            source.require(member.name, name, member.value)
            source.fill(member.value, source.tensors[name])
        elif not member.replaceable:
            raise InvalidArgumentError(
                f"cannot replace {member.name!r} in a {type(member.container).__name__}",
                hint="keep plain values in a dict or a list",
            )
        else:
            value = values.decode(entry.state, member.value, source.reuse)
            if source.reader is not None:
                member.replace(value)

    def _restore_object(self, member: members.Member, entry: manifest.Entry) -> None:
        live = members.get_state(member.value) if values.tensor_names(entry.state) else None
        state = values.decode(entry.state, live, self._source.new)
        if self._source.reader is None:
            return
        try:
            members.set_state(member.value, state)
        except Exception as error:
            why, hint = reason(error)
            raise CheckpointError(
                f"{member.name!r} refused its state in {self._path}: {why}", hint=hint
            ) from error

    def _restore_module(self, owner: str, entry: manifest.Entry) -> None:
        live, source, nodes = self._modules[owner], self._source, dict(entry.state["dict"])
        matched = fitting.match_keys(nodes | dict.fromkeys(entry.left_out), live.state)
        tensors, others = {}, {}
        for key, saved in matched.items():
            if saved not in nodes:
                if isinstance(live.state[key], torch.Tensor):
                    self._left_out[f"{owner}/{key}"] = live.state[key], entry.fingerprints.get(saved)
                continue
            name, is_extra = _tensor_name(nodes[saved]), key.endswith("_extra_state")
            if is_extra or not isinstance(live.state[key], torch.Tensor):
                others[key] = values.decode(nodes[saved], live.state[key], source.new)
            elif name is None:
                source.differences.append(f"{f'{owner}/{key}'!r} is a tensor here, but not in the file")
            else:
                tensors[key] = source.tensors[name]
                if source.reader is None:
                    source.require(f"{owner}/{key}", name, live.state[key])
        if source.reader is not None:
            live.load(tensors, others, source.reader.fill, source.device)
            return
        used = set(matched.values())
        unexpected = [key for key in nodes if key not in used]
        source.differences += fitting.key_differences(repr(owner), live.missing(matched), unexpected)
        source.differences += live.left_on_meta(tensors)


def _has_values(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or torch.nn.parameter.is_lazy(tensor))


def _copy(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else copy.copy(leaf)


def _tensor_name(node: Any) -> str | None:
    return node.get("tensor") if isinstance(node, dict) else None
