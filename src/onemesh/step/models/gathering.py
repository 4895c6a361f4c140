"""Keep the ranks' gathers and reductions of a sharded model in one order, whatever each one's rows need.

FSDP2 pairs the ranks' calls by order. On a batch all ranks run the same Python, so they meet only once, on
entering the model. On rows of their own, as under `exact=False`, they meet on the host before each stage (a
list of blocks) and at the end of a forward. If their graphs may differ, they meet before backward too. Where
they disagree, all hold the blocks in question whole, which then call no other rank until backward has ended.
"""

import contextlib
import functools
import re
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from onemesh._torch import autograd, fsdp
from onemesh._util import pytree
from onemesh._util.seeds import key, now_and_then
from onemesh.errors import InvalidArgumentError, UnimplementedError
from onemesh.job.comm.agreement import require_same_lists
from onemesh.step.current import step as steps
from onemesh.step.current.step import Step
from onemesh.step.gradients.parameters import Parameters
from onemesh.step.models import shard_checks
from onemesh.step.models.shard_writes import Writes
from onemesh.tensor import redistribute
from onemesh.tensor.context import context
from onemesh.tensor.leaves import Survey
from onemesh.tensor.sharded import Sharded

ROOT = ""
_REMEMBERED_NODES = 1 << 16
_HELD = "held", 0

# What backward will do to a unit: `gather` or `reduce` it, for the forward of that number.
Mark = tuple[str, int]


