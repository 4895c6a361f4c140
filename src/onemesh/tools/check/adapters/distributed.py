"""Scripts that use torch.distributed, by themselves or through a framework: the several ranks record."""

import copy
import inspect
import math
import multiprocessing.process
import multiprocessing.spawn
import os
import random
import re
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed import device_mesh

from onemesh._torch.patches import Original, Patches
from onemesh.errors import InvalidArgumentError
from onemesh.step.current import step as steps
from onemesh.tools.check import replays
from onemesh.tools.check.adapters.trainers import Trainers
from onemesh.tools.check.findings import install_hooks
from onemesh.tools.check.hooks import conditions
from onemesh.tools.check.hooks.dataloader import Recorder, Replay
from onemesh.tools.check.hooks.random_draws import Draws
from onemesh.tools.check.hooks.scalars import Scalars
from onemesh.tools.check.hooks.training_step import TrainingStep
from onemesh.tools.check.probe import Probe
from onemesh.tools.check.runner import Check, OtherKind, Recording
from onemesh.tools.check.trace import Plan, Trace

_SEED = 20_231
_COUNTS = re.compile(r"world|procs?$|processes|gpus?$|ranks$|devices$|^(n|ws|size)$", re.I)
_LAST_RANK = 5.0  # seconds for which a rank that is done waits for the others, which may be waiting for it


def record(check: Check) -> Recording:
    """Run the script on several ranks."""
    run = _run(check, check.plan)
    if run.outcome.ok or run.trace.steps:
        _require_training(run.traces)
    epochs = replays.epochs(run)
    training = sum(epoch.first.trains for epoch in epochs)
    check.summary.ranks = run.plan.ranks
    check.summary.compared = {"epochs": training, "evaluations": len(epochs) - training}
    check.summary.compared["updates"] = len(run.trace.steps)
    return run


def _run(check: Check, plan: Plan) -> Recording:
    """Run it again whenever a run shows that the script must be started otherwise."""
    run = check.run(plan, f"running on {plan.ranks} ranks" + (", on virtual GPUs" if plan.virtual else ""))
    if plan.path("run").exists():
        check.request.say("the script makes an om.Run")
        raise OtherKind
    if plan.path("starts").exists():
        if (count := int(plan.path("starts").read_text())) < 2:
            raise InvalidArgumentError(
                f"onemesh check needs several ranks, but the script starts {count} itself",
                hint="pass it the arguments that make it start more",
            )
        check.request.say(f"the script starts {count} ranks itself: running it as `python` would")
        return _run(check, plan.derive("again", ranks=count, starts_ranks=True))
    said = run.outcome.report + run.outcome.output
    if plan.records_conditions and not run.outcome.ok and conditions.NAME in said:
        # The rewritten code went to a compiler, or to another program.
        return _run(check, plan.derive("again", records_conditions=False))
    return run


def _require_training(traces: list[Trace]) -> None:
    if not any(trace.steps or trace.passes or "not finite" in trace.seen for trace in traces):
        raise InvalidArgumentError(
            "onemesh check compares training, but the script never steps an optimizer nor reads a loader",
            hint="pass the arguments that make it train, after the script's name; give it the script itself, "
            "not a launcher that starts one",
        )
    if "process group" not in traces[0].seen:
        raise InvalidArgumentError(
            "onemesh check needs a script for several ranks, but this one joins no process group and makes "
            "no om.Run",
            hint="pass the arguments that make it distributed; check a script for one device with `--spread`",
        )


def install(probe: Probe) -> None:
    """Install the hooks of a rank, or of a process that may become one."""

    def run_made(step: steps.Step) -> None:
        probe.plan.path("run").touch()
        os._exit(1)

    # A script without a seed gets another one on each rank, as it would, and rank 0's on one rank.
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(_SEED + probe.rank)
    probe.patches.enter_context(torch.compiler.set_stance("force_eager"))
    probe.patches.callback(steps.started.listen(run_made))
    _Processes(probe).install()
    Draws(probe).install()
    TrainingStep(probe).install()
    (loaders := Replay(probe) if probe.plan.reference else Recorder(probe)).install()
    Scalars(probe).install()
    conditions.Conditions(probe).install()
    Trainers(probe, loaders).install()
    install_hooks(probe)


def _join(plan: Plan, number: int) -> None:
    """Install them in a new interpreter that the script has started. It has its virtual GPUs already."""
    install(Probe(plan, number, Patches(), launched=False))


