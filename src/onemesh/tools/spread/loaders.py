"""Have torch's DataLoaders give sharded batches, in their own order, of which a rank reads only its rows."""

import collections
import contextlib
import dataclasses
import enum
import functools
import numbers
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.weak import WeakIdKeyDictionary

from onemesh._torch import compiler, data_loaders
from onemesh._torch.patches import Original, Patches
from onemesh._util.seeds import key
from onemesh.errors import ExactnessWarning, UnimplementedError
from onemesh.step.current import step as steps
from onemesh.step.current.step import Step
from onemesh.step.data import batch_source, introspection
from onemesh.step.data.batch_exchange import BatchExchange
from onemesh.step.data.collating import Collator, fresh
from onemesh.step.data.indexed import IN_MEMORY, Order, Reader, innermost
from onemesh.step.data.partition import Form, Partition, Share
from onemesh.step.data.sample_pickling import PickledSamples
from onemesh.tensor.context import context
from onemesh.tools.spread.batches import Batches, rows_of
from onemesh.tools.spread.dataset_snapshot import Snapshot, fingerprint
from onemesh.tools.spread.keyed_dropout import state_of
from onemesh.tools.spread.once import callers


class _Task(NamedTuple):
    """A batch to read. Without a `cut`, it is read as torch would."""

    cut: Partition | None
    order: Order


class _Outcome(enum.IntEnum):
    """What has come of a rank's reading of its own rows. The ranks act on the highest."""

    READ = 0
    READ_WHOLE = 1  # a row has raised an error, or made a change that is undone: all must read all rows
    DIVERGED = 2  # a row has made a change that cannot be undone


class _Collator(Collator):
    """Leaves a collate function torch's own generator, from which it draws what it would on one device."""

    def _call(self, samples: Any, seed: int, watch: bool = False) -> tuple[Any, object]:
        return self.function(fresh(samples)), None


class _Reader(Reader):
    """Stands in for the data set, also in the workers.

    Attributes:
        large_before: The `large_fingerprint` when the ranks first read different rows.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader.dataset)
        self._collate, inner = loader.collate_fn, innermost(loader.dataset, [])[0]
        self.collator, self.at_hand = Collator(self._collate), type(inner) in IN_MEMORY
        if not (loader.num_workers or self.collator.is_local):
            self.collator = _Collator(self._collate)
        self._stateless = self.at_hand or hasattr(inner, "__getitems__")
        self._first: list[Any] = []  # the batch's first sample, if `_first_row_changes` has had to keep it
        self.large_before: int | None = None

    def __getitems__(self, task: _Task) -> Any:
        cut, order = task
        if cut is None:
            many = getattr(self._dataset, "__getitems__", None)
            return self._collate(many(order.indices) if many else [self._dataset[at] for at in order.indices])
        with _reading():
            if len(order.indices) == 1 or (not self._stateless and self._first_row_changes(order)):
                cut = dataclasses.replace(cut, form=Form.WHOLE)
            try:
                if cut.reads_a_part and not self.at_hand:
                    share, outcome = self._read_own_rows(cut, order)
                else:
                    share, outcome = self[cut, order], _Outcome.READ
            finally:
                self._first = []
        share.cursor = {"order": order, "outcome": outcome}
        return share

    def _read_own_rows(self, cut: Partition, order: Order) -> tuple[Share, _Outcome]:
        """If the rows raise or change the data set, the share is one that all ranks will refuse."""
        snapshot, share = None, None
        callers.state.own_rows = True
        try:
            with contextlib.suppress(Exception):  # all ranks will meet it again
                if get_worker_info() is None:  # a worker's changes stay in it, as on one device
                    mine = [order.indices[row] for row in cut.needed(len(order.indices))]
                    snapshot = Snapshot(*innermost(self._dataset, mine))
                    if self.large_before is None:
                        self.large_before = self.large_fingerprint()
                share = self[cut, order]
        finally:
            callers.state.own_rows = False
        undone = snapshot.undo() if snapshot else []
        if share is not None and not undone:
            return share, _Outcome.READ
        (pickled := PickledSamples([])).fault = "a row raises an error, or changes the data set"
        share = Share(None, cut.form, len(order.indices), order.seed, paths=[], pickled=pickled)
        return share, _Outcome.READ_WHOLE if all(undone) else _Outcome.DIVERGED

    def large_fingerprint(self) -> int:
        """That of the containers which a `Snapshot` saves only in part."""
        return fingerprint(Snapshot(*innermost(self._dataset, [])).large)

    def _first_row_changes(self, order: Order) -> bool:
        """Whether the data set changes as it gives the first row. A row may then depend on those before."""
        before = fingerprint(self._dataset)
        first = self._seeder.read(lambda: self._samples(order.indices[:1], [key(order.seed, 0)]))
        self._stateless = fingerprint(self._dataset) == before
        self._first = [] if self._stateless else first
        return not self._stateless

    def _samples(self, indices: list[Any], seeds: Sequence[int]) -> Any:
        done = len(self._first)
        rest = super()._samples(indices[done:], seeds[done:])
        return self._first + rest if done else rest


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """A data set or a collate function is not part of the step: its draws and new tensors are its own."""
    with Patches() as patches:
        if steps.active is not None:  # a worker that was spawned has none
            patches.set(steps.active.current, reading=True)
            patches.callback(setattr, context, "guesses", context.guesses)
            context.guesses = False
        yield


class Pass:
    """One pass over a map-style data set. It stands in for the batch sampler, and joins the ranks' rows."""

    def __init__(self, step: Step, loader: DataLoader[Any], order: Callable[[Any], Order | None]) -> None:
        self.dataset = loader.dataset
        self.sampler: Any = loader.batch_sampler
        self.reader, self._order, ranks = _Reader(loader), order, step.mesh.rows
        collator = self.reader.collator
        apart = Form.OWN if collator.is_default or collator.is_local else Form.SAMPLES
        form = apart if ranks.size > 1 else Form.WHOLE
        self._cut = Partition(ranks.rank, ranks.size, True, None, form, self.reader.at_hand)
        self._step, self._compares = step, not (loader.num_workers or self.reader.at_hand or ranks.size == 1)
        self._assembly = BatchExchange(step, collator, quiet=False, repeats=True)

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

    def assembled(self, share: Share, order: Order) -> Share:
        """The share with one device's batch, sharded. A single row stays whole, so all ranks do alike."""
        form = self._cut.form
        while len(order.indices) > 1:
            with _reading():
                self._assembly(share, self._cut)
            if not share.refused:
                break
            cut = self._cut  # the assembly has set its next form
            mine = int((share.cursor or {})["outcome"])
            outcome = max(self._step.mesh.job.distinct(mine, "a refused batch"))
            if outcome == _Outcome.DIVERGED:
                _refuse_divergence()
            if outcome == _Outcome.READ_WHOLE:  # for this batch only
                cut.form, cut = form, dataclasses.replace(cut, form=Form.WHOLE)
            share = self.reader.__getitems__(_Task(cut, order))
        return share

    def compare_data_sets(self) -> None:
        """At the end of the pass, find the changes that no `Snapshot` has seen."""
        if not self._compares:
            return
        job, before = self._step.mesh.job, self.reader.large_before
        if len(job.distinct(fingerprint(self.dataset), "the end of a pass")) == 1:
            return
        large = before and self.reader.large_fingerprint()
        if len(job.distinct(None if large == before else large, "the end of a pass")) > 1:
            _refuse_divergence()
        self._step.notices.warn(
            "data set",
            "the ranks' copies of this data set differ in what they have measured, or inside a library's "
            "object, such as a tokenizer's cache. Such a value must not steer the script.",
            None,
            ExactnessWarning,
        )


