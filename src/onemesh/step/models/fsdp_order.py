"""Keep FSDP2's all-gathers and reduce-scatters in one order on all ranks, whatever each one's rows need.

FSDP2 pairs the ranks' collectives by order. On a batch all ranks run the same Python, so they compare notes
only once, on entering the model. On rows of their own, as under `exact=False`, they do so on the host before
each *stage* (a list of blocks) and at the end of a forward, and if their graphs may differ, before backward.
Where they disagree, all *hold* the blocks in question: those stay gathered, and start no collective until
backward has ended.
"""

import contextlib
import functools
import os
import re
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from onemesh._torch import autograd, fsdp
from onemesh._util import pytree
from onemesh._util.callsite import here, place
from onemesh._util.seeds import key, now_and_then
from onemesh._util.wording import by_rank
from onemesh.errors import InvalidArgumentError, RankError, UnimplementedError
from onemesh.job.comm.agreement import require_same_lists
from onemesh.job.comm.group import Group
from onemesh.step.current import step as steps
from onemesh.step.current.step import Step
from onemesh.step.gradients.parameters import Parameters
from onemesh.step.models.shard_writes import Writes
from onemesh.tensor import redistribute
from onemesh.tensor.context import context
from onemesh.tensor.leaves import Graph
from onemesh.tensor.sharded import Sharded, unwrap

ROOT = ""
_REMEMBERED_NODES = 1 << 16
_CLOSE = 1e-3  # a GPU's kernels may give two ranks inputs that differ in their last bits

# What an autograd node will have FSDP2 do to a unit: `gather` or `reduce` it, for the forward of that number.
Action = tuple[str, int]
_HELD: Action = "held", 0


