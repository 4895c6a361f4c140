"""Record what each `DataLoader` gives, or give one rank what all ranks got.

An epoch is too long to wait for. Once the steps are done, each pass skips to its last batch, so that the
script soon comes to its evaluation and its next epoch.
"""

import contextlib
import itertools
import math
import pickle
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

from onemesh._torch import data_loaders
from onemesh._torch.patches import Original
from onemesh.tools.check.hooks import samples
from onemesh.tools.check.probe import FURTHER_STEPS, Probe, call_site, called_by_user
from onemesh.tools.check.trace import CallSite, Loader, Pass, Sampler, divides_batches, same_dataset

LONG_EVALUATION = 100  # batches on one rank
_ENDLESS = 1 << 22  # indices
_IDLE_BATCHES = 1024  # in a pass that neither trains nor evaluates


class Loaders:
    """Names each loader by its call site, so that all runs know it by the same name."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self._known = probe, probe.trace.loaders
        self._made: Counter[CallSite] = Counter()
        self._origins: dict[int, tuple[Any, CallSite]] = {}  # each data set, and the line of its loader

    def install(self) -> None:
        self._probe.patches.wrap(DataLoader, "__init__", self._loader_made)

    def record_of(self, loader: Any) -> Loader:
        """What is known of a loader. One that was copied or unpickled is entered now."""
        if "_onemesh_name" not in vars(loader):
            self._enter(loader)
        return self._known[loader._onemesh_name]

    def _new_pass(self, loader: Any) -> Pass:
        record = self.record_of(loader)
        one = Pass(loader._onemesh_name, record.passes, call_site(), self._probe.number)
        self._probe.trace.passes.append(one)
        record.passes += 1
        return one

    def _loader_made(self, original: Original, loader: Any, *args: Any, **kwargs: Any) -> None:
        """A loader is known in all runs, and in a report, by the line that made it."""
        original(loader, *args, **kwargs)
        self._enter(loader)

    def _enter(self, loader: Any) -> None:
        where, own, dataset, recorded = call_site(), called_by_user(), loader.dataset, self._probe.recorded
        self._made[where] += 1
        name = f"{where} {self._made[where]}"
        if recorded and name not in recorded[0].loaders:  # made in another branch of an `if`
            name = next(itertools.islice(recorded[0].loaders, len(self._known), None), name)
        loader._onemesh_name = name
        # A framework makes its own loader from the user's, whose line is the one to name.
        inner = dataset.dataset if type(dataset).__name__ == "IterableDatasetShard" else dataset
        if own or id(inner) not in self._origins:
            self._origins[id(inner)] = inner, where
        where, number = self._origins[id(inner)][1], list(self._origins).index(id(inner))
        self._known[name] = Loader(where, number, isinstance(dataset, IterableDataset), own)


@dataclass
class _Reading:
    """A pass that is being recorded."""

    loader: Loader
    one: Pass
    pending: deque[Any] = field(default_factory=deque)  # the batches of indices that workers are reading
    order: list[Any] = field(default_factory=list)  # all batches of indices


class Recorder(Loaders):
    """Writes each batch's samples to a file, and each pass's order of indices."""

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self._datasets: dict[str, Any] = {}
        self._readings: list[_Reading] = []
        self._beginning: Any = None  # the loader whose `__iter__` is running

    def install(self) -> None:
        super().install()
        patches = self._probe.patches
        patches.wrap(DistributedSampler, "__init__", _sampler_made)
        patches.wrap(DistributedSampler, "set_epoch", _set_epoch)
        patches.wrap(DataLoader, "__len__", self._length)
        patches.wrap(DataLoader, "__iter__", self._iter)
        patches.wrap(data_loaders.Base, "__next__", self._next)
        data_loaders.wrap_iterators(patches, self._iterator_made, self._next_indices)
        self._probe.on_finish.append(self._finish)

    def _finish(self) -> None:
        """Write down the passes that were left, and tell the data sets apart."""
        for reading in self._readings:
            self._write_order(reading)
        for name, dataset in self._datasets.items():
            if (record := self._probe.trace.loaders[name]).size:
                record.content = samples.fingerprint(dataset)
                if isinstance(dataset, Subset):
                    record.parent_content = samples.fingerprint(dataset.dataset)

    def _length(self, original: Original, loader: Any) -> int:
        """The one rank is told the same length. A schedule may be counted in it."""
        record = self.record_of(loader)
        record.length = length = int(original(loader))
        record.length_asked = record.length_asked or called_by_user()
        return length

    def _iter(self, original: Original, loader: Any) -> Any:
        """A pass begins here, also where persistent workers keep their iterator."""
        if self._probe.paused:
            return original(loader)
        reading, self._beginning = self._begin(loader), loader
        if loader.persistent_workers and (kept := vars(loader).get("_onemesh_iterator")):
            kept._onemesh_reading = reading
        with self._probe.paused:
            iterator = original(loader)
        if loader.persistent_workers:
            loader._onemesh_iterator = iterator
        return iterator

    def _iterator_made(self, iterator: Any, loader: Any) -> None:
        if self._probe.paused and loader is not self._beginning:  # a data set reads it, for another loader
            return
        iterator._onemesh_collate = samples.Collate(loader.collate_fn, data_loaders.batches_samples(loader))
        iterator._onemesh_reading = self._readings[-1] if self._probe.paused else self._begin(loader)
        data_loaders.collate_with(iterator, iterator._onemesh_collate)

    def _begin(self, loader: Any) -> _Reading:
        record, one, chain = self.record_of(loader), self._new_pass(loader), _samplers(loader)
        record.batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or 1
        record.shuffles = any(map(_shuffles, chain))
        names = "_onemesh_made_at", "_onemesh_set_at", "rank", "num_replicas"
        dividers = (vars(s) for s in chain if isinstance(s, DistributedSampler))
        record.sampler = next((Sampler(*map(divider.get, names)) for divider in dividers), None)
        if not record.stream:
            self._datasets[one.loader] = loader.dataset
            with contextlib.suppress(TypeError):
                record.size = len(loader.dataset)
        with contextlib.suppress(TypeError):
            len(loader)  # `_length` records it
        self._readings.append(reading := _Reading(record, one))
        return reading

    def _next_indices(self, original: Original, iterator: Any) -> Any:
        indices, reading = original(iterator), getattr(iterator, "_onemesh_reading", None)
        if reading and not reading.loader.stream:
            reading.pending.append(indices)
            if reading.one.cut_at is None:
                reading.order.append(indices)
        return indices

    def _next(self, original: Original, iterator: Any) -> Any:
        """Keeps each batch's samples for the one rank, and skips to the last batch after the steps."""
        probe, reading = self._probe, getattr(iterator, "_onemesh_reading", None)
        if reading is None:
            return original(iterator)
        one = reading.one
        probe.end_batch()
        with probe.paused:
            iterator._onemesh_collate.note_rng_state()
            try:
                for _ in range(self._skip(iterator, reading) if self._should_skip(reading) else 0):
                    original(iterator)
                    reading.pending.popleft()
                batch, packed, drawn, rng_state = original(iterator)
            except StopIteration:
                one.ended, one.whole = True, one.whole or one.cut_at is None
                self._write_order(reading)
                raise
            if packed is None:
                probe.see("unjoinable", "its samples cannot be pickled")
            path = one.path(probe.plan, probe.rank, len(one.checksums))
            path.write_bytes(pickle.dumps((packed or [], drawn)))
            made_up = drawn and len(set(packed)) == 1  # the samples only stand for what collate draws
            one.checksums.append([samples.checksum(drawn if made_up else sample) for sample in packed or ()])
            one.rng_states.append(rng_state)
            one.indices.append(_as_numbers(reading.pending.popleft()) if reading.pending else None)
            one.ended = len(one.checksums) == reading.loader.length or one.cut_at is not None
        probe.begin_batch(one)
        return batch

    def _should_skip(self, reading: _Reading) -> bool:
        """The ranks decide alike, since they take the same steps."""
        probe, loader, one = self._probe, reading.loader, reading.one
        given = len(one.checksums)
        if one.cut_at is not None or given % (probe.plan.ranks if loader.dispatched else 1):
            return False
        earlier = [r.one for r in self._readings if r is not reading and r.loader.origin == loader.origin]
        if one.trains or (any(other.trains for other in earlier) and not one.evaluates):
            # One batch an epoch makes no step if the script accumulates.
            if sum(other.after >= probe.plan.steps for other in earlier) > FURTHER_STEPS:
                probe.stop()
            return probe.number >= probe.plan.steps and not loader.stream
        if one.evaluates and given >= (LONG_EVALUATION if loader.stream else 2):
            again = any(other.evaluates and other.ended and other.after for other in earlier)
            return again or (math.inf if loader.length is None else loader.length) > LONG_EVALUATION
        return given >= _IDLE_BATCHES

    def _skip(self, iterator: Any, reading: _Reading) -> int:
        """Leave only the last batch to the sampler, and return how many pending ones come before it."""
        one, left = reading.one, data_loaders.swap_indices(iterator, iter(()))
        if reading.loader.stream:
            one.cut_at = len(one.checksums)
            raise StopIteration
        most = _ENDLESS // reading.loader.batch_size
        rest = list(itertools.islice(left, most))
        if len(rest) + len(reading.pending) < 2:
            data_loaders.swap_indices(iterator, iter(rest))
            return 0
        reading.order += rest
        one.cut_at, one.whole = len(one.checksums), len(rest) < most
        data_loaders.swap_indices(iterator, iter(rest[-1:]))
        return len(reading.pending) - (not rest)

    def _write_order(self, reading: _Reading) -> None:
        one, flat = reading.one, [index for batch in reading.order for index in _as_numbers(batch) or ()]
        one.whole |= one.cut_at is None and len(reading.order) == reading.loader.length
        if flat:
            np.save(one.path(self._probe.plan, self._probe.rank, "order.npy"), flat)
        reading.order = []


