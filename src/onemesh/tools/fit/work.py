"""What a step asks of its GPU and its host, in the order in which the host asks. Imports no torch."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

# The kinds of task. A collective's kind is its name in `virtual_gpu.collectives`.
KERNEL, PRODUCT, CONVOLUTION, FLASH, EFFICIENT = "kernel", "product", "convolution", "flash", "efficient"
UPLOAD, DOWNLOAD, MARK, GATHER = "upload", "download", "mark", "gathered rows"


class Team(NamedTuple):
    """The ranks of a collective, and how many of them one machine has."""

    size: int
    near: int


@dataclass(eq=False, slots=True)
class Task:
    """An operator, a copy, a collective, or a mark that only waits.

    Attributes:
        stream: None for the host.
        nbytes: What a kernel reads and writes, or what a copy or a collective sends.
        useful: Those FLOPs that repeat no earlier work.
        precision: That of the FLOPs: `float8`, `float16`, `bfloat16`, `tf32`, `float32` or `float64`.
        needs: The tasks that must end first, beside those of its stream.
        aside: Its stream goes on meanwhile.
    """

    kind: str
    stream: int | None
    nbytes: float = 0
    name: str = ""
    origin: Any = None
    needs: "tuple[Task, ...]" = ()
    flops: int = 0
    useful: int = 0
    precision: str = "float32"
    team: Team | None = None
    aside: bool = False


@dataclass
class Work:
    """One step. `start` is its place among the ledger's events."""

    start: int
    tasks: list[Task] = field(default_factory=list)

    @property
    def flops(self) -> int:
        return sum(task.flops for task in self.tasks)

    @property
    def sent(self) -> int:
        """The bytes that go to other GPUs."""
        return round(sum(task.nbytes for task in self.tasks if task.team))

    @property
    def copied(self) -> int:
        """The bytes that go to and from the host."""
        return round(sum(task.nbytes for task in self.tasks if task.kind in (UPLOAD, DOWNLOAD)))
