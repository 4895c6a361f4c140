"""Choose the check that suits a script."""

import contextlib
import os
import re
from collections.abc import Sequence

from onemesh.job.launcher import resources
from onemesh.tools.check import with_run
from onemesh.tools.check.result import Remark, Request, Result
from onemesh.tools.sandbox.job import Sandbox, sandbox


def check(request: Request, write: Sequence[str]) -> Result:
    """Compare several ranks with one, over the first steps of an optimizer."""
    gpus, devices = resources.count_gpus(), request.devices
    if devices is not None:
        resources.choose_devices(None, devices, gpus)  # a mistake in it costs no run

    def choose(box: Sandbox) -> Result:
        first, second, third = folders = [box.folder / name for name in "abc"]
        for folder in folders:
            folder.mkdir()
        source, with_run_check = request.script.source(), with_run.Check(request, box, gpus)
        if request.spread or ("onemesh" in source and re.search(r"\bRun\b", source)):
            with contextlib.suppress(with_run.MakesNoRun):
                return with_run_check(first)
        from onemesh.tools.check.plain import job as plain

        count, env = _for_plain(request.n, devices, gpus)
        os.environ.update(resources.thread_variables(count))
        with contextlib.suppress(plain.MakesRun):
            result = plain.check(request, box, second, count, env)
            if request.mesh:
                message = (
                    "`--mesh` was not used: it arranges the ranks of a script with `om.Run` or `--spread`"
                )
                result.notes.append(Remark("not-checked", None, message))
            return result
        request.say("the script makes an om.Run")
        return with_run_check(third)

    with sandbox(write) as box:
        result = choose(box)
    result.notes += [Remark("files", None, stop.message, stop.hint) for stop in box.stops]
    return result


def _for_plain(n: int | None, devices: str | None, gpus: int) -> tuple[int, dict[str, str] | None]:
    """The number of ranks, and the variables for their real GPUs. NCCL needs one for each."""
    if devices is None and gpus >= (n or 2):
        devices = ",".join(map(str, range(n or gpus)))
    count, env = resources.choose_devices(None, devices or "cpu", gpus)
    names = set(env["CUDA_VISIBLE_DEVICES"].split(",")) - {""}
    return (n or count, env) if len(names) >= (n or max(count, 2)) else (n or 2, None)
