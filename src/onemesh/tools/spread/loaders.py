"""Have torch's DataLoaders give sharded batches, in their own order, of which a rank reads only its rows."""

import collections
import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.weak import WeakIdKeyDictionary

from onemesh._torch import compiler, data_loaders
from onemesh._torch.patches import Original, Patches
from onemesh._util.seeds import key
from onemesh.errors import ExactnessWarning
from onemesh.step.current import step as steps
from onemesh.step.current.step import Step
from onemesh.step.data import holdings, sources
from onemesh.step.data.assembly import Assembly
from onemesh.step.data.collating import Collator, fresh
from onemesh.step.data.cut import Cut, Form, Share
from onemesh.step.data.indexed import IN_MEMORY, Order, Reader, innermost
from onemesh.step.data.parcels import Parcel
from onemesh.tensor.context import context
from onemesh.tools.spread.batches import Batches, rows_of
from onemesh.tools.spread.draws import state_of


class _Task(NamedTuple):
    """A batch to read. Without a `cut`, it is read as torch would."""

    cut: Cut | None
    order: Order


class _Collator(Collator):
    """In the rank itself, a function that gets all samples draws what it would on one device."""

    def _call(self, samples: Any, seed: int, watch: bool = False) -> tuple[Any, object]:
        return self.function(fresh(samples)), None


class _Reader(Reader):
    """Stands in for the data set, also in the workers."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader.dataset)
        self._collate, inner = loader.collate_fn, innermost(loader.dataset, [])[0]
        self.collator, self.at_hand = Collator(self._collate), type(inner) in IN_MEMORY
        if not (loader.num_workers or self.collator.is_local):
            self.collator = _Collator(self._collate)
        self._stateless = self.at_hand or hasattr(inner, "__getitems__")
        self._first: list[Any] = []

    def __getitems__(self, task: _Task) -> Any:
        cut, order = task
        if cut is None:
            many = getattr(self._dataset, "__getitems__", None)
            return self._collate(many(order.indices) if many else [self._dataset[at] for at in order.indices])
        with _reading():
            if len(order.indices) == 1 or (not self._stateless and self._changes(order)):
                cut = dataclasses.replace(cut, form=Form.WHOLE)
            try:
                share = self[cut, order]
            except Exception as error:
                if self.at_hand or not cut.reads_a_part:
                    raise
                # The ranks refuse this share, and in the end all read that row, and raise.
                share = Share(None, cut.form, len(order.indices), order.seed, paths=[], parcel=Parcel([]))
                share.parcel.fault = repr(error)  # type: ignore[union-attr]
            finally:
                self._first = []
        share.cursor = {"order": order}
        return share

    def _changes(self, order: Order) -> bool:
        """Whether the data set changes as it gives the first row. A row may then depend on those before."""
        before = self.state()
        first = self._seeder.read(lambda: self._samples(order.indices[:1], [key(order.seed, 0)]))
        self._stateless = self.state() == before
        self._first = [] if self._stateless else first
        return not self._stateless

    def state(self) -> int:
        return holdings.fingerprint(holdings.reach(self._dataset, "", code=False))

    def _samples(self, indices: list[Any], seeds: Sequence[int]) -> Any:
        done = len(self._first)
        rest = super()._samples(indices[done:], seeds[done:])
        return self._first + rest if done else rest


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """A block in which a data set or a collate function runs."""
    with Patches() as patches:
        if steps.active is not None:  # a worker that was spawned has none
            patches.set(steps.active.current, reading=True)
            patches.callback(setattr, context, "guesses", context.guesses)
            context.guesses = False
        yield


class Pass:
    """One iterator over a data set with indices. It stands in for the batch sampler."""

    def __init__(self, step: Step, loader: DataLoader[Any], order: Callable[[Any], Order | None]) -> None:
        self.dataset = loader.dataset
        self.sampler: Any = loader.batch_sampler
        self.reader, self._order, ranks = _Reader(loader), order, step.mesh.rows
        collator = self.reader.collator
        apart = Form.OWN if collator.is_default or collator.is_local else Form.SAMPLES
        form = apart if ranks.size > 1 else Form.WHOLE
        self._cut = Cut(ranks.rank, ranks.size, True, None, form, self.reader.at_hand)
        self._step, self._compares = step, not (loader.num_workers or self.reader.at_hand or ranks.size == 1)
        self._assembly = Assembly(step, collator, quiet=False, repeats=True)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[_Task]:
        return map(self._task, self.orders())

    def orders(self) -> Iterator[Any]:
        """The indices of each batch."""
        orders: Iterator[Any] = iter(self.sampler)
        return orders

    def _task(self, indices: Any) -> _Task:
        order = self._order(indices)
        return _Task(self._cut, order) if order else _Task(None, Order(indices, 0, False, None))

    def compare_data_sets(self) -> None:
        """At the end of the pass. One that only some rows change was read apart, and has parted."""
        step = self._step
        if self._compares and len(step.mesh.job.distinct(self.reader.state(), "the end of a pass")) > 1:
            step.notices.warn(
                "data set",
                "this data set has changed as some of its rows were read. Each rank's copy has only the "
                "changes of its own rows, as a worker's would. To read them, make them in the loop.",
                None,
                ExactnessWarning,
            )

    def assembled(self, share: Share, order: Order) -> Share:
        """With one device's batch. A single row stays whole, so that all ranks do alike."""
        form = self._cut.form
        while len(order.indices) > 1:
            with _reading():
                self._assembly(share, self._cut)
            if not share.refused:
                break
            try:
                share = self.reader.__getitems__(_Task(self._cut, order))
            except Exception:
                self._cut.form = form  # the script may go on to the next batch
                raise
        return share


