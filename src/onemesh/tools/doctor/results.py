"""One line of the doctor's report."""

from dataclasses import dataclass, field
from typing import Literal

from onemesh.tools.report import Finding


@dataclass
class Result(Finding):
    """What was examined (`kind`) and what was found, good or bad.

    Attributes:
        level: A `problem` stops jobs, and a `warning` may. Both have a hint.
        name: The kind. The doctor's JSON has `name`, `text` and `cure` beside the common keys.
        text: The message.
        cure: The hint, or an empty text.
    """

    level: Literal["ok", "warning", "problem"] = "ok"
    name: str = field(init=False)
    text: str = field(init=False)
    cure: str = field(init=False)

    def __post_init__(self) -> None:
        self.name, self.text, self.cure = self.kind, self.message, self.hint or ""


def warning(kind: str, message: str, hint: str) -> Result:
    return Result(kind, message, hint=hint, level="warning")


def problem(kind: str, message: str, hint: str) -> Result:
    return Result(kind, message, hint=hint, level="problem")
