"""Findings and notes that come from comparing the several ranks with each other."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

from onemesh._util.wording import name_ranks
from onemesh.tools.check.plain.cures import CURES, cure, framework
from onemesh.tools.check.plain.runs import Runs
from onemesh.tools.check.plain.trace import Facts, Step, Trace, divides_batches, drifts
from onemesh.tools.check.result import Note, Remark

_SURE = 16  # bits that two ranks do not draw alike by chance
CURES |= {
    "past the wrapper": {
        "": "call the DistributedDataParallel object itself, not its `.module` or the model from before it; "
        "move what other methods do into `forward`",
        "accelerate": "call the model that `accelerator.prepare` returned, and unwrap it only to save it",
        "fabric": "call the model that `fabric.setup` returned",
        "trainer": "call the `model` that `compute_loss` is given, not `self.model` or an unwrapped one",
    },
    "outside the wrapper": {
        "": "make it part of the module before that is wrapped, or give it a DDP wrapper of its own",
        "fsdp": "make it part of the module before `fully_shard` is applied to that",
        "accelerate": "pass its module to `accelerator.prepare` too, and call what that returns",
        "fabric": "pass its module to `fabric.setup` too, and call what that returns",
        "lightning": "make it an attribute of the LightningModule in `__init__`, in an `nn.ModuleList` or "
        "`nn.ParameterList` if there are several",
        "trainer": "make it part of the model before the Trainer gets that",
    },
    "never synced": {
        "": "run the step's last forward and backward outside `no_sync()`",
        "accelerate": "use `with accelerator.accumulate(model)`, which leaves the last backward to sync",
        "fabric": "pass `enabled=False` to `no_backward_sync` for the step's last backward",
    },
    "unused": {
        "": "pass `find_unused_parameters=True` to DistributedDataParallel, or freeze what is not used",
        "accelerate": "pass `kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)]`",
        "lightning": 'pass `strategy="ddp_find_unused_parameters_true"`',
        "trainer": "pass `ddp_find_unused_parameters=True`",
    },
    "own gradient": {
        "": "look for what changes `.grad` after backward, or a second backward past the wrapper"
    },
    "own rate": {
        "": "step the scheduler on all ranks, and give it a figure that was all-reduced",
    },
    "own weight": {"": "after the model is wrapped, load or change its weights on all ranks or on none"},
    "same noise": {
        "": "once the model and the sampler are made, call `torch.manual_seed(seed + rank)`",
        "accelerate": "once the model is made, call `set_seed(seed, device_specific=True)`",
        "fabric": "once the model is set up, call `torch.manual_seed(seed + fabric.global_rank)`",
        "lightning": "call `torch.manual_seed(seed + self.global_rank)` in `on_fit_start`",
        "trainer": "the Trainer gives all ranks one seed: call `set_seed(args.seed + args.process_index)` in "
        "a callback's `on_train_begin`",
    },
    "same generator": {"": "add the rank to the seed of the generator that this draw uses"},
    "empty rank": {
        "": "a rank's share may hold no item that counts: divide a summed loss by the count over all ranks, "
        "or by `count.clamp(min=1)`"
    },
    "not finite": {
        "": "look for a log, a root or a division of 0 there, or a learning rate that is too high"
    },
    "batch norm": {
        "": "for one device's statistics, use `nn.SyncBatchNorm.convert_sync_batchnorm(model)`",
        "lightning": "for one device's statistics, pass `sync_batchnorm=True` to the Trainer",
    },
    "schedule": {
        "": "step it once for each step of the optimizer",
        "accelerate": "multiply the schedule's length by `accelerator.num_processes`, unless it was counted in "
        "the batches of a loader before `prepare`",
    },
    "unfrozen": {
        "": "wrap the module again after unfreezing; or wrap it unfrozen, with `find_unused_parameters=True`, "
        "and freeze after wrapping"
    },
    "statistics": {
        "": "take them from a loader of all rows; or convert the model with "
        "`nn.SyncBatchNorm.convert_sync_batchnorm` before it is copied, and take them on all ranks"
    },
    "own buffer": {"": "all-reduce what it is updated from"},
}


def apart(runs: Runs) -> Iterator[Remark]:
    yield from _not_finite(runs.traces)
    if not runs.found("own-decision"):
        yield from _drift(runs.traces)


def judge(runs: Runs) -> Iterator[Remark]:
    if not (runs.found("same-rows") or divides_batches(runs.traces)):
        yield from _same_noise(runs.traces, runs.one)
    if "tensor parallel" not in runs.traces[0].seen:
        yield from _own_statistics(runs.traces)
    yield from _rates(runs.traces, runs.one)


def _not_finite(traces: list[Trace]) -> Iterator[Remark]:
    found = {
        rank: trace.seen["not finite"] for rank, trace in enumerate(traces) if "not finite" in trace.seen
    }
    if found:
        first = min(found.values(), key=lambda facts: facts["step"])
        ranks = [rank for rank, facts in found.items() if facts["step"] == first["step"]]
        message = f"the loss is {first['value']} at step {first['step'] + 1} on {name_ranks(ranks)}"
        cause = "empty rank" if len(ranks) < len(traces) and first["value"] == "nan" else "not finite"
        yield Remark("not-finite", first["where"], message, cure(cause, traces[0]))
    elif "scaler" not in traces[0].seen:
        for number, step in enumerate(traces[0].steps):
            if broken := [facts["name"] for facts in step.parameters if not facts["finite"]]:
                message = (
                    f"the gradient of {broken[0]} is not finite at step {number + 1}, though the loss is"
                )
                yield Remark(
                    "not-finite", (step.backwards or [step.where])[-1], message, cure("not finite", traces[0])
                )
                return


def _drift(traces: list[Trace]) -> Iterator[Remark]:
    for number, steps, apart in itertools.islice(drifts(traces), 1):
        # Through clipping, one that is not averaged makes all differ.
        apart.sort(key=lambda column: not column[0].get("frozen", True))
        where, why, cause = _why_apart(steps, apart[0])
        more = f" and {len(apart) - 1} more" if len(apart) > 1 else ""
        message = f"the ranks' copies of {apart[0][0]['name']}{more} differ after step {number + 1}: {why}"
        yield Remark("drift", where, message, cure(cause, traces[0]))


def _why_apart(steps: list[Step], column: tuple[Facts, ...]) -> tuple[str | None, str, str]:
    step, facts = steps[0], column[0]
    calls = [call for call in step.calls if call["root"] in facts["roots"]]
    if len({one["gradient"] for one in column}) == 1:
        if len({tuple(one.rates) for one in steps}) > 1:
            return step.where, "their learning rates differ", "own rate"
        return facts["where"], "they got the same gradient, so they differed before", "own weight"
    if "wrapper" not in facts:
        return facts["where"], "it is in no wrapper that would average its gradient", "outside the wrapper"
    if facts["frozen"]:
        why = "it was frozen when the wrapper was made, so that does not average its gradient"
        return facts["wrapper"], why, "unfrozen"
    through = [call for call in calls if call["syncs"] is not None]
    if not through:
        where = calls[0]["where"] if calls else (step.backwards or [step.where])[-1]
        why = f"the forward pass goes past the wrapper ({facts['wrapper']}), so no gradient is averaged"
        return where, why, "past the wrapper"
    if not through[-1]["syncs"]:
        why = "the last forward pass of the accumulation is under `no_sync`, so no gradient is averaged"
        return through[-1]["where"], why, "never synced"
    if len(through) < len(calls):
        where = next(call["where"] for call in calls if call["syncs"] is None)
        return where, "this forward pass goes past the wrapper", "past the wrapper"
    if unused := [
        one["name"] for own in steps for one in own.parameters if "wrapper" in one and not one["gradient"]
    ]:
        return facts["wrapper"], f"the wrapper waits for a gradient of {unused[0]}, which gets none", "unused"
    return step.where, "their gradients differ at the optimizer's step", "own gradient"


def _same_noise(traces: list[Trace], one: Trace | None) -> Iterator[Remark]:
    """The lines whose draws all ranks make alike, for rows of their own."""
    bits: dict[tuple[str | None, bool, bool], float] = defaultdict(float)
    for number, steps in enumerate(zip(*(trace.steps for trace in traces), strict=False)):
        alone = one.steps[number].draws if one is not None and number < len(one.steps) else {}
        for place, draw in steps[0].draws.items():
            batches = traces[0].passes[draw["pass"]]
            per_row = draw["shape"][:1] in [[len(marks)] for marks in batches.marks] and draw["shape"] != [1]
            if place in alone:
                per_row = alone[place]["shape"] != draw["shape"] or (
                    per_row and _in_turn(one, traces, number)
                )
            if per_row and batches.trains and not draw["shuffles"]:
                others = [step.draws.get(place, {}) for step in steps]
                if all(other.get("shape") == draw["shape"] for other in others):
                    alike = all(other["mark"] == draw["mark"] for other in others)
                    bits[draw["where"], draw["masks"], draw["own"]] += draw["bits"] if alike else -math.inf
    for (where, masks, own), sure in bits.items():
        if sure >= _SURE:
            seed = "" if own else _seed(traces)
            what = "masks" if masks else "random numbers"
            message = f"all {len(traces)} ranks draw the same {what} here, for different rows{seed}"
            hint = cure("same noise" if seed else "same generator", traces[0])
            yield (
                Note("same-dropout", where, message, hint)
                if masks
                else Remark("same-noise", where, message, hint)
            )
    marks = {trace.seen.get("dropout", {}).get("mark") for trace in traces}
    if len(marks) == 1 and None not in marks:
        message = f"all ranks draw the same dropout masks{_seed(traces)}. That seldom matters"
        yield Note("same-dropout", traces[0].seen["dropout"]["where"], message, cure("same noise", traces[0]))


def _in_turn(one: Trace | None, traces: list[Trace], number: int) -> bool:
    return one is not None and len(one.steps[number].backwards) > len(traces[0].steps[number].backwards)


def _seeds(traces: list[Trace]) -> set[int | None]:
    return {trace.seen.get("seed", {}).get("value") for trace in traces}


def _seed(traces: list[Trace]) -> str:
    seed = traces[0].seen.get("seed")
    return f": they have one seed ({seed['where']})" if seed and len(_seeds(traces)) == 1 else ""


def _own_statistics(traces: list[Trace]) -> Iterator[Remark]:
    trace = traces[0]
    if facts := trace.seen.get("batch norm"):
        message = "BatchNorm takes its statistics from each rank's own rows"
        yield Remark("batch-norm", facts["where"], message, cure("batch norm", trace))
    if facts := trace.seen.get("statistics"):
        loader = trace.loaders[facts["loader"]]
        if (loader.get("divided") or {}).get("num_replicas", 1) > 1 or not loader["own"]:
            message = "BatchNorm's running statistics are taken here from each rank's own rows"
            yield Remark("batch-norm", facts["where"], message, cure("statistics", trace))
    for steps in zip(*(trace.steps for trace in traces), strict=False):
        for name, facts in steps[0].buffers.items():
            if any(step.buffers.get(name, facts)["mark"] != facts["mark"] for step in steps):
                message = f"the buffer {facts['name']} differs between the ranks; DDP keeps only rank 0's"
                yield Remark("own-buffer", facts["where"], message, cure("own buffer", trace))
                return


def _rates(traces: list[Trace], one: Trace | None) -> Iterator[Remark]:
    n, seen = len(traces), traces[0].seen
    pairs = list(zip(traces[0].steps, one.steps if one else (), strict=False))
    rates = [(at, a, b) for at, (x, y) in enumerate(pairs) for a, b in zip(x.rates, y.rates, strict=False)]
    apart = [(at, a, b) for at, a, b in rates if not math.isclose(a, b, rel_tol=1e-6)]
    values = (
        f"{apart[0][1]:g} on {n} ranks and {apart[0][2]:g} on one at step {apart[0][0] + 1}" if apart else ""
    )
    counts = [
        max(t.seen["schedule"]["counts"].values()) if t and "schedule" in t.seen else 1
        for t in (traces[0], one)
    ]
    if counts[0] == n * counts[1] and (one is not None or framework(traces[0]) == "accelerate"):
        message = f"the scheduler steps {n} times for each step, once per rank"
        message += f": the rate is {values}" if values else ""
        # A length that was counted in undivided batches is N times too long on one rank, and right on N.
        meant = not apart or any(
            facts.get("counted") and not facts["passes"] for facts in traces[0].loaders.values()
        )
        if apart or len({tuple(step.rates) for step in traces[0].steps}) == 1:
            kind = Note if meant else Remark
            yield kind("scheduler", seen["schedule"]["where"], message, cure("schedule", traces[0]))
    elif apart:
        at, mine, theirs = apart[0]
        scaled = any(math.isclose(mine, theirs * power, rel_tol=1e-6) for power in (n, math.sqrt(n), 1 / n))
        message = f"the learning rate is {'scaled by the ranks: ' if scaled else ''}{values}"
        where = seen.get("optimizer", {}).get("where") if scaled else None
        yield Note("learning-rate", where or traces[0].steps[at].where, message)
