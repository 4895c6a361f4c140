"""`om.Loader`: from a data set to one device's batch, of whose tensors each rank holds a shard.

`Loader._batches` is the path of every batch:

1. The `Source` picks the samples of the global batch, alike on all ranks, and reads this rank's.
   The `Collator` does what needs no other rank. Both may run in workers. The result is a `Share`.
2. The `BatchExchange` sends the other ranks what they lack, and shards the batch. Its tensors are
   [rows, ...] on every rank, with the memory of this rank's rows.
3. The shards go to the device, and the batch becomes the current one, which keys the step's random numbers.

The rest of the class says which loop moves the loader's position, so that a resumed script goes on from it.
"""

import contextlib
import copy
import functools
import itertools
import operator
import weakref
from collections.abc import Generator, Iterator
from typing import Any

from onemesh._util.seeds import key, now_and_then
from onemesh._util.shutdown import closed_at_exit
from onemesh.errors import CheckpointWarning
from onemesh.step.current.current_batch import Holder
from onemesh.step.current.step import Step
from onemesh.step.data import digest, transfer
from onemesh.step.data.arguments import LoaderPlan
from onemesh.step.data.batch_exchange import BatchExchange
from onemesh.step.data.batch_sharding import shard_tokens
from onemesh.step.data.batch_source import Pass, empty_epoch
from onemesh.step.data.collating import Collator
from onemesh.step.data.indexed import Indexed
from onemesh.step.data.introspection import gather_sharded
from onemesh.step.data.iterable import Stream
from onemesh.step.data.loader_state import LoaderRegistry, LoaderState, Position
from onemesh.step.data.partition import Form, Partition, Share
from onemesh.step.data.parts import PartLoop, Parts
from onemesh.step.data.resuming import Resuming
from onemesh.step.data.sample_pickling import refuse_sharded
from onemesh.step.data.split import make_current, new_batch
from onemesh.tensor.context import context

_BY_STATE = (
    "this loader goes on from its stream's own state. Rows that the state does not hold are lost, such as "
    'those in a shuffle buffer (Hugging Face\'s loses them). `resume="replay"` loses none.'
)


