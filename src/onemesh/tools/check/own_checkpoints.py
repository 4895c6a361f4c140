"""Let each run of a check start from scratch: `run.resume` finds only what the check has saved."""

import contextlib
import os
import shutil
from pathlib import Path

from onemesh.state.storage import locations
from onemesh.tools import sandbox
from onemesh.tools.sandbox.interception import lifted


def only() -> contextlib.AbstractContextManager[None]:
    """Send checkpoints straight to the sandbox's upper layer, even where `--write` names their folder."""
    overlay, saved = sandbox.current(), set[Path]()

    def redirect(kind: str, path: Path) -> Path:
        with lifted():
            place = Path(overlay.find(str(path)).path)
        if kind not in ("run.save", "run.resume", "run.load") or place.is_relative_to(overlay.upper.folder):
            return path
        own = Path(overlay.upper.root + str(place))
        if kind == "run.save":
            saved.add(own)
        elif kind == "run.load" and saved.isdisjoint((own, *own.parents)):
            return path
        own.parent.mkdir(parents=True, exist_ok=True)
        return own

    return locations.redirected(redirect)


def copy_changes(folder: Path) -> None:
    """Copy all that this run has changed, for another to go on from."""

    def copy(source: str, target: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # a loader's workers have sockets, and temporary files
            if os.path.isfile(source):
                shutil.copy2(source, target)

    with lifted():
        shutil.copytree(sandbox.current().upper.folder, folder, symlinks=True, copy_function=copy)