class Replay(Loaders):
    """Gives one rank the samples of the several, joined into global batches."""

    def install(self) -> None:
        super().install()
        self._probe.patches.wrap(DataLoader, "__len__", self._recorded_length)
        self._probe.patches.wrap(DataLoader, "__iter__", self._recorded_batches)

    def _recorded_length(self, original: Original, loader: Any) -> int:
        """One rank has as many batches as each of the several, so that epochs and schedules are as long."""
        self.record_of(loader)
        in_turn = self._probe.plan.in_turn
        theirs = [trace.loaders.get(loader._onemesh_name) for trace in self._probe.recorded]
        if theirs[0] is None or (length := theirs[0].length) is None:
            return int(original(loader))
        if theirs[0].dispatched:
            return length if in_turn else math.ceil(length / len(theirs))
        return length * max(1, sum(bool(one and one.passes) for one in theirs)) if in_turn else length

    def _recorded_batches(self, original: Original, loader: Any) -> Any:
        """The one rank reads no data: its batches are made of the samples that the several have read."""
        return original(loader) if self._probe.paused else self._batches(loader, self._new_pass(loader))

    def _batches(self, loader: Any, one: Pass) -> Iterator[Any]:
        probe, recorded, batched = self._probe, self._probe.recorded, data_loaders.batches_samples(loader)
        theirs = {rank: twin for rank, t in enumerate(recorded) if (twin := t.twin(one)) and twin.checksums}
        record = recorded[0].loaders.get(one.loader)
        if record is None or 0 not in theirs:
            if not (record and record.passes):
                probe.see("unjoinable", "one rank reads a loader that the several do not")
            if record is None or record.length != 0:
                probe.stop()
            return
        first, groups, seen = theirs[0], self._groups(theirs, record), set[int]()
        unpads = batched and not first.trains and len(theirs) > 1 and same_dataset(recorded, one.loader)
        for number, group in enumerate(groups):
            rows, drawn, padding = list[bytes](), list[bytes](), list[bytes]()
            for rank, at in group:
                packed, draws = pickle.loads(one.path(probe.plan.recorded, rank, at).read_bytes())
                drawn.append(draws)
                indices = theirs[rank].indices[at] if unpads else None
                for sample, index in zip(packed, indices or itertools.repeat(None), strict=False):
                    (padding if index in seen else rows).append(sample)
                    seen.update(() if index is None else (index,))
            rows += padding if probe.plan.padded else []
            if first.cut_at is not None and group[0][1] >= first.cut_at:
                one.cut_at = number
            is_last = first.ended and number == len(groups) - 1
            if not rows:
                one.ended = is_last
                continue
            try:
                with probe.paused:
                    batch = samples.join(rows, [b""] if padding else drawn, loader.collate_fn, batched)
            except samples.Unjoinable as error:
                probe.see("unjoinable", str(error))
                probe.stop()
            one.ended = is_last
            probe.begin_batch(one)
            yield batch
        if not first.ended:  # the ranks were stopped, or left the loop, before they wanted more
            probe.stop()

    def _groups(self, theirs: dict[int, Pass], loader: Loader) -> list[list[tuple[int, int]]]:
        """For each global batch, the ranks and numbers of the batches that make it."""
        in_turn, count = self._probe.plan.in_turn, max(len(one.checksums) for one in theirs.values())
        if loader.dispatched:
            size = 1 if in_turn else len(self._probe.recorded)
            return [[(0, at + i) for i in range(size)] for at in range(0, count - size + 1, size)]
        if divides_batches(self._probe.recorded):  # ranks with the same rows count once
            rows = [one.checksums for one in theirs.values()]
            theirs = {r: one for at, (r, one) in enumerate(theirs.items()) if one.checksums not in rows[:at]}
        groups = [[(r, at) for r, one in theirs.items() if at < len(one.checksums)] for at in range(count)]
        return [[pair] for group in groups for pair in group] if in_turn else groups


