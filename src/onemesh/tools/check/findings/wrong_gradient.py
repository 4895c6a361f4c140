"""Whether the ranks' gradient is one device's, and if not, which term of the loss is at fault."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from onemesh.tools.check import replays
from onemesh.tools.check.compare import is_beyond_rounding
from onemesh.tools.check.findings import Cure, diagnosis
from onemesh.tools.check.runner import Check, Recording
from onemesh.tools.check.trace import CallSite, Kind, Note, Step, Term, Trace, divides_batches
from onemesh.tools.report import Finding

_LIMIT = 1e-4  # the relative difference that is rounding in float32
# By the key of its cure, a cause's kind and words.
_CAUSES = {
    "token mean": ("token-mean", "each rank divides by its own count of tokens, so they do not weigh alike"),
    "sum": ("summed-loss", "the loss is a sum over a rank's rows, and the ranks are averaged"),
    "scaled": ("scaled-loss", "the loss is scaled by the number of ranks"),
    "padding": ("padding", "padding reaches the loss, and each rank pads to its own longest row"),
    "compares rows": ("compares-rows", "this compares a rank's rows, or uses a statistic of them"),
    "gather": ("gather", "this gather carries no gradient back to the other ranks' rows"),
    "accumulation": ("accumulation", "the accumulated parts are summed, and one rank has more of them"),
    "clipping": ("clipping", "each rank clips its own gradient, before they are averaged"),
    "summed gradients": ("scaled-gradient", "the losses agree, but the gradients are not averaged once"),
    "backward": ("gradient", "the losses agree, so backward or what follows it differs"),
}
CURES = {
    "token mean": Cure(
        "sum the loss, all-reduce the count of items over the step's batches, and call backward on "
        "`loss_sum * world_size / count`",
        accelerate="sum the loss, take `count = accelerator.reduce(count)` over the step's batches, and pass "
        "`loss_sum * accelerator.num_processes / count` to backward",
        lightning="sum the loss, and return `loss_sum / self.all_gather(count).float().mean()`",
        fabric="sum the loss, and pass `loss_sum / fabric.all_reduce(count.float())` to backward",
        trainer="give the Trainer a `compute_loss_func(outputs, labels, num_items_in_batch)` that divides "
        "the summed loss by `num_items_in_batch`, in place of the model's mean or your `compute_loss`",
    ),
    "trainer's count": "pass `average_tokens_across_devices=True` to TrainingArguments",
    "trainer's function": "in `compute_loss_func`, divide the summed loss by `num_items_in_batch`",
    "sum": Cure(
        "take the mean over rows, or multiply the loss by `world_size`",
        accelerate="take the mean over rows, or multiply the loss by `accelerator.num_processes`",
        lightning="take the mean over rows, or multiply the loss by `self.trainer.world_size`",
        trainer="take the mean over rows, or multiply the loss by `self.args.world_size`",
    ),
    "scaled": "the ranks' gradients are averaged already: leave the number of ranks out of the loss",
    "summed gradients": "divide the all-reduced gradients by the number of ranks, and only once",
    "accumulation": "divide each part's loss by the number of parts that this rank accumulates",
    "gather": Cure(
        "gather with `torch.distributed.nn.functional.all_gather`, which carries gradients back",
        lightning="gather with `self.all_gather(x, sync_grads=True)`",
        fabric="gather with `fabric.all_gather(x, sync_grads=True)`",
    ),
    "compares rows": Cure(
        "compute it from all ranks' rows, gathered by `torch.distributed.nn.functional.all_gather`",
        lightning="compute it from all ranks' rows, gathered by `self.all_gather(x, sync_grads=True)`",
    ),
    "padding": "mask the padding in the model and in the loss, or pad all batches to one length",
    "clipping": "clip once per step, after the gradients are averaged, with one limit for any rank count",
    "backward": "look for a gradient hook, a detached statistic of the batch, or a use of the rank",
}


@dataclass
class _Pair:
    """A step on one rank, and on each of the several."""

    number: int
    one: Step
    ranks: Sequence[Step]
    limit: float

    @property
    def error(self) -> float:
        """The largest relative difference in a gradient, or in their norm before clipping."""
        if self.one.norm and self.ranks[0].norm is not None:
            return max(self.one.error, abs(self.ranks[0].norm / self.one.norm - 1))
        return self.one.error

    @property
    def factor(self) -> float | None:
        """By how much the ranks' gradient is larger, if nothing else differs."""
        if self.one.residual is None or self.one.residual > max(self.limit, 1e-3):
            return None
        return self.ranks[0].norm / self.one.norm if self.one.norm and self.ranks[0].norm else self.one.scale

    def is_close(self, value: float | None, other: float) -> bool:
        return value is not None and math.isclose(value, other, rel_tol=self.limit, abs_tol=1e-12)


