"""One run of a script inside its process: install the patches, count the steps, and exit with the answer."""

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
from onemesh.tools.fit import analysis, call_sites, fake_group, fast_forward, fused_kernels, gpus, run_patches
from onemesh.tools.fit.answer import Answer, Attempt, Question, Refusal, ScriptInfo
from onemesh.tools.fit.call_sites import GRADIENTS, OPTIMIZER, WEIGHTS
from onemesh.tools.fit.fake_mode import FakeMode
from onemesh.tools.fit.fake_saves import FakeSaves
from onemesh.tools.fit.fake_tensors import StandIns
from onemesh.tools.fit.loop_hooks import loops
from onemesh.tools.fit.recording import Recording, assign
from onemesh.tools.limits import LIMIT_HINT
from onemesh.tools.rehearsal.crashes import from_traceback
from onemesh.tools.rehearsal.in_process import forget_cached_answers
from onemesh.tools.virtual_gpu.labels import no_torch_function
from onemesh.tools.virtual_gpu.switch import switched_on

_MORE_STEPS = 8  # for which one optimizer may step while another has not
_IDLE_PASSES = 100  # backward passes, with no optimizer in sight
_SLOW_IMPORTS = re.compile(r"transformers\..*modeling_\w+|onemesh.step.models.sharding")
_NO_STEP = "a fit counts the calls of a torch optimizer's `step()`; give the script arguments to train with"


