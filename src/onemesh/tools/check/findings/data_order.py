"""Which rows the ranks read, and in which order."""

from collections.abc import Iterator

import numpy as np

from onemesh.tools.check.findings import Cure, diagnosis, framework
from onemesh.tools.check.replays import Epoch, epochs
from onemesh.tools.check.runner import Check
from onemesh.tools.check.trace import Kind, Note, divides_batches
from onemesh.tools.report import Finding

CURES = {
    "no sampler": Cure(
        "give the DataLoader `sampler=DistributedSampler(dataset)` in place of `shuffle`, and call "
        "`sampler.set_epoch(epoch)` before each epoch",
        accelerate="loop over what `accelerator.prepare(loader)` returns",
        fabric="loop over what `fabric.setup_dataloaders(loader)` returns",
        lightning="leave `use_distributed_sampler=True`, or give the DataLoader a `DistributedSampler`",
        trainer="return `self.accelerator.prepare(loader)` from `get_train_dataloader`",
    ),
    "sampler's rank": "leave out the sampler's `rank` and `num_replicas`: it asks the process group",
    "sampler's seed": "give the sampler one `seed` and one epoch on all ranks: they divide one order",
    "own split": "split alike on all ranks, as with `random_split(..., torch.Generator().manual_seed(0))`",
    "own sampler": "shuffle with one seed on all ranks, and then take `order[rank::world_size]`",
    "stream": "no sampler divides an IterableDataset: in `__iter__`, keep every `world_size`-th sample from "
    "`rank` on (for Hugging Face's, `split_dataset_by_node`), and seed a generator by the rank",
    "no loader": "give each rank its own rows, as in `x[rank::world_size]`, or seed it by its rank",
    "no set_epoch": "call `sampler.set_epoch(epoch)` before each epoch's loop",
    "one epoch": "pass the epoch's number there, not the same one each time",
    "new sampler": "the sampler is made anew each epoch, so call `set_epoch(epoch)` on the new one",
    "reseeded": "seed the sampler's generator once, or with the epoch's number added",
    "padded rows": Cure(
        "`drop_last=True` on the sampler leaves the rest out instead",
        accelerate="`drop_last=True` on the DataLoader leaves the rest out instead",
        trainer="`dataloader_drop_last=True` leaves the rest out instead",
    ),
    "uneven": "give all ranks as many",
    "same augmentation": "before the loop, seed torch, NumPy and `random` with the rank added",
}


def _training(check: Check) -> list[Epoch]:
    return [epoch for epoch in epochs(check.recording) if epoch.first.trains]


@diagnosis(Kind.DISTRIBUTED)
def same_rows(check: Check) -> Iterator[Finding]:
    """Ranks whose shares overlap, with a loader or without one."""
    if divides_batches(check.traces):
        return
    if not any(one.trains for one in check.trace.passes):
        n = len(check.traces)
        forwards = [[step.forwards[0] for step in trace.steps if step.forwards] for trace in check.traces]
        rows = [[forward.rows for forward in own] for own in forwards]
        if any(rows[0]) and all(own == rows[0] for own in rows):
            message = f"all {n} ranks give the model the same rows, so they do one rank's work {n} times"
            yield Finding("same-rows", message, forwards[0][0].where, CURES["no loader"])
    yield from filter(None, map(_overlap, _training(check)))


