"""Whether the ranks' gradient is one device's, and if not, which term of the loss is at fault."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from onemesh.tools.check.plain.cures import CURES, cure
from onemesh.tools.check.plain.runs import Run, Runs
from onemesh.tools.check.plain.trace import Facts, Step, Trace, divides_batches, drifts
from onemesh.tools.check.result import Note, Remark, last_error

_MARGIN = 8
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
CURES |= {
    "token mean": {
        "": "sum the loss, all-reduce the count of items over the step's batches, and call backward on "
        "`loss_sum * world_size / count`",
        "accelerate": "sum the loss, take `count = accelerator.reduce(count)` over the step's batches, and "
        "pass `loss_sum * accelerator.num_processes / count` to backward",
        "lightning": "sum the loss, and return `loss_sum / self.all_gather(count).float().mean()`",
        "fabric": "sum the loss, and pass `loss_sum / fabric.all_reduce(count.float())` to backward",
        "trainer": "give the Trainer a `compute_loss_func(outputs, labels, num_items_in_batch)` that divides "
        "the summed loss by `num_items_in_batch`, in place of the model's mean or your `compute_loss`",
    },
    "trainer's count": {"trainer": "pass `average_tokens_across_devices=True` to TrainingArguments"},
    "trainer's function": {
        "trainer": "in `compute_loss_func`, divide the summed loss by `num_items_in_batch`"
    },
    "sum": {
        "": "take the mean over rows, or multiply the loss by `world_size`",
        "accelerate": "take the mean over rows, or multiply the loss by `accelerator.num_processes`",
        "lightning": "take the mean over rows, or multiply the loss by `self.trainer.world_size`",
        "trainer": "take the mean over rows, or multiply the loss by `self.args.world_size`",
    },
    "scaled": {"": "the ranks' gradients are averaged already: leave the number of ranks out of the loss"},
    "summed gradients": {"": "divide the all-reduced gradients by the number of ranks, and only once"},
    "accumulation": {"": "divide each part's loss by the number of parts that this rank accumulates"},
    "gather": {
        "": "gather with `torch.distributed.nn.functional.all_gather`, which carries gradients back",
        "lightning": "gather with `self.all_gather(x, sync_grads=True)`",
        "fabric": "gather with `fabric.all_gather(x, sync_grads=True)`",
    },
    "compares rows": {
        "": "compute it from all ranks' rows, gathered by `torch.distributed.nn.functional.all_gather`",
        "lightning": "compute it from all ranks' rows, gathered by `self.all_gather(x, sync_grads=True)`",
    },
    "padding": {"": "mask the padding in the model and in the loss, or pad all batches to one length"},
    "clipping": {
        "": "clip once per step, after the gradients are averaged, with one limit for any rank count"
    },
    "backward": {"": "look for a gradient hook, a detached statistic of the batch, or a use of the rank"},
}


@dataclass
class Pair:
    """A step on each of the several ranks, and on one."""

    number: int
    ranks: list[Step]
    one: Step
    limit: float

    @property
    def error(self) -> float:
        """The largest relative difference in a gradient, or in their norm before clipping."""
        errors = [facts["error"] for facts in self.one.parameters]
        if self.one.norm and self.ranks[0].norm is not None:
            errors.append(abs(self.ranks[0].norm / self.one.norm - 1))
        return float(max(errors, default=0.0))

    @property
    def factor(self) -> float | None:
        """By how much the ranks' gradient is larger, if nothing else differs."""
        if self.one.rest is None or self.one.rest > max(self.limit, 1e-3):
            return None
        return self.ranks[0].norm / self.one.norm if self.one.norm and self.ranks[0].norm else self.one.scale

    def is_close(self, value: float | None, other: float) -> bool:
        return value is not None and math.isclose(value, other, rel_tol=self.limit, abs_tol=1e-12)

    def is_beyond(self, nudged: Trace | None) -> bool:
        """Whether the difference is more than rounding, of which `nudged` shows the size."""
        noise = 0.0
        if nudged is not None and self.number < len(nudged.steps):
            noise = max((facts["error"] for facts in nudged.steps[self.number].parameters), default=0.0)
        return self.error > max(self.limit, _MARGIN * noise)


def judge(runs: Runs) -> Iterator[Remark]:
    traces, result = runs.traces, runs.result
    if not runs.steps:
        backwards = traces[0].seen.get("unstepped", {}).get("backwards")
        yield _not_compared(
            None, "no `torch.optim.Optimizer` steps" if backwards else "the script does not train"
        )
    elif obstacle := next((t.seen["unjoinable"] for t in traces if "unjoinable" in t.seen), None):
        yield _not_compared(obstacle["where"], obstacle["why"])
    elif any(drifts(traces)):
        yield _not_compared(None, "the ranks have no common one")
    elif replay := runs.replay:
        # In an epoch that was cut, steps that are taken in turn would end at other batches.
        one, steps = (
            replay.traces[0],
            min(runs.steps, runs.many.plan.steps if replay.plan.in_turn else runs.steps),
        )
        pairs, excuse = _pairs(traces, one, steps, replay.plan.in_turn)
        yield from [excuse] if excuse else _too_few(replay, steps)
        yield from _notes(pairs, one)
        apart = [pair for pair in pairs if pair.is_beyond(None)]
        if apart and apart[0].error < 0.2 and _culprit(apart[0]) is None:
            apart, result.amplifies = [pair for pair in apart if pair.is_beyond(runs.nudged)], True
        if apart:
            yield (remark := _explain(apart[0], traces, one))
        if pairs and not (apart and isinstance(remark, Note)):
            result.verdict, result.steps = "same", len(pairs)
            result.compared["gradients"] = sum(len(pair.one.parameters) for pair in pairs)
            result.largest = min(max(pair.error for pair in pairs), 1e300)


