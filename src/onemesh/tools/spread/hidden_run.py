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
from onemesh.tools.spread import ONE_PATH, Spread, hidden_ranks, once
from onemesh.tools.spread.batches import Batches
from onemesh.tools.spread.keyed_dropout import KeyedDropout
from onemesh.tools.spread.loaders import Loaders
from onemesh.tools.spread.models import Calls, Models
from onemesh.tools.spread.startup_report import StartupReport


@contextlib.contextmanager
def spreading(spread: Spread) -> Iterator[None]:
    """Make the Run that the script never sees. That Run must leave the script's `meta` tensors to it.

    The patches outlast the block, since exit handlers still belong to the script.
    """
    patches = Patches()
    hidden_ranks.narrow_to_own_gpu(Patches())  # never undone: a Run of the script's own needs it too
    dropout = KeyedDropout(lambda: batches.begun and step.keys.in_step() is not None)
    dropout.before_run(patches)
    run = Run()
    step = run._step
    batches: Batches = Batches(step, patches)
    dropout.after_run(patches)
    patches.set(run._models._recording, _placing=True)
    hidden_ranks.hide_ranks(patches)
    once.install(step.mesh.job, patches, spread.seed)
    report = StartupReport(step, batches)
    Loaders(step, batches).install(patches)
    sharding = _sharding(run, batches, spread, patches)
    models = Models(step, run._backward.parameters, sharding, spread.recompute)
    models.install(patches)
    Calls(step, batches, models, report).install(patches)

    def step_aside(original: Original, *args: Any, **kwargs: Any) -> None:
        """A script that makes its own Run knows of the ranks, so all of `spread` is undone."""
        report.cancel(spread.shard or spread.recompute or spread.offload)
        patches.close()
        original(*args, **kwargs)

    patches.wrap(Run, "__init__", step_aside)
    try:
        yield
    except RankError as error:
        error.hint = ONE_PATH if steps.active is step else error.hint
        raise
    except KeyError as error:
        if error.args[:1] and error.args[0] in hidden_ranks.VARIABLES:
            hidden_ranks.refuse_own_ranks(f"reads the variable {error.args[0]}")
        raise
    report.finish((sys.argv[0], 1))


def _sharding(run: Run, batches: Batches, spread: Spread, patches: Patches) -> Any:
    """The `Sharding`, or None if the options and the mesh ask for none."""
    step, axes = run._step, mesh_shape.choose(None)
    offload = spread.offload and step.device.device.type != "cpu"
    wanted = spread.shard or spread.offload or "shard" in axes or axes.get("tensor", 1) > 1
    if not (offload or (wanted and run.world_size > 1)):
        return None
    from onemesh.tools.spread.full_tensors import FullTensors
    from onemesh.tools.spread.in_place_sharding import Sharding  # FSDP takes a second to import
    from onemesh.tools.spread.shared_weights import HostMemory

    memory = HostMemory(step.mesh.job, batches.on_all_ranks, patches)
    FullTensors(memory.share, patches)
    run._models._sharder = Sharding(step, run._backward.parameters, memory, offload, patches)
    return run._models._sharder
