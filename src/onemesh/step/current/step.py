"""A Run's settings, and the owners of all that changes while its script runs."""

import functools

from onemesh._torch.patches import Patches
from onemesh.errors import InvalidArgumentError, SpeedWarning, UnimplementedError
from onemesh.job.comm.mesh import Mesh
from onemesh.job.deferred import Deferred
from onemesh.job.devices import Device, Precision
from onemesh.job.notices import Notices
from onemesh.step.current.active_mesh import ActiveMesh
from onemesh.step.current.batch import Batch, Part
from onemesh.step.current.current_batch import CurrentBatch
from onemesh.step.current.events import Event, Events
from onemesh.step.current.keys import Keys
from onemesh.step.current.pace import Pace
from onemesh.step.current.passes import Passes
from onemesh.step.current.seeding import Seeding
from onemesh.tensor import aliases, hooks
from onemesh.tensor.axis import Axis
from onemesh.tensor.context import context
from onemesh.tensor.random import stream


class Step:
    """Each `Run` has one. Its members are never replaced, and each alone writes its own fields.

    Attributes:
        context_axis: That of the stretches of long rows.
        tensor_axis: That of split layers.
        own_axis: The ranks with different rows, for sums of values that are each rank's own.
    """

    def __init__(self, mesh: Mesh, device: Device, precision: Precision, seed: int, exact: bool) -> None:
        self.device, self.precision, self.exact = device, precision, exact
        self.active = ActiveMesh(mesh)
        self.current = CurrentBatch()
        self._keyed = exact or mesh.rows.size < mesh.job.size
        self.keys = Keys(self.current, device.device, exact, self._keyed)
        self.seeding = Seeding(seed)
        self.passes = Passes()
        self.notices = Notices(mesh.job)
        self.deferred = Deferred()
        self.events = Events()
        self.pace = Pace(self.current, self.events)
        self._rows, self.tensor_axis = Axis("rows", 0, mesh.rows), Axis("tensor", 2, mesh.tensor)
        self.context_axis = Axis("context", 1, mesh.context)
        self.own_axis = Axis("ranks", 0, mesh.rows)
        self._stepped = self._hooked = False
        self._undo = Patches()

    def start(self, undo: Patches) -> None:
        """Tell the sharded tensors of this Run, until `undo` is closed."""
        self._undo = undo
        context.reset()
        context.axes = tuple(
            axis
            for axis in (self._rows, self.context_axis, self.tensor_axis)[not self.exact :]
            if axis.size > 1
        )
        context.begin_graphs()
        context.deferred, context.require_all_ranks = self.deferred, self._require_all_ranks
        context.warn = functools.partial(self.notices.warn, category=SpeedWarning)
        undo.callback(context.reset)
        undo.set(stream, in_step=self.keys.in_step)
        if self._keyed:
            hooks.key_draws(undo, self.device.device)
        if context.axes:
            self.expect_shards()
        self.current.on_change = self._batch_changes
        undo.callback(self._stop)
        self.events.optimizer_stepped.listen(lambda _: setattr(self, "_stepped", True))

    def _stop(self) -> None:
        self.current.on_change = lambda old, new: None
        if self.batch is not None:
            self.keys.switch(self.batch, None)

    def expect_shards(self) -> None:
        """On one rank, tensors are plain and torch needs no hooks, until a batch is cut into microbatches."""
        if not self._hooked:
            self._hooked = True
            hooks.install(self._undo)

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
        """That along which batches are sharded."""
        return Axis("rows", 0, self.mesh.rows) if self.alone else self._rows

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
    def totals_are_whole(self) -> bool:
        """Whether a plain value that all ranks have may be a total over all rows, and not each rank's own."""
        current = self.current
        return self.exact and bool(current.names) and not (current.chosen and current.batch is None)

    def forbid_in_part(self, what: str) -> None:
        self.active.forbid_in_turn(what)
        if self.part is not None:
            raise InvalidArgumentError(
                f"{what} cannot be called inside a microbatch",
                hint="call `run.backward` once per part, and do anything else after the loop",
            )


# The active Run's. Hooks and patches, which torch calls with no Run at hand, find it here.
active: Step | None = None
# Tells of each new Run's, before the ranks have compared their settings.
started: Event[Step] = Event()