def _refuse_divergence() -> NoReturn:
    raise UnimplementedError(
        "under onemesh spread each rank reads its own rows, but some rows have changed a large list, dict or "
        "array of this data set in a way that the other ranks cannot repeat",
        hint="only add to such a container, or assign at the row's own index; or return the value with the "
        "sample, and make the change in the loop",
    )


class Loaders:
    """Gives each DataLoader iterators over a copy of it, whose sampler is a `Pass`."""

    def __init__(self, step: Step, batches: Batches) -> None:
        self._step, self._batches = step, batches
        self._passes = WeakIdKeyDictionary()  # by iterator
        self._state, self._repeats = 0, collections.Counter[int]()

    def install(self, patches: Patches) -> None:
        data_loaders.wrap_passes(patches, self._begin, compiler.uncompiled(self._next))

    def _begin(self, original: Original, loader: DataLoader[Any]) -> Any:
        if not self._batches.on_all_ranks():
            return original(loader)
        introspection.gather_sharded(loader.dataset)
        copy = object.__new__(DataLoader)
        start = functools.partial(batch_source.start_worker, loader.dataset, loader.worker_init_fn)
        vars(copy).update(vars(loader), in_order=True, worker_init_fn=start)
        if isinstance(loader.dataset, IterableDataset) or not data_loaders.batches_samples(loader):
            return original(copy)
        one = Pass(self._step, loader, self._order)
        vars(copy).update(dataset=one.reader, batch_sampler=one, collate_fn=batch_source.unchanged)
        self._passes[iterator := original(copy)] = one
        return iterator

    def _order(self, batch: Any) -> Order | None:
        """A batch's indices and seed. That follows torch's generator but draws nothing, as a resume needs."""
        if not (self._batches.on_all_ranks() and isinstance(batch, Sized) and len(batch)):
            return None
        if (state := state_of(torch.default_generator)) != self._state:
            self._state, self._repeats = state, collections.Counter()
        indices = list(batch)  # type: ignore[call-overload]
        name = key(state, [int(at) for at in indices if isinstance(at, numbers.Integral)])
        self._repeats[name] += 1
        return Order(indices, key(name, self._repeats[name]), False, None)

    def _next(self, original: Original, iterator: Any) -> Any:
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
