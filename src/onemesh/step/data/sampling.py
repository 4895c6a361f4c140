"""A map-style data set in the order of a script's sampler, which is alike on all ranks and after a resume."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import BatchSampler, SequentialSampler

from onemesh._util.callsite import warn_here
from onemesh._util.seeds import key
from onemesh.errors import ExactnessWarning, InvalidArgumentError
from onemesh.step.current import generators
from onemesh.step.data.batch_source import Pass, other_rows, set_epoch
from onemesh.step.data.digest import digest
from onemesh.step.data.indexed import Indexed, Indices
from onemesh.step.data.introspection import fingerprint, reach

_CANNOT_CATCH_UP = (
    "the sampler keeps state from one epoch to the next, and was used or changed before this resume, so its "
    "order differs from an unbroken run's. Resume a new one, or derive its order from `set_epoch` alone."
)


@dataclass
class _OpenPass:
    """A pass that may go on. Workers read ahead, so its `latest` batches may not have been given."""

    order_seed: int
    batches: Iterator[Indices]
    latest: collections.deque[Indices]
    count: int  # the batches drawn so far
    saved: object  # the loaded state from which it began

    def has(self, reading: Pass) -> bool:
        """Whether it can still give the batches from `reading.first` on."""
        return self.order_seed == reading.order_seed and 0 <= self.count - reading.first <= len(self.latest)

    def rest(self, first: int) -> Iterator[Indices]:
        yield from list(self.latest)[len(self.latest) - (self.count - first) :]
        for batch in self.batches:
            self.latest.append(batch)
            self.count += 1
            yield batch


class Sampled(Indexed):
    """The `sampler` yields indices, or whole batches if `batch_size` is None.

    A sampler is *stateful* if a pass changes it, as when it shuffles a list in place. At a resume it gets its
    state back by making all earlier passes again. The cursor is a checksum of the epoch's indices so far.
    """

    def __init__(
        self, dataset: Any, batch_size: int | None, drop_last: bool, options: dict[str, Any], sampler: Any
    ) -> None:
        self._sampler, self._layers = sampler, [sampler, getattr(sampler, "sampler", None)]
        in_order = any(isinstance(layer, SequentialSampler | Sequence) for layer in self._layers)
        super().__init__(dataset, batch_size, drop_last, options, reorders=not in_order)
        own = [getattr(layer, "generator", None) for layer in self._layers]
        # These are seeded for each epoch, which then depends on none before it.
        self._generators = [(one, one.initial_seed()) for one in own if isinstance(one, torch.Generator)]
        self.generator = self._generators[0][0] if self._generators else None
        inner = sampler.sampler if type(sampler) is BatchSampler else sampler
        self._watched = not (isinstance(inner, Sequence) or type(inner).__module__.startswith("torch."))
        self._stateful = self._watched and any(isinstance(one, Iterator) for _, one in self._members())
        self._passes: list[list[int]] = []  # the order's seed, the epoch, and how often it was asked
        self._saved: dict[str, Any] | None = None  # a loaded state that no pass has used yet
        self._open: _OpenPass | None = None
        self._last_seen = self._fingerprint()

    def __len__(self) -> int:
        return self._count_batches(len(self._sampler))

    def settings(self) -> dict[str, Any]:
        size = getattr(self._sampler, "batch_size", None)
        return {"sampler": f"one with batch_size {size}" if type(size) is int else "given"}

    def state_dict(self) -> dict[str, Any]:
        state = self._saved
        if self._stateful and not state:
            state = {"passes": [list(one) for one in self._passes], "fingerprint": self._fingerprint()}
        return super().state_dict() | {"sampler_state": state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._saved = state.get("sampler_state")
        # A pass that a resumed script has begun too early serves again, since the sampler cannot go back.
        if not (self._saved and self._open and self._open.saved is self._saved):
            self._open = None

    def _indices(self, reading: Pass) -> Iterator[Indices]:
        if not reading.moves:
            return self._draw(reading.order_seed, reading.epoch)
        saved, self._saved, first = self._saved, None, reading.first
        if saved and not self._open:
            self._catch_up(saved, reading)
        if self._open and self._open.has(reading) and (first or saved) and self._stateful:
            return self._open.rest(first)
        batches, self._open = self._draw(reading.order_seed, reading.epoch), None
        done = collections.deque(itertools.islice(batches, first), maxlen=1)
        trail = done[0][1]["trail"] if done and done[0][1] else None
        if reading.resumes and reading.cursor and trail != reading.cursor.get("trail", trail):
            raise other_rows("its sampler", reading)
        ahead = None if saved else self._workers * self._options.get("prefetch_factor", 2) + 2
        self._open = _OpenPass(reading.order_seed, batches, collections.deque(maxlen=ahead), first, saved)
        return self._open.rest(first)

    def _catch_up(self, saved: dict[str, Any], reading: Pass) -> None:
        """Make the passes that the sampler had made before the save, and has not made in this process."""
        passes, now, done = saved["passes"], self._fingerprint(), len(self._passes)
        if reading.first:  # the last pass with this order is the one that goes on
            last = max((at for at, one in enumerate(passes) if one[0] == reading.order_seed), default=0)
            passes = passes[:last]
        self._stateful = True
        if now == self._last_seen and passes[:done] == self._passes:
            for seed, epoch, count in passes[done:]:
                collections.deque(itertools.islice(self._draw(seed, epoch), count), maxlen=0)
            return
        self._passes = [list(one) for one in passes]
        # Otherwise the script has restored the sampler itself, or the cursor will show other rows.
        if now != saved["fingerprint"] and not reading.first:
            warn_here(_CANNOT_CATCH_UP, ExactnessWarning)

    def _draw(self, seed: int, epoch: int) -> Iterator[Indices]:
        """One pass over the sampler, with the default generators seeded for each batch."""
        for generator, initial in self._generators:
            initial = key(initial, "turn", self.turn) if self.turn else initial
            generator.manual_seed(key(initial, epoch) if epoch else initial)
        for layer in self._layers:
            set_epoch(layer, epoch)
        entries, size, trail, record = None, self.batch_size, 0, [seed, epoch, 0]
        if self._watched:
            self._passes.append(record)
        self._last_seen = self._fingerprint()
        for number in itertools.count():
            with generators.set_aside():
                generators.seed_host(key(seed, number))
                entries = iter(self._sampler) if entries is None else entries
                batch = list(itertools.islice(entries, size)) if size else next(entries, None)
            record[2] += 1
            over = batch is None or (size and len(batch) < self._fewest)
            if over or not number:
                before, self._last_seen = self._last_seen, self._fingerprint()
                self._stateful |= before != self._last_seen
            if batch is None or over:
                return
            if not len(batch):
                raise InvalidArgumentError(f"batch {number} of the batch_sampler has no rows")
            indices = batch.tolist() if hasattr(batch, "tolist") else list(batch)
            trail = key(trail, indices if all(type(one) is int for one in indices) else digest(indices))
            yield indices, {"trail": trail}

    def _members(self) -> Iterator[tuple[str, Any]]:
        """What the sampler holds, except for what each pass sets anew."""
        without = [self.dataset, *(generator for generator, _ in self._generators)]
        gets_epoch = any(hasattr(layer, "set_epoch") for layer in self._layers)
        for path, thing in reach(self._sampler, "sampler", code=False, without=without):
            if not (gets_epoch and path.endswith("epoch")):
                yield path, thing

    def _fingerprint(self) -> int:
        return fingerprint(self._members()) if self._watched else 0
