"""Attach an observer to the script that runs in this rank."""

import builtins
import contextlib
import functools
import numbers
import os
import random
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from onemesh._torch import autograd, compiler
from onemesh._torch.patches import Original, Patches
from onemesh._util import callsite, pytree
from onemesh._util.callsite import here, place, user_line
from onemesh.errors import ExactnessWarning
from onemesh.step.current import step as steps
from onemesh.step.current.batch import Batch
from onemesh.step.current.events import Loss
from onemesh.tensor.local_map import LocalMap
from onemesh.tensor.random import stream
from onemesh.tools.check import own_checkpoints, printed
from onemesh.tools.check.course import Course
from onemesh.tools.check.findings import RESUMED, Log, log_path
from onemesh.tools.check.observer import Observer
from onemesh.tools.spread import Spread

_PATIENCE = 256  # backward calls without a step


@contextlib.contextmanager
def attached(
    spread: Spread | None, folder: Path, label: str, nudge: int | None, limit: int, start: int
) -> Iterator[None]:
    """Observe the script for `limit` steps and an epoch's end, then end it. It may resume at step `start`."""
    path = log_path(folder, label, int(os.environ.get("RANK", 0)))
    probe = _Probe(Observer(folder, Log(steps=start, spread=bool(spread)), nudge), limit, path)
    # TF32 rounds a thousand times coarser than float32, and would hide small faults.
    torch.backends.cudnn.allow_tf32 = False
    with Patches() as patches:
        patches.enter_context(own_checkpoints.only())
        probe.install(patches)
        probe.course.install(patches, folder / RESUMED if nudge is None else None)
        try:
            with spread.stage() if spread else contextlib.nullcontext():
                yield
        finally:
            probe.finish()