class _Call:
    """Unpickling it calls a function."""

    def __init__(self, function: Callable[..., None], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> Any:
        return self._call


class _Processes:
    """Follows a script that starts its ranks itself, and makes it start only one for the replay."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self._plan, self._children = probe, probe.plan, 0
        self._starts_one = probe.plan.starts_ranks and probe.plan.reference is not None

    def install(self) -> None:
        patches, self._probe.leave = self._probe.patches, self._leave
        for module in (dist, device_mesh):
            patches.wrap(module, "init_process_group", self._init_process_group)
        for module in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
            patches.wrap(module, "start_processes", self._start_processes)
        patches.wrap(multiprocessing.spawn, "get_preparation_data", self._prepare)
        patches.wrap(multiprocessing.process.BaseProcess, "run", self._run)
        if self._starts_one:
            patches.wrap(multiprocessing.process.BaseProcess, "__init__", self._process_made)
        if self._probe.launched and self._plan.starts_ranks:  # the script would wait for the ranks' results
            threading.Thread(target=self._leave, args=(math.inf,), daemon=True).start()

    def _leave(self, patience: float = _LAST_RANK) -> NoReturn:
        """End this process once all ranks are done. None of the script's handlers must save or report."""
        deadline, ranks = time.monotonic() + patience, range(self._plan.ranks)
        while time.monotonic() < deadline and not all(self._plan.path(r, "done").exists() for r in ranks):
            time.sleep(0.02)
        os._exit(0)

    def _prepare(self, original: Original, name: str) -> Any:
        """A spawned interpreter unpickles this before it imports the script, and so gets the hooks."""
        self._children += 1
        return {**original(name), "onemesh": _Call(_join, self._plan, self._children - 1)}

    def _run(self, original: Original, process: Any) -> None:
        """A rank that `multiprocessing` has started must write its trace, and runs no exit handlers."""
        if self._starts_one:
            # After a spawn, the script's functions keep globals that `__main__` has only a copy of.
            for value in list(vars(sys.modules["__main__"]).values()):
                if inspect.isfunction(value) and value.__module__ in ("__main__", "__mp_main__"):
                    self._count_one(value.__globals__)
        original(process)
        self._probe.finish()

    def _start_again(self, ranks: int) -> NoReturn:
        """End this run, and tell the check that the script starts so many ranks itself."""
        draft = self._plan.path("starts", os.getpid())
        draft.write_text(str(ranks))
        draft.replace(self._plan.path("starts"))
        os._exit(1)

    def _start_processes(
        self, original: Original, fn: Any, args: Any = (), nprocs: int = 1, *rest: Any, **more: Any
    ) -> Any:
        """A script that starts its ranks itself runs as under `python`. In the replay it starts one."""
        if not dist.is_initialized():
            if not self._plan.starts_ranks:
                self._start_again(nprocs)
            if self._starts_one and nprocs > 1:
                args, nprocs = self._for_one_rank(fn, (0, *args))[1:], 1
        return original(fn, args, nprocs, *rest, **more)

    def _process_made(self, original: Original, process: Any, *args: Any, **kwargs: Any) -> None:
        """For the replay, a rank's function is told that there is one rank."""
        if "args" in kwargs and "target" in kwargs:
            kwargs["args"] = self._for_one_rank(kwargs["target"], tuple(kwargs["args"]))
        original(process, *args, **kwargs)

    def _for_one_rank(self, function: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The arguments of a rank's function, with 1 for a number of ranks that the script has fixed."""
        names = [*inspect.signature(function).parameters, *map(str, range(len(args)))]
        given = dict(zip(names, args, strict=False))
        for name, value in given.items():
            if type(value).__name__ in ("Namespace", "SimpleNamespace") or is_dataclass(type(value)):
                given[name] = copy.copy(value)
                self._count_one(getattr(given[name], "__dict__", {}))
        self._count_one(given)
        return tuple(given.values())

    def _count_one(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if type(value) is int and value == self._plan.recorded.ranks and _COUNTS.search(name):
                values[name] = 1

    def _init_process_group(self, original: Original, *args: Any, **kwargs: Any) -> None:
        """A process becomes a rank here. For the replay, a fixed world size becomes 1."""
        probe, call = self._probe, inspect.signature(original).bind(*args, **kwargs)
        size, rank = (
            int(os.environ.get(name.upper(), 0) if call.arguments.get(name, -1) < 0 else call.arguments[name])
            for name in ("world_size", "rank")
        )
        if not self._plan.starts_ranks and not probe.is_rank:
            self._start_again(size)
        if self._plan.reference and size > 1:
            if rank:
                os._exit(0)
            probe.see("fixed world size")
            call.arguments.update(world_size=1, rank=0)
        original(*call.args, **call.kwargs)
        probe.pid, probe.rank = os.getpid(), dist.get_rank()
        probe.see("process group")
