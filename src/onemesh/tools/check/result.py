"""What a check is asked, and what it tells its user."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from onemesh.errors import InvalidArgumentError
from onemesh.job.launcher import Outcome, Script
from onemesh.tools.limits import MAX_GPUS
from onemesh.tools.spread import Spread

_CODES = {"same": 0, "incomplete": 2, "different": 1, "error": 2}


@dataclass(frozen=True)
class Request:
    """The command line. `mesh` holds the variables for `--mesh`, and `say` tells of each run."""

    script: Script
    n: int | None
    steps: int
    devices: str | None
    mesh: dict[str, str]
    spread: Spread | None
    say: Callable[[str], None]


@dataclass(frozen=True)
class Remark:
    """A finding. `where` is the user's file and line."""

    kind: str
    where: str | None
    message: str
    hint: str = ""

    def text(self, title: str) -> str:
        head = f"{title}: {self.where}: " if self.where else f"{title}: "
        return head + self.message + (f"\n  hint: {self.hint}" if self.hint else "")


class Note(Remark):
    """A remark that does not fail the check."""


@dataclass
class Result:
    """What `onemesh check --json` prints.

    Attributes:
        verdict: same; incomplete (no finding, but no gradient was compared); different; or error.
        difference: For a script with `om.Run`, its one finding in more detail.
    """

    verdict: str
    ranks: int
    steps: int = 0
    compared: dict[str, int] = field(default_factory=dict)
    largest: float | None = None
    amplifies: bool = False
    difference: dict[str, Any] | None = None
    report: str = ""
    findings: list[Remark] = field(default_factory=list)
    notes: list[Remark] = field(default_factory=list)

    @property
    def code(self) -> int:
        return _CODES[self.verdict]

    def __str__(self) -> str:
        return "\n".join([*self._head(), *(note.text("note") for note in self.notes)])

    def _head(self) -> list[str]:
        named = (
            (n, re.sub("(?<=ss)es$|s$", "", kind) if n == 1 else kind) for kind, n in self.compared.items()
        )
        counts = ", ".join(f"{count} {kind}" for count, kind in named if count)
        if self.verdict == "error":
            return [self.report]
        if self.verdict == "incomplete":
            head = (
                f"incomplete: no finding on {self.ranks} ranks, but no gradient was compared with one rank's"
            )
            return [head, f"  compared between the ranks: {counts}"]
        if self.verdict == "same":
            nudged = ", which is rounding" if self.amplifies else ""
            return [
                f"same: {self.ranks} ranks match one rank for {self.steps} steps, up to rounding",
                f"  compared: {counts}",
                f"  largest relative difference in a gradient: {self.largest:.1e}{nudged}",
            ]
        if (found := self.difference) is None:
            head = f"different: {self.ranks} ranks do not do what one device would"
            return [head, *(finding.text("finding") for finding in self.findings)]
        lines = [f"different: {self.ranks} ranks part from one rank at step {found['step']}"]
        lines.append(f"  first in: {found['what']}" + (f" ({found['where']})" if found["where"] else ""))
        if found["values"]:
            lines.append(f"  values: {found['values']}")
        return [*lines, f"  likely cause: {found['explanation']}", f"hint: {found['hint']}"]


class Interrupted(Exception):
    """Ctrl-C or SIGTERM ended a run. The argument is the exit status."""


def require_few(n: int) -> None:
    """Refuse a number of ranks, however it was arrived at, that one machine cannot run."""
    if n > MAX_GPUS:
        raise InvalidArgumentError(
            f"onemesh check runs at most {MAX_GPUS} ranks, but was asked for {n}",
            hint="give -n, --mesh and --devices, or the script's own ranks, as for one small machine",
        )


def failure(outcome: Outcome, n: int, on: str) -> Result:
    """The result for a script that could not be run."""
    last_words = "".join(outcome.output.splitlines(keepends=True)[-10:])
    return Result("error", n, report=f"could not run: the script fails on {on}\n{last_words}{outcome.report}")


def last_error(outcome: Outcome) -> str:
    """A failed run's report in one line."""
    lines = outcome.report.splitlines() or ["no report"]
    errors = [line for line in lines[1:] if line[:1].isalpha() and not line.startswith("hint")]
    place = lines[0].partition(" at ")[2]
    return f"{errors[0]} at {place}" if errors and place else (errors or lines)[0].removeprefix("onemesh: ")
