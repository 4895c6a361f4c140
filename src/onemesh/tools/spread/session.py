"""What a rank does around its script."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from onemesh._torch.patches import Original, Patches
from onemesh.errors import RankError
from onemesh.job.comm import mesh_shape
from onemesh.run import Run
from onemesh.step.current import step as steps
from onemesh.tools.spread import ONE_PATH, Spread, disguise, once, showing
from onemesh.tools.spread.batches import Batches
from onemesh.tools.spread.draws import Draws
from onemesh.tools.spread.loaders import Loaders
from onemesh.tools.spread.models import Models
from onemesh.tools.spread.placing import Placing
from onemesh.tools.spread.telling import Telling


@contextlib.contextmanager
def spreading(spread: Spread) -> Iterator[None]:
    """The block in which the script runs. Its patches last as long as the rank."""
    undo = Patches()
    disguise.narrow_to_own_gpu(Patches())  # also for a Run of the script's own
    draws = Draws(lambda: batches.begun and step.keys.in_step() is not None)
    draws.before_run(undo)
    run = Run()
    step = run._step
    batches: Batches = Batches(step)
    draws.after_run(undo)
    undo.set(run._models._recording, _placing=True)  # the script fills its own `meta` tensors
    disguise.hide_ranks(undo)
    once.install(step.mesh.job, undo, spread.seed)
    telling = Telling(step, batches)
    Loaders(step, batches, undo)
    sharding = _sharding(run, batches, spread, undo)
    Models(
        step,
        batches,
        Placing(step, run._backward.parameters, sharding, spread.recompute, undo),
        telling,
        undo,
    )
    showing.show_batches(batches.on_all_ranks, undo)

    def stand_back(original: Original, *args: Any, **kwargs: Any) -> None:
        telling.stand_back(spread.shard or spread.recompute or spread.offload)
        undo.close()
        original(*args, **kwargs)

    undo.wrap(Run, "__init__", stand_back)
    try:
        yield
    except RankError as error:
        error.hint = ONE_PATH if steps.active is step else error.hint
        raise
    except KeyError as error:
        if error.args[:1] and error.args[0] in disguise.VARIABLES:
            disguise.refuse_own_ranks(f"reads the variable {error.args[0]}")
        raise
    telling.judge((sys.argv[0], 1))


def _sharding(run: Run, batches: Batches, spread: Spread, undo: Patches) -> Any:
    step, axes = run._step, mesh_shape.choose(None)
    offload = spread.offload and step.device.device.type != "cpu"
    wanted = spread.shard or spread.offload or "shard" in axes or axes.get("tensor", 1) > 1
    if not (offload or (wanted and run.world_size > 1)):
        return None
    from onemesh.tools.spread.host_memory import HostMemory
    from onemesh.tools.spread.saving import Saving
    from onemesh.tools.spread.sharding import Sharding  # FSDP takes a second to import

    memory = HostMemory(step.mesh.job, batches.on_all_ranks, undo)
    Saving(memory.share, undo)
    run._models._sharder = Sharding(step, run._backward.parameters, memory, offload, undo)
    return run._models._sharder
