"""What a fit is asked, and what it answers, in plain values. Imports no torch."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from onemesh.tools.fit.gpus import Gpu


@dataclass(frozen=True)
class Choice:
    """The settings of an `om.Run` script that decide its memory."""

    mesh: str | None = None
    shard: bool = False
    recompute: bool = False
    offload: bool = False
    microbatch: int | None = None


@dataclass(frozen=True)
class Question:
    """Whether a script fits `ranks` such GPUs for `steps` steps, under `choice` if there is one."""

    ranks: int
    gpu: Gpu
    steps: int = 2
    timeout: float = 900
    mesh: str | None = None
    write: tuple[str, ...] = ()
    choice: Choice | None = None
    stand_in: int = 1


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
class Answer:
    """One GPU's memory over a run. Sizes are bytes; docs/fitting.md describes the fields."""

    fits: bool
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
    timeline: list[dict[str, Any]]
    assumptions: list[str] = field(default_factory=list)
    choice: Choice | None = None
    rows: int = 0
    imports: list[str] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        for name in ("choice", "rows", "imports"):  # for a search
            del fields[name]
        return {**fields, "exit_code": int(not self.fits)}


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