def _not_compared(where: str | None, why: str, hint: str = "", head: str = "gradients were") -> Note:
    return Note("not-compared", where, f"{head} not compared: {why}", hint)


def _too_few(replay: Run, steps: int) -> Iterator[Note]:
    one = replay.traces[0]
    head = f"steps after {len(one.steps)} were" if one.steps else "gradients were"
    if len(one.steps) >= steps or "not finite" in one.seen:
        return
    if obstacle := one.seen.get("unjoinable"):
        yield _not_compared(obstacle["where"], obstacle["why"], "", head)
    elif not replay.outcome.ok:
        hint = "the script must take its batch size from the batch, and run with a world size of 1"
        yield _not_compared(None, f"on one rank: {last_error(replay.outcome)}", hint, head)
    elif not one.steps or "accumulates" in one.seen:
        yield _not_compared(None, "one rank takes other steps than the several", "", head)


def _pairs(traces: list[Trace], one: Trace, steps: int, in_turn: bool) -> tuple[list[Pair], Remark | None]:
    """The steps that can be compared, and why the first of the others cannot."""
    halves = [trace.seen["half"]["eps"] for trace in (*traces, one) if "half" in trace.seen]
    limit, found, excuse = max([1e-4, *(4 * eps for eps in halves)]), [], None
    for number, (alone, *ranks) in enumerate(
        zip(one.steps[:steps], *(t.steps for t in traces), strict=False)
    ):
        broken = any(trace.seen.get("not finite", {}).get("step") == number for trace in traces)
        if broken or not all(facts["finite"] for step in ranks for facts in step.parameters):
            break
        why = _mismatch(traces, ranks, alone, in_turn)
        if why is None:
            found.append(Pair(number, ranks, alone, limit))
        elif excuse is None:
            excuse = _not_compared(*why, head=f"step {number + 1} was")
    return found, excuse


def _mismatch(
    traces: list[Trace], ranks: list[Step], one: Step, in_turn: bool
) -> tuple[str | None, str] | None:
    """What shows that the one rank did not work on the ranks' rows."""
    where = one.calls[0]["where"] if one.calls else one.where
    if [facts["shape"] for facts in one.parameters] != [facts["shape"] for facts in ranks[0].parameters]:
        return one.where, "the optimizer has other parameters on one rank"
    if len(one.backwards) != len(ranks[0].backwards) * (len(ranks) if in_turn else 1):
        return (
            one.where,
            "one rank calls backward another number of times than each of the several",
        )
    if not any(batches.trains for batches in traces[0].passes):
        rows = [
            sorted(row for step in steps for call in step.calls for row in call["rows"])
            for steps in (ranks, [one])
        ]
        alike = rows[0] == rows[1] or (divides_batches(traces) and set(rows[0]) == set(rows[1]))
        if not rows[0] or not alike:
            return where, "its rows come from no DataLoader, and one rank does not get those of the several"
    elif (
        not in_turn and "tensor parallel" not in traces[0].seen and all(step.calls for step in (one, *ranks))
    ):
        sizes = list(
            zip(*([math.prod(shape) for shape in s.calls[0]["shapes"]] for s in (one, *ranks)), strict=False)
        )
        if sizes and not any(alone >= sum(several) for alone, *several in sizes):
            return where, "on one rank, the model is not given all rows of the joined batch"
    if one.unmatched and max(facts["error"] for facts in one.parameters) > 1e-4:
        return one.unmatched["where"], one.unmatched["why"]
    return None


def _culprit(pair: Pair) -> tuple[Facts, list[Facts]] | None:
    """The first term whose share in one rank's loss is not the mean of its shares in the ranks' losses."""
    mine, *theirs = ([term for term in step.terms if term["factor"]] for step in (pair.one, *pair.ranks))
    if any([term["where"] for term in own] != [term["where"] for term in mine] for own in theirs):
        return None
    for term, *several in zip(mine, *theirs, strict=True):
        shares = [one["value"] * one["factor"] for one in several]
        size = fmean(map(abs, shares))
        if abs(fmean(shares) - term["value"] * term["factor"]) > max(pair.limit / 20, 1e-5) * size:
            return term, several
    return None