class Shards:
    """The FSDP2 units of one model, by path.

    Attributes:
        entry: While the model runs, the hooks of the module that the script called.
    """

    def __init__(self, step: Step, name: str, parameters: Parameters, splits: bool) -> None:
        self._step, self._kind, self._parameters = step, f"a sharded {name}", parameters
        self._ranks, self._splits, self._writes = step.mesh.job.size, splits, Writes(step)
        self._units: weakref.WeakValueDictionary[str, fsdp.Unit] = weakref.WeakValueDictionary()
        self._stages: dict[str, dict[str, int]] = {}  # the size of each block
        self._entries, self._calls = 0, Counter[str]()  # how often the model has run, and each unit
        self._actions: dict[int, list[tuple[str, Action]]] = {}  # by the sequence number of their node
        self._held: set[str] = set()
        self._reached: list[str] = []  # the held units that the running backward will reduce
        self._awaits_backward = self._any_gathered = False
        self._alike = False  # whether all ranks are known to run the same blocks in this pass
        self._has_own_graphs = False  # whether any graph ever came of ranks' own rows
        self.entry: _Entry | None = None
        self._stage: str | None = None
        self._ran: list[str] = []  # the blocks since the ranks last compared notes
        self._clock = 0  # autograd's, before FSDP2's pre-hook
        self._logged_gather = contextlib.ExitStack()

    def add(self, module: nn.Module, path: str) -> fsdp.Unit:
        """Take on a module that FSDP2 has just sharded."""
        callbacks = self._is_running, self._gathered, self._writes.before_free, self._require_our_backward
        self._units[path] = unit = fsdp.Unit(module, path, *callbacks)
        if path != ROOT:
            size = sum(member.shard.numel() for member in unit.members)
            self._stages.setdefault(stage_of(path), {})[path] = size
        hooks = self._before_gather, self._after_gather, self._after_forward
        before, after, done = (torch.compiler.disable(functools.partial(hook, unit)) for hook in hooks)
        module.register_forward_pre_hook(before, prepend=True)
        module.register_forward_pre_hook(after)
        module.register_forward_hook(done)
        return unit

    def add_entry(self, module: Any, is_model: bool) -> None:
        """Let the script call `module` by itself: the model, a part of it, or a wrapper around it."""
        if any(isinstance(entry, _Entry) and entry.shards is self for entry in vars(module).values()):
            return
        root = self._units.get(ROOT)
        entry = _Entry(self, is_model, holds_root=root is None or root.module is not module)
        vars(module)[f"_entry_{id(self)}"] = entry
        module.register_forward_pre_hook(entry.before, prepend=True, with_kwargs=True)
        module.register_forward_hook(entry.after, always_call=True)
        if hasattr(module, "generate"):
            generate = functools.partial(_Entry(self, True, holds_root=True).around, module.generate)
            module.generate = functools.wraps(module.generate)(generate)

    def initialise(self) -> None:
        """Let FSDP2 finish what it leaves to the first forward."""
        for unit in reversed(list(self._units.values())):
            unit.initialise()

    def members(self) -> list[fsdp.Member]:
        return [member for unit in self._units.values() for member in unit.members]

    def unsharded(self) -> dict[int, torch.Tensor]:
        """By the id of each shard, the unsharded parameter that autograd meets in its place."""
        return {id(member.shard): member.whole for member in self.members() if member.whole is not None}

    def enter(self, entry: "_Entry", inputs: Any) -> None:
        """The script calls the model, or a part of it."""
        step = self._step
        if step.passes.running:  # a checkpoint runs a part again
            return
        self._require_runnable()
        self.initialise()
        on_batch = step.exact and any(type(x) is Sharded for x in pytree.tensors(inputs))
        self._alike = on_batch and not context.unmapped
        self._has_own_graphs |= not self._alike and torch.is_grad_enabled()
        if steps.active is step and (self._alike or self._splits):
            _require_same_call(step.mesh.job if self._alike else step.mesh.tensor, self._kind)
        self._entries += 1
        checks = now_and_then(self._entries)
        self._writes.begin_forward(self._units.values(), checks)
        if checks and self._splits and steps.active is step:
            _require_same_inputs(step.mesh.tensor, self._kind, inputs)
        self._stage = None
        self._hold(self._held | ({ROOT} if entry.holds_root and ROOT in self._units else set()))
        self._show(True)
        self.entry = entry

    def leave(self, output: Any) -> Any:
        """That call ends. Its `output` is None if it has raised."""
        assert self.entry is not None
        try:
            self._writes.collect(self._units.values())
            meets = output is not None and bool(self.entry.is_model or self._ran or self._writes.kept)
            output = output if self._step.exact else _replaced(output, redistribute.whole)
            if ROOT in self._held:
                self._note_outputs(output, ROOT, _HELD)
            awaits = torch.is_grad_enabled()
            if meets and steps.active is self._step:
                awaits = any(self._meet(None, any(tensor.requires_grad for tensor in pytree.tensors(output))))
        finally:
            self.entry = None
            self._writes.compares = self._writes.shards_written = False
            self._logged_gather.close()
            self._show(False)
        self._awaits_backward |= awaits
        if not self._awaits_backward and (meets or self._held <= {ROOT}):
            self.reshard()
        self._writes.raise_refusal()
        return output

    def reshard(self) -> None:
        """Free the gathered weights that were kept for a backward, which gathers them again if it comes."""
        self._writes.shards_written = self.entry is not None
        if self._any_gathered and not self._is_running():
            self._writes.forget_uses()
            for unit in self._units.values():
                unit.held = False
                if unit.is_whole:
                    unit.module.reshard()
            self._held.clear()
            self._any_gathered = self._awaits_backward = False

    def begin_backward(self, graph: Graph) -> None:
        """Compare what each rank's graph will do to the units, and hold those on which they differ."""
        self._alike = not (self._has_own_graphs or context.irregular)
        mine: dict[str, set[Action]] = {}
        for number in self._actions.keys() & map(autograd.birth, graph.nodes):
            for path, action in self._actions[number]:
                mine.setdefault(path, set()).add(action)
        reached = {getattr(leaf, "unit", None) for leaf in graph.leaves}
        for path in self._units:
            if (id(self), path) in reached and not any(what == "gather" for what, _ in mine.get(path, ())):
                mine.setdefault(path, set()).add(_HELD)
        group, digest = self._step.mesh.rows, key(sorted((path, sorted(one)) for path, one in mine.items()))
        digests = self._meet(None, digest)
        if not self._alike and self._step.mesh.context.size > 1:  # its ranks share the shards too
            group = self._step.mesh.gradients
            digests = group.exchange(digest, self._kind)
        everyone = group.exchange(mine, self._kind) if len(set(digests)) > 1 else [mine]
        by_path = {path: [one.get(path, set()) for one in everyone] for path in set().union(*everyone)}
        hold = {path for path, (own, *rest) in by_path.items() if _HELD in own or any(x != own for x in rest)}
        if hold:  # FSDP2 leaves these to the end of its backward, which some rank may not have
            hold |= {
                path for path, (own, *_) in by_path.items() if any(("reduce", n) not in own for _, n in own)
            }
        self._reached = sorted(hold | (self._held & by_path.keys()))
        self._hold(set(self._reached))
        self._show(True)

    def end_backward(self) -> None:
        """Reduce the gradients of the held units."""
        fsdp.reduce(self._units[path] for path in self._reached)
        self._held.difference_update(self._reached)
        self._writes.collect(self._units.values())
        self._show(False)
        self._awaits_backward = any(unit.is_whole for unit in self._units.values())
        self._writes.raise_refusal()

    def _meet(self, stage: str | None, news: Any = None) -> list[Any]:
        """Wait until all ranks are about to run `stage`, or it is held. Returns the `news` of each."""
        if self._alike and (stage is not None or not self._writes.kept):
            self._ran = []
            return [news]
        group = self._step.mesh.rows
        while stage is None or not self._held.issuperset(self._stages[stage]):
            mine = stage, key(*self._ran), news, self._writes.kept
            stages, digests, told, kept = zip(*group.exchange(mine, self._kind), strict=True)
            ran, self._ran = self._ran, []
            if len(set(digests)) > 1:
                rule = "run the same blocks of a list, but they ran"
                hint = "name as blocks only modules that every rank runs: `run.model(m, shard=[Block])`"
                require_same_lists(group.exchange, self._kind, ran, rule, hint)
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
                with self._step.mesh.rows.open(self._name(path)):
                    unit.gather()

    def _show(self, whole: bool) -> None:
        """The script sees shards between calls, also of weights that stay gathered for backward."""
        for unit in self._units.values() if self._any_gathered else ():
            unit.show(whole)

    def _name(self, path: str) -> str:
        return f"sharded block {path}" if path else self._kind

    def _is_running(self) -> bool:
        return self.entry is not None or self._step.passes.running

    def _before_gather(self, unit: fsdp.Unit, *_: Any) -> None:
        if steps.active is self._step and not self._step.passes.running:
            group, path, stage = self._step.mesh.rows, unit.path, stage_of(unit.path)
            if path != ROOT and stage != self._stage:
                self._stage = stage
                self._meet(stage)
            if not unit.held:
                self._calls[path] += 1
                self._ran.append(kind := self._name(path))
                if path != ROOT and self._may_pair_wrongly(stage):
                    group.barrier(kind)
                self._logged_gather.enter_context(group.open(kind))
        self._clock = autograd.clock()

    def _may_pair_wrongly(self, stage: str) -> bool:
        if self._alike:  # no meeting follows that would notice a branch in `local_map`
            return self._step.rows_axis in context.unmapped
        # gloo aborts the process if tensors of different sizes meet.
        return self._step.device.device.type == "cpu" and len(set(self._stages[stage].values())) > 1

    def _after_gather(self, unit: fsdp.Unit, *_: Any) -> None:
        self._logged_gather.close()
        if autograd.clock() > self._clock and not unit.held:  # FSDP2 has put a node behind the inputs
            self._note(autograd.clock() - 1, unit.path, ("reduce", self._calls[unit.path]))

    def _after_forward(self, unit: fsdp.Unit, module: nn.Module, args: Any, output: Any) -> None:
        self._note_outputs(output, unit.path, _HELD if unit.held else ("gather", self._calls[unit.path]))

    def _note_outputs(self, output: Any, path: str, action: Action) -> None:
        for tensor in pytree.tensors(output):
            if tensor.grad_fn is not None:
                self._note(autograd.birth(tensor.grad_fn), path, action)

    def _note(self, node: int, path: str, action: Action) -> None:
        if not self._step.passes.running:
            self._actions.setdefault(node, []).append((path, action))
            if len(self._actions) > _REMEMBERED_NODES:
                self._actions = dict(list(self._actions.items())[_REMEMBERED_NODES // 2 :])

    def _gathered(self, unit: fsdp.Unit) -> None:
        self._any_gathered = True
        self._writes.watch(unit)
        for member in unit.members:
            whole: Any = member.whole
            if not hasattr(whole, "shard_id"):
                whole.shard_id, whole.unit = id(member.shard), (id(self), unit.path)
                if member.is_cast:
                    whole.grad_dtype = member.shard.dtype
                if (number := self._parameters.owner(member.shard)) is not None:
                    self._parameters.watch(whole, number)

    def _require_runnable(self) -> None:
        if self._step.alone and self._ranks > 1:
            raise UnimplementedError(
                "a sharded model cannot run under `run.alone()`, since one rank holds only part of it",
                hint="run it on all ranks, and print on one",
            )
        self._step.active.forbid_in_turn(self._kind)
        for member in self.members():
            if member.is_replaced:
                raise InvalidArgumentError(
                    f"the {member.name} of a {type(member.module).__name__} was replaced after run.model",
                    hint="call `run.model(model)` again after adding or replacing parameters",
                )

    def _require_our_backward(self) -> None:
        if steps.active is self._step and not self._step.passes.running:
            raise UnimplementedError(
                "only `backward` can differentiate a sharded model",
                hint="call `loss.backward()`; a gradient penalty (`autograd.grad`) needs shard=False",
            )


class _Entry:
    """Hooks that tell `shards` when the script enters the model and when it leaves. A copy does nothing."""

    def __init__(self, shards: Shards | None, is_model: bool, holds_root: bool) -> None:
        self.shards, self.is_model, self.holds_root = shards, is_model, holds_root

    def __deepcopy__(self, memo: object) -> "_Entry":
        return _Entry(None, False, False)

    def before(self, module: nn.Module | None, args: Any, kwargs: Any) -> None:
        if self.shards is not None and self.shards.entry is None:
            _enter(self.shards, self, (args, kwargs))

    def after(self, module: nn.Module | None, args: Any, output: Any) -> Any:
        return (
            _leave(self.shards, output) if self.shards is not None and self.shards.entry is self else output
        )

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


def _require_same_call(group: Group, model: str) -> None:
    """A call that one rank makes alone must not pair with the next call of the others."""
    line = here() or ("", 0)
    if group.distinct((os.path.basename(line[0]), line[1], context.mark), model)[1:]:
        lines = group.exchange(place(*line), model)
        found = f"are at {by_rank(lines)}" if len(set(lines)) > 1 else "have other batches at hand"
        raise RankError(
            f"all ranks must call {model} together, but they {found}",
            hint="run it on all ranks, and print on one",
        )


def _require_same_inputs(group: Group, model: str, inputs: Any) -> None:
    """Ranks along `tensor` add up their parts of a layer, which must be parts of the same rows."""
    mine = []
    for tensor in (unwrap(x)[0] for x in pytree.tensors(inputs)):
        if type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_complex():
            values = tensor.detach().float().nan_to_num(0, 0, 0).double()
            mine.append((tuple(tensor.shape), values.sum().item(), values.abs().sum().item()))
    first, *others = group.exchange(mine, model)
    for other in others:
        if len(other) != len(first) or any(
            a[0] != b[0] or abs(a[1] - b[1]) > _CLOSE * a[2] for a, b in zip(first, other, strict=True)
        ):
            raise RankError(
                f"ranks along `tensor` must give {model} the same rows, but their inputs differ",
                hint="take rows from `run.loader` or `run.split`, and let nothing depend on `run.rank`",
            )
