"""Make N copies of a script look like one process, in all that is outside torch.

`callers.py` says whether all ranks make a call. If so, `rank_zero.py` has rank 0 make it, and `channel.py`
carries its result to the others. The other files say which calls those are.
"""

from onemesh._torch.patches import Patches
from onemesh.job.comm.group import Job
from onemesh.tools.sandbox.interception import in_one_pass
from onemesh.tools.spread.once import callers, clock, entropy, file_calls, programs, remote_calls, stdio
from onemesh.tools.spread.once.rank_zero import rank_zero
from onemesh.tools.spread.once.signals import signals


def install(job: Job, patches: Patches, seed: int | None) -> None:
    """Prepare this rank before its script starts. Closing `patches` ends all effects."""
    callers.install(patches)
    with in_one_pass():
        entropy.install(job, patches, seed)
        if job.size == 1:
            return
        rank_zero.start(job)
        signals.install(patches)
        clock.install()
        file_calls.install()
        stdio.install()
        programs.install(patches)
        remote_calls.install()
    stdio.reopen(patches)