def _explain(pair: Pair, traces: list[Trace], one: Trace) -> Remark:
    """The cause of a difference, or a note if the replay may have made it."""
    cause, where = _of_the_loss(pair) or _of_backward(pair)
    if "own generator" in one.seen and cause in ("compares rows", "padding", "backward"):
        why = "they differ, but the loop draws from a generator of its own, which the check cannot replay"
        hint = "draw with torch, or with the functions of `np.random` and `random`"
        return _not_compared(where, why, hint)
    if excuse := _fixed_number(pair, cause, traces[0], one):
        return excuse
    worst, factor = max(pair.one.parameters, key=lambda facts: facts["error"]), pair.factor
    if factor is not None and abs(factor - 1) > pair.limit:
        how = f"the gradient is {factor:.3g} times one device's"
    elif worst.get("factor"):
        how = f"the gradient of {worst['name']} is {worst['factor']:.3g} times one device's"
    else:
        how = f"the gradient of {worst['name']} is {worst['error']:.1e} (relative) from one device's"
    kind, why = _CAUSES[cause]
    if cause == "token mean" and (trainer := traces[0].seen.get("trainer")):
        cause = "trainer's function" if trainer["own_function"] else cause
        cause = cause if trainer["averages"] else "trainer's count"
    return Remark(kind, where, f"{why}: at step {pair.number + 1} {how}", cure(cause, traces[0]))


def _fixed_number(pair: Pair, cause: str, trace: Trace, one: Trace) -> Remark | None:
    """The one rank has a larger batch and fewer ranks than a number in the script says."""
    parts = len(pair.ranks[0].backwards)
    rows = {len(marks) for batches in trace.passes if batches.trains for marks in batches.marks[:1]}
    sizes = {size * count for size in rows for count in (1, parts)} - {1, parts}
    for divisor, where in pair.one.divisors if pair.is_close(pair.factor, 1 / len(pair.ranks)) else ():
        if cause == "sum" and any(math.isclose(divisor, size) for size in sizes):
            why = "the loss is divided by one rank's batch size, which the joined batch exceeds"
            return _not_compared(where, why, "divide by the batch's rows, as `len(x)`")
        if "fixed count" in one.seen and math.isclose(divisor * len(pair.ranks), 1):
            why = "the loss is multiplied by what may be a fixed number of ranks"
            return _not_compared(where, why, "use `dist.get_world_size()`")
    return None


def _of_the_loss(pair: Pair) -> tuple[str, str | None] | None:
    if (found := _culprit(pair)) is None:
        return None
    (term, several), step = found, pair.ranks[0]
    where, value = term["where"], term["value"]
    values, factors, items = ([one[name] for one in several] for name in ("value", "factor", "items"))
    alike = all(math.isclose(one, factors[0], rel_tol=1e-6) for one in factors)
    weighted = sum(v * count for v, count in zip(values, items, strict=True) if count) / (sum(items) or 1)
    sums, averages = pair.is_close(sum(values), value), pair.is_close(fmean(values), value)
    if (sums and not alike) or (len(set(items)) > 1 and pair.is_close(weighted, value)):
        return "token mean", where
    own = Counter((by, at) for by, at in step.divisors) - Counter((by, at) for by, at in pair.one.divisors)
    divided = [at for by, at in own if by > 1]
    if sums and pair.is_close(factors[0], term["factor"]) and not divided:
        return "sum", where
    if (sums or averages) and alike:
        return "scaled", (divided or [at for _, at in own] or step.backwards)[0]
    steps = [one for one in (pair.one, *pair.ranks) if one.calls]
    if len({str([shape[1:] for shape in one.calls[0]["shapes"]]) for one in steps}) > 1:
        return "padding", where
    return None if step.gathers else ("compares rows", where)


def _of_backward(pair: Pair) -> tuple[str, str | None]:
    n, step = len(pair.ranks), pair.ranks[0]
    backward = (step.backwards or [step.where])[-1]
    if step.gathers:
        return "gather", next((one for one in step.gathers if one["attached"]), step.gathers[0])["where"]
    if len(pair.one.backwards) > len(step.backwards):
        return "accumulation", next((term["where"] for term in step.terms if term["factor"]), backward)
    if step.norm is not None and not all(pair.is_close(own.norm, step.norm) for own in pair.ranks):
        return "clipping", step.clipped_at
    if pair.is_close(pair.factor, n) or pair.is_close(pair.factor, 1 / n):
        return "summed gradients", step.where
    return "backward", backward


def _notes(found: list[Pair], one: Trace) -> Iterator[Remark]:
    if found and "half" in one.seen:
        message = f"in {one.seen['half']['name']}, a difference below {found[0].limit:.0e} passes as rounding"
        yield Note("precision", None, message, "check in float32 to see smaller faults")
    for pair in found[:1] if "scaler" not in one.seen else ():
        step = pair.ranks[0]
        terms = [term for term in step.terms if term["factor"]]
        if len(terms) == len(step.backwards) > 1 and len({term["where"] for term in terms}) == 1:
            means = all(t["name"] != "sum" and t["factor"] == 1 for t in terms) and _culprit(pair) is None
            if means and len(set(step.backwards)) == 1:
                message = (
                    f"{len(terms)} accumulated losses are added undivided, so the gradient is that many "
                )
                message += "times the one of a single large batch"
                yield Note("undivided", step.backwards[0], message, cure("accumulation", one))
