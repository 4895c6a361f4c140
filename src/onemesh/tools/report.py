"""What a command tells its user: one report, as text and in one JSON form. Imports no torch."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from onemesh.errors import Error


@dataclass
class Finding:
    """One thing that a command has found.

    Attributes:
        kind: A word for it that programs can rely on, such as `out-of-step`.
        message: What happened.
        where: The user's file and line, or None.
        hint: What to do, or None.
    """

    kind: str
    message: str
    where: str | None = None
    hint: str | None = None


@dataclass
class Report:
    """The outcome of a command.

    Attributes:
        exit_code: 0 if all is well, 1 if it is not, and 2 if the command could not tell.
        text: What is printed.
        findings: What is wrong.
        notes: What is worth knowing, and fails nothing.
        details: The keys that only this command's JSON has.
    """

    exit_code: int
    text: str
    findings: Sequence[Finding] = ()
    notes: Sequence[Finding] = ()
    details: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_error(cls, error: Error) -> "Report":
        """The report of a command that could not do what it was asked to."""
        error.where = None  # the mistake is on the command line
        text = f"onemesh: {type(error).__name__}: {error}"
        return cls(2, text, [Finding("error", error.message, hint=error.hint)])

    def as_json(self, command: str) -> dict[str, Any]:
        """The form that docs/reports.md describes."""
        return {
            "command": command,
            "ok": not self.exit_code,
            "exit_code": self.exit_code,
            "report": self.text,
            "findings": list(map(dataclasses.asdict, self.findings)),
            "notes": list(map(dataclasses.asdict, self.notes)),
            **self.details,
        }
