"""The sandbox from outside: its scratch folder, and jobs that run in it."""

import contextlib
import dataclasses
import functools
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from onemesh.errors import InvalidArgumentError
from onemesh.job.launcher import Outcome, Script, run_job
from onemesh.tools.sandbox import landlock, process, stops
from onemesh.tools.sandbox.overlay import Overlay
from onemesh.tools.sandbox.permits import Permits, caches, is_under


def shortfall() -> str | None:
    """A warning of what the sandbox cannot stop on this machine, if anything."""
    if not (version := landlock.version()):
        return (
            "this kernel has no Landlock (Linux 5.13 or later, and switched on), so compiled libraries and "
            "other programs can change your files; only what the script writes from Python is held back"
        )
    if is_under(os.getcwd(), ["/dev/shm"]):
        return "under /dev/shm, compiled libraries and other programs can change your files"
    if version < 3:
        return "before Linux 6.2, compiled libraries and other programs can empty your files with `truncate`"
    return None


class Sandbox:
    """One command's sandbox.

    Attributes:
        folder: Its scratch folder, which all ranks can write.
        stops: What it has stopped in all runs so far.
    """

    def __init__(self, permits: Permits) -> None:
        self.folder, self._permits = Path(permits.scratch), permits
        self.stops: list[stops.Stop] = []
        (self.folder / process.PERMITS).write_text(json.dumps(dataclasses.asdict(permits)), encoding="utf-8")

    def begin(self, changes: Path) -> None:
        """Send the next run's changes to a folder in `folder`. It may hold a copy of another run's."""
        for name in ("files", "tmp"):
            (changes / name).mkdir(parents=True, exist_ok=True)
        (self.folder / process.RUN).unlink(missing_ok=True)
        (self.folder / process.RUN).symlink_to(changes)
        self._overlay = Overlay(str(changes), self._permits)

    def run_job(
        self, script: Script, n: int, changes: Path, *, prepare: Callable[[], Any], **options: Any
    ) -> Outcome:
        """The launcher's `run_job`, in the sandbox."""
        from onemesh._torch.patches import Patches
        from onemesh.job.launcher.relay import Screen

        said: dict[str, None] = {}

        def show(original: Any, screen: Screen, source: Any, stream: Any, text: str) -> None:
            """Landlock reports nothing, so the ranks' output is searched for the writes that it stopped."""
            said.update(dict.fromkeys(stops.error_lines(text)))
            for line in list(said)[: -stops.MOST_LINES]:
                del said[line]
            original(screen, source, stream, text)

        self.begin(changes)
        with Patches() as patches:
            patches.wrap(Screen, "write", show)
            outcome = run_job(
                script, n, prepare=functools.partial(_enter, str(self.folder), prepare), **options
            )
        journal = changes / stops.JOURNAL
        self.read("\n".join([outcome.report, journal.read_text("utf-8") if journal.exists() else ""]))
        self.read("\n".join(said))
        return outcome

    def read(self, text: str) -> None:
        """Add to `stops` those that an output or a report of the last run mentions."""
        known = {stop.path or stop.line for stop in self.stops}
        found = stops.explain(stops.error_lines(text), self._overlay)
        self.stops += [stop for stop in found if (stop.path or stop.line) not in known]
        del self.stops[stops.MOST_SHOWN :]


def _enter(scratch: str, prepare: Callable[[], Any]) -> Any:
    process.enter(scratch)
    return prepare()


@contextlib.contextmanager
def sandbox(write: Sequence[str] = ()) -> Iterator[Sandbox]:
    """A sandbox for the length of a block. `write` has the folders and URLs that stay real."""
    permits = Permits("", urls=[each for each in write if "://" in each], caches=caches())
    for path in (each for each in write if each not in permits.urls):
        permits.folders.append(os.path.realpath(os.path.expanduser(path)))
        try:
            os.makedirs(permits.folders[-1], exist_ok=True)
        except OSError as error:
            raise InvalidArgumentError(
                f"--write takes a folder or a URL, but {path} is no folder: {error.strerror}",
                hint="name the folder that holds what the script is to write",
            ) from None
    with contextlib.ExitStack() as stack:
        for cache in map(Path, permits.caches):  # Landlock can allow only a folder that exists
            for folder in (*reversed(cache.parents), cache):
                with contextlib.suppress(OSError):  # it exists, or cannot be made
                    folder.mkdir()
                    stack.callback(_remove_if_empty, folder)
        permits.scratch = os.path.realpath(tempfile.mkdtemp(prefix="onemesh-"))
        stack.callback(_remove, permits.scratch)
        yield Sandbox(permits)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _remove(scratch: str) -> None:
    """`TemporaryDirectory` before Python 3.11.8 would follow links to the user's files with its `chmod`."""
    for parent, folders, _ in os.walk(scratch):
        for path in (os.path.join(parent, name) for name in folders):
            with contextlib.suppress(OSError):
                if not os.path.islink(path):
                    os.chmod(path, 0o700)
    shutil.rmtree(scratch, ignore_errors=True)