class DryRun:
    """Ends its process once it has the answer, which it leaves in a file. No script can catch that."""

    def __init__(self, question: Question, result: str) -> None:
        self._question, self._result = question, result
        self._recording = Recording(question.gpu.capacity - gpus.CONTEXT)
        self._stand_ins, self._has_optimizer = StandIns(question.stand_in), False
        # For each optimizer: its steps within the running step, and its calls of `step` that are running.
        self._stepped = weakref.WeakKeyDictionary[Optimizer, int]()
        self._open = weakref.WeakKeyDictionary[Optimizer, int]()
        self._steps = self._passes = self._world = 0
        self._notes: list[str] = []
        self._idle: list[str] = []
        self._script, self._others = ScriptInfo(), run_patches.OtherRanks(self._recording)
        self._leaving, self._began = threading.Lock(), time.monotonic()
        self._has_context_axis = False
        self._fast_forward: fast_forward.FastForward | None = None
        self._compared: tuple[list[str], int] = [], 0  # with the run that gets another stand-in

    @contextlib.contextmanager
    def stage(self) -> Iterator[None]:
        """The block in which the script runs."""
        question, patches = self._question, Patches()
        timer = threading.Timer(question.timeout, self._out_of_time)
        timer.daemon = True
        timer.start()
        for seed in (torch.manual_seed, np.random.seed, random.seed):  # so that two runs can be compared
            seed(0)
        self._install(patches)
        try:
            if question.spread is None:
                yield
            else:
                with run_patches.spread_stage(patches, question.spread, question.forced, self._script):
                    yield
        except SystemExit as end:
            if end.code:
                self._leave(Refusal(f"the script exited with {end.code!r}", self._guessed()))
        except Exception as error:
            self._leave(self._refusal_for(error))
        if not self._steps and any(self._stepped.values()):
            self._end_step()
        if not self._steps:
            self._leave(Refusal("the script ended without an optimizer's step", _NO_STEP))
        if self._fast_forward is None:
            self._conclude()
        self._finish()

    def _install(self, patches: Patches) -> None:
        question, recording = self._question, self._recording
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # it names real GPUs
        os.environ["USE_HUB_KERNELS"] = "NO"
        fake_group.install(patches, question.ranks, question.per_machine)
        forget_cached_answers()
        patches.enter_context(switched_on(min(question.ranks, question.per_machine), self._on_event))
        recording.install(patches, question.gpu)
        fused_kernels.install(patches)
        self._stand_ins.install(patches)
        run_patches.install(patches)
        run_patches.watch_settings(patches, recording, question.forced, self._script)
        self._others.install(patches)
        fast_forward.install(patches)
        FakeSaves(self.refuse).install(patches)
        patches.wrap(Optimizer, "__init__", self._new_optimizer)
        patches.wrap(torch.autograd, "_engine_run_backward", self._count_backward)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        FakeMode(recording, self._stand_ins, question.per_machine, self.refuse).install(patches)

    def _refusal_for(self, error: Exception) -> Refusal:
        text = "".join(traceback.format_exception(error))
        found = from_traceback(text)
        message = found.message.replace("be rehearsed", "run in a fit")
        where = None if found.where and found.where in message else found.where
        if found.kind == "limit":
            return Refusal(message, LIMIT_HINT.replace("rehearsal", "fit"), where)
        return Refusal(message, getattr(error, "hint", None) or found.hint or self._guessed(), where, text)

    def refuse(self, message: str, hint: str) -> NoReturn:
        """Give up at the script's present line."""
        self._leave(Refusal(message, hint, str(call_sites.here())))

    def _guessed(self) -> str | None:
        lines = [*self._stand_ins.branches, *self._stand_ins.numbers]
        return f"a fit computes no values, and gave stand-ins at {', '.join(lines[:4])}" if lines else None

    def _on_event(self, event: dict[str, Any]) -> None:
        if event["event"] == "note" and "compile" in event["message"]:
            self._notes.append(
                f"The code runs without torch.compile ({event['where']}), which often saves memory and time."
            )
        elif event["event"] == "rank":
            self._world = event["size"]

    def _out_of_time(self) -> None:
        message = (
            f"the script made {self._steps} of {self._question.steps} steps in {self._question.timeout:g} s"
        )
        self._leave(Refusal(message, f"raise --timeout if it needs longer to start; {_NO_STEP}"))

    def _new_optimizer(self, original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        """A step waits for all optimizers, and no hook tells of one that has not stepped yet."""
        original(optimizer, *args, **kwargs)
        self._stepped[optimizer] = 0
        self._has_optimizer = loops.on = True
        loops.steps = self._recording.steps

    def _count_backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """A backward pass after the last step ends the fit, and torch has no hook for the start of one."""
        if self._fast_forward is not None:
            self._finish("it trains again")
        self._passes = loops.passes = self._passes + 1
        if self._passes > _IDLE_PASSES and not self._has_optimizer:
            self.refuse(f"the script ran {_IDLE_PASSES} backward passes, and made no optimizer", _NO_STEP)
        return original(*args, **kwargs)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._open[optimizer] = self._open.get(optimizer, 0) + 1

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._open[optimizer] -= 1
        if self._fast_forward is not None:
            return
        if self._open[optimizer] or optimizer not in self._stepped:  # it called its base's step, or wraps one
            return
        with no_torch_function():
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                assign(parameter, WEIGHTS)
                assign(parameter.grad, GRADIENTS)
                for value in optimizer.state.get(parameter, {}).values():
                    assign(value, OPTIMIZER)
        self._stepped[optimizer] += 1
        if self._stepped[optimizer] >= _MORE_STEPS or all(self._stepped.values()):
            self._end_step()
            # A search has no use for more of a run that has failed.
            failed = self._question.forced and any(
                each.failures for each in self._recording.allocators.values()
            )
            if failed or self._steps == self._question.steps:
                self._conclude()
                if failed or not self._question.goes_on:
                    self._finish()
                self._fast_forward = fast_forward.FastForward(
                    self._recording, self._finish, time.monotonic() - self._began
                )

    def _end_step(self) -> None:
        """A step is over once each optimizer has stepped. One that keeps the others waiting is left out."""
        for optimizer, count in list(self._stepped.items()):
            self._stepped[optimizer] = 0
            if not count:
                self._idle.append(type(optimizer).__name__)
                del self._stepped[optimizer]
        self._steps += 1
        if run_steps.active and (batch := run_steps.active.batch):
            self._script.batch = batch.global_rows
            self._has_context_axis = run_steps.active.mesh.context.size > 1
        self._recording.end_step()
        loops.end_step()

    def _conclude(self) -> None:
        """The steps are over. Check them, and name the weights while the script's models are alive."""
        recording, question = self._recording, self._question
        recording.flush()
        if not recording.events:
            hint = "move the model and the data with .to(device); all of this ran on the CPU"
            self._leave(Refusal("the script put no tensor on a GPU", hint))
        if self._world not in (0, question.ranks):
            message = f"the script made a process group of {self._world} ranks, but -n is {question.ranks}"
            self._leave(Refusal(message, f"pass -n {self._world}"))
        modules = [thing for thing in gc.get_objects() if issubclass(type(thing), torch.nn.Module)]
        with no_torch_function():
            _name_weights(modules)
        if any(isinstance(thing, torch.nn.RNNBase) for thing in modules):
            self._notes.append("cuDNN's recurrent layers keep as much as torch's plain ones.")
        self._compared = list(self._stand_ins.numbers), recording.digest

    def _finish(self, stopped: str | None = None) -> NoReturn:
        """Exit with the answer. `stopped` says why the script does not get to its end."""
        recording, question = self._recording, self._question
        recording.lock.acquire()
        recording.flush()
        with no_torch_function():
            answer = analysis.analyze(recording, question, self._steps)
        answer.assumptions += self._assumptions(stopped)
        answer.divided = question.ranks == 1 or bool(self._world) or len(recording.allocators) > 1
        # Under `context` a chunk would be one rank's own tokens. One step hides the optimizer's state.
        if self._has_context_axis or (self._steps == 1 and not (question.forced and question.forced.offload)):
            answer.chunks = None
        answer.script = self._script
        answer.script.imports = list(filter(_SLOW_IMPORTS.fullmatch, sys.modules))
        self._leave(answer)

    def _assumptions(self, stopped: str | None) -> list[str]:
        question, stand_ins, steps = self._question, self._stand_ins, self._steps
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
            last = next((task.site for task in reversed(self._recording.steps[-1].tasks) if task.site), None)
            where = call_sites.here() if call_sites.here().inner else last or "the last step"
            found.append(f"Nothing after {where} needs more. The fit stopped there, since {stopped}.")
        elif self._fast_forward is not None:
            found.append(
                "Evaluations and saves need no more than on the fit's short way to the script's end."
            )
        found += self._fast_forward.notes if self._fast_forward else []
        if self._world > 1:
            found.append("All ranks are like rank 0.")
        if question.ranks > 1 and self._others.indexed:
            lines = ", ".join(self._others.indexed)
            found.append(f"The indices at {lines} leave each rank its share, and move no rows between ranks.")
        if self._idle:
            found.append(f"The optimizer {some(self._idle)} never steps, so it has no state.")
        found += [
            f"The branch at {where} is taken as for {value}." for where, value in stand_ins.branches.items()
        ]
        if stand_ins.numbers:
            found.append(f"No size depends on the values read at {', '.join(stand_ins.numbers)}.")
        made = {event[0].operator for event in self._recording.events if event}
        if "convolution" in made:
            found.append(
                "cuDNN's workspaces fit into what is left; it takes slower kernels where they do not."
            )
        if unknown := sorted(self._recording.options().keys() - {"expandable_segments"}):
            found.append(f"The allocator's option {some(unknown)} has no effect.")
        return found + self._of_time() + self._notes

    def _of_time(self) -> list[str]:
        question, recording = self._question, self._recording
        if (sheet := question.gpu.sheet) is None:
            return []
        found = ["The GPU never waits for data, and the time leaves out evaluations and saves."]
        if question.ranks > question.per_machine:
            rate = (question.network or sheet.network) * 8 / 1e9
            found.append(
                f"Each machine has {question.per_machine} GPUs, and {rate:g} Gb/s of network for each."
            )
        if len(recording.allocators) > 1:
            found.append("The GPUs of this one process take turns.")
        return found

    def _leave(self, result: Answer | Refusal) -> NoReturn:
        if isinstance(result, Refusal) and self._fast_forward is not None:  # the steps have their answer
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
            assign(tensor, WEIGHTS, name)
