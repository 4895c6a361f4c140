"""Keep a script's or a library's own collectives from adding up what every rank has whole."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from onemesh._torch import collective_hooks
from onemesh._torch.patches import Patches
from onemesh._util import callsite, pytree
from onemesh.step.collectives.replicated_values import refuse_replicated
from onemesh.step.current.step import Step
from onemesh.tensor.fallback import not_own
from onemesh.tensor.redistribute import resolve
from onemesh.tensor.sharded import is_sharded

_OF_OBJECTS = ("all_gather_object", "gather_object")
_EXACT = "; or have each rank see only its own rows, with `om.Run(exact=False)`"


def watch(step: Step, patches: Patches) -> None:
    """Check each sum or gather of `torch.distributed`, and turn the sync of torchmetrics off."""
    if step.mesh.job.size == 1 or not step.exact:
        return
    collective_hooks.listen(patches, lambda: step.totals_are_whole, functools.partial(_called, step))
    patched = False

    def patch_torchmetrics(*_: object) -> None:  # at each batch, since the script may import it late
        nonlocal patched
        if not patched and (torchmetrics := sys.modules.get("torchmetrics")):
            patched = True
            patches.wrap(torchmetrics.Metric, "sync", _sync)

    step.events.batch_given.listen(patch_torchmetrics)


def _sync(original: Callable[..., None], metric: Any, *args: Any, **kwargs: Any) -> None:
    """Each rank's metric has counted the whole batch, so a sync would count each row once for each rank."""
    if "_sync_dist" in vars(metric):  # it went through `run.metric`, which knows when to sync
        original(metric, *args, **kwargs)


def _called(step: Step, name: str, ranks: int, tensors: list[torch.Tensor], caller: FrameType) -> None:
    # transformers keeps the ranks of a sharded `generate` in step with a flag, which counts no rows.
    if caller.f_code.co_name == "_has_unfinished_sequences":
        return
    x: Any = tensors[0] if len(tensors) == 1 else tensors
    frame = next(one for one in callsite.frames() if one is caller or one.f_code.co_name in _OF_OBJECTS)
    if frame is not caller:  # it sends the size of a pickle, and then its bytes. Neither shows the value
        if x.dtype == torch.uint8:
            return
        name, x = frame.f_code.co_name, frame.f_locals["obj"]
    if any(is_sharded(resolve(tensor)) for tensor in pytree.tensors(x)):
        raise not_own(name)
    group = next((one for one in (step.mesh.job, step.mesh.rows) if one.size == ranks), None)
    if group is not None and ranks > 1:
        refuse_replicated(step, group, f"torch.distributed.{name}", x, _EXACT)