def _overlap(epoch: Epoch) -> Finding | None:
    n, loader, (read, different) = len(epoch.passes), epoch.loader, epoch.counts
    one_parent = loader.parent_content and len({str(one.parent_content) for one in epoch.loaders}) == 1
    if loader.is_divided and one_parent and not epoch.shared:
        message = (
            "each rank has another Subset of one data set, which a sampler divides again: their shares do "
            "not add up to one training set"
        )
        return Finding("same-rows", message, loader.where, CURES["own split"])
    count, cause = min(len(one.checksums) for one in epoch.passes), "no sampler"
    rows = [[row for batch in one.checksums[:count] for row in batch] for one in epoch.passes]
    same_indices = all(one.indices[:count] == epoch.first.indices[:count] for one in epoch.passes)
    same = all(own == rows[0] for own in rows) or (epoch.shared and same_indices and epoch.first.indices[0])
    if same and len(set(rows[0])) > 1:
        message = f"all {n} ranks read the same rows in each step, so they do one rank's work {n} times"
    elif read == n * different > 0 and different >= loader.size - loader.batch_size:
        message = f"each of the {n} ranks reads all {different} rows, so an epoch is {n} epochs long"
    elif different < min(read, loader.size) and abs(read - loader.size) < n:
        message = f"the ranks' shares overlap: an epoch reads {read - different} rows again, and misses "
        message, cause = f"{message}{loader.size - different} of {loader.size}", "own sampler"
    else:
        return None
    if loader.stream:
        cause = "stream"
    elif loader.sampler and (other := epoch.loaders[1].sampler):
        cause = "sampler's rank" if loader.sampler.rank == other.rank else "sampler's seed"
    return Finding("same-rows", message, epoch.where, CURES[cause])


@diagnosis(Kind.DISTRIBUTED)
def same_order(check: Check) -> Iterator[Finding]:
    """A sampler that shuffles, and yet repeats the order of its first epoch."""
    firsts: dict[object, Epoch] = {}
    for epoch in (epoch for epoch in _training(check) if epoch.loader.shuffles):
        if (first := firsts.setdefault(epoch.loader.origin, epoch)) is epoch or not first.first.whole:
            continue
        pairs = [(a[: len(b)], b[: len(a)]) for a, b in zip(first.orders, epoch.orders, strict=True)]
        rows = len(np.unique(np.concatenate([a for a, _ in pairs])))
        if rows < 8 or not all(np.array_equal(a, b) for a, b in pairs):  # fewer may fall alike by chance
            continue
        sampler, where = epoch.loader.sampler, epoch.first.where
        if sampler is None:
            cause = "reseeded"
        elif sampler.set_epoch_at:
            cause = "one epoch"
            where = sampler.set_epoch_at if framework(check.trace) in ("ddp", "fsdp") else where
        else:
            cause = "no set_epoch" if epoch.first.loader == first.first.loader else "new sampler"
        if framework(check.trace) in ("lightning", "trainer"):  # the loop is theirs
            where = epoch.where
        message = f"each epoch has the same order, though the sampler ({epoch.where}) is meant to shuffle"
        yield Finding("same-order", message, where, CURES[cause])


@diagnosis(Kind.DISTRIBUTED)
def uneven_shares(check: Check) -> Iterator[Note]:
    """A data set that the ranks do not divide evenly, with padding or without."""
    for epoch in _training(check):
        if epoch.padding:
            message = f"each epoch trains on {epoch.padding} of its rows twice, to give all ranks as many"
            yield Note("padded-rows", message, epoch.where, CURES["padded rows"])
        if len(set(lengths := [str(loader.length) for loader in epoch.loaders])) > 1:
            message = f"the ranks have {', '.join(lengths)} batches: in a whole epoch, some wait for ever"
            yield Note("uneven-batches", message, epoch.where, CURES["uneven"])


@diagnosis(Kind.DISTRIBUTED)
def same_augmentation(check: Check) -> Iterator[Note]:
    """Generators that are in the same state on all ranks, after these have read different rows."""
    for epoch in _training(check):
        count = min(len(one.rng_states) for one in epoch.passes)
        states = [one.rng_states[1:count] for one in epoch.passes]
        other_rows = epoch.passes[1].checksums != epoch.first.checksums
        if other_rows and any(states[0]) and all(own == states[0] for own in states):
            message = "the data set or the collate function draws the same random numbers on all ranks"
            yield Note("same-augmentation", message, epoch.loader.where, CURES["same augmentation"])
