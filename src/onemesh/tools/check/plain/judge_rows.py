"""Findings and notes on what the ranks read."""

from collections.abc import Iterator

import numpy as np

from onemesh.tools.check.plain.cures import CURES, cure, framework
from onemesh.tools.check.plain.epochs import Epoch
from onemesh.tools.check.plain.runs import Runs
from onemesh.tools.check.plain.trace import Trace, divides_batches
from onemesh.tools.check.result import Note, Remark

CURES |= {
    "no sampler": {
        "": "give the DataLoader `sampler=DistributedSampler(dataset)` in place of `shuffle`, and call "
        "`sampler.set_epoch(epoch)` before each epoch",
        "accelerate": "loop over what `accelerator.prepare(loader)` returns",
        "fabric": "loop over what `fabric.setup_dataloaders(loader)` returns",
        "lightning": "leave `use_distributed_sampler=True`, or give the DataLoader a `DistributedSampler`",
        "trainer": "return `self.accelerator.prepare(loader)` from `get_train_dataloader`",
    },
    "sampler's rank": {"": "leave out the sampler's `rank` and `num_replicas`: it asks the process group"},
    "sampler's seed": {"": "give the sampler one `seed` and one epoch on all ranks: they divide one order"},
    "own split": {
        "": "split alike on all ranks, as with `random_split(..., torch.Generator().manual_seed(0))`"
    },
    "padded rows": {
        "": "`drop_last=True` on the sampler leaves the rest out instead",
        "accelerate": "`drop_last=True` on the DataLoader leaves the rest out instead",
        "trainer": "`dataloader_drop_last=True` leaves the rest out instead",
    },
    "own sampler": {"": "shuffle with one seed on all ranks, and then take `order[rank::world_size]`"},
    "stream": {
        "": "no sampler divides an IterableDataset: in `__iter__`, keep every `world_size`-th sample from "
        "`rank` on (for Hugging Face's, `split_dataset_by_node`), and seed a generator by the rank",
    },
    "no loader": {"": "give each rank its own rows, as in `x[rank::world_size]`, or seed it by its rank"},
    "no set_epoch": {
        "": "call `sampler.set_epoch(epoch)` before each epoch's loop",
    },
    "one epoch": {"": "pass the epoch's number there, not the same one each time"},
    "new sampler": {"": "the sampler is made anew each epoch, so call `set_epoch(epoch)` on the new one"},
    "reseeded": {"": "seed the sampler's generator once, or with the epoch's number added"},
    "same augmentation": {"": "before the loop, seed torch, NumPy and `random` with the rank added"},
    "uneven": {"": "give all ranks as many"},
}


def judge(runs: Runs) -> Iterator[Remark]:
    for part in _same_rows, _same_order, _others:
        yield from part(runs.traces, runs.epochs)


def _same_rows(traces: list[Trace], found: list[Epoch]) -> Iterator[Remark]:
    n, training = len(traces), [epoch for epoch in found if epoch.first.trains]
    if divides_batches(traces):
        return
    if not any(one.trains for one in traces[0].passes):
        calls = [[step.calls[0] for step in trace.steps if step.calls] for trace in traces]
        rows = [[call["rows"] for call in own] for own in calls]
        if any(rows[0]) and all(own == rows[0] for own in rows):
            message = f"all {n} ranks give the model the same rows, so they do one rank's work {n} times"
            yield Remark("same-rows", calls[0][0]["where"], message, cure("no loader", traces[0]))
    for epoch in training:
        wholes, facts = [one.get("whole") for one in epoch.facts], epoch.facts[0]
        divided = (facts.get("divided") or {}).get("num_replicas", 1) > 1 or not facts["own"]
        if divided and not epoch.shared and wholes[0] and all(whole == wholes[0] for whole in wholes):
            message = "each rank has another Subset of one data set, which a sampler divides again: their "
            message += "shares do not add up to one training set"
            yield Remark("same-rows", facts["where"], message, cure("own split", traces[0]))
            continue
        marks, (read, different) = [one.marks for one in epoch.passes], epoch.counts
        count = min(map(len, marks))
        flat = [[mark for batch in own[:count] for mark in batch] for own in marks]
        by_index = epoch.shared and all(
            one.indices[:count] == epoch.first.indices[:count] for one in epoch.passes
        )
        if len(set(flat[0])) > 1 and (
            all(own == flat[0] for own in flat) or (by_index and epoch.first.indices[0])
        ):
            message = f"all {n} ranks read the same rows in each step, so they do one rank's work {n} times"
        elif read == n * different > 0 and different >= epoch.facts[0]["size"] - (
            epoch.facts[0]["batch_size"] or 1
        ):
            message = f"each of the {n} ranks reads all {different} rows, so an epoch is {n} epochs long"
        elif (
            different < read and abs(read - epoch.facts[0]["size"]) < n and different < epoch.facts[0]["size"]
        ):
            size = epoch.facts[0]["size"]
            message = f"the ranks' shares overlap: an epoch reads {read - different} rows again, and misses "
            message += f"{size - different} of {size}"
        else:
            continue
        yield Remark(
            "same-rows", epoch.where, message, cure(_why_same(epoch, "overlap" in message), traces[0])
        )


