"""`Step`: a Run's settings, and all the state that changes while its script runs."""

import contextlib
import functools
from collections import deque
from collections.abc import Iterator
from typing import Any

from onemesh._torch import autograd
from onemesh._torch.patches import Patches
from onemesh._util import pytree
from onemesh.errors import InvalidArgumentError, SpeedWarning, UnimplementedError
from onemesh.job.comm.group import Job
from onemesh.job.comm.mesh import Mesh
from onemesh.job.deferred import Deferred
from onemesh.job.devices import Device, Precision
from onemesh.job.environment import Identity
from onemesh.job.notices import Notices
from onemesh.step.current.batch import Batch, Part
from onemesh.step.current.current_batch import CurrentBatch
from onemesh.step.current.keys import Keys, Seeding
from onemesh.step.current.pace import Pace
from onemesh.step.current.step_events import Event, Events
from onemesh.tensor import aliases, patching
from onemesh.tensor.axis import Axis
from onemesh.tensor.context import context
from onemesh.tensor.random import stream


class ActiveMesh:
    """The mesh in force: the job's, or that of a single rank under `run.alone`.

    Attributes:
        taking_turns: Whether the ranks are in a `run.main_first` block, which they run one after the other.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.alone = self.taking_turns = False

    @contextlib.contextmanager
    def by_itself(self) -> Iterator[None]:
        """A block in which this rank is a world of one."""
        before = self.mesh, self.alone
        self.mesh, self.alone = Mesh(Job(Identity(), self.mesh.job.device)), True
        try:
            yield
        finally:
            self.mesh, self.alone = before

    def forbid_in_turn(self, what: str) -> None:
        """Raise inside `run.main_first`, where a collective would hang."""
        if self.taking_turns and not self.alone:
            raise InvalidArgumentError(
                f"{what} needs all ranks at once, but run.main_first holds the others back",
                hint="call it after the block",
            )


class Passes:
    """The backward passes of a Run.

    Attributes:
        done: The number of batches whose gradient is complete.
        running: Whether autograd is working on a pass whose gradients will be summed.
    """

    def __init__(self) -> None:
        self.done, self.running = 0, False
        self._forwards: deque[tuple[set[int], Batch]] = deque(maxlen=256)

    def note_forward(self, output: Any, batch: Batch) -> None:
        """Remember the batch behind a model's `output`. Under `exact=False`, its rows weigh the loss."""
        births = {autograd.birth(x.grad_fn) for x in pytree.tensors(output) if x.grad_fn is not None}
        if births:
            self._forwards.append((births, batch))

    def batch_under(self, nodes: set[Any]) -> Batch | None:
        """The batch of the earliest forward that made one of these autograd nodes."""
        births = set(map(autograd.birth, nodes))
        return next((batch for theirs, batch in self._forwards if theirs & births), None)


class Step:
    """What all parts of a Run share. Its members are never replaced, so others may keep them.

    Attributes:
        context_axis: The axis that shards the tokens of long rows.
        tensor_axis: The axis that shards the weights of a layer.
        own_axis: The ranks with different rows, for collectives of values that are each rank's own.
    """

    def __init__(self, mesh: Mesh, device: Device, precision: Precision, seed: int, exact: bool) -> None:
        self.device, self.precision, self.exact = device, precision, exact
        self.active = ActiveMesh(mesh)
        self.current = CurrentBatch()
        self.keys = Keys(self.current, device.device, exact, keyed=exact or mesh.rows.size < mesh.job.size)
        self.seeding = Seeding(seed)
        self.passes = Passes()
        self.notices = Notices(mesh.job)
        self.deferred = Deferred()
        self.events = Events()
        self.pace = Pace(self.current, self.events)
        self._rows_axis = Axis("rows", 0, mesh.rows)
        self.context_axis = Axis("context", 1, mesh.context)
        self.tensor_axis = Axis("tensor", 2, mesh.tensor)
        self.own_axis = Axis("ranks", 0, mesh.rows)
        self._stepped = self._hooked = False
        self._patches = Patches()

    def start(self, patches: Patches) -> None:
        """Connect the sharded tensors and keyed draws of `tensor/`, which torch calls with no Run at hand."""
        self._patches = patches
        axes = (self._rows_axis,) * self.exact + (self.context_axis, self.tensor_axis)
        context.reset()
        context.axes = tuple(axis for axis in axes if axis.size > 1)
        context.begin_graphs()
        context.deferred, context.require_all_ranks = self.deferred, self._require_all_ranks
        context.warn = functools.partial(self.notices.warn, category=SpeedWarning)
        patches.callback(context.reset)
        patches.set(stream, in_step=self.keys.in_step)
        if self.keys.keyed:
            patching.key_draws(patches, self.device.device)
        if context.axes:
            self.expect_shards()
        self.current.on_change = self._batch_changes
        patches.callback(self._stop)
        self.events.optimizer_stepped.listen(lambda _: setattr(self, "_stepped", True))

    def _stop(self) -> None:
        self.current.on_change = lambda old, new: None
        if self.batch is not None:
            self.keys.switch(self.batch, None)

    def expect_shards(self) -> None:
        """Install the hooks that sharded tensors need. On one rank, only microbatches have such tensors."""
        if not self._hooked:
            self._hooked = True
            patching.install(self._patches)

    def _batch_changes(self, old: Batch | None, new: Batch | None) -> None:
        self.keys.switch(old, new)
        aliases.collect_arrays()
        context.sizes, context.mark = ({}, 0) if new is None else (new.sizes, new.name)
        if self._stepped and new is not None and new.draws.states is None:  # no graph outlives its weights
            context.begin_graphs()
            self._stepped = False

    def _require_all_ranks(self) -> None:
        self.active.forbid_in_turn("reading a sharded tensor")
        if self.alone:
            raise UnimplementedError(
                "a batch's tensor cannot be read under `run.alone()`, since one rank holds only its own rows",
                hint="take `x = run.gather(x)` on all ranks before the block",
            )

    @property
    def mesh(self) -> Mesh:
        return self.active.mesh

    @property
    def rows_axis(self) -> Axis:
        """The axis that shards the rows of batches."""
        return Axis("rows", 0, self.mesh.rows) if self.alone else self._rows_axis

    @property
    def alone(self) -> bool:
        return self.active.alone

    @property
    def batch(self) -> Batch | None:
        return self.current.batch

    @property
    def part(self) -> Part | None:
        return self.current.part

    @property
    def sees_whole_batch(self) -> bool:
        """Whether a batch is current, and every rank sees all its rows."""
        return self.exact and (self.batch is not None or self.part is not None)

    @property
    def totals_are_whole(self) -> bool:
        """Whether a plain value that all ranks have may be a total over all rows, and not each rank's own."""
        current = self.current
        return self.exact and bool(current.names) and not (current.chosen and current.batch is None)

    def forbid_in_part(self, what: str) -> None:
        """Raise inside a microbatch, and inside `run.main_first`."""
        self.active.forbid_in_turn(what)
        if self.part is not None:
            raise InvalidArgumentError(
                f"{what} cannot be called inside a microbatch",
                hint="call `run.backward` once per part, and do anything else after the loop",
            )


# The active Run's Step, for hooks and patches, which torch calls with no Run at hand.
active: Step | None = None
# Emitted with each new Run's Step, before the ranks compare their settings.
started: Event[Step] = Event()
