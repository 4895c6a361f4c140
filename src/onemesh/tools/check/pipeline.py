"""The way that every script takes: run, record, compare, report."""

import contextlib
import importlib
import os
import re

from onemesh.errors import InvalidArgumentError
from onemesh.job.launcher import resources
from onemesh.tools.check import preloading, reporting
from onemesh.tools.check.findings import diagnosis
from onemesh.tools.check.runner import Check, OtherKind, Request, ScriptFailed
from onemesh.tools.check.trace import Kind
from onemesh.tools.report import Report
from onemesh.tools.sandbox.sandboxed_job import Sandbox, sandbox


def check(request: Request) -> Report:
    """Compare several ranks with one, over the first steps of an optimizer."""
    source, kinds, gpus = request.script.source(), [Kind.DISTRIBUTED, Kind.RUN], resources.count_gpus()
    if request.spread or ("onemesh" in source and re.search(r"\bRun\b", source)):
        kinds.reverse()
    with sandbox(request.write) as box:
        for kind in kinds:  # the text only suggests which it is
            with contextlib.suppress(OtherKind):
                return _check_as(kind, request, box, gpus)
    raise InvalidArgumentError(
        "onemesh check needs a script that runs alike on one rank and on several, but this one makes an "
        "om.Run only on several",
        hint="make the om.Run for any number of ranks",
    )


def _check_as(kind: Kind, request: Request, box: Sandbox, gpus: int) -> Report:
    adapter = importlib.import_module(f"{__package__}.adapters.{kind.value}")  # each has slow imports
    check, diagnoses = Check(request, kind, box, gpus, adapter.install), diagnosis.of(kind)
    os.environ.update(resources.thread_variables(check.plan.ranks))
    preloading.preload(request.script.source())
    check.recording = adapter.record(check)
    try:
        for diagnose in diagnoses:
            check.findings.extend(diagnose(check))
    except ScriptFailed as failure:
        return reporting.report(check, box.stops, failure)
    return reporting.report(check, box.stops)