def _why_same(epoch: Epoch, partly: bool) -> str:
    dividers = [facts.get("divided") for facts in epoch.facts]
    if epoch.facts[0]["stream"]:
        return "stream"
    if dividers[0] and dividers[1]:
        return "sampler's rank" if dividers[0]["rank"] == dividers[1]["rank"] else "sampler's seed"
    return "own sampler" if partly else "no sampler"


def _same_order(traces: list[Trace], found: list[Epoch]) -> Iterator[Remark]:
    earlier: dict[object, Epoch] = {}
    for epoch in (epoch for epoch in found if epoch.first.trains and epoch.facts[0]["shuffles"]):
        facts = epoch.facts[0]
        before = earlier.setdefault((facts["where"], facts["dataset"]), epoch)
        pairs = [(a[: len(b)], b[: len(a)]) for a, b in zip(before.orders, epoch.orders, strict=True)]
        rows = len(np.unique(np.concatenate([a for a, _ in pairs])))
        if before is epoch or not before.first.whole or rows < 8:  # fewer may fall alike by chance
            continue
        if all(np.array_equal(a, b) for a, b in pairs):
            divider, where = facts.get("divided"), epoch.first.where
            cause = "reseeded" if not divider else "one epoch" if divider["set_at"] else "no set_epoch"
            if divider and divider["set_at"] and framework(traces[0]) in ("", "fsdp"):
                where = divider["set_at"]
            elif framework(traces[0]) in ("lightning", "trainer"):
                where = epoch.where
            if cause == "no set_epoch" and epoch.first.loader != before.first.loader:
                cause = "new sampler"
            message = f"each epoch has the same order, though the sampler ({epoch.where}) is meant to shuffle"
            yield Remark("same-order", where, message, cure(cause, traces[0]))


def _others(traces: list[Trace], found: list[Epoch]) -> Iterator[Remark]:
    for epoch in (epoch for epoch in found if epoch.first.trains):
        if epoch.padding:
            message = f"each epoch trains on {epoch.padding} of its rows twice, to give all ranks as many"
            yield Note("padded-rows", epoch.where, message, cure("padded rows", traces[0]))
        lengths = [facts.get("length") for facts in epoch.facts]
        if len(set(lengths)) > 1:
            message = (
                f"the ranks have {', '.join(map(str, lengths))} batches: in a whole epoch, some wait for ever"
            )
            yield Note("uneven-batches", epoch.where, message, cure("uneven", traces[0]))
        stirs = [one.stirs[1 : min(len(other.stirs) for other in epoch.passes)] for one in epoch.passes]
        if (
            any(stirs[0])
            and all(own == stirs[0] for own in stirs)
            and epoch.passes[1].marks != epoch.first.marks
        ):
            message = "the data set or the collate function draws the same random numbers on all ranks"
            yield Note(
                "same-augmentation", epoch.facts[0]["where"], message, cure("same augmentation", traces[0])
            )
    used = {facts["dataset"] for facts in traces[0].loaders.values() if facts["passes"]}
    for facts in traces[0].loaders.values() if "stopped" in traces[0].seen else ():
        if facts["dataset"] not in used:
            message = "not checked: the script had not read this loader when the check ended it"
            yield Note(
                "not-checked", facts["where"], message, "pass it arguments that bring that part sooner"
            )
