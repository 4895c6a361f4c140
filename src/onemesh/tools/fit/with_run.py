"""What a fit changes in `om.Run`: no checkpoint, no log, and the choices of a search."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from onemesh._torch.patches import Patches
from onemesh._util import callsite
from onemesh.job.comm import versions
from onemesh.job.deferred import Deferred
from onemesh.run import Run
from onemesh.state.checkpoint.tensor_io import Reader
from onemesh.step.data.parts import PartLoop
from onemesh.step.data.shares import Division
from onemesh.step.models import recompute, shard_writes
from onemesh.tensor.random import attention
from onemesh.tools.fit import hollow, origins, saving
from onemesh.tools.fit.answer import Choice, Seen
from onemesh.tools.fit.ledger import Ledger
from onemesh.tools.fit.work import Task
from onemesh.tools.virtual_gpu.labels import unseen

_BY_ROW = attention.by_row


def _check(original: Any, deferred: Deferred, tensor: Any, verify: Any) -> None:
    with unseen():
        known = hollow.blank_of(tensor) is None
    if known:
        original(deferred, tensor, verify)


def _fill(reader: Reader, tensor: Any, stored: Any) -> None:
    """The files' headers have been compared with the model by now."""
    with unseen():
        hollow.forget(tensor)


def _save(run: Run, path: Any, *args: Any, **kwargs: Any) -> Path:
    saving.leave_folder(path)
    return Path(path)


def _save_weights(run: Run, model: Any, path: Any, **options: Any) -> None:
    saving.leave_folder(os.path.dirname(path) or "." if str(path).endswith(".safetensors") else path)


def _some_parts(loop: PartLoop, parts: Iterator[Any], ledger: Ledger) -> Iterator[Any]:
    """The first two parts and the last. Those between are taken to be like the second.

    The first step, which is not timed and has no optimizer state, leaves out the second too.
    """
    tasks, second, backwards = ledger.steps[-1].tasks, list[Task](), 0
    for data in parts:
        part = loop.step.part
        assert part is not None
        if part.number < min(2, len(ledger.steps)) or part.is_last:
            start = len(tasks)
            yield data
            second, backwards = tasks[start:], part.backwards
        else:
            part.backwards = backwards
            tasks += second


def _unless_compiled(compiled: set[origins.Origin], original: Any, *args: Any) -> Any:
    """A Run's attention dropout has no fused kernel where it is compiled, and so in its recomputation."""
    here = origins.here()._replace(own=None, part=None)
    if any(frame.f_code.co_name == "compile_wrapper" for frame in callsite.frames()):
        compiled.add(here)
    return None if here in compiled else original(*args)


def install(patches: Patches, ledger: Ledger, forced: Choice | None, seen: Seen) -> None:
    """Patch `Run`. `forced` takes the place of the script's own settings."""

    def note(**settings: Any) -> None:
        seen.choice = dataclasses.replace(seen.choice or forced or Choice(), **settings)

    def model(original: Any, run: Run, module: Any, **options: Any) -> Any:
        if seen.spreads:  # it has stood back for the script's own Run
            seen.choice, seen.spreads = None, False
        if forced is None:
            note(**{name: True for name in ("shard", "recompute", "offload") if options.get(name)})
        else:
            note()
            options |= {"shard": forced.shard and (options.get("shard") or True)}
            options |= {"recompute": forced.recompute, "offload": forced.offload}
            if not forced.shard:
                options.pop("tensor_plan", None)
        return original(run, module, **options)

    def loader(original: Any, run: Run, *args: Any, **options: Any) -> Any:
        if options.get("microbatch") and forced and forced.microbatch:
            options["microbatch"] = forced.microbatch
        return original(run, *args, **options)

    def microbatches(original: Any, run: Run, batch: Any, size: int | None = None, **options: Any) -> Any:
        return original(run, batch, (size and forced and forced.microbatch) or size, **options)

    def loop(original: Any, self: PartLoop, whole: Any, rows: int, division: Division, make: Any) -> Any:
        if division.size:  # another number of `parts=` would be another training
            seen.rows = math.ceil(rows / self.step.rows_axis.size) if self.step.exact else rows
            note(microbatch=min(division.size, seen.rows))
        parts = original(self, whole, rows, division, make)
        return _some_parts(self, parts, ledger) if forced else parts

    patches.wrap(Run, "model", model)
    patches.wrap(Run, "loader", loader)
    patches.wrap(Run, "microbatches", microbatches)
    patches.wrap(PartLoop, "__call__", loop)
    patches.set(Run, resume=lambda *args, **kwargs: False, load=lambda *args, **kwargs: None)
    patches.set(Run, save=_save, save_weights=_save_weights)
    patches.set(Run, save_adapter=lambda run, model, folder: saving.leave_folder(folder))
    patches.set(Reader, fill=_fill)
    # Virtual GPUs have no fused attention, but a fit has.
    patches.set(attention, by_row=_BY_ROW, drawing_from=lambda *args: contextlib.nullcontext())
    patches.wrap(attention, "choose", functools.partial(_unless_compiled, set()))
    same = torch.zeros(0, device="cpu")
    for module in (recompute, shard_writes):  # they look for changes in weights, which have no values here
        patches.set(module, digest_of=lambda weight: same)
    patches.wrap(Deferred, "check", _check)
    patches.set(versions, compare=lambda *args: None)
