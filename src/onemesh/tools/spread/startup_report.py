"""Print the line that says what `spread` has found, and warn of work that is not divided."""

import math
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from onemesh._util.callsite import Line
from onemesh._util.shards import is_shard
from onemesh.errors import SpeedWarning
from onemesh.step.current.step import Step
from onemesh.tensor.sharded import is_sharded
from onemesh.tools.spread.batches import Batches

_MOST_MODELS = 4


class StartupReport:
    """Watches the script until its first optimizer step.

    Attributes:
        active: Whether that step is yet to come.
    """

    def __init__(self, step: Step, batches: Batches) -> None:
        self._step, self._batches, self._ranks = step, batches, step.mesh.rows.size
        self.active, self._announced, self._divided = True, False, False
        self._summary: Callable[[], str] | None = None  # of the last call, until one shows a sharded batch
        self._rows = 0  # the most that a model was trained on
        self._work = Counter[str]()  # by the kind of layer that has done it on whole tensors; "" on shards
        step.events.optimizer_steps.listen(lambda _: self.finish() if step.passes.done else None)
        step.notices._store = None  # only rank 0 is heard, so it must not leave a warning to another

    def model_called(
        self, module: nn.Module, models: Callable[[], list[nn.Module]], rows: int, sharded: bool
    ) -> None:
        """Note an outermost call. `models` lists all models, first the one that `module` is part of."""
        if not self.active:
            return
        self._divided |= sharded
        if torch.is_grad_enabled():
            self._rows = max(self._rows, rows)
        if not self._announced:
            self._summary = lambda: self._summarize(type(module).__name__, models(), rows)
            if sharded or (rows > 1 and self._ranks == 1):
                self._announce()

    def layer_called(self, module: nn.Module, args: Any) -> None:
        """Note any module's call. Its work is taken to be its weights times the vectors that it gets."""
        x, weight = args[0] if args else None, vars(module)["_parameters"].get("weight")
        if not isinstance(x, torch.Tensor) or weight is None or isinstance(module, nn.Embedding):
            return
        if x.ndim and torch.is_grad_enabled() and not nn.parameter.is_lazy(weight):
            work = weight.numel() * math.prod(x.shape[:-1])
            self._work["" if is_sharded(x) else type(module).__name__] += work

    def finish(self, line: Line | None = None) -> None:
        """Stop watching, and warn if the ranks gain little."""
        if self.active:
            self.active = False
            self._announce()
            if self._ranks > 1 and (message := self._warning()):
                self._step.notices.warn("spread", message, line, SpeedWarning)

    def cancel(self, has_options: bool) -> None:
        """Stop watching a script that turns out to have a Run of its own."""
        self.active = False
        more = "; what is sharded or recomputed is up to its `run.model`" * has_options
        self._print(f"the script has an om.Run, so it runs as under `onemesh run`{more}")

    def _announce(self) -> None:
        if self._summary is not None:
            self._print(self._summary())
        self._announced, self._summary = True, None

    def _print(self, text: str) -> None:
        if self._step.mesh.job.rank == 0:
            print(f"onemesh: {text}", file=sys.stderr)

    def _summarize(self, entered: str, models: list[nn.Module], rows: int) -> str:
        names = list(map(_describe, models[:_MOST_MODELS]))
        if models[_MOST_MODELS:]:
            names.append(f"{len(models) - _MOST_MODELS} more")
        where = "as they leave the DataLoader" if self._batches.loaded else f"as they enter {entered}"
        each = " or ".join(map(str, dict.fromkeys((rows // self._ranks, math.ceil(rows / self._ranks)))))
        cut = f"batches are cut {where}: {rows} rows, {each} on each rank"
        if self._ranks == 1 or rows < 2 or not self._divided:
            cut = f"batches of {_count(rows, 'row')} stay whole"
        return f"spreading {', '.join(names)} over {_count(self._step.mesh.job.size, 'rank')}; {cut}"

    def _warning(self) -> str | None:
        ranks, rows, passes = self._ranks, self._rows, self._step.passes.done
        if 0 < rows < ranks and passes:
            return (
                f"a batch has {_count(rows, 'row')} for {ranks} ranks, so {ranks - rows} add no speed. "
                + _larger_batch(rows, passes, ranks)
            )
        if not (self._divided or self._batches.loaded):
            return (
                f"nothing is divided: each of the {ranks} ranks does all the work. onemesh cuts a "
                "DataLoader's batches, and tensors that enter an nn.Module with their rows on dim 0."
            )
        if 2 * self._work.pop("", 0) < sum(self._work.values()):
            return (
                f"most of the work is not divided: {self._work.most_common(1)[0][0]} layers get whole "
                "tensors. Keep the rows in tensors on their way there, and out of NumPy and lists."
            )
        return None


def _larger_batch(rows: int, passes: int, ranks: int) -> str:
    """The cure for too few rows, where `passes` batches make one step."""
    if passes == 1:
        return f"Raise the batch size, which is that of all ranks together, or use `-n {rows}`."
    times = next((n for n in range(2, passes) if passes % n == 0 and n * rows >= ranks), passes)
    return (
        f"A batch size of {rows * times} with {_count(passes // times, 'accumulation step')} has the same "
        f"{rows * passes} rows in each optimizer step as {rows} with {passes}."
    )


def _describe(model: nn.Module) -> str:
    weights = [p for p in model.parameters() if not nn.parameter.is_lazy(p)]
    count = sum(p.numel() for p in weights)
    unit, size = next((pair for pair in (("B", 1e9), ("M", 1e6), ("k", 1e3)) if count >= pair[1]), ("", 1))
    sharded = ", sharded" * any(map(is_shard, weights))
    return f"{type(model).__name__} ({count / size:.3g}{unit} weights{sharded})"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