@diagnosis(Kind.DISTRIBUTED)
def gradients(check: Check) -> Iterator[Finding]:
    """Replay the steps on one rank, and explain the first whose gradient differs."""
    many, summary = check.recording, check.summary
    if obstacle := _obstacle(many):
        yield obstacle
    if obstacle or (replay := replays.replay(check)) is None:
        return
    # In an epoch that was cut, steps that are taken in turn would end at other batches.
    steps = min(many.steps, many.plan.steps) if replay.plan.in_turn else many.steps
    pairs, left_out = _pairs(many.traces, replay, steps)
    yield from left_out[:1] or _ended_early(replay, steps)
    yield from _notes(pairs[0], replay.trace) if pairs else ()
    apart = [pair for pair in pairs if pair.error > pair.limit]
    if apart and apart[0].error < 0.2 and _first_wrong_term(apart[0]) is None:
        noise = {number: step.error for number, step in enumerate(replays.nudged(check, replay).steps)}
        summary.amplifies = True
        apart = [p for p in apart if is_beyond_rounding(p.error, p.limit, noise.get(p.number, 0))]
    finding = _explain(apart[0], many.trace, replay.trace) if apart else None
    if finding:
        yield finding
    if pairs and not isinstance(finding, Note):
        summary.steps, summary.largest = len(pairs), min(max(pair.error for pair in pairs), 1e300)
        summary.compared = {"gradients": sum(len(pair.one.parameters) for pair in pairs), **summary.compared}


def _not_compared(
    why: str, where: CallSite = None, hint: str | None = None, what: str = "gradients were"
) -> Note:
    return Note("not-compared", f"{what} not compared: {why}", where, hint)


def _obstacle(many: Recording) -> Note | None:
    """Why no replay would help."""
    if not many.steps:
        trains = bool(many.trace.step.backwards)
        return _not_compared("no `torch.optim.Optimizer` steps" if trains else "the script does not train")
    if seen := next((trace.seen["unjoinable"] for trace in many.traces if "unjoinable" in trace.seen), None):
        return _not_compared(seen.value, seen.where)
    return _not_compared("the ranks have no common one") if replays.first_drift(many.traces) else None


def _ended_early(replay: Recording, steps: int) -> Iterator[Note]:
    one = replay.trace
    what = f"steps after {len(one.steps)} were" if one.steps else "gradients were"
    if len(one.steps) >= steps or "not finite" in one.seen:
        return
    if seen := one.seen.get("unjoinable"):
        yield _not_compared(seen.value, seen.where, what=what)
    elif not replay.outcome.ok:
        hint = "the script must take its batch size from the batch, and run with a world size of 1"
        yield _not_compared(f"on one rank: {replay.error}", hint=hint, what=what)
    elif not one.steps or "accumulates" in one.seen:
        yield _not_compared("one rank takes other steps than the several", what=what)


