"""Run a script for one device on many: an `om.Run` behind its back. Importing this imports no torch."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

from onemesh.job.monitor import hints, report
from onemesh.tools.spread import once

ONE_PATH = (
    "every rank runs the whole script, so all must see the same values. Look for one that differs among "
    "processes or machines: a file that another program writes, a thread's timing, a compiled library's own "
    "generator"
)
_LESS_MEMORY = (
    "pass `--shard` or `--recompute`, or lower the batch size. `onemesh fit --spread --search` finds"
)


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

        return spreading(self)

    def variables(self, machines: int = 1) -> dict[str, str]:
        """Those that the ranks need from their start."""
        return once.variables(self.seed, machines)

    def imports(self) -> list[str]:
        """The slow ones that each rank would make."""
        sharding = ["onemesh.tools.spread.sharding"] * (self.shard or self.offload)
        return ["onemesh.tools.spread.session", "torch._dynamo", *sharding]

    @staticmethod
    def reword(text: str) -> str:
        """A job's report, with cures for a script that has no `om.Run`."""
        for hint in report.OUT_OF_STEP, report.LED_ASTRAY, hints.LONE_READ:
            text = text.replace(hint, ONE_PATH)
        return text.replace(hints.LESS_MEMORY, _LESS_MEMORY)