class Loaders:
    """Comes between each DataLoader and its iterators."""

    def __init__(self, step: Step, batches: Batches, undo: Patches) -> None:
        self._step, self._batches = step, batches
        self._passes = WeakIdKeyDictionary()
        self._state, self._repeats = 0, collections.Counter[int]()
        data_loaders.wrap_passes(undo, self._begin, compiler.uncompiled(self._give))

    def _begin(self, original: Original, loader: DataLoader[Any]) -> Any:
        if not self._batches.on_all_ranks():
            return original(loader)
        holdings.gather_sharded(loader.dataset)
        twin = object.__new__(DataLoader)
        start = functools.partial(sources.start_worker, loader.dataset, loader.worker_init_fn)
        vars(twin).update(vars(loader), in_order=True, worker_init_fn=start)
        if isinstance(loader.dataset, IterableDataset) or not data_loaders.batches_samples(loader):
            return original(twin)
        one = Pass(self._step, loader, self._order)
        vars(twin).update(dataset=one.reader, batch_sampler=one, collate_fn=sources.unchanged)
        self._passes[iterator := original(twin)] = one
        return iterator

    def _order(self, batch: Any) -> Order | None:
        """Its seed follows torch's generator and leaves that alone, so a resume draws the same numbers."""
        if not (self._batches.on_all_ranks() and isinstance(batch, Sized) and len(batch)):
            return None
        if (state := state_of(torch.default_generator)) != self._state:
            self._state, self._repeats = state, collections.Counter()
        indices = list(batch)  # type: ignore[call-overload]
        name = key(state, [int(at) for at in indices if isinstance(at, numbers.Integral)])
        self._repeats[name] += 1
        return Order(indices, key(name, self._repeats[name]), False, None)

    def _give(self, original: Original, iterator: Any) -> Any:
        batches = self._batches
        try:
            data = original(iterator)
        except StopIteration:
            if iterator in self._passes and batches.on_all_ranks():
                self._passes[iterator].compare_data_sets()
            raise
        if isinstance(data, Share):
            one, order = self._passes[iterator], (data.cursor or {})["order"]
            if not batches.on_all_ranks():  # a thread of the script's has taken the iterator over
                return one.reader.__getitems__(_Task(None, order))
            share = one.assembled(data, order)
            data, rows = share.data, share.global_rows
        elif batches.on_all_ranks() and (rows := rows_of(data)):
            data = batches.cut(data, self._step.rows_axis.even(rows))[0] if rows > 1 else data
        else:
            return data
        batches.loaded = True
        self._step.events.batch_given(batches.begin(rows), data)
        return data
