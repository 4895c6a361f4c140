"""One run of a script inside its process: set the stage, count the steps, and leave with the answer."""

import contextlib
import gc
import os
import pickle
import random
import re
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from onemesh._torch.patches import Patches
from onemesh._util.wording import some
from onemesh.step.current import step as run_steps
from onemesh.tools.fit import (
    frameworks,
    gpus,
    kernels,
    meters,
    origins,
    rewriting,
    saving,
    summary,
    with_run,
    with_spread,
    world,
)
from onemesh.tools.fit.answer import Answer, Attempt, Question, Refusal, Seen
from onemesh.tools.fit.dispatch import Counting
from onemesh.tools.fit.later import Later
from onemesh.tools.fit.ledger import Ledger, assign
from onemesh.tools.fit.loops import loops
from onemesh.tools.fit.others import Others
from onemesh.tools.fit.values import Values
from onemesh.tools.limits import LIMIT_HINT
from onemesh.tools.rehearsal.crashes import from_traceback
from onemesh.tools.rehearsal.session import forget_cached_answers
from onemesh.tools.virtual_gpu.labels import unseen
from onemesh.tools.virtual_gpu.switch import switched_on

_MORE_STEPS = 8  # for which one optimizer may step while another has not
_IDLE_PASSES = 100  # backward passes, with no optimizer in sight
_SLOW_IMPORTS = re.compile(r"transformers\..*modeling_\w+|onemesh.step.models.sharding")
_NO_STEP = "a fit counts the calls of a torch optimizer's `step()`; give the script arguments to train with"


