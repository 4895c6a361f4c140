"""Read one iterable a batch at a time, under seeds, and go on where an earlier reading ended."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from onemesh._util.seeds import key
from onemesh.errors import InvalidArgumentError
from onemesh.step.current import generators
from onemesh.step.current.generators import Seeder
from onemesh.step.data.sources import set_epoch

# Where a tap stands, in terms of its iterable's own `state_dict`.
Mark = dict[str, Any]


class Tap:
    """The samples of `make()`, `size` at a time. It seeds the default generators, so set those aside.

    Attributes:
        number: That of the next batch.
        state: If it goes `by_state`, what `restore` needs to go on from here.
    """

    def __init__(
        self, make: Callable[[], Any], size: int, seed: tuple[int, ...], epoch: int | None, by_state: bool
    ) -> None:
        self._make, self._size, self._seed, self._epoch, self._by_state = make, size, seed, epoch, by_state
        self._items: Iterator[Any] | None = None
        self._keeper: Any = None  # what has the `state_dict`
        self._lags = False
        self.number = 0
        self.state: Mark | None = None

    def take(self, seeder: Seeder) -> list[Any]:
        """The next batch. It is short or empty at the end."""
        seeder(key(*self._seed, self.number))
        items = self._open(None) if self._items is None else self._items
        self.number += 1
        samples = (
            self._take_with_state(items) if self._by_state else list(itertools.islice(items, self._size))
        )
        if len(samples) < self._size:
            self._items = iter(())
        return samples

    def restore(self, state: Mark, seeder: Seeder) -> None:
        """Go on from the `state` of an earlier tap."""
        self.number, self.state, self._lags = state["batches"], state, state["lags"]
        if state["ended"]:
            self._items = iter(())
            return
        seeder(key(*self._seed, 0))
        items = self._open(copy.deepcopy(state["own"]))
        if self._lags:
            next(items, None)

    def _take_with_state(self, items: Iterator[Any]) -> list[Any]:
        # A generator may draw its order when it is first asked for a sample. After a restore that must happen
        # under the same seed, so its state then lags by one sample, which `restore` reads and drops.
        samples = []
        if self.number == 1:
            before = generators.fingerprint()
            samples = list(itertools.islice(items, 1))
            self._lags = generators.fingerprint() != before
        early = self._size - self._lags
        samples += itertools.islice(items, max(0, early - len(samples)))
        in_time = len(samples) == early and self._keeper is not None
        own = copy.deepcopy(self._keeper.state_dict()) if in_time else None
        if len(samples) >= early:
            samples += itertools.islice(items, self._size - len(samples))
        ended = len(samples) < self._size
        state = {"batches": self.number, "own": None if ended else own, "lags": self._lags, "ended": ended}
        self.state = state if in_time or ended else None
        return samples

    def _open(self, own: Any) -> Iterator[Any]:
        source = self._make()
        if not hasattr(source, "__iter__") and not hasattr(source, "__getitem__"):
            raise InvalidArgumentError(
                f"a function that makes a stream must return an iterable, not a {type(source).__name__}",
                hint="`yield` the samples, or return a list or an IterableDataset",
            )
        if self._epoch is not None:
            set_epoch(source, self._epoch)
        early = None if not self._by_state or keeps_state(source) else iter(source)
        if self._by_state:
            self._keeper = source if early is None else early
            if not keeps_state(self._keeper):
                raise InvalidArgumentError(
                    f'resume="state" needs a stream with `state_dict` and `load_state_dict`, but this '
                    f"{type(source).__name__} lacks them",
                    hint='give it both, or leave `resume` at "replay"',
                )
            if own is not None:
                self._keeper.load_state_dict(own)
        items: Iterator[Any] = iter(source) if early is None else early
        self._items = items
        return items


def keeps_state(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")
