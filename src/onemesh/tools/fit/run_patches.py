"""What a fit changes in `om.Run` and `spread`: no checkpoints, no other ranks, and a search's settings."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from onemesh._torch import wrappers
from onemesh._torch.patches import Patches
from onemesh._util import callsite
from onemesh.job.comm import versions
from onemesh.job.comm.group import Group
from onemesh.job.deferred import Deferred
from onemesh.run import Run
from onemesh.state.checkpoint.tensor_io import Reader
from onemesh.step.current.generators import seed_host
from onemesh.step.data.parts import PartLoop
from onemesh.step.data.row_slicing import Division
from onemesh.step.models import recompute, shard_writes
from onemesh.tensor import redistribute, row_tensors
from onemesh.tensor.axis import Axis
from onemesh.tensor.collectives import AllGather, AllReduce, Collective
from onemesh.tensor.owners import Owners, Placement
from onemesh.tensor.random import attention
from onemesh.tensor.rules import indexing
from onemesh.tensor.sharded import is_sharded
from onemesh.tools.fit import call_sites
from onemesh.tools.fit.answer import ScriptInfo, Settings
from onemesh.tools.fit.fake_saves import leave_folder
from onemesh.tools.fit.fake_tensors import LARGEST, fake_of, is_whole, set_fake
from onemesh.tools.fit.recording import Recording
from onemesh.tools.fit.timing import GATHER, Task
from onemesh.tools.spread import Spread, once
from onemesh.tools.spread.shared_weights import HostMemory
from onemesh.tools.virtual_gpu.labels import no_torch_function, storage_of

_BY_ROW = attention.by_row
_FLAGS = ("shard", "recompute", "offload")


def _is_fake(tensor: torch.Tensor) -> bool:
    with no_torch_function():
        return fake_of(tensor) is not None


def _check(original: Any, deferred: Deferred, tensor: Any, verify: Any) -> None:
    """A Run's checks of values would fail on stand-ins."""
    if not _is_fake(tensor):
        original(deferred, tensor, verify)


def _fill(reader: Reader, tensor: Any, stored: Any) -> None:
    """Weight files are not read beyond their headers, which have been compared with the model by now."""
    with no_torch_function():
        set_fake(tensor)


def _save(run: Run, path: Any, *args: Any, **kwargs: Any) -> Path:
    leave_folder(path)
    return Path(path)


def _save_weights(run: Run, model: Any, path: Any, **options: Any) -> None:
    leave_folder(os.path.dirname(path) or "." if str(path).endswith(".safetensors") else path)


def _unless_compiled(compiled: set[Any], original: Any, *args: Any) -> Any:
    """A Run's attention dropout has no fused kernel where it is compiled, and so in its recomputation."""
    line = call_sites.here().inner
    if any(frame.f_code.co_name == "compile_wrapper" for frame in callsite.frames()):
        compiled.add(line)
    return None if line in compiled else original(*args)


def install(patches: Patches) -> None:
    """Fake weights can be neither saved, loaded, nor compared with earlier ones."""
    patches.set(Run, resume=lambda *args, **kwargs: False, load=lambda *args, **kwargs: None)
    patches.set(Run, save=_save, save_weights=_save_weights)
    patches.set(Run, save_adapter=lambda run, model, folder: leave_folder(folder))
    patches.set(Reader, fill=_fill)
    patches.wrap(Deferred, "check", _check)
    same = torch.zeros(0, device="cpu")
    for module in (recompute, shard_writes):
        patches.set(module, digest_of=lambda weight: same)
    _use_fused_attention(patches)


def _use_fused_attention(patches: Patches) -> None:
    """Virtual GPUs have no fused attention, but a fit has, and draws no numbers in it."""
    patches.set(attention, by_row=_BY_ROW, drawing_from=lambda *args: contextlib.nullcontext())
    patches.wrap(attention, "choose", functools.partial(_unless_compiled, set()))


def watch_settings(
    patches: Patches, recording: Recording, forced: Settings | None, script: ScriptInfo
) -> None:
    """A search must learn a script's settings, and put `forced` in their place."""
    script.settings = forced or Settings()

    def note(**settings: Any) -> None:
        script.settings, script.searchable = dataclasses.replace(script.settings, **settings), True

    def model(original: Any, run: Run, module: Any, **options: Any) -> Any:
        if script.spreads:  # `spread` has stood back for the script's own Run
            script.settings, script.spreads = forced or Settings(), False
        if forced is not None:
            options |= {"shard": forced.shard and (options.get("shard") or True)}
            options |= {"recompute": forced.recompute, "offload": forced.offload}
            if not forced.shard:
                options.pop("tensor_plan", None)
        note(**{name: True for name in _FLAGS if options.get(name)})
        return original(run, module, **options)

    def loader(original: Any, run: Run, *args: Any, **options: Any) -> Any:
        if options.get("microbatch") and forced and forced.microbatch:
            options["microbatch"] = forced.microbatch
        return original(run, *args, **options)

    def microbatches(original: Any, run: Run, batch: Any, size: int | None = None, **options: Any) -> Any:
        return original(run, batch, (size and forced and forced.microbatch) or size, **options)

    def loop(original: Any, self: PartLoop, whole: Any, rows: int, division: Division, make: Any) -> Any:
        if division.size:  # another number of `parts=` would be another training
            script.rows = math.ceil(rows / self.step.rows_axis.size) if self.step.exact else rows
            note(microbatch=min(division.size, script.rows))
        parts = original(self, whole, rows, division, make)
        return _some_parts(self, parts, recording) if forced else parts

    patches.wrap(Run, "model", model)
    patches.wrap(Run, "loader", loader)
    patches.wrap(Run, "microbatches", microbatches)
    patches.wrap(PartLoop, "__call__", loop)


