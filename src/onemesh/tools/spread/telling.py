"""Say what was found, and warn of work that is not divided."""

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


class Telling:
    """Watches the script until its first optimizer step.

    Attributes:
        watches: Whether that is yet to come.
    """

    def __init__(self, step: Step, batches: Batches) -> None:
        self._step, self._batches, self._ranks = step, batches, step.mesh.rows.size
        self.watches, self._told, self._divided = True, False, False
        self._line: Callable[[], None] | None = None
        self._rows = 0  # the most that a model was trained on
        self._work = Counter[str]()  # by the kind of layer that has done it on whole tensors, or by ""
        step.events.optimizer_steps.listen(lambda _: self.judge() if step.passes.done else None)
        step.notices._store = None  # only rank 0 is heard, so it must not leave a warning to another

    def called(
        self,
        module: nn.Module,
        model: nn.Module,
        rows: int,
        sharded: bool,
        models: Callable[[], list[nn.Module]],
    ) -> None:
        """Hear of an outermost call."""
        if not self.watches:
            return
        self._divided |= sharded
        if torch.is_grad_enabled():
            self._rows = max(self._rows, rows)
        if not self._told:
            self._line = lambda: self._say(type(module).__name__, model, models(), rows)
            if sharded or (rows > 1 and self._ranks == 1):
                self._tell()

    def _tell(self) -> None:
        if self._line is not None:
            self._line()
        self._told, self._line = True, None

    def _say(self, entered: str, model: nn.Module, models: list[nn.Module], rows: int) -> None:
        names = [_describe(one) for one in (model, *(one for one in models if one is not model))]
        more = [f"{len(names) - _MOST_MODELS} more"] if names[_MOST_MODELS:] else []
        where = "as they leave the DataLoader" if self._batches.loaded else f"as they enter {entered}"
        each = " or ".join(map(str, dict.fromkeys((rows // self._ranks, math.ceil(rows / self._ranks)))))
        cut = f"batches are cut {where}: {rows} rows, {each} on each rank"
        if self._ranks == 1 or rows < 2 or not self._divided:
            cut = f"batches of {_count(rows, 'row')} stay whole"
        job = self._step.mesh.job
        if not job.rank:
            found = ", ".join([*names[:_MOST_MODELS], *more])
            print(f"onemesh: spreading {found} over {_count(job.size, 'rank')}; {cut}", file=sys.stderr)

    def stand_back(self, has_options: bool) -> None:
        """The script has a Run of its own."""
        self.watches = False
        if not self._step.mesh.job.rank:
            more = "; what is sharded or recomputed is up to its `run.model`" * has_options
            print(
                f"onemesh: the script has an om.Run, so it runs as under `onemesh run`{more}", file=sys.stderr
            )

    def tally(self, module: nn.Module, args: Any) -> None:
        """Hear of a call of a layer. Its work is taken to be its weights times the vectors that it gets."""
        x, weight = args[0] if args else None, vars(module)["_parameters"].get("weight")
        if not isinstance(x, torch.Tensor) or weight is None or isinstance(module, nn.Embedding):
            return
        if x.ndim and torch.is_grad_enabled() and not nn.parameter.is_lazy(weight):
            work = weight.numel() * math.prod(x.shape[:-1])
            self._work["" if is_sharded(x) else type(module).__name__] += work

    def judge(self, line: Line | None = None) -> None:
        """Warn of what the script has shown so far."""
        if not self.watches:
            return
        self.watches = False
        self._tell()
        if self._ranks > 1 and (message := self._fault()):
            self._step.notices.warn("spread", message, line, SpeedWarning)

    def _fault(self) -> str | None:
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
