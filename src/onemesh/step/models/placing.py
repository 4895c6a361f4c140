"""`run.model`: check a model, bring it to the device, and hook it."""

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn

from onemesh._torch import compiler
from onemesh._torch.patches import Patches
from onemesh._util.shards import is_shard
from onemesh.errors import InvalidArgumentError, SpeedWarning
from onemesh.job.comm.agreement import require_same_lists
from onemesh.step.current import step as steps
from onemesh.step.current.step import Step
from onemesh.step.gradients.parameters import Parameters
from onemesh.step.models import additions, forward, materialize, recompute, replicas, shard_units, tensor_plan
from onemesh.step.models.meta_recording import Recording

if TYPE_CHECKING:
    from onemesh.step.models.sharding import Sharder


class Models:
    """`run.model`."""

    def __init__(self, step: Step, parameters: Parameters, undo: Patches) -> None:
        self._step, self._parameters, self._undo = step, parameters, undo
        self._hooked: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        step.events.loss_reduced.listen(lambda _: replicas.keep_equal(step, parameters.live))
        self._sharder: Sharder | None = None
        self._recording = Recording(step.device, undo)
        if step.mesh.tensor.size > 1:
            step.events.loss_reduced.listen(lambda _: self._warn_of_idle_axis())

    def place(
        self,
        given: nn.Module,
        shard: bool | Sequence[type[nn.Module]],
        recomputes: bool = False,
        offload: bool = False,
        plan: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(given, nn.Module):
            raise InvalidArgumentError(
                f"run.model takes a torch.nn.Module, not a {type(given).__name__}",
                hint="put a lone parameter into one: `run.model(nn.ParameterList([scale]))`",
            )
        step, module = self._step, compiler.unwrap(given)
        step.active.forbid_in_turn("run.model")
        _refuse_unfit(module)
        parameters = self._parameters
        shards = next((placed.shards for placed in parameters.placed if placed.module() is module), None)
        if step.mesh.job.size > 1:
            entries = [f"{name} {list(t.shape)} in {t.dtype}" for name, t in _stored(module)]
            entries += [f"a frozen {name}" for name, p in module.named_parameters() if not p.requires_grad]
            hint = "build the model from the same settings on every rank"
            rule = "pass run.model the same model, but there is"
            require_same_lists(step.mesh.job.exchange, "model", entries, rule, hint, InvalidArgumentError)
        # One rank refuses what many would.
        lays_out = shard is not False or offload or plan is not None
        blocks = shard_units.find(module, True if shard is False else shard) if lays_out or recomputes else {}
        if plan is not None:
            tensor_plan.read(plan, module)
        if step.mesh.job.size > 1:
            self._refuse_foreign(module)
        divides = lays_out and (step.mesh.job.size > 1 or (offload and _can_offload(step)))
        extends = self._sharder is not None and self._sharder.extends(module, divides)

        def place_copy(twin: nn.Module) -> None:
            """On one rank a copy needs no placing, so no listener hears of this."""
            if steps.active is step:
                with step.events.model_placed.muted():
                    self.place(twin, shard, recomputes, offload, plan)

        with additions.noted(module, place_copy) if extends or divides else contextlib.nullcontext():
            if recomputes:
                recompute.attach(
                    module, shard_units.find(module, True if shard is False else shard, tied=True)
                )
            with self._recording.placing() as tape:
                if self._sharder is not None and extends:
                    self._sharder.extend(tape, module)
                elif divides:
                    from onemesh.step.models.sharding import Sharder  # FSDP takes a second to import

                    self._sharder = self._sharder or Sharder(step, parameters, self._undo)
                    shards = self._sharder.shard(tape, module, blocks, plan, offload)
                else:
                    materialize.to_device(step, tape, module)
            if module not in self._hooked:
                self._hooked.add(module)
                for handle in forward.attach(module):
                    self._undo.callback(handle.remove)
        if not step.alone:
            parameters.register(module, shards)
            step.events.model_placed(module)

    def _refuse_foreign(self, module: nn.Module) -> None:
        for name, parameter in module.named_parameters():
            if is_shard(parameter) and not (self._sharder and self._sharder.values.owns(parameter)):
                raise InvalidArgumentError(
                    f"run.model takes a whole model, but {name} is already split over the ranks, as by "
                    "`fully_shard`, `parallelize_module` or `om.to_global`",
                    hint="drop that call, pass `shard=True` or `tensor_plan=`, and arrange the ranks with "
                    "`--mesh`; or keep it, and train with `loss.backward()` and without run.model",
                )

    def _warn_of_idle_axis(self) -> None:
        ranks = self._step.mesh.tensor.size
        if self._step.passes.done == 1 and ranks > 1 and not (self._sharder and self._sharder.splits):
            self._step.notices.warn(
                "tensor axis",
                f"the mesh has tensor={ranks}, but no model is split along it, so {ranks} ranks do the same "
                "work. Pass `shard=True` or `tensor_plan=` to run.model, or leave the axis out.",
                category=SpeedWarning,
            )


def _can_offload(step: Step) -> bool:
    return step.device.device.type != "cpu" and not step.alone


def _stored(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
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
    for name, tensor in _stored(module):
        if nn.parameter.is_lazy(tensor):
            raise InvalidArgumentError(
                f"run.model needs every shape, but {name} belongs to a lazy module that has not run",
                hint="call the model once on an example before run.model",
            )
