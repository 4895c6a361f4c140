"""Run a script for one device on many: an `om.Run` behind its back. Importing this imports no torch."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

PRELOAD = ("onemesh.tools.spread.session", "torch._dynamo")  # the first optimizer imports the second


@dataclass(frozen=True)
class Spread:
    """The options of `onemesh spread` that `onemesh run` lacks."""

    shard: bool = False
    recompute: bool = False
    offload: bool = False
    seed: int | None = None

    def stage(self) -> AbstractContextManager[None]:
        """In a rank: the block in which the script runs."""
        from onemesh.tools.spread.session import spreading

        return spreading(self.shard, self.recompute, self.offload, self.seed)
