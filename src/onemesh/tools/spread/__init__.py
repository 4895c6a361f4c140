"""Run a script for one device on many, under an `om.Run` that it never sees. This imports no torch."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass

from onemesh.job.monitor import hints, report_text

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
        from onemesh.tools.spread.hidden_run import spreading

        return spreading(self)

    def variables(self, machines: int = 1) -> dict[str, str]:
        """The ranks' environment. They must hash strings alike, as forks of one launcher do by themselves."""
        if os.environ.get("PYTHONHASHSEED", "").isdecimal() or (self.seed is None and machines == 1):
            return {}
        return {"PYTHONHASHSEED": str((self.seed or 0) % 2**32)}

    def imports(self) -> list[str]:
        """The slow imports of a rank, for the launcher to make once before it forks."""
        sharding = ["onemesh.tools.spread.in_place_sharding"] * (self.shard or self.offload)
        return ["onemesh.tools.spread.hidden_run", "torch._dynamo", *sharding]

    @staticmethod
    def reword(text: str) -> str:
        """A job's report, with cures for a script that has no `om.Run`."""
        for hint in report_text.OUT_OF_STEP, report_text.IN_HANDLER, hints.LONE_READ:
            text = text.replace(hint, ONE_PATH)
        return text.replace(hints.LESS_MEMORY, _LESS_MEMORY)