def _sampler_made(original: Original, sampler: Any, *args: Any, **kwargs: Any) -> None:
    """A finding about the ranks' shares names the line that made their sampler."""
    original(sampler, *args, **kwargs)
    sampler._onemesh_made_at = call_site() if called_by_user() else None


def _set_epoch(original: Original, sampler: Any, epoch: int) -> None:
    """The cure for epochs in one order depends on whether the script calls this, and where."""
    original(sampler, epoch)
    sampler._onemesh_set_at = call_site()


def _samplers(loader: Any) -> list[Any]:
    """The loader's samplers, and those that they wrap."""
    found, left = list[Any](), [loader.batch_sampler if loader.batch_sampler is not None else loader.sampler]
    while left and len(found) < 8:
        found.append(sampler := left.pop())
        inner = (getattr(sampler, name, None) for name in ("sampler", "batch_sampler"))
        left += [one for one in inner if one is not None]
    return found


def _shuffles(sampler: Any) -> bool:
    return getattr(sampler, "shuffle", None) is True or "Random" in type(sampler).__name__


def _as_numbers(indices: Any) -> list[int] | None:
    """A batch's indices, if they are numbers."""
    values = indices if isinstance(indices, list | tuple | torch.Tensor | np.ndarray) else [indices]
    try:
        return [index.__index__() for index in values]
    except (AttributeError, TypeError):
        return None
