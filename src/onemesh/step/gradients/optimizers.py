"""Hooks on every optimizer's step, so that optimizers need no wrapper."""

import contextlib
import weakref
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from onemesh._torch import compiler
from onemesh._util.shards import is_shard
from onemesh.errors import InvalidArgumentError
from onemesh.step.current.step import Step
from onemesh.step.gradients.backward import Backward


def attach(step: Step, backward: Backward, undo: contextlib.ExitStack) -> None:
    """Hook all optimizers."""
    seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def before(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        step.events.optimizer_steps(optimizer)
        if (backward.unfinished or backward.dropped) and not step.passes.running:
            raise InvalidArgumentError(
                "an optimizer stepped before the last microbatch, on a part of the gradient",
                hint="let the loop over `run.microbatches` run to its end, and step after it",
            )
        backward.scaler.before_step(p for group in optimizer.param_groups for p in group["params"])
        for shards in backward.parameters.shards:
            shards.put_away()
        if optimizer not in seen and not step.alone:
            seen.add(optimizer)
            _check(step, backward, optimizer)

    def after(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        step.events.optimizer_stepped(optimizer)

    undo.callback(register_optimizer_step_pre_hook(compiler.uncompiled(before)).remove)
    undo.callback(register_optimizer_step_post_hook(compiler.uncompiled(after)).remove)


def _check(step: Step, backward: Backward, optimizer: Optimizer) -> None:
    strangers = [
        p for group in optimizer.param_groups for p in group["params"] if backward.parameters.owner(p) is None
    ]
    if any(getattr(p, "replaced_by_run", False) for p in strangers):
        raise InvalidArgumentError(
            "this optimizer holds parameters that run.model has since replaced, so it would train nothing",
            hint="make the optimizer after `run.model`",
        )
    if not step.exact and step.passes.done and any(p.grad is not None and not is_shard(p) for p in strangers):
        step.notices.warn(
            "stranger",
            "this optimizer updates a tensor that belongs to no placed model, so each rank has only its own "
            "part of the gradient. Make it an nn.Parameter of a module, and pass that to `run.model`.",
        )
