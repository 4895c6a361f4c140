"""What the check could not reach: a script that fails, a loader that it never read, an unused option."""

from collections.abc import Iterator

from onemesh.tools.check.findings import diagnosis
from onemesh.tools.check.runner import Check, ScriptFailed
from onemesh.tools.check.trace import Kind, Note


@diagnosis(*Kind)
def failure(check: Check) -> Iterator[Note]:
    """End the check if the script has failed, unless a finding or the check itself may be the cause."""
    run = check.recording
    if run.outcome.ok:
        return
    cut = any(trace.was_cut for trace in run.traces)
    if not (check.has_failed or cut or any("stopped" in trace.seen for trace in run.traces)):
        raise ScriptFailed(run, f"{run.plan.ranks} ranks" if run.plan.ranks > 1 else "one rank")
    why = ", perhaps since the check had cut an epoch short" if cut and not check.has_failed else ""
    steps = len(run.trace.steps)
    yield Note("not-checked", f"not checked beyond step {steps}: the script failed{why}: {run.error}")


@diagnosis(*Kind)
def unread_loaders(check: Check) -> Iterator[Note]:
    """The loaders whose data set the script might have read, had the check not ended it."""
    loaders = check.trace.loaders.values() if "stopped" in check.trace.seen else ()
    read = {loader.dataset for loader in loaders if loader.passes}
    for loader in loaders:
        if loader.dataset not in read:
            message = "not checked: the script had not read this loader when the check ended it"
            yield Note("not-checked", message, loader.where, "pass it arguments that bring that part sooner")


@diagnosis(Kind.DISTRIBUTED)
def unused_mesh(check: Check) -> Iterator[Note]:
    """Such a script arranges its ranks itself."""
    if check.request.mesh:
        message = "`--mesh` was not used: it arranges the ranks of a script with `om.Run` or `--spread`"
        yield Note("not-checked", message)
