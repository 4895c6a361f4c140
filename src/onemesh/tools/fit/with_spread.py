"""What a fit changes in `spread`: the one rank that runs has nothing to share with others."""

import dataclasses
from contextlib import AbstractContextManager

from onemesh._torch.patches import Patches
from onemesh.step.current.generators import seed_host
from onemesh.tools.fit.answer import Choice, Seen
from onemesh.tools.spread import Spread, once
from onemesh.tools.spread.host_memory import HostMemory


def stage(
    patches: Patches, spread: Spread, forced: Choice | None, seen: Seen
) -> AbstractContextManager[None]:
    """The block in which the script runs. `forced` takes the place of the options."""
    if forced is not None:
        spread = dataclasses.replace(
            spread, shard=forced.shard, recompute=forced.recompute, offload=forced.offload
        )
    seen.choice, seen.spreads = forced or Choice(None, spread.shard, spread.recompute, spread.offload), True
    patches.set(once, install=lambda job, undo, seed: seed_host(seed or 0))
    patches.set(HostMemory, _shared=lambda memory, storage: None)
    return spread.stage()
