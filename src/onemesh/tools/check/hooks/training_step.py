"""Record the ranks' forward passes, gradients and weights, or start one rank from those and compare."""

import functools
import math
import threading
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from onemesh._torch import autograd, module_state
from onemesh._torch.patches import Original
from onemesh._util import pytree
from onemesh._util.callsite import Owner
from onemesh._util.seeds import key
from onemesh._util.shards import is_shard, local
from onemesh.tools.check import compare
from onemesh.tools.check.hooks.samples import checksum
from onemesh.tools.check.probe import FURTHER_STEPS, Probe, call_site, fetch, store
from onemesh.tools.check.trace import CallSite, Forward, Parameter

Tensors = dict[str, torch.Tensor]


class Origin(NamedTuple):
    """A module's name in all runs, and the user's line that made it."""

    name: str | None = None
    where: CallSite = None


def origin(module: nn.Module) -> Origin:
    return Origin(*vars(module).get("_onemesh_origin", ()))


class TrainingStep:
    """Modules are known by the line that made them, and an optimizer's parameters by their order."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._made: Counter[object] = Counter()
        self._synced: set[str] = set()  # the modules whose first weights were recorded or taken over
        self._roots: list[nn.Module] = []  # the outermost modules that were called
        self._wrappers: list[DistributedDataParallel] = []
        self._frozen: set[int] = set()  # the parameters that were so when they were last wrapped
        self._optimizers: dict[int, CallSite] = {}
        self._in_forward, self._step_depth, self._has_gradients = False, 0, False

    def install(self) -> None:
        patches = self._probe.patches
        for name in ("__init__", "__setstate__"):
            patches.wrap(nn.Module, name, self._module_made)
        patches.wrap(nn.Module, "__call__", self._call)
        patches.wrap(DistributedDataParallel, "__init__", self._wrapper_made)
        patches.wrap(torch.optim.Optimizer, "add_param_group", self._group_added)
        patches.wrap(lr_scheduler.LRScheduler, "step", self._scheduler_steps)
        patches.wrap(lr_scheduler.SequentialLR, "step", self._scheduler_steps)
        patches.wrap(nn.utils, "clip_grad_norm_", self._clip)
        patches.wrap(nn.utils.clip_grad, "clip_grad_norm_", self._clip)
        patches.wrap(nn.utils, "clip_grads_with_norm_", self._clip)
        patches.wrap(torch.amp.GradScaler, "scale", self._scale)
        patches.enter_context(register_optimizer_step_pre_hook(self._before_step))
        patches.enter_context(register_optimizer_step_post_hook(self._after_step))

    def _module_made(self, original: Original, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        """A module is known in all runs, and in a report, by the line that made it."""
        original(module, *args, **kwargs)
        site = type(module).__name__, call_site(Owner.PACKAGE)
        self._made[site] += 1
        vars(module)["_onemesh_origin"] = f"{site} {self._made[site]}", call_site()

    def _wrapper_made(self, original: Original, wrapper: Any, *args: Any, **kwargs: Any) -> None:
        """DDP averages only the gradients of parameters that it holds, and that are not frozen now."""
        original(wrapper, *args, **kwargs)
        self._wrappers.append(wrapper)
        self._frozen -= set(map(id, wrapper.parameters()))
        self._frozen |= {id(parameter) for parameter in wrapper.parameters() if not parameter.requires_grad}

    def _group_added(self, original: Original, optimizer: Any, group: Any) -> None:
        """A finding about the learning rate, or about a parameter in no module, names this line."""
        original(optimizer, group)
        self._optimizers.setdefault(id(optimizer), call_site())
        self._probe.see("optimizer")

    def _scheduler_steps(self, original: Original, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        """A scheduler that steps once per rank, as Accelerate's does, ends too soon."""
        probe = self._probe
        if probe.number and not probe.paused:
            probe.see("scheduler", Counter())
            probe.trace.seen["scheduler"].value[probe.number, id(scheduler)] += 1
        with probe.paused:
            return original(scheduler, *args, **kwargs)

    def _scale(self, original: Original, scaler: Any, outputs: Any) -> Any:
        """Gradients that overflow make a rank skip a step. At a small scale they do not."""
        if scaler.is_enabled():
            self._probe.see("scaler")
            if scaler.get_scale() > 128:
                scaler.load_state_dict(scaler.state_dict() | {"scale": 128.0})
        return original(scaler, outputs)

    def _clip(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Clipping would hide a gradient's factor, so the norm before it is compared too."""
        result, step = original(*args, **kwargs), self._probe.step
        if step.clipped_at is None:
            norm = result if result is not None else args[2] if args[2:] else kwargs["total_norm"]
            with self._probe.paused:
                step.norm, step.clipped_at = float(_full(norm)), call_site()
        return result

    def _call(self, original: Original, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Records each outermost forward pass. A global pre-hook is not given keyword arguments."""
        is_main = threading.current_thread() is threading.main_thread()
        if self._in_forward or self._probe.paused or not is_main or autograd.in_backward():
            return original(module, *args, **kwargs)
        if next(module.parameters(), None) is not None:
            with self._probe.paused:
                self._forward(module, pytree.tensors((args, kwargs)))
        self._in_forward = True
        try:
            return original(module, *args, **kwargs)
        finally:
            self._in_forward = False

    def _forward(self, module: nn.Module, inputs: list[torch.Tensor]) -> None:
        probe = self._probe
        if all(module is not root for root in self._roots):
            self._roots.append(module)
            self._sync_first_weights(module)
        probe.evaluating = not (torch.is_grad_enabled() and module.training)
        if not torch.is_grad_enabled():
            return
        wrapper = next((m for m in module.modules() if isinstance(m, DistributedDataParallel)), None)
        syncs = None if wrapper is None else wrapper.require_backward_grad_sync
        inputs = [t for t in inputs if type(t) is torch.Tensor and t.dim() and t.layout == torch.strided]
        needs_rows = inputs and not (probe.step.forwards and probe.trace.loaders)
        rows = [checksum(row) for row in inputs[0][:4096]] if needs_rows else []
        number = [id(root) for root in self._roots].index(id(module))
        probe.step.forwards.append(Forward(call_site(), number, syncs, [list(t.shape) for t in inputs], rows))
        for device in filter(torch.is_autocast_enabled, ("cuda", "cpu")):
            probe.see_dtype(torch.get_autocast_dtype(device))

    def _sync_first_weights(self, root: nn.Module) -> None:
        """Before a module's first pass, all that it holds is recorded or taken over."""
        stored = _stored(root)
        for module in root.modules():
            name = origin(module).name
            own = dict(module.named_parameters(recurse=False)) | _buffers(module, stored)
            if isinstance(module, FullyShardedDataParallel):
                self._probe.see("unjoinable", "FSDP1 flattens the parameters; `fully_shard` does not")
            if any(is_shard(tensor) and _is_tensor_parallel(tensor, root) for tensor in own.values()):
                self._probe.see("tensor parallel")
            if name is None or name in self._synced or any(map(nn.parameter.is_lazy, own.values())):
                continue
            self._synced.add(name)
            if own:
                self._sync(own, key(name), "module")

    def _sync(self, tensors: Tensors, *file: object) -> None:
        """Store rank 0's tensors in a file, or in a run that follows, set them from it."""
        probe, plan = self._probe, self._probe.plan
        if plan.reference is None:
            tensors = {name: _full(tensor) for name, tensor in tensors.items() if not tensor.is_meta}
            if probe.rank == 0:
                store(tensors, plan.path(*file))
            return
        for name, values in fetch(plan.reference.path(*file)).items():
            if name in tensors and tensors[name].shape == values.shape:
                if tensors[name].requires_grad:
                    values = compare.nudged(values, probe.recorded[0].eps, plan.nudge)
                with torch.inference_mode(False), torch.no_grad():
                    local(tensors[name].data).copy_(values)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        """The probe is paused until `_after_step`, but for the closure, which makes the gradients."""
        self._step_depth += 1
        if self._step_depth > 1:  # a wrapper calls the optimizer inside it, a subclass its base
            return None
        self._has_gradients, paused = False, self._probe.paused
        paused.depth += 1
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if closure is None:
            self._gradients(optimizer)
            return None

        @functools.wraps(closure)
        def watched() -> Any:
            paused.depth -= 1
            loss = closure()
            paused.depth += 1
            self._gradients(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], watched, *args[2:]), kwargs
        return args, kwargs | {"closure": watched}

    def _gradients(self, optimizer: Any) -> None:
        """Record or compare them, once in a step."""
        if self._has_gradients:
            return
        probe, plan, step, self._has_gradients = self._probe, self._probe.plan, self._probe.step, True
        parameters = _parameters(optimizer)
        step.where = call_site()
        step.rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
        trained = [p for p in parameters.values() if p.requires_grad]
        step.start = key(*(checksum(local(p.data)) for p in trained[:2] + trained[-2:]))
        found = {name: _full(p.grad).to_dense() for name, p in parameters.items() if p.grad is not None}
        known, made_at = self._known_parameters(), self._optimizers.get(id(optimizer))
        for name, tensor in parameters.items():
            record = known.pop(id(tensor), None) or Parameter(f"parameter {name} of the optimizer", made_at)
            record.sharded, record.shape = is_shard(tensor), tuple(tensor.shape)
            if name in found:
                record.gradient, record.finite = checksum(found[name]), bool(found[name].isfinite().all())
            step.parameters.append(record)
            probe.see_dtype(tensor.dtype)
        if probe.rank == 0 and not (plan.nudge or plan.padded):
            store(found, plan.path(probe.number, "gradients"))
        if other := plan.unnudged or plan.reference:
            self._compare(found, fetch(other.path(probe.number, "gradients")))

    def _compare(self, mine: Tensors, theirs: Tensors) -> None:
        """Note each gradient's error, and the factor from all of mine to theirs, with what it leaves."""
        step, total = self._probe.step, math.hypot(*map(compare.norm, mine.values()))
        across = their_square = 0.0
        for name in (name for name in mine | theirs if int(name) < len(step.parameters)):
            one = mine[name] if name in mine else torch.zeros_like(theirs[name])
            other = theirs[name] if name in theirs else torch.zeros_like(one)
            record = step.parameters[int(name)]
            record.error = compare.distance(other, one, compare.gradient_scale(one, total))
            if one.shape == other.shape:
                record.factor = compare.factor(other, one)
                across += compare.dot(one, other)
                their_square += compare.norm(other) ** 2
        if total and their_square:
            step.scale = across / total**2
            step.residual = math.sqrt(max(0.0, 1 - across**2 / (total**2 * their_square)))

    def _known_parameters(self) -> dict[int, Parameter]:
        """Those of the DDP wrappers and of the modules that were called, by id."""
        known: dict[int, Parameter] = {}
        for number, root in enumerate([*self._wrappers, *self._roots], -len(self._wrappers)):
            top = root.module if isinstance(root, DistributedDataParallel) else root
            for path, module in top.named_modules():
                for name, tensor in module.named_parameters(path, recurse=False):
                    name = name if path or number < 0 else f"{type(top).__name__}.{name}"
                    record = known.setdefault(id(tensor), Parameter(name, origin(module).where))
                    if number < 0:
                        record.wrapper, record.frozen = origin(root).where or "", id(tensor) in self._frozen
                    else:
                        record.modules.append(number)
        return known

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._step_depth -= 1
        if self._step_depth:
            return
        probe, parameters = self._probe, _parameters(optimizer)
        self._gradients(optimizer)
        buffers, stored = {}, _stored(*self._roots)
        for module in (module for root in self._roots for module in root.modules()):
            name, where = origin(module)
            for own, buffer in _buffers(module, stored).items() if name else ():
                buffers[f"{name} {own}"] = buffer
                if probe.plan.reference is None and type(buffer) is torch.Tensor:
                    shown = f"{type(module).__name__}.{own}"
                    probe.step.buffers[f"{name} {own}"] = shown, where, checksum(buffer)
        for record, tensor in zip(probe.step.parameters, parameters.values(), strict=True):
            record.weight = None if is_shard(tensor) else checksum(tensor)
        self._sync(parameters | buffers, probe.number, "weights")
        probe.end_step()
        # Only an epoch that has a last batch can be cut short, to see what follows it.
        can_cut = any(one.trains and not probe.trace.loaders[one.loader].stream for one in probe.trace.passes)
        goes_on = can_cut and probe.plan.reference is None and not probe.plan.brief
        if probe.number >= probe.plan.steps + FURTHER_STEPS * goes_on:
            probe.stop()
        probe.paused.depth -= 1


def _parameters(optimizer: Any) -> Tensors:
    flat = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return {str(number): parameter for number, parameter in enumerate(flat)}


def _stored(*roots: nn.Module) -> set[int]:
    """The ids of the tensors in their state dicts."""
    return {id(tensor) for root in roots for tensor in module_state.persistent_tensors(root).values()}


def _buffers(module: nn.Module, stored: set[int]) -> Tensors:
    return {name: buffer for name, buffer in module.named_buffers(recurse=False) if id(buffer) in stored}


@torch.no_grad()
def _full(tensor: Any) -> Any:
    """A DTensor's `full_tensor()`, which is a collective; any other tensor as it is."""
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if is_shard(tensor) else tensor


def _is_tensor_parallel(shard: Any, root: nn.Module) -> bool:
    """Whether a DTensor is there for tensor parallelism, under which ranks hold the same rows."""
    names = set(shard.device_mesh.mesh_dim_names or ()) & {"tp", "tensor", "tensor_parallel", "model"}
    return bool(names) or not any(isinstance(module, FSDPModule) for module in root.modules())
