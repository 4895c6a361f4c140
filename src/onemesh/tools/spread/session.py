"""What a rank does before its script starts."""

import contextlib
import importlib.util
from collections.abc import Iterator

from onemesh._torch.patches import Patches
from onemesh.run import Run
from onemesh.tools.spread import disguise


@contextlib.contextmanager
def spreading(shard: bool, recompute: bool, offload: bool, seed: int | None) -> Iterator[None]:
    """The block in which the script runs. Its patches last as long as the rank."""
    undo = Patches()
    disguise.narrow_to_own_gpu(Patches())
    run = Run(seed=seed or 0)
    disguise.hide_ranks(undo)
    if importlib.util.find_spec("onemesh.tools.spread.once"):
        importlib.import_module("onemesh.tools.spread.once").install(run._step.mesh.job, undo, seed)
    yield
