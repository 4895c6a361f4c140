"""Attach all that watches a script to one of its processes."""

import contextlib
import os
import random
from collections.abc import Iterator
from typing import NoReturn

import numpy as np
import torch

from onemesh._torch.patches import Patches
from onemesh.step.current import step as steps
from onemesh.tools.check.plain import processes
from onemesh.tools.check.plain.draws import Draws
from onemesh.tools.check.plain.frameworks import Frameworks
from onemesh.tools.check.plain.judge_resume import Saves
from onemesh.tools.check.plain.loaders import Loaders
from onemesh.tools.check.plain.losses import Losses
from onemesh.tools.check.plain.questions import Questions
from onemesh.tools.check.plain.trace import Plan, State, Step
from onemesh.tools.check.plain.weights import Weights
from onemesh.tools.rehearsal.events import EventLog
from onemesh.tools.rehearsal.session import session

_EPOCH_ENDS = 10  # further steps, each on the last batch of an epoch


@contextlib.contextmanager
def attached(plan: Plan) -> Iterator[None]:
    """Watch the script that the launcher runs in this process."""
    rank = int(os.environ["RANK"])
    if plan.alone:
        processes.forget_launcher()
    with Patches() as patches:
        if plan.gpus:
            patches.enter_context(session(plan.gpus if plan.records else 1, EventLog(str(plan.folder))))
        probe = _Probe(plan, rank, patches, launched=True)
        try:
            yield
        finally:
            probe.finish()


def join(plan: Plan, number: int) -> None:
    """Watch a new interpreter that the script has started. It has its virtual GPUs already."""
    _joined.append(_Probe(plan, number, Patches(), launched=False))


class _Probe:
    def __init__(self, plan: Plan, rank: int, patches: Patches, launched: bool) -> None:
        self._state = state = State(plan, rank)
        self._patches, self._done = patches, False
        # A script without a seed gets another one on each rank, as it would, and rank 0's on one rank.
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(20_231 + rank)
        torch.backends.cudnn.allow_tf32 = False  # it would hide small faults
        patches.enter_context(torch.compiler.set_stance("force_eager"))
        self._processes = processes.Processes(state, launched, self.finish, join)
        self._loaders, self._draws = Loaders(state, self._stop), Draws(state)
        if not plan.records:
            state.begins = self._draws.watch_generators
        losses, questions, self._saves = Losses(state, self._stop), Questions(state, self._stop), Saves(state)
        weights = Weights(state, self._stepped)
        for part in (self._processes, self._loaders, self._draws, weights, losses, questions, self._saves):
            part.install(patches)
        Frameworks(state, self._loaders, losses, questions, patches).install()
        patches.callback(steps.started.listen(self._run_made))

    def finish(self) -> None:
        state = self._state
        if self._processes.is_rank and not self._done:
            self._done = True
            state.settle()
            with state:
                self._loaders.finish()
            state.trace.seen["unstepped"] = {"backwards": len(state.step.backwards)}
            state.trace.write(state.plan, state.rank)
            state.plan.path(state.rank, "done").touch()

    def _stop(self) -> NoReturn:
        self._state.trace.see("stopped")
        self.finish()
        self._processes.leave()

    def _run_made(self, step: steps.Step) -> None:
        self._state.plan.path("run").touch()
        os._exit(1)

    def _stepped(self) -> None:
        state, plan = self._state, self._state.plan
        self._draws.end_step()
        self._saves.end_step()
        state.trace.steps.append(state.step)
        state.step = Step()
        if self._processes.is_rank:
            state.trace.write(plan, state.rank)
        more = 0
        if plan.records and not plan.brief:
            training = [state.trace.loaders[one.loader] for one in state.trace.passes if one.trains]
            more = _EPOCH_ENDS * any(not facts["stream"] for facts in training)
        if state.number >= plan.steps + more:
            self._stop()


_joined: list[_Probe] = []