class Shards:
    """The sharded units of one model, by path.

    Attributes:
        door: That through which the script entered the model, while it runs.
    """

    def __init__(self, step: Step, name: str, parameters: Parameters, splits: bool) -> None:
        self._step, self._kind, self._parameters = step, f"a sharded {name}", parameters
        self._units: weakref.WeakValueDictionary[str, fsdp.Unit] = weakref.WeakValueDictionary()
        self._stages: dict[str, dict[str, int]] = {}  # the size of each block
        self._ranks, self._splits, self._entries = step.mesh.job.size, splits, 0
        self.door: Door | None = None
        self._stage: str | None = None
        self._held: set[str] = set()
        self._trail: list[str] = []
        self._calls: Counter[str] = Counter()
        self._marks: dict[int, list[tuple[str, Mark]]] = {}  # by the birth of the node that causes them
        self._reached: list[str] = []
        self._clock, self._awaits_backward, self._any_whole = 0, False, False
        self._gathering = contextlib.ExitStack()
        self._writes = Writes(step)
        self._compares = self._shards_written = False
        self._alike = False  # whether all ranks are known to run the same blocks in this pass
        self._has_own_graphs = False  # whether any graph ever came of ranks' own rows

    def add(self, module: nn.Module, path: str) -> fsdp.Unit:
        """Take on a module that FSDP2 has just sharded."""
        self._units[path] = unit = fsdp.Unit(
            module,
            self._is_busy,
            functools.partial(self._gathered, path),
            functools.partial(self._settle, path, frees=True),
            self._require_our_backward,
        )
        if path != ROOT:
            size = sum(member.shard.numel() for member in unit.members)
            self._stages.setdefault(stage_of(path), {})[path] = size
        hooks = self._before, self._begun, self._after
        before, begun, after = (functools.partial(hook, path, unit) for hook in hooks)
        module.register_forward_pre_hook(torch.compiler.disable(before), prepend=True)
        module.register_forward_pre_hook(torch.compiler.disable(begun))
        module.register_forward_hook(torch.compiler.disable(after))
        return unit

    def open_door(self, module: Any, is_model: bool) -> None:
        """Let the script call `module` by itself: the model, a part of it, or a wrapper around it."""
        if any(isinstance(door, Door) and door.shards is self for door in vars(module).values()):
            return
        root = self._units.get(ROOT)
        door = Door(self, is_model, root is None or root.module is not module)
        vars(module)[f"_door_{id(self)}"] = door
        module.register_forward_pre_hook(door.before, prepend=True, with_kwargs=True)
        module.register_forward_hook(door.after, always_call=True)
        if hasattr(module, "generate"):
            generate = functools.partial(Door(self, True, True).around, module.generate)
            module.generate = functools.wraps(module.generate)(generate)

    def initialise(self) -> None:
        """Let FSDP2 finish what it leaves to the first forward."""
        for unit in reversed(list(self._units.values())):
            unit.initialise()

    def members(self) -> list[fsdp.Member]:
        return [member for unit in self._units.values() for member in unit.members]

    def stand_ins(self) -> dict[int, torch.Tensor]:
        """By the id of each shard, the whole parameter that autograd meets in its place."""
        return {id(member.shard): member.whole for member in self.members() if member.whole is not None}

    def enter(self, door: "Door", inputs: Any) -> None:
        if self._step.passes.running:  # a checkpoint runs a part again
            return
        if self._step.alone and self._ranks > 1:
            raise UnimplementedError(
                "a sharded model cannot run under `run.alone()`, since one rank holds only part of it",
                hint="run it on all ranks, and print on one",
            )
        self._step.active.forbid_in_turn(self._kind)
        for unit in reversed(list(self._units.values())):
            for member in unit.members:
                if member.is_replaced:
                    raise InvalidArgumentError(
                        f"the {member.name} of a {type(member.module).__name__} was replaced after run.model",
                        hint="call `run.model(model)` again after adding or replacing parameters",
                    )
            unit.initialise()
        on_batch = self._step.exact and any(type(x) is Sharded for x in pytree.tensors(inputs))
        self._alike = on_batch and not context.unmapped
        self._has_own_graphs |= not self._alike and torch.is_grad_enabled()
        if steps.active is self._step and (self._alike or self._splits):
            shard_checks.require_same_call(self._step, self._kind, self._alike)
        self._entries += 1
        self._compares = now_and_then(self._entries)
        for path, unit in self._units.items() if self._compares else ():
            if unit.is_whole:
                self._writes.watch(path, unit, True)
        if self._splits and steps.active is self._step and now_and_then(self._entries):
            shard_checks.require_same_inputs(self._step, self._kind, inputs)
        self._stage = None
        self._hold(self._held | ({ROOT} if door.holds_root and ROOT in self._units else set()))
        self._show(True)
        self.door = door

    def leave(self, output: Any, failed: bool = False) -> Any:
        assert self.door is not None
        try:
            self._settle_all()
            meets = not failed and bool(self.door.is_model or self._trail or self._writes.kept)
            output = output if self._step.exact else _replaced(output, redistribute.whole)
            if ROOT in self._held:
                self._mark(ROOT, _HELD, output)
            awaits = torch.is_grad_enabled()
            if meets and steps.active is self._step:
                awaits = any(self._meet(None, any(tensor.requires_grad for tensor in pytree.tensors(output))))
        finally:
            self.door, self._compares, self._shards_written = None, False, False
            self._gathering.close()
            self._show(False)
        self._awaits_backward |= awaits
        if not self._awaits_backward and (meets or self._held <= {ROOT}):
            self.put_away()
        self._writes.raise_refusal()
        return output

    def put_away(self) -> None:
        """Free the whole weights that were kept for a backward, which gathers them again if it comes."""
        self._shards_written = self.door is not None  # by a forward, perhaps of a unit that is gathered
        if not self._is_busy():
            self._writes.forget_uses()
        if self._any_whole and not self._is_busy():
            for unit in self._units.values():
                unit.held = False
                if unit.is_whole:
                    unit.module.reshard()
            self._held.clear()
            self._any_whole = self._awaits_backward = False

    def begin_backward(self, found: Survey) -> None:
        """Compare what each rank's graph will do to the units, and hold those on which they differ."""
        self._alike = not (self._has_own_graphs or context.irregular)
        mine: dict[str, set[Mark]] = {}
        for birth in self._marks.keys() & map(autograd.birth, found.nodes):
            for path, mark in self._marks[birth]:
                mine.setdefault(path, set()).add(mark)
        leaves = {getattr(leaf, "unit", None) for leaf in found.leaves}
        for path in self._units:
            if (id(self), path) in leaves and not any(what == "gather" for what, _ in mine.get(path, ())):
                mine.setdefault(path, set()).add(_HELD)
        everyone = [mine]
        group, digest = (
            self._step.mesh.rows,
            key(sorted((path, sorted(marks)) for path, marks in mine.items())),
        )
        digests = self._meet(None, digest)
        if not self._alike and self._step.mesh.context.size > 1:  # its ranks share the shards too
            group = self._step.mesh.gradients
            digests = group.exchange(digest, self._kind)
        if len(set(digests)) > 1:
            everyone = group.exchange(mine, self._kind)
        marks = {path: [one.get(path, set()) for one in everyone] for path in set().union(*everyone)}
        hold = {path for path, all in marks.items() if _HELD in all[0] or any(each != all[0] for each in all)}
        if hold:  # FSDP2 leaves these to the end of its backward, which some rank may not have
            hold |= {
                path for path, all in marks.items() if any(("reduce", n) not in all[0] for _, n in all[0])
            }
        self._reached = sorted(hold | (self._held & marks.keys()))
        self._hold(set(self._reached))
        self._show(True)

    def end_backward(self) -> None:
        """Reduce the gradients of the held units."""
        fsdp.reduce(self._units[path] for path in self._reached)
        self._held.difference_update(self._reached)
        self._settle_all()
        self._show(False)
        self._awaits_backward = any(unit.is_whole for unit in self._units.values())
        self._writes.raise_refusal()

    def _settle(self, path: str, unit: fsdp.Unit, frees: bool = False) -> None:
        self._writes.settle(path, unit, self._shards_written, frees)

    def _settle_all(self) -> None:
        for path, unit in self._units.items():
            if unit.is_whole:
                self._settle(path, unit)

    def _meet(self, stage: str | None, news: Any = None) -> list[Any]:
        """Wait until all ranks are about to run `stage`, or it is held. Returns the `news` of each."""
        if self._alike and (stage is not None or not self._writes.kept):
            self._trail = []
            return [news]
        group = self._step.mesh.rows
        while stage is None or not self._held.issuperset(self._stages[stage]):
            mine = stage, key(*self._trail), news, self._writes.kept
            stages, trails, told, kept = zip(*group.exchange(mine, self._kind), strict=True)
            trail, self._trail = self._trail, []
            if len(set(trails)) > 1:
                rule = "run the same blocks of a list, but they ran"
                hint = "name as blocks only modules that every rank runs: `run.model(m, shard=[Block])`"
                require_same_lists(group.exchange, self._kind, trail, rule, hint)
            if len(set(stages)) == 1:
                self._writes.require_alike(list(kept))
                return list(told)
            wanted = sorted({each for each in stages if each is not None})
            self._hold(set(self._stages[min(wanted, key=lambda each: sum(self._stages[each].values()))]))
        return []

    def _hold(self, paths: set[str]) -> None:
        self._held |= paths
        for path in sorted(paths):
            unit = self._units[path]
            unit.held = True
            if not unit.is_whole:
                with self._step.mesh.rows.open(f"sharded block {path}" if path else self._kind):
                    unit.gather()

    def _show(self, whole: bool) -> None:
        """The script sees shards between calls, also of weights that are kept whole for backward."""
        for unit in self._units.values() if self._any_whole else ():
            unit.show(whole)

    def _is_busy(self) -> bool:
        return self.door is not None or self._step.passes.running

    def _before(self, path: str, unit: fsdp.Unit, *_: Any) -> None:
        if steps.active is self._step and not self._step.passes.running:
            group, stage = self._step.mesh.rows, stage_of(path)
            if path != ROOT and stage != self._stage:
                self._stage = stage
                self._meet(stage)
            if not unit.held:
                self._calls[path] += 1
                self._trail.append(kind := f"sharded block {path}" if path else self._kind)
                if path != ROOT and self._may_pair_wrongly(stage):
                    group.barrier(kind)
                self._gathering.enter_context(group.open(kind))
        self._clock = autograd.clock()

    def _may_pair_wrongly(self, stage: str) -> bool:
        if self._alike:  # no meeting follows that would notice a branch in `local_map`
            return self._step.rows_axis in context.unmapped
        # gloo aborts the process if tensors of different sizes meet.
        return self._step.device.device.type == "cpu" and len(set(self._stages[stage].values())) > 1

    def _begun(self, path: str, unit: fsdp.Unit, *_: Any) -> None:
        self._gathering.close()
        if autograd.clock() > self._clock and not unit.held:  # FSDP2 has put a node behind the inputs
            self._remember(autograd.clock() - 1, path, ("reduce", self._calls[path]))

    def _after(self, path: str, unit: fsdp.Unit, module: nn.Module, args: Any, output: Any) -> None:
        self._mark(path, _HELD if unit.held else ("gather", self._calls[path]), output)

    def _mark(self, path: str, mark: Mark, output: Any) -> None:
        for tensor in pytree.tensors(output):
            if tensor.grad_fn is not None:
                self._remember(autograd.birth(tensor.grad_fn), path, mark)

    def _remember(self, birth: int, path: str, mark: Mark) -> None:
        if not self._step.passes.running:
            self._marks.setdefault(birth, []).append((path, mark))
            if len(self._marks) > _REMEMBERED_NODES:
                self._marks = dict(list(self._marks.items())[_REMEMBERED_NODES // 2 :])

    def _gathered(self, path: str, unit: fsdp.Unit) -> None:
        self._any_whole = True
        self._writes.watch(path, unit, self._compares)
        for member in unit.members:
            whole: Any = member.whole
            if not hasattr(whole, "shard_id"):
                whole.shard_id, whole.unit = id(member.shard), (id(self), path)
                if member.is_cast:
                    whole.grad_dtype = member.shard.dtype
                if (number := self._parameters.owner(member.shard)) is not None:
                    self._parameters.watch(whole, number)

    def _require_our_backward(self) -> None:
        if steps.active is self._step and not self._step.passes.running:
            raise UnimplementedError(
                "only `backward` can differentiate a sharded model",
                hint="call `loss.backward()`; a gradient penalty (`autograd.grad`) needs shard=False",
            )


class Door:
    """Hooks that tell `shards` when the script enters the model and when it leaves. A copy does nothing."""

    def __init__(self, shards: Shards | None, is_model: bool, holds_root: bool) -> None:
        self.shards, self.is_model, self.holds_root = shards, is_model, holds_root

    def __deepcopy__(self, memo: object) -> "Door":
        return Door(None, False, False)

    def before(self, module: nn.Module | None, args: Any, kwargs: Any) -> None:
        if self.shards is not None and self.shards.door is None:
            _enter(self.shards, self, (args, kwargs))

    def after(self, module: nn.Module | None, args: Any, output: Any) -> Any:
        if self.shards is not None and self.shards.door is self:
            return _leave(self.shards, output, output is None)
        return output

    def around(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.before(None, args, kwargs)
        output = None
        try:
            output = method(*args, **kwargs)
        finally:
            output = self.after(None, args, output)
        return output


_enter, _leave = torch.compiler.disable(Shards.enter), torch.compiler.disable(Shards.leave)


def stage_of(path: str) -> str:
    """The path of the list that a block is in, or else its own."""
    number = re.search(r"(^|\.)\d+(\.|$)", path)
    return path[: number.start()] if number else path


@torch.compiler.disable  # type: ignore[untyped-decorator]
def without_views(module: nn.Module, args: Any, output: Any) -> Any:
    """The forward hook before FSDP2's. Changing a view would drop the hook by which that gathers again."""
    return _replaced(output, lambda x: x.clone() if x.requires_grad and autograd.is_view(x) else x)


def _replaced(output: Any, replace: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """`output` itself, unless some of its tensors are replaced."""
    new = {id(tensor): mine for tensor in pytree.tensors(output) if (mine := replace(tensor)) is not tensor}
    return pytree.map_tensors(lambda tensor: new.get(id(tensor), tensor), output) if new else output
