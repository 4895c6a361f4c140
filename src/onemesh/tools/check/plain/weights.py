"""Record the ranks' weights and gradients, or start one rank's steps from those weights and compare."""

import functools
import math
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from onemesh._torch import autograd, module_state
from onemesh._torch.patches import Original, Patches
from onemesh._util import pytree
from onemesh._util.seeds import key
from onemesh._util.shards import is_shard, local
from onemesh.tools.check import compare
from onemesh.tools.check.plain import samples
from onemesh.tools.check.plain.trace import RECORD, Facts, State, fetch, line, store


class Weights:
    """Modules are known by the line that made them, an optimizer's parameters by their order."""

    def __init__(self, state: State, stepped: Callable[[], None]) -> None:
        self._state, self._stepped = state, stepped
        self._made: Counter[object] = Counter()
        self._met: set[str] = set()
        self._roots: list[nn.Module] = []
        self._wrappers: list[DistributedDataParallel] = []
        self._frozen: set[int] = set()  # the parameters that were so when they were last wrapped
        self._lines: dict[int, str | None] = {}
        self._depth = self._stepping = 0
        self._looked = False

    def install(self, patches: Patches) -> None:
        for name in ("__init__", "__setstate__"):
            patches.wrap(nn.Module, name, self._module_made)
        patches.wrap(DistributedDataParallel, "__init__", self._wrapped)
        patches.wrap(torch.optim.Optimizer, "add_param_group", self._group_added)
        patches.wrap(torch.optim.lr_scheduler.LRScheduler, "step", self._scheduled)
        patches.wrap(torch.optim.lr_scheduler.SequentialLR, "step", self._scheduled)
        for holder in torch.nn.utils, torch.nn.utils.clip_grad:
            patches.wrap(holder, "clip_grad_norm_", self._clip)
        patches.wrap(torch.nn.utils, "clip_grads_with_norm_", self._clip)
        patches.wrap(torch.amp.GradScaler, "scale", self._scale)
        handles = (
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        )
        for handle in handles:
            patches.callback(handle.remove)
        # A global forward hook is not given the arguments that are passed by name.
        patches.wrap(nn.Module, "__call__", self._call)

    def _module_made(self, original: Original, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        place = type(module).__name__, line(1)
        self._made[place] += 1
        vars(module)["_onemesh_made"] = f"{place} {self._made[place]}", line()

    def _wrapped(self, original: Original, wrapper: Any, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        self._wrappers.append(wrapper)
        self._frozen -= set(map(id, wrapper.parameters()))
        self._frozen |= {id(parameter) for parameter in wrapper.parameters() if not parameter.requires_grad}

    def _group_added(self, original: Original, optimizer: Any, group: Any) -> None:
        original(optimizer, group)
        self._lines.setdefault(id(optimizer), line())
        self._state.trace.see("optimizer")

    def _scheduled(self, original: Original, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        state = self._state
        if state.number and not state.hidden:
            counts = state.trace.seen.setdefault("schedule", {"where": line(), "counts": {}})["counts"]
            name = f"{state.number} {id(scheduler)}"
            counts[name] = counts.get(name, 0) + 1
        with state:
            return original(scheduler, *args, **kwargs)

    def _scale(self, original: Original, scaler: Any, outputs: Any) -> Any:
        """Gradients that overflow make a rank skip a step. At a small scale they do not."""
        if scaler.is_enabled():
            self._state.trace.see("scaler")
            if scaler.get_scale() > 128:
                scaler.load_state_dict(scaler.state_dict() | {"scale": 128.0})
        return original(scaler, outputs)

    def _clip(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Clipping would hide a gradient's factor. The norm before it is the result, or else an argument."""
        result, step = original(*args, **kwargs), self._state.step
        if step.clipped_at is None:
            norm = result if result is not None else args[2] if args[2:] else kwargs["total_norm"]
            with self._state:
                step.norm, step.clipped_at = float(_whole(norm)), line()
        return result

    def _call(self, original: Original, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        state = self._state
        if self._depth or state.hidden or autograd.in_backward():
            return original(module, *args, **kwargs)
        if threading.current_thread() is not threading.main_thread():
            return original(module, *args, **kwargs)
        with state:
            self._root(module, pytree.tensors((args, kwargs)))
        self._depth += 1
        try:
            return original(module, *args, **kwargs)
        finally:
            self._depth -= 1

    def _root(self, module: nn.Module, inputs: list[torch.Tensor]) -> None:
        state = self._state
        if next(module.parameters(), None) is None:
            return
        if all(module is not root for root in self._roots):
            self._roots.append(module)
            self._meet(module)
        state.looked = not (torch.is_grad_enabled() and module.training)
        if torch.is_grad_enabled():
            wrapper = next((m for m in module.modules() if isinstance(m, DistributedDataParallel)), None)
            inputs = [t for t in inputs if type(t) is torch.Tensor and t.dim() and t.layout == torch.strided]
            first = inputs and not (state.step.calls and state.trace.loaders)
            call = {
                "where": line(),
                "root": [id(root) for root in self._roots].index(id(module)),
                "syncs": wrapper and wrapper.require_backward_grad_sync,
                "shapes": [list(t.shape) for t in inputs],
                "rows": [samples.mark(row) for row in inputs[0][:4096]] if first else [],
            }
            state.step.calls.append(call)
            if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
                device = "cuda" if torch.is_autocast_enabled("cuda") else "cpu"
                state.trace.see_dtype(torch.get_autocast_dtype(device))

    def _meet(self, root: nn.Module) -> None:
        """Before a module's first pass, all that it holds is recorded or taken over."""
        state, stored = self._state, _stored(root)
        for module in root.modules():
            name = vars(module).get("_onemesh_made", [None])[0]
            own = dict(module.named_parameters(recurse=False)) | _buffers(module, stored)
            if isinstance(module, FullyShardedDataParallel):
                state.trace.see("unjoinable", why="FSDP1 flattens the parameters; `fully_shard` does not")
            if any(is_shard(tensor) and _divides_tensors(tensor, root) for tensor in own.values()):
                state.trace.see("tensor parallel")
            if name is None or name in self._met or any(map(nn.parameter.is_lazy, own.values())):
                continue
            self._met.add(name)
            if own:
                self._carry(own, key(name), "module")

    def _carry(self, tensors: dict[str, torch.Tensor], *file: object) -> None:
        state = self._state
        path = state.plan.path(*file, label=RECORD)
        if state.plan.records:
            tensors = {name: _whole(tensor) for name, tensor in tensors.items() if not tensor.is_meta}
            if state.rank == 0:
                store(tensors, path)
            return
        for name, values in fetch(path).items():
            if name in tensors and tensors[name].shape == values.shape:
                if state.plan.nudged and tensors[name].requires_grad:
                    values = compare.nudged(values, state.recorded[0].seen.get("half", {}).get("eps", 0), 1)
                with torch.inference_mode(False), torch.no_grad():
                    local(tensors[name].data).copy_(values)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        self._stepping += 1
        if self._stepping > 1:  # a wrapper calls the optimizer inside it, a subclass its base
            return None
        self._looked = False
        self._state.hidden += 1
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if closure is None:
            self._look(optimizer)
            return None

        @functools.wraps(closure)
        def watched() -> Any:
            self._state.hidden -= 1
            loss = closure()
            self._state.hidden += 1
            if not self._looked:
                self._look(optimizer)
            return loss

        return (
            (args, kwargs | {"closure": watched})
            if len(args) < 2
            else ((args[0], watched, *args[2:]), kwargs)
        )

    def _look(self, optimizer: Any) -> None:
        state, step, self._looked = self._state, self._state.step, True
        parameters = _parameters(optimizer)
        step.where, step.rates = line(), [float(group.get("lr") or 0) for group in optimizer.param_groups]
        step.parameters = self._describe(parameters, self._lines.get(id(optimizer)))
        trained = [p for p in parameters.values() if p.requires_grad]
        step.start = key(*(samples.mark(local(p.data)) for p in trained[:2] + trained[-2:]))
        found = {name: _whole(p.grad).to_dense() for name, p in parameters.items() if p.grad is not None}
        for facts, name in zip(step.parameters, parameters, strict=True):
            facts["gradient"] = samples.mark(found[name]) if name in found else None
            facts["finite"] = name not in found or bool(found[name].isfinite().all())
        if state.rank == 0 and not (state.plan.nudged or state.plan.padded):
            store(found, state.plan.path(state.number, "gradients"))
        if not state.plan.records:
            label = state.plan.label.removesuffix(" nudged") if state.plan.nudged else RECORD
            self._compare(found, fetch(state.plan.path(state.number, "gradients", label=label)))

    def _compare(self, mine: dict[str, torch.Tensor], theirs: dict[str, torch.Tensor]) -> None:
        """Note each gradient's error, and the factor between all of theirs and mine, with what it leaves."""
        step = self._state.step
        total = math.hypot(*map(compare.norm, mine.values()))
        across = their_square = 0.0
        for name, facts in enumerate(step.parameters):
            one, other = mine.get(str(name)), theirs.get(str(name))
            facts["error"] = 0.0
            if one is None and other is not None:
                one = torch.zeros_like(other)
            if one is not None:
                other = torch.zeros_like(one) if other is None else other
                # A gradient that is zero in theory, as that of a bias before a norm, is all rounding.
                facts["error"] = compare.distance(other, one, max(compare.norm(one), total / 100))
                if one.shape == other.shape:
                    facts["factor"] = compare.factor(other, one)
                    across += compare.dot(one, other)
                    their_square += compare.norm(other) ** 2
        if total and their_square:
            step.scale = across / total**2
            step.rest = math.sqrt(max(0.0, 1 - across**2 / (total**2 * their_square)))

    def _describe(self, parameters: dict[str, torch.Tensor], optimizer_line: str | None) -> list[Facts]:
        known: dict[int, Facts] = {}
        for number, root in enumerate([*self._wrappers, *self._roots], -len(self._wrappers)):
            top = root.module if isinstance(root, DistributedDataParallel) else root
            for path, module in top.named_modules():
                for name, parameter in module.named_parameters(path, recurse=False):
                    made = vars(module).get("_onemesh_made", [None, None])[1]
                    name = name if path or number < 0 else f"{type(top).__name__}.{name}"
                    facts = known.setdefault(id(parameter), {"name": name, "where": made, "roots": []})
                    if number < 0:
                        facts["wrapper"] = vars(root)["_onemesh_made"][1] or ""
                        facts["frozen"] = id(parameter) in self._frozen
                    else:
                        facts["roots"].append(number)
        described = []
        for index, parameter in parameters.items():
            unknown: Facts = {
                "name": f"parameter {index} of the optimizer",
                "where": optimizer_line,
                "roots": [],
            }
            facts = known.get(id(parameter), unknown)
            described.append(facts | {"sharded": is_shard(parameter), "shape": list(parameter.shape)})
            self._state.trace.see_dtype(parameter.dtype)
        return described

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._stepping -= 1
        if self._stepping:
            return
        state, parameters = self._state, _parameters(optimizer)
        if not self._looked:
            self._look(optimizer)
        buffers, stored = {}, _stored(*self._roots)
        for module in (module for root in self._roots for module in root.modules()):
            name, where = vars(module).get("_onemesh_made", (None, None))
            for own, buffer in _buffers(module, stored).items() if name else ():
                buffers[f"{name} {own}"] = buffer
                if state.plan.records and type(buffer) is torch.Tensor:
                    facts = {"name": f"{type(module).__name__}.{own}", "where": where}
                    state.step.buffers[f"{name} {own}"] = facts | {"mark": samples.mark(buffer)}
        for facts, parameter in zip(state.step.parameters, parameters.values(), strict=True):
            facts["weight"] = None if is_shard(parameter) else samples.mark(parameter)
        self._carry(parameters | buffers, state.number, "weights")
        self._stepped()
        state.hidden -= 1


def _parameters(optimizer: Any) -> dict[str, torch.Tensor]:
    flat = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return {str(number): parameter for number, parameter in enumerate(flat)}


def _stored(*roots: nn.Module) -> set[int]:
    return {id(tensor) for root in roots for tensor in module_state.persistent_tensors(root).values()}


def _buffers(module: nn.Module, stored: set[int]) -> dict[str, torch.Tensor]:
    return {name: buffer for name, buffer in module.named_buffers(recurse=False) if id(buffer) in stored}


def _whole(tensor: Any) -> torch.Tensor:
    """All ranks call this together."""
    with torch.no_grad():
        whole: torch.Tensor = (
            tensor.to(tensor.device_mesh.device_type).full_tensor() if is_shard(tensor) else tensor
        )
    return whole


def _divides_tensors(shard: Any, root: nn.Module) -> bool:
    """Whether a DTensor is there for tensor parallelism, under which ranks hold the same rows."""
    names = set(shard.device_mesh.mesh_dim_names or ()) & {"tp", "tensor", "tensor_parallel", "model"}
    return bool(names) or not any(isinstance(module, FSDPModule) for module in root.modules())
