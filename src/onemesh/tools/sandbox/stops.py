"""Tell, from what a script and its programs say, which of their writes the sandbox has stopped.

Landlock reports nothing to the one who set it up. It only fails the call, with EACCES.
"""

import contextlib
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from onemesh.tools.sandbox.overlay import Overlay

JOURNAL = "errors"
MOST_LINES, MOST_SHOWN = 64, 8
_LONGEST = 1000  # characters of a line
_DENIED = re.compile(
    r"Permission denied(?! \((publickey|password))|readonly database|unable to open database"
)
_MISSING = re.compile(r"No such file or directory|Directory nonexistent")
_MAKES = re.compile(r"creat|writ|touch|cannot move|Failed to open local", re.I)
_QUOTED = re.compile(r"""(?<!\w)['"]([^'"]+)['"]""")
_BARE = re.compile(r"(?<!\S)(\S+): (?=Permission denied|No such file|Directory nonexistent)")


class Stop(NamedTuple):
    """A path that was out of reach, if the error names one, and the error's line."""

    path: str | None
    line: str

    @property
    def message(self) -> str:
        what = f"from {self.path}" if self.path else "from a file"
        who = "the script" if "://" in what else "compiled code or another program"
        return f"the sandbox kept {who} {what}: {self.line}"

    @property
    def hint(self) -> str:
        folder = os.path.dirname(self.path) or "." if self.path else "FOLDER"
        folder = "hf://" if (self.path or "").startswith("hf://") else folder
        return f"turn that part of the script off, or pass `--write {folder}` to let it write there for real"


def error_lines(text: str) -> list[str]:
    """The lines of an output that may report a write which the sandbox has stopped."""
    lines = (line.strip()[:_LONGEST] for line in text.splitlines())
    return [line for line in lines if _DENIED.search(line) or _MISSING.search(line)][:MOST_LINES]


def explain(lines: Iterable[str], overlay: Overlay) -> list[Stop]:
    """The stops among `error_lines`, one for each path."""
    stops: dict[str, Stop] = {}
    for line in lines:
        paths = [path for path in (*_QUOTED.findall(line), *_BARE.findall(line)) if not error_lines(path)]
        cause = _denied if _DENIED.search(line) else _unseen
        with contextlib.suppress(OSError, ValueError):  # what was taken for a path is none
            if stop := cause(line, paths, overlay):
                stops.setdefault(stop.path or line, stop)
    return list(stops.values())


def _denied(line: str, paths: list[str], overlay: Overlay) -> Stop | None:
    """The stop behind "Permission denied"."""
    for path in paths:
        if "://" in path:
            return Stop(path, line) if "sandbox" in line else None
        if not (entry := overlay.find(path)).orphan and not overlay.is_real(entry):
            real = entry.path if entry.lower else os.path.dirname(entry.path)
            return Stop(path, line) if os.access(real, os.W_OK) else None  # else it is denied to the user too
    return None if paths and not any(overlay.find(path).orphan for path in paths) else Stop(None, line)


def _unseen(line: str, paths: list[str], overlay: Overlay) -> Stop | None:
    """The stop behind "No such file": what the script has made in the overlay exists only for Python."""
    if "[Errno 2] No such file" in line:  # Python's own, which sees the view
        return None
    for path in paths:
        entry = overlay.find(path)
        wanted = entry.path if entry.mode else os.path.dirname(entry.path)
        if not entry.orphan and not os.path.lexists(wanted) and (entry.mode or _MAKES.search(line)):
            return Stop(path, line)
    return None
