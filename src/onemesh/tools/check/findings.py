"""What a run that follows the reference hands back."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

RESUMED = "resumed"  # the label of the run that goes on from a checkpoint


@dataclass
class Finding:
    """One comparison.

    Attributes:
        kind: batch, draw, input, output, mapped (a result of `om.local_map`), loss, reduction, printed,
            gradient, setting or weight.
        name: Alike for the same comparison in every run.
        what: The thing compared, in words.
        where: The user's file and line.
        error: The relative distance from one rank.
        limit: The distance that rounding explains in any model.
        facts: Clues to the cause.
    """

    step: int
    kind: str
    name: str
    what: str
    where: str | None
    error: float
    limit: float
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass
class Log:
    """One rank's findings, in the order in which it made them, and what else the script did.

    Attributes:
        spread: Whether the Run is that of `spread`, and not the script's own.
        rows: The sizes of the global batches that it trained on.
        shares: Among how many ranks the rows are divided.
        cut: Whether a pass over a loader was sent to its last batch.
        resumes: The line of `run.resume`.
        saved: The steps before the checkpoint that was kept for a resume, and the line that saved it.
        notes: The members of each `Remark`.
    """

    findings: list[Finding] = field(default_factory=list)
    seeds: list[Any] = field(default_factory=list)
    steps: int = 0
    backwards: int = 0
    runs: int = 0
    exact: bool = True
    spread: bool = False
    rows: list[int] = field(default_factory=list)
    shares: int = 1
    cut: bool = False
    resumes: str | None = None
    saved: tuple[int, str | None] | None = None
    notes: list[tuple[str, str | None, str, str]] = field(default_factory=list)

    def write(self, path: Path) -> None:
        draft = path.with_suffix(".draft")  # the rank may be stopped at any time
        draft.write_text(json.dumps(dataclasses.asdict(self)))
        draft.replace(path)

    @classmethod
    def read(cls, path: Path) -> "Log":
        if not path.exists():
            return cls()
        log = cls(**json.loads(path.read_text()))
        log.findings = [Finding(**entry) for entry in log.findings]  # type: ignore[arg-type]
        return log


def log_path(folder: Path, label: str, rank: int) -> Path:
    """Where a rank of the run named `label` leaves its log."""
    return folder / f"{label}-{rank}.log"
