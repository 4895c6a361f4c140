"""Rehearse a script as a job."""

import contextlib
import dataclasses
import os
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from onemesh.job.launcher import Outcome, Script
from onemesh.tools.rehearsal.events import EventLog
from onemesh.tools.rehearsal.in_process import check_count, recording_crashes, session
from onemesh.tools.rehearsal.verdict import Verdict, assess
from onemesh.tools.report import Finding
from onemesh.tools.sandbox.sandboxed_job import sandbox
from onemesh.tools.sandbox.stops import Stop
from onemesh.tools.spread import ONE_PATH, Spread

LAUNCHER_VARIABLES = ("RANK", "LOCAL_", "WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")


def rehearse(
    script: Script,
    ranks: int | None,
    gpus: int,
    *,
    capture: bool = False,
    timeout: float | None = None,
    env: Mapping[str, str] | None = None,
    write: Sequence[str] = (),
    spread: Spread | None = None,
) -> tuple[Verdict, Outcome]:
    """Run `script` on `gpus` virtual GPUs: as `ranks` ranks, or for None as `python` would."""
    check_count(gpus)
    with sandbox(write) as box:
        events, mine = EventLog(str(box.folder)), set(os.environ)

        @contextlib.contextmanager
        def prepare() -> Iterator[None]:
            if ranks is None:  # Trainer and Lightning start their own ranks only if no launcher did
                forget_launcher(keep=mine)
            events.write({"event": "start"})
            stage = spread.stage if spread else contextlib.nullcontext
            with session(gpus, events), recording_crashes(events), stage():
                yield

        preload = ["onemesh.tools.virtual_gpu.switch", "onemesh.tools.rehearsal.lockstep"]
        preload += spread.imports() if spread else []
        env = {**(env or {}), **(spread.variables() if spread else {})}
        options: dict[str, Any] = {"preload": preload, "capture": capture, "timeout": timeout, "env": env}
        outcome = box.run_job(script, ranks or 1, box.folder / "changes", prepare=prepare, **options)
        if spread:
            outcome = dataclasses.replace(outcome, report=spread.reword(outcome.report))
        failure = None if outcome.ok else outcome.report
        verdict = assess(events.read(), gpus, failure, events.read_calls() if failure else [])
        _add_stops(verdict, box.stops)
        for finding in verdict.findings if spread else ():
            finding.hint = ONE_PATH if finding.kind == "out-of-step" else finding.hint
        return verdict, outcome


def forget_launcher(keep: Container[str] = ()) -> None:
    """Remove the launcher's variables, so that this process looks as if `python` had started it."""
    for name in [name for name in os.environ if name.startswith(LAUNCHER_VARIABLES) and name not in keep]:
        del os.environ[name]


def _add_stops(verdict: Verdict, stops: list[Stop]) -> None:
    """An error that the sandbox has caused is no fault of the script."""
    told = []
    for finding in (finding for finding in verdict.findings if finding.kind == "error" and stops):
        own = [stop for stop in stops if finding.message in stop.line or stop.line in finding.message]
        if own or "CalledProcessError" in finding.message:
            told.append(stop := (own or stops)[-1])
            finding.kind, finding.message, finding.hint = "limit", stop.message, stop.hint
    verdict.notes += [Finding("files", stop.message, hint=stop.hint) for stop in stops if stop not in told]
