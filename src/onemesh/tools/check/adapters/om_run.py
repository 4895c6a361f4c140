"""Scripts with `om.Run`, or the one of `--spread`. One rank records what its events and modules show."""

import builtins
import contextlib
import functools
import numbers
import random
import warnings
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from onemesh._torch import autograd, compiler
from onemesh._torch.patches import Original
from onemesh._util import callsite, pytree
from onemesh.errors import ExactnessWarning, InvalidArgumentError
from onemesh.step.current import step as steps
from onemesh.step.current.batch import Batch
from onemesh.step.current.step_events import Loss
from onemesh.tensor.local_map import LocalMap
from onemesh.tensor.random import stream
from onemesh.tools.check import printed
from onemesh.tools.check.findings import install_hooks
from onemesh.tools.check.hooks.run_loaders import RunLoaders
from onemesh.tools.check.hooks.run_values import Values
from onemesh.tools.check.probe import Probe
from onemesh.tools.check.runner import Check, OtherKind, Recording
from onemesh.tools.check.trace import Note

_PATIENCE = 256  # backward calls without a step


def record(check: Check) -> Recording:
    """Run the script on one rank."""
    run = check.run(check.plan.derive("one", ranks=1), "running on 1 rank")
    trace = run.trace
    if run.outcome.ok and "run" not in trace.seen:
        raise OtherKind
    if (run.outcome.ok or trace.was_cut or "stopped" in trace.seen) and not (trace.steps and trace.backwards):
        raise InvalidArgumentError(
            "onemesh check compares training steps, but the script never steps: it called `backward` "
            f"{trace.backwards} times and an optimizer's `step` {len(trace.steps)} times",
            hint="pass the arguments that make it train, after the script's name",
        )
    return run


def install(probe: Probe) -> None:
    """Install a rank's hooks."""
    _Events(probe).install()
    install_hooks(probe)


