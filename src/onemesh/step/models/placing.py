"""`run.model`: check a model, bring it to the device with rank 0's weights, and hook it.

`materialize.py` moves it, or makes its values if it is on `meta`. With `shard=`, `sharding.py` takes each
block as soon as that is complete. `forward.py` adds the hooks for autocast, and `Parameters` takes on the
parameters, so that backward sums their gradients.
"""

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn

from onemesh._torch import compiler
from onemesh._torch.patches import Patches
from onemesh._util import callsite
from onemesh._util.shards import is_shard
from onemesh.errors import InvalidArgumentError, SpeedWarning, UnimplementedError
from onemesh.job.comm.agreement import require_same_lists
from onemesh.step.current import step as steps
from onemesh.step.current.step import Step
from onemesh.step.gradients.parameters import Parameters
from onemesh.step.models import (
    find_blocks,
    forward,
    materialize,
    module_copies,
    recompute,
    replication,
    tensor_plan,
)
from onemesh.step.models.meta_tape import Recording

if TYPE_CHECKING:
    from onemesh.step.models.sharding import Sharder


class Models:
    """Places the models of one Run."""

    def __init__(self, step: Step, parameters: Parameters, patches: Patches) -> None:
        self._step, self._parameters, self._patches = step, parameters, patches
        self._hooked: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._sharder: Sharder | None = None
        self._recording = Recording(step.device, patches)
        step.events.loss_reduced.listen(self._after_backward)

    def place(
        self,
        given: nn.Module,
        shard: bool | Sequence[type[nn.Module]],
        recomputes: bool,
        offload: bool,
        plan: Mapping[str, str] | None,
    ) -> None:
        """`run.model`. One rank refuses the same arguments as many would."""
        step, parameters, module = self._step, self._parameters, self._checked(given)
        which, lays_out = True if shard is False else shard, shard is not False or offload or plan is not None
        blocks = find_blocks.find(module, which) if lays_out else {}
        if plan is not None:
            tensor_plan.read(plan, module)
        can_offload = step.device.device.type != "cpu" and not step.alone
        divides = lays_out and (step.mesh.job.size > 1 or (offload and can_offload))
        extends = self._sharder is not None and self._sharder.extends(module, divides)
        shards = next((placed.shards for placed in parameters.placed if placed.module() is module), None)

        def place_copy(copy: nn.Module) -> None:
            """On one rank a deep copy needs no placing, so no listener hears of this."""
            if steps.active is step:
                with step.events.model_placed.muted():
                    self.place(copy, shard, recomputes, offload, plan)

        with module_copies.noted(module, place_copy) if extends or divides else contextlib.nullcontext():
            if recomputes:
                recompute.attach(module, find_blocks.find(module, which, tied=True))
            with self._recording.placing() as tape:
                if self._sharder is not None and extends:
                    self._sharder.extend(tape, module)
                elif divides:
                    from onemesh.step.models.sharding import Sharder  # FSDP takes a second to import

                    self._sharder = self._sharder or Sharder(step, parameters, self._patches)
                    shards = self._sharder.shard(tape, module, blocks, plan, offload)
                    for member in filter(lambda each: hasattr(each, "save_pretrained"), module.modules()):
                        member.register_state_dict_pre_hook(_refuse_save_pretrained)
                else:
                    materialize.to_device(step, tape, module)
            if module not in self._hooked:
                self._hooked.add(module)
                forward.attach(module, self._patches)
        if not step.alone:
            parameters.register(module, shards)
            step.events.model_placed(module)

    def _checked(self, given: nn.Module) -> nn.Module:
        """The module without `torch.compile`'s wrapper. It must be whole, and the same on all ranks."""
        if not isinstance(given, nn.Module):
            raise InvalidArgumentError(
                f"run.model takes a torch.nn.Module, not a {type(given).__name__}",
                hint="put a lone parameter into one: `run.model(nn.ParameterList([scale]))`",
            )
        job, module = self._step.mesh.job, compiler.unwrap(given)
        self._step.active.forbid_in_turn("run.model")
        _refuse_unfit(module)
        if job.size == 1:
            return module
        entries = [f"{name} {list(t.shape)} in {t.dtype}" for name, t in _named_tensors(module)]
        entries += [f"a frozen {name}" for name, p in module.named_parameters() if not p.requires_grad]
        hint = "build the model from the same settings on every rank"
        rule = "pass run.model the same model, but there is"
        require_same_lists(job.exchange, "model", entries, rule, hint, InvalidArgumentError)
        for name, parameter in module.named_parameters():
            if is_shard(parameter) and not (self._sharder and self._sharder.values.owns(parameter)):
                raise InvalidArgumentError(
                    f"run.model takes a whole model, but {name} is already split over the ranks, as by "
                    "`fully_shard`, `parallelize_module` or `om.to_global`",
                    hint="drop that call, pass `shard=True` or `tensor_plan=`, and arrange the ranks with "
                    "`--mesh`; or keep it, and train with `loss.backward()` and without run.model",
                )
        return module

    def _after_backward(self, _: object) -> None:
        step, ranks = self._step, self._step.mesh.tensor.size
        if step.mesh.job.size > 1:
            replication.keep_equal(step, self._parameters)
        if ranks > 1 and step.passes.done == 1 and not (self._sharder and self._sharder.splits):
            step.notices.warn(
                "tensor axis",
                f"the mesh has tensor={ranks}, but no model is split along it, so {ranks} ranks do the same "
                "work. Leave the axis out, or pass `shard=True` or `tensor_plan=` to run.model.",
                category=SpeedWarning,
            )


def _refuse_save_pretrained(module: nn.Module, *_: object) -> None:
    """Hugging Face's savers read the tensors' memory, and would fail on shards with no word of the cause."""
    savers = (frame for frame in callsite.frames() if frame.f_code.co_name == "save_pretrained")
    if any(
        frame.f_globals["__name__"].startswith(("transformers.", "peft.", "diffusers.")) for frame in savers
    ):
        raise UnimplementedError(
            f"`save_pretrained` needs whole weights, but this {type(module).__name__} is sharded",
            hint='call `run.save_weights(model, "folder")` on all ranks, or `run.save_adapter`',
        )


def _named_tensors(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [*module.named_parameters(), *module.named_buffers()]


def _refuse_unfit(module: nn.Module) -> None:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise InvalidArgumentError(
            f"run.model takes the plain model, not a {type(module).__name__}", hint="drop the wrapper"
        )
    if any(isinstance(member, nn.SyncBatchNorm) for member in module.modules()):
        raise InvalidArgumentError(
            "run.model takes plain BatchNorm layers, which span all ranks by themselves, not SyncBatchNorm",
            hint="drop `convert_sync_batchnorm`",
        )
    for name, tensor in _named_tensors(module):
        if nn.parameter.is_lazy(tensor):
            raise InvalidArgumentError(
                f"run.model needs every shape, but {name} belongs to a lazy module that has not run",
                hint="call the model once on an example before run.model",
            )