def _pairs(traces: list[Trace], replay: Recording, steps: int) -> tuple[list[_Pair], list[Note]]:
    """The steps that can be compared, and why each of the others cannot."""
    limit, pairs, left_out = max(_LIMIT, *(4 * trace.eps for trace in (*traces, replay.trace))), [], []
    broken = {trace.seen["not finite"].step for trace in traces if "not finite" in trace.seen}
    for number, (one, *ranks) in replays.each_step([replay.trace, *traces]):
        if number in (steps, *broken) or not all(p.finite for step in ranks for p in step.parameters):
            break
        pair = _Pair(number, one, ranks, limit)
        if mismatch := _mismatch(pair, traces, replay.plan.in_turn):
            left_out.append(_not_compared(*mismatch, what=f"step {number + 1} was"))
        else:
            pairs.append(pair)
    return pairs, left_out


def _mismatch(pair: _Pair, traces: list[Trace], in_turn: bool) -> tuple[str, CallSite] | None:
    """What shows that the one rank did not work on the ranks' rows."""
    one, ranks = pair.one, pair.ranks
    where = one.forwards[0].where if one.forwards else one.where
    if [p.shape for p in one.parameters] != [p.shape for p in ranks[0].parameters]:
        return "the optimizer has other parameters on one rank", one.where
    if len(one.backwards) != len(ranks[0].backwards) * (len(ranks) if in_turn else 1):
        return "one rank calls backward another number of times than each of the several", one.where
    if not any(batches.trains for batches in traces[0].passes):
        theirs = sorted(row for step in ranks for forward in step.forwards for row in forward.rows)
        mine = sorted(row for forward in one.forwards for row in forward.rows)
        if not theirs or not (theirs == mine or (divides_batches(traces) and set(theirs) == set(mine))):
            return "its rows come from no DataLoader, and one rank does not get those of the several", where
    elif not in_turn and "tensor parallel" not in traces[0].seen and all(s.forwards for s in (one, *ranks)):
        sizes = list(zip(*(map(math.prod, step.forwards[0].shapes) for step in (one, *ranks)), strict=False))
        if sizes and not any(alone >= sum(several) for alone, *several in sizes):
            return "on one rank, the model is not given all rows of the joined batch", where
    if one.unmatched_draws and one.error > _LIMIT:
        why = "the random numbers that are drawn here cannot be matched with the ranks' rows"
        return why, one.unmatched_draws[0]
    return None


def _first_wrong_term(pair: _Pair) -> tuple[Term, list[Term]] | None:
    """The first term whose share in one rank's loss is not the mean of its shares in the ranks' losses."""
    mine, *theirs = (step.used_terms for step in (pair.one, *pair.ranks))
    if any([term.where for term in own] != [term.where for term in mine] for own in theirs):
        return None
    for term, *several in zip(mine, *theirs, strict=True):
        shares = [one.value * one.factor for one in several]
        tolerance = max(pair.limit / 20, 1e-5) * fmean(map(abs, shares))
        if abs(fmean(shares) - term.value * term.factor) > tolerance:
            return term, several
    return None


def _explain(pair: _Pair, many: Trace, one: Trace) -> Finding:
    """The cause of a difference, or a note if the replay may have made it."""
    cause, where = _cause_in_the_loss(pair) or _cause_in_backward(pair)
    if "own generator" in one.seen and cause in ("compares rows", "padding", "backward"):
        why = "they differ, but the loop draws from a generator of its own, which the check cannot replay"
        return _not_compared(why, where, "draw with torch, or with the functions of `np.random` and `random`")
    if note := _fixed_number(pair, cause, many, one):
        return note
    worst, factor = max(pair.one.parameters, key=lambda parameter: parameter.error), pair.factor
    if factor is not None and abs(factor - 1) > pair.limit:
        how = f"the gradient is {factor:.3g} times one device's"
    elif worst.factor:
        how = f"the gradient of {worst.name} is {worst.factor:.3g} times one device's"
    else:
        how = f"the gradient of {worst.name} is {worst.error:.1e} (relative) from one device's"
    kind, why = _CAUSES[cause]
    if cause == "token mean" and "trainer" in many.seen:
        counts_all_tokens, has_function = many.seen["trainer"].value
        cause = "trainer's function" if has_function else cause
        cause = cause if counts_all_tokens else "trainer's count"
    return Finding(kind, f"{why}: at step {pair.number + 1} {how}", where, CURES[cause])