class Loader:
    """Each global batch as one device would get it, with its tensors sharded. `run.loader` makes one.

    Attributes:
        dataset: The data set or stream.
        batch_size: The rows of a global batch; None with a `batch_sampler`.
    """

    def __init__(
        self,
        step: Step,
        registry: LoaderRegistry,
        resuming: Resuming,
        parts: PartLoop,
        plan: LoaderPlan,
        generator: object,
    ) -> None:
        self._source = source = plan.source
        self.dataset, self.batch_size = source.dataset, source.batch_size
        self._step, self._registry, self._resuming = step, registry, resuming
        self._plan, self._parts, self._is_stream = plan, parts, isinstance(source, Stream)
        self._collator = Collator(plan.collate)
        self._partitions: dict[int, Partition] = {}  # by the number of ranks, which `run.alone` changes
        quiet = plan.whole_batch or (self._is_stream and source.batch_size is None)
        self._exchange = BatchExchange(step, self._collator, quiet, repeats=not self._is_stream)
        self._epoch: int | None = None  # the one that `epochs` has given last
        self._passes, self._compared = 0, False

        if context.axes:
            gather_sharded(self.dataset)
        kind = digest.summarize(self.dataset) if plan.name is None else key(plan.name)
        self._state = LoaderState(plan, step.seeding.seed if plan.seed is None else plan.seed, kind)
        resuming.note_leaving()
        registry.add(self._state, generator)
        if not step.active.taking_turns:
            self._compare_data_sets()
        if isinstance(source, Indexed):
            source.require_batches()

    # The path of a batch.

    def _batches(self, position: Position, extra_pass: int = 0) -> Generator[Any, None, None]:
        """The rest of the epoch at `position`, which it moves. Each batch is current until the next one."""
        step, division, holder = self._step, self._plan.division, Holder("loop")
        reading = self._begin_pass(position, extra_pass)
        shares = self._sharded(reading)
        # Without workers, data that a step changes would be read too early.
        if reading.pins and self._source.reads_ahead and division is None:
            shares = transfer.prefetch(step, shares)
        try:
            for number in itertools.count(reading.first):
                if number == reading.first + 1:
                    self._resuming.pause_tracing(True)
                if (share := step.current.read(shares)) is None:
                    return
                batch = new_batch(step, share.global_rows, key(reading.seed, "batch", number), share.rows)
                batch.sizes = share.sizes
                if division is None:
                    data = shard_tokens(step, transfer.to_device(step, share.data), self._parts.sequence_dim)
                else:
                    data = Parts(self._parts, batch, division, share.part)
                position.batch, position.step = number + 1, position.step + 1
                position.cursor, position.loaded = share.cursor, False
                if not extra_pass and not step.alone:
                    self._state.extra_passes = 0
                make_current(step, holder, batch, () if division else data)
                yield data
        finally:
            step.current.release(holder)
            self._resuming.pause_tracing(False)

    def _begin_pass(self, position: Position, extra_pass: int) -> Pass:
        """All that the source must know to read from `position` on. The seeds do not depend on the ranks."""
        state, name, epoch = self._state, self._plan.name, position.epoch
        if not self._compared and not self._step.alone:
            self._compare_data_sets()
        if context.axes:
            gather_sharded(self.dataset)
        self._passes += 1
        return Pass(
            partition=self._partitions.setdefault(self._step.mesh.rows.size, self._new_partition()),
            collator=self._collator,
            order_seed=key(state.seed, epoch + extra_pass, *(() if name is None else (name,))),
            seed=key(state.seed, state.number, epoch, extra_pass),
            epoch=epoch,
            first=position.batch,
            moves=position is state.position,
            cursor=position.cursor if position.batch else None,
            resumes=position.loaded,
            pins=self._step.device.device.type == "cuda",
        )

    def _new_partition(self) -> Partition:
        """The cheapest way to one device's batch that may work with this collate function."""
        plan, ranks, exact, collator = self._plan, self._step.mesh.rows, self._step.exact, self._collator
        # What `default_collate` makes of a rank's own rows may not fit, and a stream cannot be read again.
        own = not exact or collator.is_local or (collator.is_default and not self._is_stream)
        whole = plan.whole_batch or (exact and ranks.size == 1)
        form = Form.WHOLE if whole else Form.OWN if own else Form.SAMPLES
        return Partition(ranks.rank, ranks.size, exact, plan.division, form, self._source.at_hand)

    def _sharded(self, reading: Pass) -> Iterator[Share]:
        """Read each batch, and shard it. One that the ranks refuse is read again, in a costlier form."""
        shares, number = self._source.read(reading, self._step.mesh.rows), reading.first
        while True:
            before = context.require_all_ranks
            if reading.partition.reads_a_part and not self._is_stream:  # so a collective would find no peer
                context.require_all_ranks = refuse_sharded
            try:
                share = next(shares, None)
            finally:
                context.require_all_ranks = before
            self._compare_batches(share, reading, number)
            if share is None:
                break
            self._exchange(share, reading.partition)
            if not share.refused:
                number += 1
                yield share
        if number == 0:
            raise empty_epoch(self.dataset, reading.epoch)

    def _compare_data_sets(self) -> None:
        self._compared = not self._step.alone
        samples = self.dataset if isinstance(self._source, Indexed) else None
        digest.require_same_settings(self._step.mesh.job, self._state.settings(), samples)

    def _compare_batches(self, share: Share | None, reading: Pass, number: int) -> None:
        """At the start of a pass. Where there are no indices, also now and then and at the end."""
        due = not isinstance(self._source, Indexed) and (share is None or now_and_then(number))
        if due or number == reading.first:
            what = f"{share.global_rows} rows with checksum {share.checksum[:8]}" if share else "missing"
            digest.require_same_batch(self._step.mesh.job, f"batch {number} of epoch {reading.epoch}", what)

    # The loops, and the position.

    def __len__(self) -> int:
        """The steps in an epoch, which are the same on all ranks."""
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        """The rest of this epoch. When the loop ends or is left, the epoch is over."""
        batches, position = self._rest_of_epoch(), self._state.position
        if position.is_midway and not self._step.alone:
            weakref.finalize(batches, self._end_if_skipped, position, self._registry.empty_passes)
        return batches

    def _end_if_skipped(self, position: Position, empty_passes: int) -> None:
        """End an epoch that `zip` has left unread, since an earlier loader was saved on its last batch."""
        unread = position is self._state.position and position.loaded
        if unread and empty_passes != self._registry.empty_passes:
            self._state.end_epoch()

    @closed_at_exit
    def _rest_of_epoch(self) -> Iterator[Any]:
        state, resuming, this_loop = self._state, self._resuming, object()
        resuming.note_leaving()
        resuming.loader_goes_on(state.position.is_midway, surely=resuming.has_no_other_sign)
        position = state.position
        if self._step.alone or state.loop or self._epoch not in (None, position.epoch):
            # A pass inside another, or a second one in an epoch, moves nothing.
            state.extra_passes += not self._step.alone
            yield from self._batches(Position(position.epoch), state.extra_passes)
            return
        untrained, trainings = state.only_looked or not position.step, resuming.trainings
        state.loop, state.only_looked = this_loop, False
        try:
            yield from self._batches(position)
        finally:
            if state.loop is this_loop:
                self._registry.empty_passes += position.is_midway
                state.only_looked = untrained and self._epoch is None and trainings == resuming.trainings
                state.end_epoch()

    @closed_at_exit
    def epochs(self, n: int) -> Iterator[int]:
        """The numbers of the epochs, out of `n`, that are left to do."""
        if self._step.alone:
            yield from range(n)
            return
        state, start = self._state, copy.copy(self._begin_training("epoch", n))
        work = self._passes, self._resuming.trainings
        with self._resuming.training_loop():
            try:
                while state.position.epoch < n:
                    self._epoch = epoch = state.position.epoch
                    state.loop = None
                    with self._step.pace.towards(functools.partial(self._fraction, n)):
                        yield epoch
                    if state.position.epoch == epoch:
                        state.end_epoch()
            finally:
                self._epoch = None
            if work == (self._passes, self._resuming.trainings):  # as under `list`: the work is yet to come
                state.position = start

    def _fraction(self, epochs: int) -> float:
        position, length = self._state.position, operator.length_hint(self)  # 0 if it is unknown
        return (position.epoch + (position.batch / length if length else 0)) / epochs

    @closed_at_exit
    def steps(self, n: int) -> Iterator[tuple[int, Any]]:
        """`(step, batch)` for the steps, out of `n`, that are left to do. Leaving keeps the position."""
        alone, state, outer_loop = self._step.alone, self._state, self._state.loop
        position = Position() if alone else self._begin_training("step", n)
        with contextlib.nullcontext() if alone else self._resuming.training_loop():
            try:
                while position.step < n:
                    state.loop = True
                    progress = self._step.pace.towards(lambda: position.step / n)
                    with progress, contextlib.closing(self._batches(position)) as batches:
                        for data in batches:
                            yield position.step - 1, data
                            if position.step >= n:
                                return
                    position.epoch, position.batch = position.epoch + 1, 0
            finally:
                state.loop = outer_loop if alone else None

    def _begin_training(self, unit: str, n: int) -> Position:
        """The position from which to go on, up to the `epoch` or `step` of number `n`."""
        state, saved = self._state, self._state.restored
        state.loop = None
        midway = bool(saved and unit == "epoch" and saved["batch"])  # the script goes on in the inner loop
        if saved and saved[unit] + midway > n:
            self._resuming.stage_is_over()
        self._resuming.loader_goes_on(bool(saved and saved[unit] < n), surely=not midway)
        if state.only_looked:
            state.position, state.only_looked = Position(), False
        return state.position

    def state_dict(self) -> dict[str, Any]:
        """The position among the global batches. It is valid for any number of ranks."""
        self._registry.note_saved(self._state)
        return self._state.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a position that `state_dict` gave."""
        self._state.restore(state)
        if self._plan.resume == "state" and (self._state.position.cursor or {}).get("states"):
            self._step.notices.warn("by state", _BY_STATE, category=CheckpointWarning)