class Session:
    """Ends its process once it has the answer, which it leaves in a file. No script can catch that."""

    def __init__(self, question: Question, result: str) -> None:
        self._question, self._result = question, result
        self._ledger = Ledger(question.gpu.capacity - gpus.CONTEXT)
        self._values, self._has_optimizer = Values(question.stand_in), False
        self._stepped: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._open: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._steps = self._passes = self._world = 0
        self._notes: list[str] = []
        self._idle: list[str] = []
        self._seen, self._others = Seen(), Others(self._ledger)
        self._leaving, self._began = threading.Lock(), time.monotonic()
        self._stretches = False
        self._later: Later | None = None
        self._compared: tuple[list[str], int] = [], 0  # with the run that gets another stand-in

    @contextlib.contextmanager
    def stage(self) -> Iterator[None]:
        """The block in which the script runs."""
        question = self._question
        timer = threading.Timer(question.timeout, self._out_of_time)
        timer.daemon = True
        timer.start()
        patches = Patches()
        for seed in (torch.manual_seed, np.random.seed, random.seed):  # so that two runs can be compared
            seed(0)
        patches.put(os.environ, "CUDA_VISIBLE_DEVICES", None)
        patches.put(os.environ, "USE_HUB_KERNELS", "NO")
        world.install(patches, question.ranks, question.per_machine)
        forget_cached_answers()
        patches.enter_context(switched_on(min(question.ranks, question.per_machine), self._witness))
        meters.install(patches, self._ledger, question.gpu)
        kernels.install(patches)
        self._values.install(patches)
        with_run.install(patches, self._ledger, question.choice, self._seen)
        self._others.install(patches)
        rewriting.install(patches)
        frameworks.end_generation(patches)
        saving.Saving(self.refuse).install(patches)
        patches.wrap(Optimizer, "__init__", self._make_optimizer)
        patches.wrap(torch.autograd, "_engine_run_backward", self._backward)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        Counting(self._ledger, self._values, question.per_machine, self.refuse).install(patches)
        try:
            if question.spread is None:
                yield
            else:
                with with_spread.stage(patches, question.spread, question.choice, self._seen):
                    yield
        except SystemExit as end:
            if end.code:
                self._leave(Refusal(f"the script exited with {end.code!r}", self._guessed()))
        except Exception as error:
            text = "".join(traceback.format_exception(error))
            found = from_traceback(text)
            message = found.message.replace("be rehearsed", "run in a fit")
            hint = getattr(error, "hint", None) or found.hint or self._guessed()
            if found.kind == "limit":
                hint = LIMIT_HINT.replace("rehearsal", "fit")
            where = None if found.where and found.where in message else found.where
            self._leave(Refusal(message, hint, where, report="" if found.kind == "limit" else text))
        if not self._steps and any(self._stepped.values()):
            self._end_step()
        if not self._steps:
            self._leave(Refusal("the script ended without an optimizer's step", _NO_STEP))
        if self._later is None:
            self._conclude()
        self._finish()

    def refuse(self, message: str, hint: str) -> NoReturn:
        """Give up at the script's present line."""
        self._leave(Refusal(message, hint, str(origins.here())))

    def _guessed(self) -> str | None:
        lines = [*self._values.branches, *self._values.numbers]
        return f"a fit computes no values, and gave stand-ins at {', '.join(lines[:4])}" if lines else None

    def _witness(self, event: dict[str, Any]) -> None:
        if event["event"] == "note" and "compile" in event["message"]:
            self._notes.append(
                f"The code runs without torch.compile ({event['where']}), which often saves memory and time."
            )
        elif event["event"] == "rank":
            self._world = event["size"]

    def _out_of_time(self) -> None:
        question = self._question
        self._leave(
            Refusal(
                f"the script made {self._steps} of {question.steps} steps in {question.timeout:g} s",
                f"raise --timeout if it needs longer to start; {_NO_STEP}",
            )
        )

    def _make_optimizer(self, original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._stepped[optimizer] = 0
        self._has_optimizer = loops.on = True
        loops.steps = self._ledger.steps

    def _backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self._later is not None:
            self._finish("it trains again")
        self._passes = loops.passes = self._passes + 1
        if self._passes > _IDLE_PASSES and not self._has_optimizer:
            self.refuse(f"the script ran {_IDLE_PASSES} backward passes, and made no optimizer", _NO_STEP)
        return original(*args, **kwargs)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._open[optimizer] = self._open.get(optimizer, 0) + 1

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._open[optimizer] -= 1
        if self._later is not None:
            return
        if self._open[optimizer] or optimizer not in self._stepped:  # it called its base's step, or wraps one
            return
        with unseen():
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                assign(parameter, origins.WEIGHTS)
                assign(parameter.grad, origins.GRADIENTS)
                for value in optimizer.state.get(parameter, {}).values():
                    assign(value, origins.OPTIMIZER)
        self._stepped[optimizer] += 1
        if self._stepped[optimizer] >= _MORE_STEPS or all(self._stepped.values()):
            self._end_step()
            # A search has no use for more of a run that has failed.
            failed = self._question.choice and any(each.failures for each in self._ledger.allocators.values())
            if failed or self._steps == self._question.steps:
                self._conclude()
                if failed or not self._question.goes_on:
                    self._finish()
                self._later = Later(self._ledger, self._finish, time.monotonic() - self._began)

    def _end_step(self) -> None:
        """A step is over once each optimizer has stepped. One that keeps the others waiting is left out."""
        for optimizer, count in list(self._stepped.items()):
            self._stepped[optimizer] = 0
            if not count:
                self._idle.append(type(optimizer).__name__)
                del self._stepped[optimizer]
        self._steps += 1
        if run_steps.active and (batch := run_steps.active.batch):
            self._seen.batch, self._stretches = batch.global_rows, run_steps.active.mesh.context.size > 1
        self._ledger.end_step()
        loops.end_step()

    def _conclude(self) -> None:
        """The steps are over, and the script's models may soon be gone."""
        ledger, question = self._ledger, self._question
        ledger.settle()
        if not ledger.events:
            hint = "move the model and the data with .to(device); all of this ran on the CPU"
            self._leave(Refusal("the script put no tensor on a GPU", hint))
        if self._world not in (0, question.ranks):
            message = f"the script made a process group of {self._world} ranks, but -n is {question.ranks}"
            self._leave(Refusal(message, f"pass -n {self._world}"))
        modules = [thing for thing in gc.get_objects() if issubclass(type(thing), torch.nn.Module)]
        with unseen():
            _name_weights(modules)
        if any(isinstance(thing, torch.nn.RNNBase) for thing in modules):
            self._notes.append("cuDNN's recurrent layers keep as much as torch's plain ones.")
        self._compared = list(self._values.numbers), ledger.digest

    def _finish(self, stopped: str | None = None) -> NoReturn:
        """`stopped` says why the script does not get to its end."""
        ledger, question = self._ledger, self._question
        ledger.lock.acquire()
        ledger.settle()
        with unseen():
            answer = summary.summarize(ledger, question, self._steps)
        answer.assumptions += self._assumptions(stopped)
        answer.divided = question.ranks == 1 or bool(self._world) or len(ledger.allocators) > 1
        # Under `context` a chunk would be one rank's own tokens. One step hides the optimizer's state.
        if self._stretches or (self._steps == 1 and not (question.choice and question.choice.offload)):
            answer.chunks = None
        answer.seen = self._seen
        answer.seen.imports = list(filter(_SLOW_IMPORTS.fullmatch, sys.modules))
        self._leave(answer)

    def _assumptions(self, stopped: str | None) -> list[str]:
        question, values, steps = self._question, self._values, self._steps
        found = []
        if steps < question.steps:
            found.append(f"The script ended after {steps} of {question.steps} steps.")
        if steps == 1:
            found.append("A second step would start with the optimizer's state, and so may need more.")
        found.append(
            f"Later batches are no larger than those of the first {steps} step{'s' * (steps > 1)}; if "
            "lengths depend on the data, put the longest first."
        )
        if stopped:
            last = next((task.origin for task in reversed(self._ledger.steps[-1].tasks) if task.origin), None)
            where = origins.here() if origins.here().inner else last or "the last step"
            found.append(f"Nothing after {where} needs more. The fit stopped there, since {stopped}.")
        elif self._later is not None:
            found.append(
                "Evaluations and saves need no more than on the fit's short way to the script's end."
            )
        found += self._later.notes if self._later else []
        if self._world > 1:
            found.append("All ranks are like rank 0.")
        if question.ranks > 1 and self._others.indexed:
            lines = ", ".join(self._others.indexed)
            found.append(f"The indices at {lines} leave each rank its share, and move no rows between ranks.")
        if self._idle:
            found.append(f"The optimizer {some(self._idle)} never steps, so it has no state.")
        found += [
            f"The branch at {where} is taken as for {value}." for where, value in values.branches.items()
        ]
        if values.numbers:
            found.append(f"No size depends on the values read at {', '.join(values.numbers)}.")
        made = {event[0].what for event in self._ledger.events if event}
        if "convolution" in made:
            found.append(
                "cuDNN's workspaces fit into what is left; it takes slower kernels where they do not."
            )
        if unknown := sorted(self._ledger.options().keys() - {"expandable_segments"}):
            found.append(f"The allocator's option {some(unknown)} has no effect.")
        return found + self._of_time() + self._notes

    def _of_time(self) -> list[str]:
        question, ledger = self._question, self._ledger
        if (sheet := question.gpu.sheet) is None:
            return []
        found = ["The GPU never waits for data, and the time leaves out evaluations and saves."]
        if question.ranks > question.per_machine:
            rate = (question.network or sheet.network) * 8 / 1e9
            found.append(
                f"Each machine has {question.per_machine} GPUs, and {rate:g} Gb/s of network for each."
            )
        if len(ledger.allocators) > 1:
            found.append("The GPUs of this one process take turns.")
        return found

    def _leave(self, result: Answer | Refusal) -> NoReturn:
        if isinstance(result, Refusal) and self._later is not None:  # the steps have their answer
            self._finish(f"it cannot go on: {result.message.splitlines()[0].rstrip('.')}")
        self._leaving.acquire()
        attempt = Attempt(result, *self._compared)
        with open(f"{self._result}.{os.getpid()}", "wb") as file:
            pickle.dump(attempt, file)
        os.replace(file.name, self._result)
        os._exit(0)


def _name_weights(modules: list[torch.nn.Module]) -> None:
    """Frozen weights and buffers are in no optimizer. The outermost module gives the fullest names."""
    modules = [module for module in modules if "_modules" in vars(module)]
    inner = {id(child) for module in modules for child in module._modules.values()}
    for root in (module for module in modules if id(module) not in inner):
        for name, tensor in (*root.named_parameters(), *root.named_buffers()):
            assign(tensor, origins.WEIGHTS, name)
