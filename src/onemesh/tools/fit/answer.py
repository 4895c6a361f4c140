"""What a fit is asked, and what it answers, in plain values. Imports no torch."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from onemesh.tools.fit.gpus import PER_MACHINE, Gpu
from onemesh.tools.fit.timing import Timing
from onemesh.tools.spread import Spread


@dataclass(frozen=True)
class Settings:
    """The settings of an `om.Run` script, or of `spread`, that decide its memory."""

    mesh: str | None = None
    shard: bool = False
    recompute: bool = False
    offload: bool = False
    microbatch: int | None = None


@dataclass(frozen=True)
class Question:
    """Whether a script fits `ranks` such GPUs. Most fields are the command's options.

    Attributes:
        network: A GPU's share, in bytes a second; by default the card's usual one.
        forced: What a search puts in the place of the script's own settings.
        stand_in: The number that the script reads from a fake tensor.
        goes_on: Whether to look for evaluations and saves after the steps.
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
    forced: Settings | None = None
    stand_in: int = 1
    goes_on: bool = True


@dataclass
class Refusal:
    """Why there is no answer. `log` is the script's traceback or output, where that helps."""

    message: str
    hint: str | None = None
    where: str | None = None
    log: str = ""

    def __str__(self) -> str:
        where, hint = f" ({self.where})" if self.where else "", f"\nhint: {self.hint}" if self.hint else ""
        return f"{self.log.rstrip()}\n\nonemesh: no answer: {self.message}{where}{hint}".lstrip()


@dataclass
class ScriptInfo:
    """What a search must know of a script.

    Attributes:
        settings: Those with which it ran.
        searchable: It has settings that a search can change.
        spreads: They are options of `spread`, and not of the script's own Run.
        rows: This rank's rows, if the script cuts them into microbatches.
        batch: The rows of a global batch, if they are known.
        imports: Slow ones, which all runs can share.
    """

    settings: Settings = field(default_factory=Settings)
    searchable: bool = False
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
    script: ScriptInfo = field(default_factory=ScriptInfo)

    def as_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        del fields["script"]
        timing = fields.pop("timing")
        return {**fields, **timing}


@dataclass
class Attempt:
    """One run of the script.

    Attributes:
        numbers: The lines that read a number from a fake tensor.
        digest: Equal for runs that made the same tensors.
    """

    result: Answer | Refusal
    numbers: list[str] = field(default_factory=list)
    digest: int = 0
