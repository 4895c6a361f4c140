"""One line in the terminal that shows the step, the last values and the time left."""

import datetime
import shutil
import sys
import time

from onemesh.state.logs.metrics_file import Values

_SECONDS = 0.2
_CLEAR = "\r\x1b[K"


class ProgressLine:
    """The cursor rests at the line's start, so whatever the script prints takes its place."""

    def __init__(self) -> None:
        self._live = sys.stderr is not None and sys.stderr.isatty()
        self._values: Values = {}
        self._first: tuple[float, float] | None = None
        self._text, self._drawn = "", 0.0

    def show(self, step: int, values: Values, fraction: float | None) -> None:
        if not self._live:
            return
        now, parts = time.monotonic(), [f"step {step}"]
        self._values |= values
        if fraction is not None:
            if self._first is None or fraction < self._first[1]:
                self._first = now, fraction
            parts.append(f"{fraction:.0%}")
            if done := fraction - self._first[1]:
                left = (now - self._first[0]) / done * (1 - fraction)
                parts.append(f"{datetime.timedelta(seconds=round(left))} left")
        parts += [f"{name} {value:.4g}" for name, value in self._values.items() if not isinstance(value, str)]
        self._text = "".join(filter(str.isprintable, "  ".join(parts)))
        if now - self._drawn > _SECONDS:
            self._draw("\r")
            self._drawn = now

    def clear(self) -> None:
        if self._drawn:
            print(_CLEAR, end="", file=sys.stderr, flush=True)
            self._drawn = 0.0

    def close(self) -> None:
        if self._text:
            self._draw("\n")
            self._text, self._drawn = "", 0.0

    def _draw(self, end: str) -> None:
        print(
            _CLEAR + self._text[: shutil.get_terminal_size().columns - 1],
            end=end,
            file=sys.stderr,
            flush=True,
        )
