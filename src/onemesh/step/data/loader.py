"""The loader: a position in the sequence of global batches, and this rank's share of each."""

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
from onemesh.errors import CheckpointWarning, InvalidArgumentError
from onemesh.job.comm.agreement import require_same
from onemesh.step.current.current_batch import Holder
from onemesh.step.current.step import Step
from onemesh.step.data import transfer
from onemesh.step.data.arguments import Plan
from onemesh.step.data.assembly import Assembly
from onemesh.step.data.bookmark import Bookmark, Position
from onemesh.step.data.collating import Collator
from onemesh.step.data.cut import Cut, Form, Share
from onemesh.step.data.digest import digest_dataset, outline
from onemesh.step.data.holdings import gather_sharded
from onemesh.step.data.indexed import Indexed
from onemesh.step.data.parts import PartLoop, Parts
from onemesh.step.data.register import Register
from onemesh.step.data.resuming import Resuming
from onemesh.step.data.sequences import shard_sequences
from onemesh.step.data.sources import Pass, refuse_sharded
from onemesh.step.data.split import new_batch
from onemesh.step.data.streams import Stream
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
        register: Register,
        resuming: Resuming,
        parts: PartLoop,
        plan: Plan,
        generator: object,
    ) -> None:
        self.dataset, self.batch_size = plan.source.dataset, plan.batch_size
        self._step, self._parts, self._plan = step, parts, plan
        self._register, self._resuming = register, resuming
        self._collator, self._cuts = Collator(plan.collate), dict[int, Cut]()  # by the number of ranks
        batched = isinstance(plan.source, Stream) and plan.batch_size is None
        self._assembly = Assembly(
            step, self._collator, plan.whole_batch or batched, not isinstance(plan.source, Stream)
        )
        self._gather_sharded()
        kind = outline(self.dataset) if plan.name is None else key(plan.name)
        self._mark = Bookmark(plan, step.seeding.seed if plan.seed is None else plan.seed, kind, Position())
        resuming.note_leaving()
        register.enter(self._mark, generator)
        self._pinned: int | None = None  # the epoch that `epochs` gave last
        self._passes, self._compared = 0, False
        if not step.active.taking_turns:
            self._compare()
        self._refuse_empty()

    def __len__(self) -> int:
        """The steps in an epoch, which are the same on all ranks."""
        return len(self._plan.source)

    def __iter__(self) -> Iterator[Any]:
        """The rest of this epoch. When the loop ends or is left, the epoch is over."""
        batches, position = self._rest_of_epoch(), self._mark.position
        if position.loaded and position.batch and not self._step.alone:
            weakref.finalize(batches, self._dropped, position, self._register.empty_passes)
        return batches

    def _dropped(self, position: Position, empty_passes: int) -> None:
        """End an epoch that `zip` has left unread, since an earlier loader was saved on its last batch."""
        if (
            position is self._mark.position
            and position.loaded
            and empty_passes != self._register.empty_passes
        ):
            self._mark.end_epoch()

    @closed_at_exit
    def _rest_of_epoch(self) -> Iterator[Any]:
        mark, resuming, token = self._mark, self._resuming, object()
        resuming.note_leaving()
        resuming.loader_goes_on(mark.position.loaded and mark.position.batch > 0, surely=resuming.blind)
        position = mark.position
        if self._step.alone or mark.leader or self._pinned not in (None, position.epoch):
            # A pass inside another, or a second one in an epoch, moves nothing.
            mark.side_passes += not self._step.alone
            yield from self._batches(Position(position.epoch), mark.side_passes)
            return
        untouched, trainings = mark.only_looked or not position.step, resuming.trainings
        mark.leader, mark.only_looked = token, False
        try:
            yield from self._batches(position, 0)
        finally:
            if mark.leader is token:
                if position.loaded and position.batch:
                    self._register.empty_passes += 1
                mark.only_looked = untouched and self._pinned is None and trainings == resuming.trainings
                mark.end_epoch()

    @closed_at_exit
    def epochs(self, n: int) -> Iterator[int]:
        """The numbers of the epochs, out of `n`, that are left to do."""
        if self._step.alone:
            yield from range(n)
            return
        mark = self._begin("epoch", n)
        start, done = copy.copy(mark.position), (self._passes, self._resuming.trainings)
        with self._resuming.training_loop():
            try:
                while mark.position.epoch < n:
                    self._pinned = epoch = mark.position.epoch
                    mark.leader = None
                    with self._step.pace.towards(functools.partial(self._fraction, n)):
                        yield epoch
                    if mark.position.epoch == epoch:
                        mark.end_epoch()
            finally:
                self._pinned = None
            if done == (self._passes, self._resuming.trainings):  # as under `list`: the work is yet to come
                mark.position = start

    def _begin(self, unit: str, n: int) -> Bookmark:
        """Get ready to go on up to the `epoch` or `step` of number `n`."""
        mark = self._mark
        mark.leader = None
        saved = mark.restored
        midway = bool(saved and unit == "epoch" and saved["batch"])  # so the inner loop tells the moment
        if saved and saved[unit] + midway > n:
            self._resuming.stage_is_over()
        self._resuming.loader_goes_on(bool(saved and saved[unit] < n), surely=not midway)
        if mark.only_looked:
            mark.position, mark.only_looked = Position(), False
        return mark

    def _fraction(self, epochs: int) -> float:
        length = operator.length_hint(self)  # 0 for a stream of unknown length
        return (self._mark.position.epoch + (self._mark.position.batch / length if length else 0)) / epochs

    @closed_at_exit
    def steps(self, n: int) -> Iterator[tuple[int, Any]]:
        """`(step, batch)` for the steps, out of `n`, that are left to do. Leaving keeps the position."""
        alone, mark, leader = self._step.alone, self._mark, self._mark.leader
        position = Position() if alone else self._begin("step", n).position
        with contextlib.nullcontext() if alone else self._resuming.training_loop():
            try:
                while position.step < n:
                    mark.leader = True
                    goal = self._step.pace.towards(lambda: position.step / n)
                    with goal, contextlib.closing(self._batches(position, 0)) as batches:
                        for data in batches:
                            yield position.step - 1, data
                            if position.step >= n:
                                return
                    position.epoch, position.batch = position.epoch + 1, 0
            finally:
                mark.leader = leader if alone else None

    def state_dict(self) -> dict[str, Any]:
        """The position among the global batches. It is valid for any number of ranks."""
        self._register.is_in_state(self._mark)
        return self._mark.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a position that `state_dict` gave."""
        self._mark.restore(state)
        if self._plan.resume == "state" and (self._mark.position.cursor or {}).get("states"):
            self._step.notices.warn("by state", _BY_STATE, category=CheckpointWarning)

    def _batches(self, position: Position, side_pass: int) -> Generator[Any, None, None]:
        step, epoch, first = self._step, position.epoch, position.batch
        if not self._compared and not step.alone:
            self._compare()
        self._passes += 1
        seed = key(self._mark.seed, self._mark.number, epoch, side_pass)
        plan, shares, holder = self._plan, self._read(position, side_pass, seed), Holder("loop")
        try:
            for number in itertools.count(first):
                if number == first + 1:
                    self._resuming.long_pass(True)
                share = step.current.read(shares)
                if share is None:
                    return
                batch = new_batch(step, share.global_rows, key(seed, "batch", number), share.rows)
                batch.sizes = share.sizes
                if plan.division is not None:
                    data: Any = Parts(self._parts, batch, plan.division, share.part)
                else:
                    data = shard_sequences(step, transfer.on_device(step, share), self._parts.sequence_dim)
                    if not step.exact:
                        step.current.note_origin(data, batch)
                position.batch, position.step = number + 1, position.step + 1
                position.cursor, position.loaded = share.cursor, False
                if not side_pass and not step.alone:
                    self._mark.side_passes = 0
                step.current.give(holder, batch)
                step.events.batch_given(batch, () if plan.division else data)
                yield data
        finally:
            step.current.release(holder)
            self._resuming.long_pass(False)

    def _read(self, position: Position, side_pass: int, seed: int) -> Iterator[Share]:
        plan, ranks, epoch, first = self._plan, self._step.mesh.rows, position.epoch, position.batch
        self._gather_sharded()
        cut = self._cuts.setdefault(ranks.size, self._new_cut())
        order_seed = key(self._mark.seed, epoch + side_pass, *(() if plan.name is None else (plan.name,)))
        leads, cursor = position is self._mark.position, position.cursor if first else None
        on_gpu = self._step.device.device.type == "cuda"
        reading = Pass(
            cut, self._collator, ranks, order_seed, seed, epoch, first, leads, cursor, position.loaded, on_gpu
        )
        shares = self._assembled(reading)
        # Without workers, data that a step changes would be read too early.
        if on_gpu and plan.source.reads_ahead and not plan.division:
            return transfer.one_ahead(self._step, shares)
        return shares

    def _new_cut(self) -> Cut:
        plan, ranks, exact, collator = self._plan, self._step.mesh.rows, self._step.exact, self._collator
        # What `default_collate` makes of a rank's own rows may not fit, and a stream cannot be read again.
        own = not exact or collator.is_local or (collator.is_default and not isinstance(plan.source, Stream))
        whole = plan.whole_batch or (exact and ranks.size == 1)
        form = Form.WHOLE if whole else Form.OWN if own else Form.SAMPLES
        return Cut(ranks.rank, ranks.size, exact, plan.division, form, plan.source.at_hand)

    def _gather_sharded(self) -> None:
        if context.axes:
            gather_sharded(self.dataset)

    def _assembled(self, reading: Pass) -> Iterator[Share]:
        shares, number = self._plan.source.read(reading), reading.first
        by_itself = not isinstance(self._plan.source, Stream)
        while True:
            before = context.require_all_ranks
            context.require_all_ranks = refuse_sharded if by_itself and reading.cut.reads_a_part else before
            try:
                share = next(shares, None)
            finally:
                context.require_all_ranks = before
            self._check_step(share, reading.epoch, number, reading.first)
            if share is None:
                return
            self._assembly(share, reading.cut)
            if not share.refused:
                number += 1
                yield share

    def _check_step(self, share: Share | None, epoch: int, number: int, first: int) -> None:
        """Compare the ranks at the start of a pass, and in a stream now and then and at its end."""
        group, indexed = self._step.mesh.job, isinstance(self._plan.source, Indexed)
        if group.size > 1 and (number == first or (not indexed and (share is None or now_and_then(number)))):
            what = f"{share.global_rows} rows with checksum {share.mark[:8]}" if share else "missing"
            found = group.exchange((f"batch {number} of epoch {epoch}", what), "a loader's next batch")
            places, batches = map(list, zip(*found, strict=True))
            hint = "a rank that reads a loader by itself does so under `run.alone()`"
            require_same(places, "be at the same place in a loader, but they are at", hint)
            hint = "a stream or sampler must not divide itself by rank, nor use an unseeded generator"
            require_same(batches, f"read the same data, but {places[0]} is", hint)
        if share is None and number == 0:
            spent = isinstance(self.dataset, Iterator) and epoch
            raise InvalidArgumentError(
                f"the loader needs at least one batch, but epoch {epoch} of its data is empty",
                hint="a generator can be read once: pass the function that makes it"
                if spent
                else "check the data's path and filters, and that drop_last leaves a batch",
            )

    def _compare(self) -> None:
        group = self._step.mesh.job
        self._compared = not self._step.alone
        if group.size == 1:
            return
        form = self._mark.form()
        if isinstance(self._plan.source, Indexed) and form["samples"]:
            form["checksum"] = digest_dataset(self.dataset)
        forms = group.exchange(form, "loader")
        for name in ("samples", "batch_size", "shuffle", "name", "lanes", "checksum"):
            what = {"samples": "the data set's length", "checksum": "the data set's checksum"}.get(name, name)
            require_same(
                [one.get(name) for one in forms],
                f"pass run.loader the same data set, but {what} is",
                "pass the whole data set on every rank; build random data after `om.Run`, "
                "from the generators that it seeds, or from one with a fixed seed",
                InvalidArgumentError,
            )

    def _refuse_empty(self) -> None:
        if not isinstance(self._plan.source, Indexed):
            return
        samples = self._mark.form()["samples"]
        if samples == 0:
            raise InvalidArgumentError(
                "run.loader needs at least one sample, but the data set is empty",
                hint="check the data's path and filters",
            )
        with contextlib.suppress(TypeError):  # a sampler need not have a length
            if not len(self):
                raise InvalidArgumentError(
                    f"run.loader needs at least one batch, but {samples} samples give none",
                    hint="use a smaller batch_size, or drop_last=False",
                )
