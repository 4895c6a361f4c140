"""Record what each `DataLoader` gives, or give one rank what all ranks got.

An epoch is too long to wait for. Once the steps are done, each pass skips to its last batch, so that the
script soon comes to its evaluation and its next epoch.
"""

import contextlib
import itertools
import pickle
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from onemesh._torch import data_loaders
from onemesh._torch.patches import Original, Patches
from onemesh._util.seeds import key
from onemesh.tools.check.plain import samples
from onemesh.tools.check.plain.trace import (
    RECORD,
    Facts,
    Pass,
    Plan,
    State,
    divides_batches,
    line,
    same_dataset,
)

LONG_EVALUATION = 100  # batches on one rank
_ENDLESS = 1 << 22  # indices
_IDLE_BATCHES = 1024  # in a pass that neither trains nor evaluates


@dataclass
class _Reading:
    """A pass that is being recorded. `pending` holds the indices that were sent for, `order` all of them."""

    loader: DataLoader[Any]
    log: Pass
    pending: deque[Any] = field(default_factory=deque)
    order: list[Any] = field(default_factory=list)


def order_of(plan: Plan, rank: int, one: Pass) -> Any:
    """The indices that a rank's sampler gave in a pass, as an array."""
    path = plan.path(rank, key(one.loader), one.number, "order.npy", label=RECORD)
    return np.load(path) if path.exists() else np.zeros(0, int)


