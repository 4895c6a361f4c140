"""Keep a script's or a library's own collectives from adding up what every rank has whole."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from onemesh._torch import collectives
from onemesh._torch.patches import Patches
from onemesh.step.collectives.whole_values import refuse_totals
from onemesh.step.current.step import Step
from onemesh.tensor.fallback import not_own
from onemesh.tensor.sharded import Sharded

_CURE = (
    "If the values are each rank's own, call it under `with run.using(None):`; or have each rank see only its "
    "own rows, with `om.Run(exact=False)`"
)


def watch(step: Step, patches: Patches) -> None:
    if step.mesh.job.size == 1 or not step.exact:
        return
    collectives.listen(patches, lambda: step.totals_are_whole, functools.partial(_called, step))

    def mute_torchmetrics(*_: object) -> None:
        if library := sys.modules.get("torchmetrics"):
            patches.wrap(library.Metric, "sync", functools.partial(_sync, step))
            step.events.batch_given.listeners.remove(mute_torchmetrics)

    step.events.batch_given.listen(mute_torchmetrics)


def _sync(step: Step, original: Callable[..., None], metric: Any, *args: Any, **kwargs: Any) -> None:
    if "_sync_dist" in vars(metric) or not step.totals_are_whole:  # `run.metric` knows when to
        original(metric, *args, **kwargs)


def _called(step: Step, name: str, ranks: int, tensors: list[torch.Tensor], caller: FrameType) -> None:
    # transformers keeps the ranks of a sharded `generate` in step with a flag, which counts no rows.
    if caller.f_code.co_name == "_has_unfinished_sequences":
        return
    if any(type(tensor) is Sharded for tensor in tensors):
        raise not_own(name)
    group = next((one for one in (step.mesh.job, step.mesh.rows) if one.size == ranks), None)
    if group is not None and ranks > 1:
        refuse_totals(group, f"torch.distributed.{name}", tensors[0] if len(tensors) == 1 else tensors, _CURE)
