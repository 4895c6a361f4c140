"""Draw the global batches of a user's sampler, alike on all ranks and after a resume."""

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
from onemesh.step.data import holdings
from onemesh.step.data.digest import digest
from onemesh.step.data.sources import Pass, other_rows, set_epoch

# The indices of a global batch, and a checksum of the epoch's indices up to them.
Drawn = tuple[list[Any], int]

_CANNOT_CATCH_UP = (
    "the sampler keeps state from one epoch to the next, and was used or changed before this resume, so its "
    "order differs from an unbroken run's. Resume a new one, or derive its order from `set_epoch` alone."
)


@dataclass
class _Open:
    """A pass that may go on. Workers read ahead, so its latest batches may not have been given."""

    order_seed: int
    batches: Iterator[Drawn]
    latest: collections.deque[Drawn]
    count: int = 0
    saved: object = None  # the loaded state from which it began


class Sampled:
    """A sampler of indices, or of whole batches if `size` is None.

    A sampler that a pass changes, such as one that shuffles a list in place, gets its state back at a resume
    by making all earlier passes again.
    """

    def __init__(self, sampler: Any, size: int | None, drop_last: bool, dataset: Any, ahead: int) -> None:
        self.sampler, self._size, self._drop_last, self._ahead = sampler, size, drop_last, ahead
        self._dataset, self._holders = dataset, [sampler, getattr(sampler, "sampler", None)]
        own = [getattr(holder, "generator", None) for holder in self._holders]
        # These are seeded for each epoch, which then depends on none before it.
        self._generators = [(one, one.initial_seed()) for one in own if isinstance(one, torch.Generator)]
        self.reorders = not any(isinstance(holder, SequentialSampler | Sequence) for holder in self._holders)
        self.generator = self._generators[0][0] if self._generators else None
        self.turn = 0  # as in `Indexed`
        inner = sampler.sampler if type(sampler) is BatchSampler else sampler
        self._watched = not (isinstance(inner, Sequence) or type(inner).__module__.startswith("torch."))
        self._keeps_state = self._watched and any(isinstance(one, Iterator) for _, one in self._holdings())
        self._passes: list[list[int]] = []  # the order's seed, the epoch, and how often it was asked
        self._saved: dict[str, Any] | None = None
        self._open: _Open | None = None
        self._seen = self._fingerprint()

    def state_dict(self) -> dict[str, Any] | None:
        if self._saved or not self._keeps_state:
            return self._saved
        return {"passes": [list(one) for one in self._passes], "fingerprint": self._fingerprint()}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        # A pass that a resumed script has begun too early serves again, since the sampler cannot go back.
        again = state and self._open and self._open.saved is state
        self._saved, self._open = state, self._open if again else None

    def batches(self, reading: Pass) -> Iterator[Drawn]:
        if not reading.leads:
            return self._draw(reading.order_seed, reading.epoch)
        saved, self._saved = self._saved, None
        if saved and not self._open:
            self._catch_up(saved, reading)
        old, first = self._open, reading.first
        goes_on = old and old.order_seed == reading.order_seed and 0 <= old.count - first <= len(old.latest)
        if not (self._open and goes_on and (first or saved) and self._keeps_state):
            batches = self._draw(reading.order_seed, reading.epoch)
            latest = collections.deque[Drawn](maxlen=None if saved else self._ahead)
            self._open = _Open(reading.order_seed, batches, latest, first, saved)
            trail = None
            for _, trail in itertools.islice(batches, first):  # noqa: B007
                pass
            if reading.resumes and reading.cursor and trail != reading.cursor.get("trail", trail):
                self._open = None
                raise other_rows("its sampler", reading)
        return self._rest(self._open, first)

    def _rest(self, opened: _Open, first: int) -> Iterator[Drawn]:
        yield from list(opened.latest)[len(opened.latest) - (opened.count - first) :]
        for drawn in opened.batches:
            opened.latest.append(drawn)
            opened.count += 1
            yield drawn

    def _catch_up(self, saved: dict[str, Any], reading: Pass) -> None:
        passes, now, done = saved["passes"], self._fingerprint(), len(self._passes)
        if reading.first:  # the last pass with this order is the one that goes on
            passes = passes[
                : max((n for n, one in enumerate(passes) if one[0] == reading.order_seed), default=0)
            ]
        self._keeps_state = True
        if now == self._seen and passes[:done] == self._passes:
            for seed, epoch, count in passes[done:]:
                collections.deque(itertools.islice(self._draw(seed, epoch), count), maxlen=0)
            return
        self._passes = [list(one) for one in passes]
        if now != saved["fingerprint"] and not reading.first:  # else the script has restored it, or we see
            warn_here(_CANNOT_CATCH_UP, ExactnessWarning)

    def _draw(self, seed: int, epoch: int) -> Iterator[Drawn]:
        for generator, initial in self._generators:
            initial = key(initial, "turn", self.turn) if self.turn else initial
            generator.manual_seed(key(initial, epoch) if epoch else initial)
        for holder in self._holders:
            set_epoch(holder, epoch)
        entries, trail, record = None, 0, [seed, epoch, 0]
        if self._watched:
            self._passes.append(record)
        self._seen = self._fingerprint()
        for number in itertools.count():
            with generators.set_aside():
                generators.seed_host(key(seed, number))
                entries = iter(self.sampler) if entries is None else entries
                batch = list(itertools.islice(entries, self._size)) if self._size else next(entries, None)
            record[2] += 1
            over = batch is None or (self._size and len(batch) < (self._size if self._drop_last else 1))
            if over or not number:
                before, self._seen = self._seen, self._fingerprint()
                self._keeps_state |= before != self._seen
            if batch is None or over:
                return
            if not len(batch):
                raise InvalidArgumentError(f"batch {number} of the batch_sampler has no rows")
            indices = batch.tolist() if hasattr(batch, "tolist") else list(batch)
            trail = key(trail, indices if all(type(one) is int for one in indices) else digest(indices))
            yield indices, trail

    def _holdings(self) -> Iterator[tuple[str, Any]]:
        without = [self._dataset, *(generator for generator, _ in self._generators)]
        told = any(hasattr(holder, "set_epoch") for holder in self._holders)
        for path, thing in holdings.reach(self.sampler, "sampler", code=False, without=without):
            if not (told and path.endswith("epoch")):
                yield path, thing

    def _fingerprint(self) -> int:
        return holdings.fingerprint(self._holdings()) if self._watched else 0
