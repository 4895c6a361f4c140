"""One load of a checkpoint: check all that can be checked, and only then change the live state."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from onemesh._torch.local_parts import local
from onemesh._util import pytree
from onemesh._util.wording import listing
from onemesh.errors import CheckpointError, Error, InvalidArgumentError
from onemesh.state.checkpoint import encoding, frozen, manifest, members, optimizer_state, tensor_io
from onemesh.state.checkpoint.all_ranks import AllRanks, reason
from onemesh.state.checkpoint.catalog import check_sizes
from onemesh.state.checkpoint.load_planner import LoadPlanner, ModuleLoad, key_differences, match_keys
from onemesh.state.ema.average import follow_load
from onemesh.state.storage.files import DamageError

# An object may refuse its state. Those up to this size go first, and are put back if one does.
_UNDOABLE = 16 << 20


class Load:
    """A checkpoint that fits the live state. Nothing changes before `apply`, which follows `verify`.

    Attributes:
        unused: The checkpoint's members that the state does not ask for.
        not_finite: Its weights that hold NaN or an infinity.
    """

    def __init__(self, ranks: AllRanks, reader: tensor_io.Reader, state: Mapping[str, Any]) -> None:
        self._ranks, self._reader, self._path = ranks, reader, reader.folder
        contents = ranks.run(lambda: manifest.read(self._path))
        self._catalog, self._entries = contents.catalog, contents.entries
        self._refuse_damage(ranks.on_main(lambda: check_sizes(self._path, self._catalog.sizes)))
        self._planner = LoadPlanner(reader, self._catalog.tensors, ranks.job.device)
        asked = set(ranks.union(lambda: self._dry_run(state)))
        wanted = [entry for name, entry in self._entries.items() if name in asked]
        self.unused = [name for name in self._entries if name not in asked]
        self._tensor_names = dict.fromkeys(encoding.tensor_names([entry.state for entry in wanted]))
        self._leaves_out = any(entry.left_out for entry in wanted)
        noted = contents.not_finite
        self.not_finite = ranks.union(self._find_not_finite) if noted is None else noted

    def diverged(self) -> list[str]:
        """The weights that would be loaded and are not finite, except for masks.

        A mask is a weight that holds infinities beside finite values, and no NaN, in the live model too.
        """
        names = [name for name in self.not_finite if name in self._tensor_names]

        def live_values() -> Iterator[tuple[str, str]]:
            for name in self._planner.targets.keys() & names:
                live = local(self._planner.targets[name])
                if not (live.is_meta or torch.nn.parameter.is_lazy(live)):
                    tests = {"inf": torch.isinf, "finite": torch.isfinite, "nan": torch.isnan}
                    yield from ((name, kind) for kind, test in tests.items() if test(live).any())

        held = defaultdict(set)
        for name, kind in self._ranks.union(live_values) if names else ():
            held[name].add(kind)
        return [name for name in names if held[name] != {"inf", "finite"}]

    def verify(self, *, any_base: bool) -> None:
        """Raise unless all bytes that will be read are sound, and the weights that were left out fit."""
        ranks, job, catalog, names = self._ranks, self._ranks.job, self._catalog, self._tensor_names
        self._refuse_damage(ranks.union(lambda: catalog.check_bytes(self._reader, names, job.rank, job.size)))
        self._run_state = ranks.run(lambda: catalog.run_state(job.rank if catalog.ranks == job.size else 0))
        if self._leaves_out:
            frozen.require_same_base(ranks, self._path, self._planner.left_out, any_base=any_base)

    def apply(self) -> Any:
        """Overwrite the live state, and return the run state for this rank."""
        undo: list[tuple[Any, Any]] = []

        def restore_objects() -> None:
            self._reader.prefetch(self._catalog.tensors[name] for name in self._tensor_names)
            for member in sorted((each for each in self._members if each.kind == "object"), key=self._size):
                if self._size(member) <= _UNDOABLE:
                    undo.append((member.value, pytree.map_leaves(_copy, members.get_state(member.value))))
                self._restore(member)

        def restore_rest() -> Any:
            for member in self._members:
                if member.kind != "object":
                    self._restore(member)
            follow_load(each.module for each in self._modules.values())
            return encoding.decode(self._run_state, None, self._planner.new)

        self._planner.dry_run = False
        try:
            self._ranks.run(restore_objects)
        except Error:
            for holder, before in reversed(undo):
                members.set_state(holder, before)
            raise
        return self._ranks.run(restore_rest)

    def _refuse_damage(self, faults: list[str]) -> None:
        if faults:
            raise DamageError(faults[0] if len(faults) == 1 else listing(f"{self._path} is damaged", faults))

    def _find_not_finite(self) -> Iterator[str]:
        """Version 1 does not list them, so each rank reads a share of the weights."""
        job, tensors = self._ranks.job, self._catalog.tensors
        weights = sorted(name for name, live in self._planner.targets.items() if members.is_weight(live))
        for name in weights[job.rank :: job.size]:
            if not all(map(tensor_io.is_finite, self._reader.slabs(tensors[name]))):
                yield name

    def _size(self, member: members.Member) -> int:
        names = encoding.tensor_names(self._entries[member.name].state)
        return sum(self._catalog.tensors[name].nbytes() for name in names)

    def _dry_run(self, state: Mapping[str, Any]) -> list[str]:
        """Go through the load without reading a tensor. Raise what does not fit, or name the members."""
        found, differences = members.flatten(state), self._planner.differences
        self._members = sorted(found, key=lambda member: manifest.KINDS.index(member.kind))
        self._modules = {each.name: ModuleLoad(each.value) for each in found if each.kind == "module"}
        self._parameter_names = optimizer_state.parameter_names(found)
        asked = [member.name for member in found]
        if absent := [name for name in asked if name not in self._entries]:
            differences += key_differences("the state", absent, sorted(self._entries.keys() - asked))
        for member in (each for each in self._members if each.name in self._entries):
            entry, live = self._entries[member.name], type(member.value).__name__
            # Neither an optimizer nor a scheduler notices that it was given another kind's state.
            typed = isinstance(member.value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler)
            if entry.kind != member.kind or (typed and entry.type != live):
                differences.append(f"{member.name!r} is of type {entry.type} in the file, but {live} here")
            elif member.kind == "module":
                self._plan_module(member.name, entry)
            else:
                self._restore(member)
        if differences:
            raise CheckpointError(
                listing(f"{self._path} does not fit the state", differences),
                hint="nothing was loaded; `onemesh inspect` shows what the checkpoint holds",
            )
        return asked

    def _plan_module(self, owner: str, entry: manifest.Entry) -> None:
        module, planner, nodes = self._modules[owner], self._planner, dict(entry.state["dict"])
        matched = match_keys(nodes | dict.fromkeys(entry.left_out), module.state)
        used = set(matched.values())
        unexpected = [key for key in nodes if key not in used]
        planner.differences += key_differences(repr(owner), module.missing(matched), unexpected)
        names, left_out = {}, {}
        for key, saved in matched.items():
            if saved not in nodes:
                left_out[key] = entry.fingerprints.get(saved)
            elif key.endswith("_extra_state") or not isinstance(module.state[key], torch.Tensor):
                module.extra_state[key] = nodes[saved]
            elif (name := _tensor_name(nodes[saved])) is None:
                planner.differences.append(f"{f'{owner}/{key}'!r} is a tensor here, but not in the file")
            else:
                names[key] = name
        module.plan(planner, f"{owner}/", names, left_out)

    def _restore(self, member: members.Member) -> None:
        """Load one member, or in the dry run note how it does not fit."""
        node, planner = self._entries[member.name].state, self._planner
        if member.kind == "module":
            self._modules[member.name].apply(planner)
        elif member.kind == "optimizer":
            optimizer_state.restore(member, node, self._parameter_names, planner)
        elif member.kind == "object":
            live = members.get_state(member.value) if encoding.tensor_names(node) else None
            state = encoding.decode(node, live, planner.new)
            if not planner.dry_run:
                self._set_state(member, state)
        elif isinstance(member.value, torch.Tensor) and (name := _tensor_name(node)):
            planner.require(member.name, name, member.value)
            planner.fill(member.value, name)
        elif not member.replaceable:
            raise InvalidArgumentError(
                f"cannot replace {member.name!r} in a {type(member.container).__name__}",
                hint="keep plain values in a dict or a list",
            )
        else:
            value = encoding.decode(node, member.value, planner.reuse)
            if not planner.dry_run:
                member.replace(value)

    def _set_state(self, member: members.Member, state: Any) -> None:
        try:
            members.set_state(member.value, state)
        except Exception as error:
            why, hint = reason(error)
            message = f"{member.name!r} refused its state in {self._path}: {why}"
            raise CheckpointError(message, hint=hint) from error


def _copy(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else copy.copy(leaf)


def _tensor_name(node: Any) -> str | None:
    return node.get("tensor") if isinstance(node, dict) else None
