"""Lay a model out on the mesh: split its layers along `tensor`, then shard each block with FSDP2.

Every shard is described as a DTensor on one mesh, so that all fit one optimizer. In a forward, a split weight
is a sharded tensor of `tensor/`, under the same rules as a batch.
"""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard

from onemesh._torch import changeable, fsdp, local_parts
from onemesh._torch.patches import Patches
from onemesh._util.shards import is_shard
from onemesh.job.devices import HALF_DTYPES
from onemesh.step.current import step as steps
from onemesh.step.current.step import Step
from onemesh.step.gradients.parameters import Parameters
from onemesh.step.models import find_blocks, half_weights, materialize, tensor_plan
from onemesh.step.models.fsdp_order import ROOT, Shards, stage_of, without_views
from onemesh.step.models.meta_tape import Tape
from onemesh.step.models.shard_ops import ShardOps
from onemesh.step.models.shard_values import ShardValues
from onemesh.step.models.shard_writes import watch_data
from onemesh.step.models.tensor_plan import Cut
from onemesh.tensor.collectives import take
from onemesh.tensor.sharded import from_local

Tensor = torch.Tensor

_placement = functools.cache(Cut.placement)


class Sharder:
    """Shards the models of one Run.

    Attributes:
        splits: Whether some model uses the `tensor` axis.
    """

    def __init__(self, step: Step, parameters: Parameters, patches: Patches) -> None:
        self._step, self._mesh, self._parameters, self.splits = step, step.mesh, parameters, False
        if not dist.is_initialized():  # one rank that offloads. FSDP2 wants a group, but will not use it
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            patches.callback(dist.destroy_process_group)
        self.values = ShardValues(step, patches)
        watch_data(patches)
        ShardOps(step, self.values, parameters.reshard).install(patches)

    def shard(
        self, tape: Tape, root: nn.Module, blocks: dict[str, nn.Module], given_plan: Any, offload: bool
    ) -> Shards:
        """Place `root` block by block, sharding each."""
        step, ranks = self._step, self._mesh.tensor.size
        plan = tensor_plan.make(root, blocks, given_plan, ranks) if ranks > 1 else tensor_plan.TensorPlan()
        if ranks > 1 and self._mesh.job.rank == 0:
            print(f"onemesh: in {type(root).__name__}, tensor={ranks} {plan}", file=sys.stderr, flush=True)
        self.splits |= bool(plan.split)
        shards = Shards(step, type(root).__name__, self._parameters, bool(plan.split))
        for head in plan.heads:
            head.forward = functools.partial(_by_vocabulary, head)
        paths = {block: path for path, block in blocks.items()} | {root: ROOT}
        # Backward begins with these, so it would gather them again at once.
        kept = {ROOT, *(list(blocks)[-1:] if len(set(map(stage_of, blocks))) == 1 else ())}
        copied = {id(p) for p in root.parameters() if self.values.owns(p)}  # a deep copy has shards already

        def done(module: nn.Module) -> None:
            if find_blocks.has_forward(module):
                for parameter in [p for p in module.parameters() if id(p) in copied]:  # whole for a moment
                    copied.remove(id(parameter))
                    changeable.become(parameter, self.values.whole(parameter).to(step.device.device))
                self._add(shards, module, paths[module], plan, offload, paths[module] in kept)

        materialize.to_device(step, tape, root, done, tuple(blocks.values()))
        for module in _outside(root, set(blocks.values())):
            shards.add_entry(module, module is root)
        for module in root.modules():
            of_transformers = type(module).forward.__module__.startswith("transformers.")
            if of_transformers and not hasattr(module, "generate"):
                fsdp.hide_from_transformers(module)
        return shards

    def extends(self, root: nn.Module, divides: bool) -> bool:
        """Whether `root` is for `extend`: it has shards, and not only copies that are to be sharded anew."""
        if not (shards := set(map(id, filter(self.values.owns, root.parameters())))):
            return False
        models = (each for each in self._parameters.shards if isinstance(each, Shards))
        return not divides or any(id(member.shard) in shards for one in models for member in one.members())

    def extend(self, tape: Tape, root: nn.Module) -> None:
        """Place what is new in a model that holds sharded ones. It stays whole on every rank."""
        self._parameters.reshard()
        present = {id(parameter) for parameter in root.parameters()}
        members: list[fsdp.Member] = []
        for shards in (each for each in self._parameters.shards if isinstance(each, Shards)):
            members += (own := shards.members())
            if any(id(member.shard) in present for member in own) and find_blocks.has_forward(root):
                shards.add_entry(root, True)
        replaced = [member for member in members if member.is_replaced]
        managed = {id(member.shard) for member in members if not member.is_replaced}
        for module in root.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if self.values.owns(parameter) and id(parameter) not in managed:  # such as PEFT's head copy
                    whole = self.values.whole(parameter.detach())
                    setattr(module, name, nn.Parameter(whole, parameter.requires_grad))
        for member in replaced:
            member.disown()
        materialize.to_device(self._step, tape, root)

    def _half(self) -> torch.dtype | None:
        """The dtype in which to gather what autocast casts. A wrong one costs only time."""
        return HALF_DTYPES.get(self._step.precision)

    def _add(
        self, shards: Shards, module: Any, path: str, plan: tensor_plan.TensorPlan, offload: bool, kept: bool
    ) -> None:
        """Make `module` a unit of FSDP2. One that is `kept` stays gathered from forward to backward."""
        mesh, on_gpu = self._mesh, self._step.device.device.type != "cpu"
        given = {
            (m, n): p
            for m in module.modules()
            for n, p in m.named_parameters(recurse=False, remove_duplicate=False)
        }
        uses = Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))
        self._split(module, plan)
        scalars = {p for p in module.parameters() if not p.dim()}  # FSDP2 refuses them, so they stay whole
        axes, kind = mesh.weights.mesh_dim_names or (), type(module)
        module.register_forward_hook(without_views)
        fully_shard(
            module,
            mesh=mesh.weights[tuple(axis for axis in axes if axis != "tensor")],
            reshard_after_forward=not kept,
            offload_policy=CPUOffloadPolicy(pin_memory=on_gpu) if offload else OffloadPolicy(),
            ignored_params=scalars,
        )
        fsdp.keep_identity(module, kind)
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        members = shards.add(module, path).members
        for member in members:
            place = member.module, member.name
            parameter, cut = given[place], plan.cuts.get(place)
            if "tensor" in axes:
                along = {"shards": Shard(0), "tensor": local_parts.dealt(*cut) if cut else Replicate()}
                placements = [along.get(axis, Replicate()) for axis in axes]
                mine = local_parts.local(member.shard).detach()
                shard = local_parts.laid_out(mine, mesh.weights, placements, parameter.shape)
                member.replace_shard(nn.Parameter(shard, member.shard.requires_grad))
            if uses[id(parameter)] == 1 and member.module not in plan.heads and half_weights.is_cast(*place):
                member.half = self._half()
            if changeable.can_change(parameter):  # an optimizer may hold it already
                changeable.become(parameter, member.shard)
                member.replace_shard(parameter)
            member.take_hooks(parameter)
            if cut or member.half:
                _Accessor(member, functools.partial(self._as_whole, member, cut), cut is not None)
        if any((member.module, member.name) in plan.cuts for member in members):
            module.forward = functools.wraps(module.forward)(torch.compiler.disable(module.forward))

    def _split(self, unit: nn.Module, plan: tensor_plan.TensorPlan) -> None:
        """Replace the planned parameters by this rank's pieces."""
        axis = self._step.tensor_axis
        for module in unit.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter.dim() and not self.values.owns(parameter):
                    parameter.data = parameter.data.contiguous()
                    parameter.replaced_by_run = True  # type: ignore[attr-defined]
                    if cut := plan.cuts.get((module, name)):
                        owners = cut.placement(parameter.shape[cut.dim], axis.size).owners
                        piece = take(parameter.detach(), cut.dim, axis.held(owners)).contiguous()
                        setattr(module, name, nn.Parameter(piece, parameter.requires_grad))

    def _as_whole(self, member: fsdp.Member, cut: Cut | None, gathered: Tensor) -> Tensor:
        """What FSDP2 has gathered, in the shape and dtype that the weight has on one device."""
        weight = half_weights.widened(gathered) if member.is_cast else gathered
        if cut is None:
            return weight
        axis = self._step.tensor_axis
        return from_local(weight, axis, _placement(cut, member.shard.shape[cut.dim], axis.size))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _by_vocabulary(head: nn.Linear, x: Tensor) -> Tensor:
    """Each rank takes its part of a head that is tied, or whose width `tensor` does not divide."""
    weight, step = head.weight, steps.active
    if step is not None and not step.alone and not is_shard(weight):
        axis = step.tensor_axis
        placement = _placement(Cut(0), len(weight), axis.size)
        weight = from_local(take(weight, 0, axis.held(placement.owners)), axis, placement)
    return nn.functional.linear(x, weight, head.bias)