def _fixed_number(pair: _Pair, cause: str, many: Trace, one: Trace) -> Note | None:
    """The one rank has a larger batch and fewer ranks than a number in the script says."""
    parts = len(pair.ranks[0].backwards)
    rows = {len(batch) for batches in many.passes if batches.trains for batch in batches.checksums[:1]}
    sizes = {size * count for size in rows for count in (1, parts)} - {1, parts}
    for divisor, where in pair.one.divisors if pair.is_close(pair.factor, 1 / len(pair.ranks)) else ():
        if cause == "sum" and any(math.isclose(divisor, size) for size in sizes):
            why = "the loss is divided by one rank's batch size, which the joined batch exceeds"
            return _not_compared(why, where, "divide by the batch's rows, as `len(x)`")
        if "fixed world size" in one.seen and math.isclose(divisor * len(pair.ranks), 1):
            why = "the loss is multiplied by what may be a fixed number of ranks"
            return _not_compared(why, where, "use `dist.get_world_size()`")
    return None


def _cause_in_the_loss(pair: _Pair) -> tuple[str, CallSite] | None:
    if (found := _first_wrong_term(pair)) is None:
        return None
    (term, several), step = found, pair.ranks[0]
    values, items = [one.value for one in several], [one.items for one in several]
    weigh_alike = all(math.isclose(one.factor, several[0].factor, rel_tol=1e-6) for one in several)
    weighted = sum(one.value * one.items for one in several if one.items) / (sum(items) or 1)
    sums, averages = pair.is_close(sum(values), term.value), pair.is_close(fmean(values), term.value)
    if (sums and not weigh_alike) or (len(set(items)) > 1 and pair.is_close(weighted, term.value)):
        return "token mean", term.where
    own = Counter(step.divisors) - Counter(pair.one.divisors)  # those that depend on the number of ranks
    divided = [where for divisor, where in own if divisor > 1]
    if sums and pair.is_close(several[0].factor, term.factor) and not divided:
        return "sum", term.where
    if (sums or averages) and weigh_alike:
        return "scaled", (divided or [where for _, where in own] or step.backwards)[0]
    forwards = [one.forwards[0] for one in (pair.one, *pair.ranks) if one.forwards]
    if len({str([shape[1:] for shape in forward.shapes]) for forward in forwards}) > 1:
        return "padding", term.where
    return None if step.gathers else ("compares rows", term.where)


def _cause_in_backward(pair: _Pair) -> tuple[str, CallSite]:
    n, step = len(pair.ranks), pair.ranks[0]
    if step.gathers:
        return "gather", next((where for where, attached in step.gathers if attached), step.gathers[0][0])
    if len(pair.one.backwards) > len(step.backwards):
        return "accumulation", next((term.where for term in step.used_terms), step.last_backward)
    if step.norm is not None and not all(pair.is_close(own.norm, step.norm) for own in pair.ranks):
        return "clipping", step.clipped_at
    if pair.is_close(pair.factor, n) or pair.is_close(pair.factor, 1 / n):
        return "summed gradients", step.where
    return "backward", step.last_backward


def _notes(first: _Pair, one: Trace) -> Iterator[Note]:
    """What one device would do too."""
    if "half" in one.seen:
        message = f"in {one.seen['half'].value[0]}, a difference below {first.limit:.0e} passes as rounding"
        yield Note("precision", message, None, "check in float32 to see smaller faults")
    terms, backwards = first.ranks[0].used_terms, first.ranks[0].backwards
    is_one_line = len({term.where for term in terms}) == len(set(backwards)) == 1
    accumulates = is_one_line and len(terms) == len(backwards) > 1
    undivided = all(term.name != "sum" and term.factor == 1 for term in terms) and "scaler" not in one.seen
    if accumulates and undivided and _first_wrong_term(first) is None:
        message = (
            f"{len(terms)} accumulated losses are added undivided, so the gradient is that many times the "
            "one of a single large batch"
        )
        yield Note("undivided", message, backwards[0], CURES["accumulation"])
