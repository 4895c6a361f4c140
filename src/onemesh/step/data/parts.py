"""The loop over the microbatches of one batch."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from onemesh._util.seeds import key
from onemesh.step.current.batch import Batch, Draws, Part
from onemesh.step.current.current_batch import Holder
from onemesh.step.current.step import Step
from onemesh.step.data.batch_sharding import BatchSharder, shard_tokens
from onemesh.step.data.row_slicing import Division
from onemesh.step.gradients.backward import Backward, skipped_part
from onemesh.tensor import microbatch
from onemesh.tensor.owners import Owners

# Gives the collated rows of a span, and the `Lengths` of their samples if it has them.
Make = Callable[[range], tuple[Any, Sequence[Any]]]


@dataclasses.dataclass(frozen=True)
class PartLoop:
    """Makes each microbatch current in turn, for `run.microbatches` and for a loader that makes them."""

    step: Step
    backward: Backward
    sequence_dim: int | None = None

    def __call__(self, whole: Batch | None, rows: int, division: Division, make: Make) -> Iterator[Any]:
        """The parts of `rows` rows: those of the batch, or under `exact=False` of this rank."""
        step, holder, backwards = self.step, Holder("parts"), 0
        parts = self._of_batch if step.exact else self._of_rank
        try:
            for part, batch, data in parts(whole, rows, division, make):
                with step.current.in_part(part):
                    step.current.give(holder, batch)
                    given = shard_tokens(step, data, self.sequence_dim)
                    step.events.part_given(batch, given)
                    yield given
                if part.number and part.backwards != backwards:
                    raise skipped_part()
                backwards = part.backwards
        finally:
            self.backward.abandon()  # the gradient of a loop that is left early
            last = step.keys.states()
            step.current.release(holder)
            if holder.batch is not None:
                step.keys.after_parts(last if step.exact and division.parts is None else None)
            if whole is not None and holder.batch is not None:
                whole.trained |= holder.batch.trained

    def _of_batch(
        self, whole: Batch | None, rows: int, division: Division, make: Make
    ) -> Iterator[tuple[Part, Batch, Any]]:
        """Parts of the whole batch, each sharded over all ranks.

        Under `microbatch=` they are *strict*: together they give the uncut batch's numbers and gradient.
        """
        step, base = self.step, self.step.rows_axis
        step.expect_shards()
        spans, drawn, first = division.spans(rows, base.size), dict[int, int](), step.keys.states()
        for number, span in enumerate(spans):
            axis = base.by_row(tuple(Owners.even(len(span), base.size).each().tolist()))
            data, lengths = make(span)
            sharder = BatchSharder(axis, axis.even(len(span)), lengths)
            tensors = microbatch.Part(axis, span, rows, division.parts is None, drawn)
            draws = Draws(0, first) if tensors.strict else Draws(key(step.keys.name_of(first), number))
            total, start = (rows, span.start) if tensors.strict else (len(span), 0)
            name = key(whole.name if whole else 0, number)
            batch = Batch(len(span), total, start, draws, name, len(span), sharder.sizes)
            part = Part(number, len(spans), len(span), len(span) / rows, tensors)
            data = sharder(data)
            with step.current.in_part(part):
                data = step.device.nest_to_device(data)
            yield part, batch, data

    def _of_rank(
        self, whole: Batch | None, rows: int, division: Division, make: Make
    ) -> Iterator[tuple[Part, Batch | None, Any]]:
        """Under `exact=False`, parts of this rank's own rows."""
        step, spans = self.step, division.spans(rows, 1)
        first = step.keys.name_of(step.keys.states())
        count = len(spans)
        if self.backward.parameters.shards:  # each forward gathers weights, so fillers give all ranks as many
            count = max(step.mesh.job.exchange(count, "microbatches"))
        for number in range(count):
            span = spans[min(number, len(spans) - 1)]
            real = len(span) * (number < len(spans) and (whole is None or whole.rows > 0))
            batch = None
            if whole is not None:
                draws = Draws(key(first, number))
                batch = dataclasses.replace(
                    whole, rows=real, start=whole.start + span.start, held=len(span), draws=draws
                )
            yield Part(number, count, real, real / rows), batch, step.device.nest_to_device(make(span)[0])


class Parts:
    """What a loader with `microbatch=` or `parts=` gives: one global batch, in parts.

    Each part goes to the device when its turn comes. The parts can be iterated again.
    """

    def __init__(self, loop: PartLoop, whole: Batch, division: Division, make: Make) -> None:
        self._loop, self._whole, self._division, self._make = loop, whole, division, make

    def __iter__(self) -> Iterator[Any]:
        self._loop.step.forbid_in_part("a loop over the parts of a batch")
        return self._loop(self._whole, self._whole.held, self._division, self._make)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"a loader with `microbatch=` gives parts, which have no {name!r}: "
            "loop over them, `for batch in parts`"
        )

    def __repr__(self) -> str:
        return f"Parts({self._whole.rows} rows, {self._division})"
