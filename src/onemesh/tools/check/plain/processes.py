"""Follow a script that starts its ranks itself, and make it start only one for the replay."""

import copy
import inspect
import multiprocessing.process
import multiprocessing.spawn
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch.distributed as dist
import torch.multiprocessing
from torch.distributed import device_mesh

from onemesh._torch.patches import Original, Patches
from onemesh.tools.check.plain.trace import Plan, State
from onemesh.tools.rehearsal.job import LAUNCHER_VARIABLES

_COUNTS = re.compile(r"world|procs?$|processes|gpus?$|ranks$|devices$|^(n|ws|size)$", re.I)
_LAST_RANK = 5.0  # seconds for which a rank that is done waits for the others, which may be waiting for it


def forget_launcher() -> None:
    """Make this process one that `python` has started."""
    for name in [name for name in os.environ if name.startswith(LAUNCHER_VARIABLES)]:
        del os.environ[name]


def own_ranks(plan: Plan) -> int | None:
    """How many ranks the script wanted to start, in a run that ended for that reason."""
    path = plan.path("starts")
    return int(path.read_text()) if path.exists() else None


class _Call:
    """Unpickling it calls a function."""

    def __init__(self, function: Callable[..., None], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> Any:
        return self._call


class Processes:
    """Knows which process is a rank. `join(plan, seed)` attaches a probe to a new interpreter."""

    def __init__(self, state: State, launched: bool, finish: Callable[[], None], join: Any) -> None:
        self._state, self._plan, self._finish, self._join = state, state.plan, finish, join
        self._rank_pid = os.getpid() if launched and not state.plan.alone else None
        self._launched, self._children = launched, 0

    @property
    def is_rank(self) -> bool:
        return self._rank_pid == os.getpid()

    def install(self, patches: Patches) -> None:
        for holder in (dist, device_mesh):
            patches.wrap(holder, "init_process_group", self._init_group)
        for holder in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
            patches.wrap(holder, "start_processes", self._start_ranks)
        patches.wrap(multiprocessing.spawn, "get_preparation_data", self._prepare)
        patches.wrap(multiprocessing.process.BaseProcess, "__init__", self._process_made)
        patches.wrap(multiprocessing.process.BaseProcess, "run", self._run)
        if self._launched and self._plan.alone:  # the rest of the script would wait for the ranks' results
            threading.Thread(target=self.leave, args=(float("inf"),), daemon=True).start()

    def leave(self, patience: float = _LAST_RANK) -> NoReturn:
        """End this process once all ranks are done. None of the script's handlers must save or report."""
        deadline, ranks = time.monotonic() + patience, range(self._plan.size)
        while time.monotonic() < deadline and not all(self._plan.path(r, "done").exists() for r in ranks):
            time.sleep(0.02)
        os._exit(0)

    def _prepare(self, original: Original, name: str) -> Any:
        """A new interpreter unpickles this before it imports the script."""
        self._children += 1
        return {**original(name), "onemesh": _Call(self._join, self._plan, self._children - 1)}

    def _run(self, original: Original, process: Any) -> None:
        if self._plan.alone and not self._plan.records:
            # After a spawn, the script's functions keep globals that `__main__` has only a copy of.
            for value in list(vars(sys.modules["__main__"]).values()):
                if inspect.isfunction(value) and value.__module__ in ("__main__", "__mp_main__"):
                    self._count_one(value.__globals__)
        original(process)
        self._finish()

    def _starts_its_own(self, count: int) -> NoReturn:
        draft = self._plan.path("starts", os.getpid())
        draft.write_text(str(count))
        draft.replace(self._plan.path("starts"))
        os._exit(1)

    def _start_ranks(
        self, original: Original, fn: Any, args: Any = (), nprocs: int = 1, *rest: Any, **more: Any
    ) -> Any:
        if dist.is_initialized():
            return original(fn, args, nprocs, *rest, **more)
        if not self._plan.alone:
            self._starts_its_own(nprocs)
        if not self._plan.records and nprocs > 1:
            args, nprocs = self._for_one_rank(fn, (0, *args))[1:], 1
        return original(fn, args, nprocs, *rest, **more)

    def _process_made(self, original: Original, process: Any, *args: Any, **kwargs: Any) -> None:
        if self._plan.alone and not self._plan.records and "args" in kwargs and "target" in kwargs:
            kwargs["args"] = self._for_one_rank(kwargs["target"], tuple(kwargs["args"]))
        original(process, *args, **kwargs)

    def _for_one_rank(self, function: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The arguments of a rank's function, with 1 for a number of ranks that the script has fixed."""
        names = [*inspect.signature(function).parameters, *map(str, range(len(args)))]
        given = dict(zip(names, args, strict=False))
        for name, value in given.items():
            if type(value).__name__ in ("Namespace", "SimpleNamespace") or hasattr(
                value, "__dataclass_fields__"
            ):
                given[name] = copy.copy(value)
                self._count_one(getattr(given[name], "__dict__", {}))
        self._count_one(given)
        return tuple(given.values())

    def _count_one(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if type(value) is int and value == self._plan.ranks and _COUNTS.search(name):
                values[name] = 1

    def _init_group(self, original: Original, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        size, rank = (
            int(os.environ.get(name.upper(), 0) if call.arguments.get(name, -1) < 0 else call.arguments[name])
            for name in ("world_size", "rank")
        )
        if not self._plan.alone and not self.is_rank:
            self._starts_its_own(size)
        if not self._plan.records and size > 1:
            if rank:
                os._exit(0)
            self._state.trace.see("fixed count")
            call.arguments.update(world_size=1, rank=0)
        original(*call.args, **call.kwargs)
        self._rank_pid, self._state.rank = os.getpid(), dist.get_rank()
        self._state.trace.see("group")