def _some_parts(loop: PartLoop, parts: Iterator[Any], recording: Recording) -> Iterator[Any]:
    """The first two parts and the last. Those between are taken to be like the second.

    The first step, which is not timed and has no optimizer state, leaves out the second too.
    """
    tasks, second, backwards = recording.steps[-1].tasks, list[Task](), 0
    for data in parts:
        part = loop.step.part
        assert part is not None
        if part.number < min(2, len(recording.steps)) or part.is_last:
            start = len(tasks)
            yield data
            second, backwards = tasks[start:], part.backwards
        else:
            part.backwards = backwards
            tasks += second


def spread_stage(patches: Patches, spread: Spread, forced: Settings | None, script: ScriptInfo) -> Any:
    """The block in which `spread` runs a script. The one rank shares no files or memory with others."""
    if forced is not None:
        spread = dataclasses.replace(spread, **{name: getattr(forced, name) for name in _FLAGS})
    script.settings = forced or Settings(None, spread.shard, spread.recompute, spread.offload)
    script.searchable = script.spreads = True
    patches.set(once, install=lambda job, undo, seed: seed_host(seed or 0))
    patches.set(HostMemory, _shared=lambda memory, storage: None)
    return spread.stage()


class OtherRanks:
    """Answers a Run's sharded tensors for the ranks that do not run, whose rows are like this rank's.

    Attributes:
        indexed: The lines that have picked among the rows by fake indices.
    """

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.indexed: dict[str, None] = {}
        self._owner: int | None = None  # the one rank that has a term in the running call's sums

    def install(self, patches: Patches) -> None:
        """No other rank is there to send a Python value, so each is taken to have this rank's."""
        patches.set(Group, fold=lambda group, value, merge, *args, **kwargs: merge([value] * group.size))
        patches.set(Group, collect=lambda group, value, *args, **kwargs: [value] * group.size)
        patches.set(versions, compare=lambda *args: None)
        patches.wrap(Collective, "run", self._run)
        patches.wrap(row_tensors, "on_owner", self._on_owner)
        patches.wrap(indexing, "_points_elsewhere", self._any_remote)
        patches.wrap(indexing, "_beside_targets", self._shard_indices)

    def _run(self, original: Any, call: Collective, x: torch.Tensor, *args: Any) -> torch.Tensor:
        """The fake group repeats this rank's bytes, which will not do where the ranks hold unlike amounts."""
        result: torch.Tensor = original(call, x, *args)
        with wrappers.unwatched():
            if isinstance(call, AllGather) and call.axis.size > 1 and call.axis.name != "tensor":
                self._recording.add_task(Task(GATHER, None, result.nbytes, site=call_sites.here()))
            if fake := fake_of(x):
                set_fake(result, fake)
            elif not isinstance(call, AllReduce):
                if result.numel() and (fake_of(result) or not x.numel()):
                    _repeat(x, result)
            elif self._owner is not None:
                set_fake(result) if self._owner else result.copy_(x)
        return result

    def _on_owner(self, original: Any, func: Any, args: Any, kwargs: Any, axis: Axis, owners: Any) -> Any:
        """The fake group multiplies a sum by the ranks, which is wrong where only one rank has a term."""
        before, self._owner = self._owner, axis.rank_of(owners[0].holders[0])
        try:
            return original(func, args, kwargs, axis, owners)
        finally:
            self._owner = before

    def _unknown(self, indices: torch.Tensor) -> bool:
        if unknown := _is_fake(indices):
            self.indexed[str(call_sites.here())] = None
        return unknown

    def _any_remote(self, original: Any, indices: torch.Tensor, target: Owners) -> bool:
        """Fake indices are taken to point at this rank's own rows."""
        return not self._unknown(indices) and original(indices, target)

    def _shard_indices(self, original: Any, indices: torch.Tensor, axis: Axis, target: Owners) -> Any:
        """Stand-ins would all point at the same row, and so give its rank all the work."""
        if is_sharded(indices, axis) or not self._unknown(indices):
            return original(indices, axis, target)
        return redistribute.shard(indices, axis, Placement(0, axis.even(len(indices)).as_kind(target.kind)))


def _repeat(x: torch.Tensor, result: torch.Tensor) -> None:
    """Fill `result` with the values of `x`, or if that is empty, with those that it is a view of."""
    values = x if x.numel() else x.new_empty(0).set_(storage_of(x))
    if result.numel() > 2 * values.numel() or result.nbytes > LARGEST[is_whole(result.dtype)]:
        set_fake(result)
    else:
        result.copy_(values.reshape(-1).repeat(2)[: result.numel()].view(result.shape))
        set_fake(result, None)
