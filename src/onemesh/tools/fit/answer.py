"""What a fit is asked, and what it answers, in plain values. Imports no torch."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from onemesh.tools.fit.gpus import PER_MACHINE, Gpu
from onemesh.tools.fit.timing import Timing
from onemesh.tools.spread import Spread


@dataclass(frozen=True)
class Choice:
    """The settings of an `om.Run` script, or of `spread`, that decide its memory."""

    mesh: str | None = None
    shard: bool = False
    recompute: bool = False
    offload: bool = False
    microbatch: int | None = None


@dataclass(frozen=True)
class Question:
    """Whether a script fits `ranks` such GPUs for `steps` steps, under `choice` if there is one.

    Attributes:
        network: A GPU's share, in bytes a second; by default the card's usual one.
        goes_on: Whether to look for evaluations and saves after those steps.
    """

    ranks: int
    gpu: Gpu
    steps: int = 2
    timeout: float = 900
    mesh: str | None = None
    write: tuple[str, ...] = ()
    spread: Spread | None = None
    per_machine: int = PER_MACHINE
    network: float | None = None
    price: float | None = None
    total_steps: int | None = None
    choice: Choice | None = None
    stand_in: int = 1
    goes_on: bool = True


@dataclass
class Refusal:
    """Why there is no figure."""

    message: str
    hint: str | None = None
    where: str | None = None
    report: str = ""

    def __str__(self) -> str:
        lines = [f"onemesh: no answer: {self.message}" + (f" ({self.where})" if self.where else "")]
        return "\n".join(lines + [f"hint: {self.hint}"] * bool(self.hint))

    def as_json(self) -> dict[str, Any]:
        return {"fits": None, "exit_code": 2, "message": self.message, "where": self.where, "hint": self.hint}


@dataclass
class Seen:
    """What a search must know of a script.

    Attributes:
        choice: Its settings, if it has any that a search can change.
        spreads: They are options of `spread`, and not of the script's own Run.
        rows: This rank's rows, if the script cuts them into parts.
        batch: The rows of a global batch, if they are known.
        imports: Slow ones, which all runs can share.
    """

    choice: Choice | None = None
    spreads: bool = False
    rows: int = 0
    batch: int = 0
    imports: list[str] = field(default_factory=list)


@dataclass
class Answer:
    """One GPU's memory over a run, and a step's time. docs/fitting.md describes the fields."""

    fits: bool
    marginal: bool
    gpu: str
    ranks: int
    capacity: int
    overhead: int
    allocated: int
    reserved: int
    parts: dict[str, int]
    peak: dict[str, Any]
    largest: list[dict[str, Any]]
    steps: int
    flops: int
    sent: int
    copied: int
    retries: int
    fits_if_expandable: bool
    chunks: int | None
    timeline: list[dict[str, Any]]
    gathers: list[dict[str, Any]]
    timing: Timing
    hours: float | None
    dollars: float | None
    divided: bool = True
    assumptions: list[str] = field(default_factory=list)
    seen: Seen = field(default_factory=Seen)

    def as_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        del fields["seen"]
        timing = fields.pop("timing")
        return {**fields, **timing, "exit_code": int(not self.fits)}


@dataclass
class Attempt:
    """One run of the script.

    Attributes:
        numbers: The lines that read a number which was not computed.
        digest: Equal for runs that made the same tensors.
    """

    result: Answer | Refusal
    numbers: list[str] = field(default_factory=list)
    digest: int = 0