class _Accessor:
    """Makes `module.weight` give `as_whole(gathered)` while its block is gathered, and else the shard."""

    def __init__(self, member: fsdp.Member, as_whole: Callable[[Tensor], Tensor], is_split: bool) -> None:
        self._as_whole: Callable[[Tensor], Tensor] = torch.compiler.disable(as_whole)
        self._is_split = is_split
        self.gathered: Tensor | None = None
        member.divert(functools.partial(setattr, self, "gathered"))
        vars(member.module)[f"_accessor_{member.name}"] = self
        kind: Any = type(member.module)
        member.module.__class__ = _with_property(kind, member.name)

    def __deepcopy__(self, memo: object) -> None:
        return None

    def weight(self, gathered: Tensor) -> Tensor:
        """A compiled graph under autocast takes the half-precision weight as it is."""
        casts = torch.compiler.is_compiling() and torch.is_autocast_enabled(gathered.device.type)
        return gathered if casts and not self._is_split else self._as_whole(gathered)


@functools.cache
def _with_property(kind: type[nn.Module], name: str) -> type[nn.Module]:
    """A subclass whose attribute `name` asks the module's `_Accessor`, as `parametrize` does it."""
    attribute = f"_accessor_{name}"

    def get(module: nn.Module) -> Any:
        accessor = getattr(module, attribute)
        if accessor is None and name in vars(module):
            return vars(module)[name]
        if accessor is None or accessor.gathered is None:
            return nn.Module.__getattr__(module, name)
        return accessor.weight(accessor.gathered)

    def put(module: nn.Module, value: Any) -> None:
        """A plain tensor takes the parameter's place, as in pruning."""
        vars(module).update({name: value, attribute: None})

    def delete(module: nn.Module) -> None:
        del vars(module)[name]

    members = {name: property(get, put, delete), attribute: None, "__module__": kind.__module__}
    return type(kind.__name__, (kind,), members)


def _outside(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    """The modules with weights that are blocks or lie outside all blocks."""
    if find_blocks.has_forward(module):
        yield module
    for child in () if module in blocks else module.children():
        if any(True for _ in child.parameters()):
            yield from _outside(child, blocks)
