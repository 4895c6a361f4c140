"""The mesh that is in force: the job's, or one of a single rank under `run.alone`."""

import contextlib
from collections.abc import Iterator

from onemesh.errors import InvalidArgumentError
from onemesh.job.comm.group import Job
from onemesh.job.comm.mesh import Mesh
from onemesh.job.environment import Identity


class ActiveMesh:
    """Whether this rank works with all others, in turn with them, or alone."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.alone = self.taking_turns = False

    @contextlib.contextmanager
    def by_itself(self) -> Iterator[None]:
        before = self.mesh, self.alone
        self.mesh, self.alone = Mesh(Job(Identity(), self.mesh.job.device)), True
        try:
            yield
        finally:
            self.mesh, self.alone = before

    @contextlib.contextmanager
    def in_turns(self) -> Iterator[None]:
        self.taking_turns = True
        try:
            yield
        finally:
            self.taking_turns = False

    def forbid_in_turn(self, what: str) -> None:
        """Ranks run a `main_first` block one after the other, so they cannot meet inside it."""
        if self.taking_turns and not self.alone:
            raise InvalidArgumentError(
                f"{what} needs all ranks at once, but run.main_first holds the others back",
                hint="call it after the block",
            )