class _Probe:
    def __init__(self, observer: Observer, limit: int, path: Path) -> None:
        self._observer, self._log, self._path = observer, observer.log, path
        self.course = Course(observer.log, limit)
        self._resumed = observer.log.steps > 0
        self._last: Batch | None = None  # the last batch, until it is trained on
        self._inside = contextlib.ExitStack()  # an optimizer's step
        self._depth = 0  # of optimizer steps: a subclass's calls that of its base
        self._done = self._mapping = False
        self._hooked: set[int] = set()
        self._idle = 0

    def install(self, patches: Patches) -> None:
        self._patches = patches
        patches.callback(steps.started.listen(self._start))
        for holder, name in ((torch, "manual_seed"), (np.random, "seed"), (random, "seed")):
            patches.wrap(holder, name, compiler.uncompiled(self._seed))
        patches.wrap(warnings, "showwarning", self._warning)
        patches.wrap(builtins, "print", compiler.uncompiled(self._print))
        patches.wrap(LocalMap, "__call__", compiler.uncompiled(self._local_map))

    def finish(self) -> None:
        if not self._done:
            self._observer.end()
        self._done = True
        self._log.write(self._path)

    def _step(self) -> steps.Step | None:
        """The state of the Run, if what runs now is to be observed."""
        step = steps.active
        hidden = step is None or step.alone or step.current.reading or self._done or self._mapping
        return None if hidden or autograd.in_backward() else step

    def _start(self, step: steps.Step) -> None:
        global _active
        _active = self
        self._log.runs += 1
        self._log.spread &= self._log.runs == 1
        self._log.shares = step.mesh.rows.size
        self._log.exact &= step.exact
        self._log.seeds.append([repr(step.seeding.seed), user_line()])
        self._log.write(self._path)
        events = step.events
        events.model_placed.listen(self._model)
        events.batch_given.listen(self._batch)
        events.values_reduced.listen(self._reduction)
        events.loss_reduced.listen(self._loss)
        events.optimizer_steps.listen(self._before_step)
        events.optimizer_stepped.listen(self._after_step)

    def _draw(self, original: Original) -> int:
        """A draw's numbers follow from its key, whichever rank makes them."""
        name, step = int(original()), self._step()
        if step and step.exact and step.part is None and stream.running.key is None:
            self._observer.figure("draw", "a random draw", name % 2**20)
        return name

    def _seed(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        step = steps.active
        if not (step and (step.alone or step.current.reading)):
            self._log.seeds.append([", ".join(map(repr, (*args, *kwargs.values()))), user_line()])
            if step is None or step.batch is None:
                self._log.write(self._path)
        return original(*args, **kwargs)

    def _warning(
        self, original: Original, message: Any, category: Any, file: str, line: int, *args: Any
    ) -> None:
        if issubclass(category, ExactnessWarning):
            self._log.notes.append(("warning", place(file, line), str(message), ""))
        original(message, category, file, line, *args)

    def _print(self, original: Original, *args: Any, **kwargs: Any) -> None:
        """What a script prints after an evaluation is its result."""
        step, line = self._step(), here()
        evaluated = step and not self._log.spread and self._last not in (None, step.batch)
        if evaluated and line and callsite.owner(line[0]) is callsite.Owner.USER:
            text = " ".join(map(str, args))  # that of a sharded tensor shows no values
            for at, number in enumerate([] if "<sharded along" in text else printed.numbers(text)):
                what = f"figure {at + 1} that line {line[1]} prints"
                self._observer.figure("printed", what, number.value, unit=number.unit * (number.unit < 1))
        original(*args, **kwargs)

    def _model(self, model: nn.Module) -> None:
        step = self._step()
        if step is None:
            return
        if not self._observer.models:  # `spread` has put keys of its own there by now, or has stood back
            self._patches.wrap(stream, "next_key", compiler.uncompiled(self._draw))
        with torch.no_grad():
            self._observer.placed(step, model, takes_weights=not self._resumed)
        for name, member in model.named_modules():
            if id(member) not in self._hooked:
                self._hooked.add(id(member))
                number = len(self._observer.models)
                kind = type(member).__name__.removeprefix("FSDP")
                what = f"{name} ({kind})" if name else kind
                what += f" of model {number}" if number > 1 else ""
                member.register_forward_pre_hook(functools.partial(_input, what), with_kwargs=True)
                member.register_forward_hook(functools.partial(_output, what))

    def see(self, kind: str, what: str, data: Any) -> None:
        if step := self._step():
            self._observer.rows(step, kind, what, data)

    def _local_map(self, original: Original, mapped: Any, *args: Any, **kwargs: Any) -> Any:
        """Inside it a rank sees only its own rows, which must not show in the result."""
        what = f"om.local_map({getattr(mapped.function, '__name__', type(mapped.function).__name__)})"
        self.see("input", f"the input of {what}", _arguments(args, kwargs))
        before, self._mapping = self._mapping, True
        try:
            result = original(mapped, *args, **kwargs)
        finally:
            self._mapping = before
        self.see("mapped", f"the output of {what}", result)
        return result

    def _batch(self, batch: Batch, data: Any) -> None:
        if (step := self._step()) and step.part is None:
            self.course.batch_given()
            self._last = batch
            self._observer.figure("batch", "the number of rows in the global batch", batch.global_rows)
            self._observer.rows(step, "batch", "the batch", data)

    def _reduction(self, kind: str, result: Any) -> None:
        """Without a batch, the values are the ranks' own: a count of them, a time, a flag."""
        step = self._step()
        for path, leaf in pytree.leaves(result) if step and step.batch and step.part is None else ():
            if type(leaf) is torch.Tensor and leaf.numel() <= 1024 and leaf.is_floating_point():
                self._observer.figure("reduction", f"the result of run.{kind}{path}", leaf.tolist())

    def _loss(self, loss: Loss) -> None:
        step = self._step()
        if step is None:
            return
        self._last = None
        if step.batch is not None and step.batch.global_rows not in self._log.rows:
            self._log.rows.append(step.batch.global_rows)
        if loss.mean is not None:
            self._observer.figure("loss", "the loss", loss.mean.item())
        with torch.no_grad():
            self._observer.gradients()
        self._log.backwards += 1
        self._idle += 1
        if self._idle > _PATIENCE:
            self._stop()

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._depth += 1
        if self._depth == 1 and self._step():
            for number, group in enumerate(optimizer.param_groups):
                for name, value in group.items():
                    if isinstance(value, numbers.Real) or (name == "lr" and isinstance(value, torch.Tensor)):
                        what = "the learning rate" if name == "lr" else f"the optimizer's {name}"
                        self._observer.figure(
                            "setting", what + (f" of group {number}" if number else ""), float(value)
                        )
            with torch.no_grad():
                self._observer.gradients()
                self._observer.unnudge()
            self._inside.enter_context(_Halves(self._observer))

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._depth -= 1
        if self._depth == 0 and self._step():
            self._inside.close()
            with torch.no_grad():
                self._observer.weights("the update of")
            self._idle = 0
            more = self._observer.next_step()
            self._log.write(self._path)
            if not more or (self._observer.recording and self.course.is_over()):
                self._done = True
                self._stop()

    def _stop(self) -> None:
        self.finish()
        raise SystemExit(0)


class _Halves(TorchFunctionMode):
    """Sees an optimizer, such as Muon, compute in 16 bits."""

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dtype in (torch.float16, torch.bfloat16):
            self._observer.inner_eps = torch.finfo(result.dtype).eps
        return result


# Module hooks find the probe here, so that a script can still copy and pickle its model.
_active: _Probe | None = None


def _arguments(args: Any, kwargs: Any) -> Any:
    return args[0] if len(args) == 1 and not kwargs else {**dict(enumerate(args)), **kwargs}


def _input(what: str, module: nn.Module, args: Any, kwargs: Any) -> None:
    if _active is not None and not torch.compiler.is_compiling():
        _active.see("input", f"the input of {what}", _arguments(args, kwargs))


def _output(what: str, module: nn.Module, args: Any, output: Any) -> None:
    if _active is not None and not torch.compiler.is_compiling():
        _active.see("output", f"the output of {what}", output)