class Loaders:
    """Stands between the script and its loaders. `stop` ends the run."""

    def __init__(self, state: State, stop: Callable[[], None]) -> None:
        self._state, self._stop, self._facts = state, stop, state.trace.loaders
        self._made: Counter[str | None] = Counter()
        self._origins: dict[int, tuple[Any, str | None]] = {}
        self._datasets: dict[str, Any] = {}
        self._readings: list[_Reading] = []
        self._beginning: DataLoader[Any] | None = None

    def install(self, patches: Patches) -> None:
        patches.wrap(DataLoader, "__init__", self._loader_made)
        patches.wrap(DataLoader, "__len__", self._length)
        patches.wrap(data.DistributedSampler, "__init__", self._sampler_made)
        patches.wrap(data.DistributedSampler, "set_epoch", self._set_epoch)
        if self._state.plan.records:
            data_loaders.wrap_iterators(patches, self._iterator_made, self._index)
            patches.wrap(DataLoader, "__iter__", self._begin)
            patches.wrap(data_loaders.Base, "__next__", self._next)
        else:
            patches.wrap(DataLoader, "__iter__", self._begin_replay)

    def facts(self, loader: Any) -> Facts:
        """What is known of a loader. One that was copied or unpickled is entered now."""
        if "_onemesh_name" not in vars(loader):
            self._enter(loader)
        return self._facts[loader._onemesh_name]

    def finish(self) -> None:
        """Write down the passes that were left, and tell the data sets apart."""
        for reading in self._readings:
            self._write_order(reading)
        for name, dataset in self._datasets.items():
            if size := self._facts[name]["size"]:
                self._facts[name]["content"] = samples.fingerprint(dataset, [0, size // 2, size - 1])
            if size and isinstance(dataset, data.Subset) and hasattr(whole := dataset.dataset, "__len__"):
                self._facts[name]["whole"] = samples.fingerprint(whole, [0, len(whole) // 2, len(whole) - 1])

    def _loader_made(self, original: Original, loader: Any, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        self._enter(loader)

    def _enter(self, loader: Any) -> None:
        where, dataset, recorded = line(), loader.dataset, self._state.recorded
        self._made[where] += 1
        name = f"{where} {self._made[where]}"
        if recorded and name not in recorded[0].loaders:  # made in another branch of an `if`
            name = next(itertools.islice(recorded[0].loaders, len(self._facts), None), name)
        loader._onemesh_name = name
        # A framework makes its own loader from the user's, whose line is the one to name.
        inner = dataset.dataset if type(dataset).__name__ == "IterableDatasetShard" else dataset
        origin = self._origins.setdefault(id(inner), (inner, where))[1]
        own = line(1) == where
        if own:
            self._origins[id(inner)] = inner, where
        stream = isinstance(dataset, data.IterableDataset)
        self._facts[name] = {"where": where if own else origin, "stream": stream, "own": own, "passes": 0}
        self._facts[name]["dataset"] = list(self._origins).index(id(inner))

    def _sampler_made(self, original: Original, sampler: Any, *args: Any, **kwargs: Any) -> None:
        original(sampler, *args, **kwargs)
        sampler._onemesh_line = line() if line(1) == line() else None

    def _set_epoch(self, original: Original, sampler: Any, epoch: int) -> None:
        original(sampler, epoch)
        sampler._onemesh_set_at = line()

    def _length(self, original: Original, loader: Any) -> int:
        """One rank has as many batches as each of the several, so that epochs and schedules are as long."""
        facts, state = self.facts(loader), self._state
        if state.plan.records:
            facts["length"] = original(loader)
            facts["counted"] = facts.get("counted") or line(1) == line()
            return int(facts["length"])
        theirs = state.recorded[0].loaders.get(loader._onemesh_name, {})
        if "length" not in theirs:
            return int(original(loader))
        readers = sum(bool(t.loaders.get(loader._onemesh_name, {}).get("passes")) for t in state.recorded)
        if theirs.get("dealt"):
            return int(theirs["length"] if state.plan.in_turn else -(-theirs["length"] // state.plan.ranks))
        return int(theirs["length"] * (readers if state.plan.in_turn and readers else 1))

    def _new(self, loader: Any) -> Pass:
        facts, state = self.facts(loader), self._state
        state.trace.passes.append(one := Pass(loader._onemesh_name, facts["passes"], line(), state.number))
        facts["passes"] += 1
        return one

    def _iterator_made(self, iterator: Any, loader: Any) -> None:
        if self._state.hidden and loader is not self._beginning:  # a data set reads it, for another loader
            return
        keeping = samples.Keeping(loader.collate_fn, data_loaders.batches_samples(loader))
        data_loaders.collate_with(iterator, keeping)
        iterator._onemesh_keeping = keeping
        iterator._onemesh_reading = self._readings[-1] if self._state.hidden else self._reading(loader)

    def _begin(self, original: Original, loader: Any) -> Any:
        if self._state.hidden:
            return original(loader)
        reading, self._beginning = self._reading(loader), loader
        if loader.persistent_workers and (kept := vars(loader).get("_onemesh_iterator")):
            kept._onemesh_reading = reading
        with self._state:
            iterator = original(loader)
        if loader.persistent_workers:
            loader._onemesh_iterator = iterator
        return iterator

    def _reading(self, loader: Any) -> _Reading:
        facts, one = self.facts(loader), self._new(loader)
        chain = _samplers(loader)
        divider = next((s for s in chain if isinstance(s, data.DistributedSampler)), None)
        facts["batch_size"] = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        facts["divided"] = divider and {
            "where": getattr(divider, "_onemesh_line", None),
            "set_at": getattr(divider, "_onemesh_set_at", None),
            **{name: getattr(divider, name, None) for name in ("seed", "rank", "num_replicas")},
        }
        facts["shuffles"] = any(
            getattr(s, "shuffle", None) is True or "Random" in type(s).__name__ for s in chain
        )
        facts["size"] = None
        if not facts["stream"]:
            self._datasets[one.loader] = loader.dataset
            with contextlib.suppress(TypeError):
                facts["size"] = len(loader.dataset)
        with contextlib.suppress(TypeError):
            len(loader)
        self._readings.append(reading := _Reading(loader, one))
        return reading

    def _index(self, original: Original, iterator: Any) -> Any:
        indices, reading = original(iterator), getattr(iterator, "_onemesh_reading", None)
        if reading and not self._facts[reading.log.loader]["stream"]:
            reading.pending.append(indices)
            if reading.log.cut_at is None:
                reading.order.append(indices)
        return indices

    def _next(self, original: Original, iterator: Any) -> Any:
        state, reading = self._state, getattr(iterator, "_onemesh_reading", None)
        if reading is None:
            return original(iterator)
        one = reading.log
        state.settle()
        with state:
            iterator._onemesh_keeping.note_state()
            try:
                for _ in range(self._skip(iterator, reading) if self._is_due(one) else 0):
                    original(iterator)
                    reading.pending.popleft()
                batch, kept, drawn, stir = original(iterator)
            except StopIteration:
                one.ended, one.whole = True, one.whole or one.cut_at is None
                self._write_order(reading)
                raise
            if kept is None:
                state.trace.see("unjoinable", why="its samples cannot be pickled")
            path = state.plan.path(state.rank, key(one.loader), one.number, len(one.marks))
            path.write_bytes(pickle.dumps((kept or [], drawn)))
            made_up = drawn and len(set(kept)) == 1  # the samples only stand for what collate draws
            one.marks.append([samples.mark(drawn if made_up else sample) for sample in kept or ()])
            one.stirs.append(stir)
            one.indices.append(_plain(reading.pending.popleft()) if reading.pending else None)
            one.ended = len(one.marks) == self._facts[one.loader].get("length") or one.cut_at is not None
        state.give(one)
        return batch

    def _is_due(self, one: Pass) -> bool:
        """Whether to skip now. The ranks decide alike, since they take the same steps."""
        facts, state = self._facts[one.loader], self._state
        if one.cut_at is not None or len(one.marks) % (state.plan.ranks if facts.get("dealt") else 1):
            return False
        earlier = [p for p in state.trace.passes if p is not one and self._is_like(p.loader, one.loader)]
        if one.trains or (any(p.trains for p in earlier) and not one.evaluates):
            late = [p for p in earlier if p.after >= state.plan.steps]
            if len(late) > 10:  # one batch an epoch makes no step if the script accumulates
                self._stop()
            return state.number >= state.plan.steps and not facts["stream"]
        if one.evaluates and len(one.marks) >= (LONG_EVALUATION if facts["stream"] else 2):
            again = any(p.evaluates and p.ended and p.after for p in earlier)
            return again or facts.get("length", np.inf) > LONG_EVALUATION
        return len(one.marks) >= _IDLE_BATCHES

    def _is_like(self, name: str, other: str) -> bool:
        mine, theirs = self._facts[name], self._facts[other]
        return name == other or all(mine[fact] == theirs[fact] for fact in ("where", "dataset"))

    def _skip(self, iterator: Any, reading: _Reading) -> int:
        """Leave only the last batch to the sampler, and return how many that were sent for come before it."""
        one, left = reading.log, data_loaders.swap_indices(iterator, iter(()))
        if self._facts[one.loader]["stream"]:
            one.cut_at = len(one.marks)
            raise StopIteration
        most = _ENDLESS // (self._facts[one.loader]["batch_size"] or 1)
        rest = list(itertools.islice(left, most))
        if len(rest) + len(reading.pending) < 2:
            data_loaders.swap_indices(iterator, iter(rest))
            return 0
        reading.order += rest
        one.cut_at, one.whole = len(one.marks), len(rest) < most
        data_loaders.swap_indices(iterator, iter(rest[-1:]))
        return len(reading.pending) - (not rest)

    def _write_order(self, reading: _Reading) -> None:
        one, flat = reading.log, [index for batch in reading.order for index in _plain(batch) or ()]
        one.whole |= one.cut_at is None and len(reading.order) == self._facts[one.loader].get("length")
        if flat:
            np.save(self._state.plan.path(self._state.rank, key(one.loader), one.number, "order"), flat)
        reading.order = []

    def _begin_replay(self, original: Original, loader: Any) -> Any:
        return original(loader) if self._state.hidden else self._replay(loader, self._new(loader))

    def _replay(self, loader: Any, one: Pass) -> Iterator[Any]:
        state, batched = self._state, data_loaders.batches_samples(loader)
        theirs = {
            rank: found
            for rank, trace in enumerate(state.recorded)
            for found in trace.passes
            if (found.loader, found.number) == (one.loader, one.number) and found.marks
        }
        if 0 not in theirs:
            if not any(found.loader == one.loader for found in state.recorded[0].passes):
                state.trace.see("unjoinable", why="one rank reads a loader that the several do not")
            if state.recorded[0].loaders.get(one.loader, {}).get("length") != 0:
                self._stop()
            return
        first, facts = theirs[0], state.recorded[0].loaders[one.loader]
        groups = self._groups(theirs, facts)
        seen: set[int] = set()
        sifts = batched and not first.trains and len(theirs) > 1 and same_dataset(state.recorded, one.loader)
        for number, group in enumerate(groups):
            kept, drawn, extra = list[bytes](), list[bytes](), list[bytes]()
            for rank, at in group:
                path = state.plan.path(rank, key(one.loader), one.number, at, label=RECORD)
                part, draws = pickle.loads(path.read_bytes())
                drawn.append(draws)
                indices = theirs[rank].indices[at] if sifts else None
                for sample, index in zip(part, indices or itertools.repeat(None), strict=False):
                    (extra if index in seen else kept).append(sample)
                    seen |= {index} - {None}
            if extra:
                drawn = [b""]
            kept += extra if state.plan.padded else []
            if first.cut_at is not None and group[0][1] >= first.cut_at:
                one.cut_at = number
            if not kept:
                one.ended = first.ended and number == len(groups) - 1
                continue
            try:
                with state:
                    batch = samples.join(kept, drawn, loader.collate_fn, batched)
            except samples.Unjoinable as error:
                state.trace.see("unjoinable", why=str(error))
                self._stop()
            one.marks.append([0] * len(kept))
            one.ended = first.ended and number == len(groups) - 1
            state.give(one)
            yield batch
        if not first.ended:  # the ranks were stopped, or left the loop, before they wanted more
            self._stop()

    def _groups(self, theirs: dict[int, Pass], facts: Facts) -> list[list[tuple[int, int]]]:
        """For each global batch, the ranks and numbers of the batches that make it."""
        plan, count = self._state.plan, max(len(one.marks) for one in theirs.values())
        if facts.get("dealt"):  # rank 0 reads for all
            size = 1 if plan.in_turn else plan.ranks
            return [[(0, at + i) for i in range(size)] for at in range(0, count - size + 1, size)]
        if divides_batches(self._state.recorded):  # ranks with the same rows are one
            marks = [one.marks for one in theirs.values()]
            theirs = {r: one for at, (r, one) in enumerate(theirs.items()) if one.marks not in marks[:at]}
        groups = [[(r, at) for r, one in theirs.items() if at < len(one.marks)] for at in range(count)]
        return [[pair] for group in groups for pair in group] if plan.in_turn else groups


def _samplers(loader: Any) -> list[Any]:
    """The loader's samplers, and those that they wrap."""
    found, left = list[Any](), [loader.batch_sampler if loader.batch_sampler is not None else loader.sampler]
    while left and len(found) < 8:
        found.append(sampler := left.pop())
        inner = (getattr(sampler, name, None) for name in ("sampler", "batch_sampler"))
        left += [one for one in inner if one is not None]
    return found


def _plain(indices: Any) -> list[int] | None:
    """A batch's indices, if they are numbers."""
    values = indices if isinstance(indices, list | tuple | torch.Tensor | np.ndarray) else [indices]
    try:
        return [index.__index__() for index in values]
    except (AttributeError, TypeError):
        return None
