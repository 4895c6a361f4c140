"""Make N copies of a script look like one process, in all that is outside torch.

`callers.py` says who makes a call. Where it is the script, rank 0 makes it, and `lead.py` gives the others
its outcome. The other files say which calls those are. Importing this imports no torch.
"""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onemesh._torch.patches import Patches
    from onemesh.job.comm.group import Job


def variables(seed: int | None, machines: int) -> dict[str, str]:
    """What the ranks' interpreters need before they start. Those of one machine hash alike as it is."""
    is_set = os.environ.get("PYTHONHASHSEED", "").isdecimal()
    return {} if is_set or (seed is None and machines == 1) else {"PYTHONHASHSEED": str((seed or 0) % 2**32)}


def install(job: "Job", undo: "Patches", seed: int | None) -> int:
    """Prepare this rank, before its script starts, and return the job's seed. `undo` ends all effects."""
    from onemesh.tools.spread.once import callers, clock, entropy, files, programs, services, signals, streams
    from onemesh.tools.spread.once.lead import Lead

    callers.begin(undo)
    seed = entropy.install(job, undo, seed)
    if job.size > 1:
        lead = Lead(job)
        for part in (signals, clock, files, streams, programs, services):
            part.install(lead, undo)
    return seed


def take_signals() -> None:
    """Run the handlers of the signals that have come. All ranks call it at one place, as for a new batch."""
    from onemesh.tools.spread.once import signals

    signals.take_at_step()
