"""Whether the ranks' weights stay the same, and finite."""

from collections.abc import Iterator, Sequence

from onemesh._util.wording import name_ranks
from onemesh.tools.check.findings import Cure, diagnosis
from onemesh.tools.check.replays import first_drift
from onemesh.tools.check.runner import Check
from onemesh.tools.check.trace import CallSite, Kind, Parameter, Step
from onemesh.tools.report import Finding

CURES = {
    "past the wrapper": Cure(
        "call the DistributedDataParallel object itself, not its `.module` or the model from before it; move "
        "what other methods do into `forward`",
        accelerate="call the model that `accelerator.prepare` returned, and unwrap it only to save it",
        fabric="call the model that `fabric.setup` returned",
        trainer="call the `model` that `compute_loss` is given, not `self.model` or an unwrapped one",
    ),
    "outside the wrapper": Cure(
        "make it part of the module before that is wrapped, or give it a DDP wrapper of its own",
        fsdp="make it part of the module before `fully_shard` is applied to that",
        accelerate="pass its module to `accelerator.prepare` too, and call what that returns",
        fabric="pass its module to `fabric.setup` too, and call what that returns",
        lightning="make it an attribute of the LightningModule in `__init__`, in an `nn.ModuleList` or "
        "`nn.ParameterList` if there are several",
        trainer="make it part of the model before the Trainer gets that",
    ),
    "never synced": Cure(
        "run the step's last forward and backward outside `no_sync()`",
        accelerate="use `with accelerator.accumulate(model)`, which leaves the last backward to sync",
        fabric="pass `enabled=False` to `no_backward_sync` for the step's last backward",
    ),
    "unused": Cure(
        "pass `find_unused_parameters=True` to DistributedDataParallel, or freeze what is not used",
        accelerate="pass `kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)]`",
        lightning='pass `strategy="ddp_find_unused_parameters_true"`',
        trainer="pass `ddp_find_unused_parameters=True`",
    ),
    "unfrozen": "wrap the module again after unfreezing; or wrap it unfrozen, with "
    "`find_unused_parameters=True`, and freeze after wrapping",
    "own gradient": "look for what changes `.grad` after backward, or a second backward past the wrapper",
    "own rate": "step the scheduler on all ranks, and give it a figure that was all-reduced",
    "own weight": "after the model is wrapped, load or change its weights on all ranks or on none",
    "empty rank": "a rank's share may hold no item that counts: divide a summed loss by the count over all "
    "ranks, or by `count.clamp(min=1)`",
    "not finite": "look for a log, a root or a division of 0 there, or a learning rate that is too high",
}


@diagnosis(Kind.DISTRIBUTED)
def not_finite(check: Check) -> Iterator[Finding]:
    """The first loss that is NaN or infinite, or else the first such gradient."""
    if losses := {
        rank: t.seen["not finite"] for rank, t in enumerate(check.traces) if "not finite" in t.seen
    }:
        first = min(losses.values(), key=lambda seen: seen.step)
        ranks = [rank for rank, seen in losses.items() if seen.step == first.step]
        message = f"the loss is {first.value} at step {first.step + 1} on {name_ranks(ranks)}"
        cause = "empty rank" if len(ranks) < len(check.traces) and first.value == "nan" else "not finite"
        yield Finding("not-finite", message, first.where, CURES[cause])
    elif "scaler" not in check.trace.seen:
        for number, step in enumerate(check.trace.steps, 1):
            if broken := [parameter.name for parameter in step.parameters if not parameter.finite]:
                message = f"the gradient of {broken[0]} is not finite at step {number}, though the loss is"
                yield Finding("not-finite", message, step.last_backward, CURES["not finite"])
                return


@diagnosis(Kind.DISTRIBUTED)
def drift(check: Check) -> Iterator[Finding]:
    """The first weight whose copies differ, unless a rank's own decision explains that."""
    if check.found("own-decision") or (found := first_drift(check.traces)) is None:
        return
    number, steps, apart = found
    # Through clipping, one that is not averaged makes all differ.
    copies = min(apart, key=lambda by_rank: by_rank[0].wrapper is not None and not by_rank[0].frozen)
    where, why, cause = _why(steps, copies)
    more = f" and {len(apart) - 1} more" if len(apart) > 1 else ""
    message = f"the ranks' copies of {copies[0].name}{more} differ after step {number + 1}: {why}"
    yield Finding("drift", message, where, CURES[cause])


def _why(steps: Sequence[Step], copies: Sequence[Parameter]) -> tuple[CallSite, str, str]:
    """The line, the words and the key of the cure. Both arguments are by rank."""
    step, parameter = steps[0], copies[0]
    if len({copy.gradient for copy in copies}) == 1:
        if len({tuple(one.rates) for one in steps}) > 1:
            return step.where, "their learning rates differ", "own rate"
        return parameter.where, "they got the same gradient, so they differed before", "own weight"
    if parameter.wrapper is None:
        return parameter.where, "it is in no wrapper that would average its gradient", "outside the wrapper"
    if parameter.frozen:
        why = "it was frozen when the wrapper was made, so that does not average its gradient"
        return parameter.wrapper, why, "unfrozen"
    forwards = [forward for forward in step.forwards if forward.module in parameter.modules]
    through, past = [f for f in forwards if f.syncs is not None], [f for f in forwards if f.syncs is None]
    if not through:
        why = f"the forward pass goes past the wrapper ({parameter.wrapper}), so no gradient is averaged"
        return past[0].where if past else step.last_backward, why, "past the wrapper"
    if not through[-1].syncs:
        why = "the last forward pass of the accumulation is under `no_sync`, so no gradient is averaged"
        return through[-1].where, why, "never synced"
    if past:
        return past[0].where, "this forward pass goes past the wrapper", "past the wrapper"
    wrapped = (other for one in steps for other in one.parameters if other.wrapper is not None)
    if unused := next((other.name for other in wrapped if not other.gradient), None):
        return parameter.wrapper, f"the wrapper waits for a gradient of {unused}, which gets none", "unused"
    return step.where, "their gradients differ at the optimizer's step", "own gradient"