class _Events:
    """Hands each value that the script computes to `Values`."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self._values, self._loaders = probe, Values(probe), RunLoaders(probe)
        self._untrained: Batch | None = None  # the last batch, until it is trained on
        self._stepping = contextlib.ExitStack()
        self._depth = 0  # of optimizer steps: a subclass's calls that of its base
        self._hooked: set[int] = set()

    def install(self) -> None:
        patches = self._probe.patches
        patches.callback(steps.started.listen(self._run_made))
        for generators, name in ((torch, "manual_seed"), (np.random, "seed"), (random, "seed")):
            patches.wrap(generators, name, compiler.uncompiled(self._seed))
        patches.wrap(warnings, "showwarning", self._warning)
        patches.wrap(builtins, "print", compiler.uncompiled(self._print))
        patches.wrap(LocalMap, "__call__", compiler.uncompiled(self._local_map))
        self._loaders.install()

    def observe(self, kind: str, what: str, data: Any) -> None:
        """Record or compare tensors that were computed from the current batch."""
        if step := self._step():
            self._values.rows(step, kind, what, data)

    def _step(self) -> steps.Step | None:
        """The state of the Run, if what runs now is to be observed."""
        step, probe = steps.active, self._probe
        hidden = step is None or step.alone or step.current.reading or probe.done or probe.paused
        return None if hidden or autograd.in_backward() else step

    def _run_made(self, step: steps.Step) -> None:
        global _active
        _active, probe = self, self._probe
        if probe.trace.seen.pop("run", None):
            probe.see("second run")
        probe.see("run", step.mesh.rows.size)  # among so many ranks are the rows divided
        if not step.exact:
            probe.see("inexact")
        probe.trace.seeds.append((repr(step.seeding.seed), callsite.user_line()))
        probe.save()
        step.events.model_placed.listen(self._model)
        step.events.batch_given.listen(self._batch)
        step.events.values_reduced.listen(self._reduction)
        step.events.loss_reduced.listen(self._loss)
        step.events.optimizer_steps.listen(self._before_step)
        step.events.optimizer_stepped.listen(self._after_step)

    def _draw(self, original: Original) -> int:
        """A draw's numbers follow from its key, whichever rank makes them, so the keys are compared."""
        key, step = int(original()), self._step()
        if step and step.exact and step.part is None and stream.running.key is None:
            self._values.number("draw", "a random draw", key % 2**20)
        return key

    def _seed(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """A seed that is taken from the rank is the likely cause of any difference that follows."""
        step = steps.active
        if not (step and (step.alone or step.current.reading)):
            seed = ", ".join(map(repr, (*args, *kwargs.values())))
            self._probe.trace.seeds.append((seed, callsite.user_line()))
            if step is None or step.batch is None:
                self._probe.save()
        return original(*args, **kwargs)

    def _warning(
        self, original: Original, message: Any, category: Any, file: str, line: int, *args: Any
    ) -> None:
        """Each `ExactnessWarning` becomes a note, since the script's output is not shown."""
        if issubclass(category, ExactnessWarning):
            self._probe.trace.notes.append(Note("warning", str(message), callsite.place(file, line)))
        original(message, category, file, line, *args)

    def _print(self, original: Original, *args: Any, **kwargs: Any) -> None:
        """What a script prints after an evaluation is its result, and is compared."""
        step, line = self._step(), callsite.here()
        evaluated = step and self._untrained not in (None, step.batch)
        is_own = line and callsite.owner(line[0]) is callsite.Owner.USER
        if evaluated and line and is_own and not self._probe.trace.is_spread(self._probe.plan):
            text = " ".join(map(str, args))  # that of a sharded tensor shows no values
            for at, number in enumerate([] if "<sharded along" in text else printed.numbers(text), 1):
                what = f"figure {at} that line {line[1]} prints"
                self._values.number("printed", what, number.value, printed.tolerance(number.unit))
        original(*args, **kwargs)

    def _local_map(self, original: Original, mapped: Any, *args: Any, **kwargs: Any) -> Any:
        """Inside it a rank sees only its own rows, so only its input and its output are compared."""
        what = f"om.local_map({getattr(mapped.function, '__name__', type(mapped.function).__name__)})"
        self.observe("input", f"the input of {what}", _arguments(args, kwargs))
        with self._probe.paused:
            result = original(mapped, *args, **kwargs)
        self.observe("local_map", f"the output of {what}", result)
        return result

    def _model(self, model: nn.Module) -> None:
        if (step := self._step()) is None:
            return
        if not self._values.models:  # `spread` has put keys of its own there by now, or has stood back
            self._probe.patches.wrap(stream, "next_key", compiler.uncompiled(self._draw))
        self._values.add_model(step, model)
        number = len(self._values.models)
        for name, module in model.named_modules():
            if id(module) not in self._hooked:
                self._hooked.add(id(module))
                kind = type(module).__name__.removeprefix("FSDP")
                what = (f"{name} ({kind})" if name else kind) + (f" of model {number}" if number > 1 else "")
                module.register_forward_pre_hook(functools.partial(_input, what), with_kwargs=True)
                module.register_forward_hook(functools.partial(_output, what))

    def _batch(self, batch: Batch, data: Any) -> None:
        if (step := self._step()) and step.part is None:
            self._loaders.batch_given()
            self._untrained = batch
            self._values.number("batch", "the number of rows in the global batch", batch.global_rows)
            self._values.rows(step, "batch", "the batch", data)

    def _reduction(self, kind: str, result: Any) -> None:
        """Without a batch, the values are the ranks' own: a count of them, a time, a flag."""
        step = self._step()
        for path, leaf in pytree.leaves(result) if step and step.batch and step.part is None else ():
            if type(leaf) is torch.Tensor and leaf.numel() <= 1024 and leaf.is_floating_point():
                self._values.number("reduction", f"the result of run.{kind}{path}", leaf.tolist())

    def _loss(self, loss: Loss) -> None:
        if (step := self._step()) is None:
            return
        self._untrained = None
        if step.batch is not None:
            self._probe.step.batch_sizes.add(step.batch.global_rows)
        if loss.mean is not None:
            self._values.number("loss", "the loss", loss.mean.item())
        self._values.gradients()
        self._probe.backward()
        if len(self._probe.step.backwards) > _PATIENCE:
            self._probe.stop()

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._depth += 1
        if self._depth > 1 or not self._step():
            return
        for number, group in enumerate(optimizer.param_groups):
            for name, value in group.items():
                if isinstance(value, numbers.Real) or (name == "lr" and isinstance(value, torch.Tensor)):
                    what = "the learning rate" if name == "lr" else f"the optimizer's {name}"
                    what += f" of group {number}" if number else ""
                    self._values.number("setting", what, float(value))
        self._values.gradients()
        self._values.unnudge()
        self._stepping.enter_context(_HalfPrecision(self._values))

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._depth -= 1
        if self._depth or not self._step():
            return
        self._stepping.close()
        self._values.weights("the update of")
        self._probe.end_step()
        if not self._values.begin_step() or self._loaders.has_seen_enough():
            self._probe.stop()


class _HalfPrecision(TorchFunctionMode):
    """Sees an optimizer, such as Muon, compute in 16 bits."""

    def __init__(self, values: Values) -> None:
        super().__init__()
        self._values = values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dtype in (torch.float16, torch.bfloat16):
            self._values.optimizer_eps = torch.finfo(result.dtype).eps
        return result


# Module hooks find it here, so that a script can still copy and pickle its model.
_active: _Events | None = None


def _arguments(args: Any, kwargs: Any) -> Any:
    return args[0] if len(args) == 1 and not kwargs else {**dict(enumerate(args)), **kwargs}


def _input(what: str, module: nn.Module, args: Any, kwargs: Any) -> None:
    if _active is not None and not torch.compiler.is_compiling():
        _active.observe("input", f"the input of {what}", _arguments(args, kwargs))


def _output(what: str, module: nn.Module, args: Any, output: Any) -> None:
    if _active is not None and not torch.compiler.is_compiling():
        _active.observe("output", f"the output of {what}", output)
