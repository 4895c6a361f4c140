"""What should be each rank's own but is not, or the reverse: random numbers, statistics and schedules."""

import math
from collections import defaultdict
from collections.abc import Iterator

from onemesh.tools.check import replays
from onemesh.tools.check.findings import Cure, diagnosis, framework
from onemesh.tools.check.runner import Check
from onemesh.tools.check.trace import CallSite, Draw, Kind, Note, Step, Trace, divides_batches
from onemesh.tools.report import Finding

_SURE = 16  # bits that two ranks do not draw alike by chance
CURES = {
    "same noise": Cure(
        "once the model and the sampler are made, call `torch.manual_seed(seed + rank)`",
        accelerate="once the model is made, call `set_seed(seed, device_specific=True)`",
        fabric="once the model is set up, call `torch.manual_seed(seed + fabric.global_rank)`",
        lightning="call `torch.manual_seed(seed + self.global_rank)` in `on_fit_start`",
        trainer="the Trainer gives all ranks one seed: call `set_seed(args.seed + args.process_index)` in a "
        "callback's `on_train_begin`",
    ),
    "same generator": "add the rank to the seed of the generator that this draw uses",
    "batch norm": Cure(
        "for one device's statistics, use `nn.SyncBatchNorm.convert_sync_batchnorm(model)`",
        lightning="for one device's statistics, pass `sync_batchnorm=True` to the Trainer",
    ),
    "statistics": "take them from a loader of all rows; or convert the model with "
    "`nn.SyncBatchNorm.convert_sync_batchnorm` before it is copied, and take them on all ranks",
    "own buffer": "all-reduce what it is updated from",
    "schedule": Cure(
        "step it once for each step of the optimizer",
        accelerate="multiply the schedule's length by `accelerator.num_processes`, unless it was counted in "
        "the batches of a loader before `prepare`",
    ),
}


@diagnosis(Kind.DISTRIBUTED)
def same_noise(check: Check) -> Iterator[Finding]:
    """The lines whose draws all ranks make alike, for rows of their own."""
    if check.found("same-rows") or divides_batches(check.traces):
        return
    alone = one.trace.steps if (one := replays.replay(check)) else []
    bits: dict[tuple[CallSite, bool, bool], float] = defaultdict(float)
    for number, steps in replays.each_step(check.traces):
        for name, draw in steps[0].draws.items():
            draws = [step.draws[name] for step in steps if name in step.draws]
            has_twins = [other.shape for other in draws] == [draw.shape] * len(steps)
            if has_twins and _is_per_row(name, draw, steps[0], alone[number] if alone[number:] else Step()):
                alike = all(other.checksum == draw.checksum for other in draws)
                bits[draw.where, draw.is_mask, draw.own_generator] += draw.bits if alike else -math.inf
    for (where, is_mask, own_generator), sure in bits.items():
        if sure >= _SURE:
            seed = "" if own_generator else _one_seed(check.traces)
            level, kind = (Note, "same-dropout") if is_mask else (Finding, "same-noise")
            what = "masks" if is_mask else "random numbers"
            message = f"all {len(check.traces)} ranks draw the same {what} here, for different rows{seed}"
            yield level(kind, message, where, CURES["same noise" if seed else "same generator"])
    masks = [trace.seen.get("dropout") for trace in check.traces]
    if masks[0] and all(mask and mask.value == masks[0].value for mask in masks):
        message = f"all ranks draw the same dropout masks{_one_seed(check.traces)}. That seldom matters"
        yield Note("same-dropout", message, masks[0].where, CURES["same noise"])


def _is_per_row(name: str, draw: Draw, step: Step, alone: Step) -> bool:
    """Whether each row of a training batch gets numbers of its own. `alone` is the step on one rank."""
    if not draw.during.trains or draw.is_permutation:
        return False
    fits_a_batch = draw.shape != [1] and draw.shape[:1] in [[len(rows)] for rows in draw.during.checksums]
    if name not in alone.draws:
        return fits_a_batch
    in_turn = len(alone.backwards) > len(step.backwards)
    return alone.draws[name].shape != draw.shape or (fits_a_batch and in_turn)


def _one_seed(traces: list[Trace]) -> str:
    """Words on the ranks' last seed, if it is the same on all."""
    last = [trace.seeds[-1] for trace in traces if trace.seeds]
    is_shared = len(last) == len(traces) and len({seed for seed, _ in last}) == 1
    return f": they have one seed ({last[0][1]})" if is_shared else ""


@diagnosis(Kind.DISTRIBUTED)
def own_statistics(check: Check) -> Iterator[Finding]:
    """BatchNorm, and other buffers that each rank updates from its own rows."""
    trace = check.trace
    if "tensor parallel" in trace.seen:
        return
    if seen := trace.seen.get("batch norm"):
        message = "BatchNorm takes its statistics from each rank's own rows"
        yield Finding("batch-norm", message, seen.where, CURES["batch norm"])
    if (seen := trace.seen.get("running statistics")) and trace.loaders[seen.value].is_divided:
        message = "BatchNorm's running statistics are taken here from each rank's own rows"
        yield Finding("batch-norm", message, seen.where, CURES["statistics"])
    for _, steps in replays.each_step(check.traces):
        for key, (name, where, checksum) in steps[0].buffers.items():
            if any(step.buffers[key][2] != checksum for step in steps if key in step.buffers):
                message = f"the buffer {name} differs between the ranks; DDP keeps only rank 0's"
                yield Finding("own-buffer", message, where, CURES["own buffer"])
                return


@diagnosis(Kind.DISTRIBUTED)
def learning_rates(check: Check) -> Iterator[Finding]:
    """A scheduler that steps once per rank, or a rate that depends on their number."""
    n, trace, one = len(check.traces), check.trace, replays.replay(check)
    apart = [
        (number, mine, theirs)
        for number, steps in replays.each_step([trace, one.trace if one else Trace()])
        for mine, theirs in zip(steps[0].rates, steps[1].rates, strict=False)
        if not math.isclose(mine, theirs, rel_tol=1e-6)
    ]
    number, mine, theirs = apart[0] if apart else (0, 0.0, 0.0)
    values = f"{mine:g} on {n} ranks and {theirs:g} on one at step {number + 1}"
    is_comparable = one is not None or framework(trace) == "accelerate"
    if is_comparable and _scheduler_steps(trace) == n * _scheduler_steps(one.trace if one else Trace()):
        message = f"the scheduler steps {n} times for each step, once per rank"
        message += f": the rate is {values}" if apart else ""
        # A length that was counted in undivided batches is N times too long on one rank, and right on N.
        counted = any(loader.length_asked and not loader.passes for loader in trace.loaders.values())
        level = Finding if apart and not counted else Note
        if apart or len({tuple(step.rates) for step in trace.steps}) == 1:
            yield level("scheduler", message, trace.seen["scheduler"].where, CURES["schedule"])
    elif apart:
        scaled = any(math.isclose(mine, theirs * power, rel_tol=1e-6) for power in (n, math.sqrt(n), 1 / n))
        where = trace.seen["optimizer"].where if scaled and "optimizer" in trace.seen else None
        message = f"the learning rate is {'scaled by the ranks: ' if scaled else ''}{values}"
        yield Note("learning-rate", message, where or trace.steps[number].where)


def _scheduler_steps(trace: Trace) -> int:
    """The most that one scheduler has taken for one step of the optimizer."""
    return int(max(trace.seen["scheduler"].value.values())) if "scheduler" in trace.seen else 1
