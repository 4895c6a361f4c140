"""The check's side of each process that runs the script: what its hooks share, and how a run ends."""

import contextlib
import functools
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from onemesh._torch.patches import Patches
from onemesh._util import callsite
from onemesh._util.callsite import Owner
from onemesh.tools import sandbox
from onemesh.tools.check.trace import CallSite, Pass, Plan, Seen, Step, Trace
from onemesh.tools.rehearsal.events import EventLog
from onemesh.tools.rehearsal.in_process import session
from onemesh.tools.rehearsal.rehearsing import forget_launcher
from onemesh.tools.sandbox.interception import lifted

FURTHER_STEPS = 10  # after `--steps`, each on the last batch of an epoch
RESUMED = "resumed"  # the name of the run that goes on from a checkpoint


@contextlib.contextmanager
def attached(plan: Plan, install: Callable[["Probe"], None]) -> Iterator[None]:
    """The block in which a process that the launcher has started runs the script."""
    rank = int(os.environ.get("RANK", 0))
    if plan.starts_ranks:
        forget_launcher()
    with Patches() as patches:
        if plan.virtual:
            patches.enter_context(session(plan.ranks, EventLog(str(plan.folder))))
        install(probe := Probe(plan, rank, patches, launched=True))
        try:
            with plan.spread.stage() if plan.spread else contextlib.nullcontext():
                yield
        finally:
            probe.finish()


class _Paused(threading.local):
    """True in a block whose calls the hooks let pass: the check's own, a loader's or an optimizer's."""

    depth = 0

    def __bool__(self) -> bool:
        return self.depth > 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


class Probe:
    """What the hooks of one process share.

    Attributes:
        launched: Whether the launcher has started this process, and not the script.
        pid: The process that is the rank. A loader's workers inherit the probe, but write no trace.
        recorded: The reference's traces; empty in the run that records.
        current: The pass that gave the last batch.
        batches: How many the script has got.
        evaluating: Whether the last forward pass since that batch was not one of training.
        on_behalf_of: The user's line for what a framework is doing, if that is known.
        leave: Ends the script.
    """

    def __init__(self, plan: Plan, rank: int, patches: Patches, launched: bool) -> None:
        self.plan, self.rank, self.patches, self.launched = plan, rank, patches, launched
        self.pid = os.getpid() if launched and not plan.starts_ranks else None
        self.trace, self.paused, self.done = Trace(), _Paused(), False
        self.recorded = Trace.read(plan.reference) if plan.reference else []
        self.current: Pass | None = None
        self.batches, self.evaluating = 0, False
        self.on_behalf_of: CallSite = None
        self.on_first_batch: list[Callable[[], None]] = []  # of each pass before the first backward
        self.on_step_end: list[Callable[[], None]] = []
        self.on_finish: list[Callable[[], None]] = []
        self.leave: Callable[[], NoReturn] = functools.partial(sys.exit, 0)
        self._untrained: list[Pass] = []  # gave a batch since the last backward
        self._trained: list[Pass] = []  # were used by the last backward
        # TF32 rounds a thousand times coarser than float32, and would hide small faults.
        torch.backends.cudnn.allow_tf32 = False

    @property
    def step(self) -> Step:
        """The step that is under way."""
        return self.trace.step

    @property
    def number(self) -> int:
        """That step's, from 0."""
        return self.plan.first_step + len(self.trace.steps)

    @property
    def recorded_step(self) -> Step | None:
        """The same step on the reference's rank 0, if that has completed it."""
        steps = self.recorded[0].steps if self.recorded else []
        return steps[self.number] if self.number < len(steps) else None

    @property
    def is_rank(self) -> bool:
        return self.pid == os.getpid()

    def see(self, what: str, value: Any = None, where: CallSite = None) -> None:
        """Enter in `trace.seen` that something happens, unless it has happened before."""
        if what not in self.trace.seen:
            self.trace.seen[what] = Seen(where or call_site(), self.number, value)

    def see_dtype(self, dtype: torch.dtype) -> None:
        """Enter that the script computes in 16 bits, if it does."""
        if dtype in (torch.float16, torch.bfloat16) and "half" not in self.trace.seen:
            self.see("half", (str(dtype).removeprefix("torch."), torch.finfo(dtype).eps))

    def begin_batch(self, one: Pass) -> None:
        """A pass gives the script a batch."""
        self.end_batch()
        if not self.trace.backwards and not self.number and self.current is not one:
            for callback in self.on_first_batch:
                callback()
        self.current, self.batches = one, self.batches + 1
        self._untrained.append(one)

    def end_batch(self) -> None:
        """The script is done with the last batch."""
        if self.evaluating and self.current is not None and not self.current.trains:
            self.current.evaluates = True
        self.evaluating = False

    def backward(self) -> None:
        """A backward call uses the last batch, and that of each pass that keeps step with it, as in `zip`."""
        used = [one for one in self._untrained if not one.evaluates]
        for one in used:
            one.trains |= one is used[-1] or one in self._trained
        self.current = used[-1] if used else self.current
        self._trained, self._untrained, self.evaluating = used, [], False
        self.step.backwards.append(call_site())
        self.trace.backwards += 1

    def end_step(self) -> None:
        """An optimizer has stepped."""
        for callback in self.on_step_end:
            callback()
        self.trace.steps.append(self.step)
        self.trace.step = Step()
        self.save()

    def save(self) -> None:
        """Write the trace as it is so far, since the rank may be killed."""
        if self.is_rank:
            self.trace.write(self.plan, self.rank)

    def keep_files(self, step: int, where: CallSite) -> None:
        """Copy the script's changes to files, which hold a checkpoint, for the run `RESUMED`."""

        def copy(source: str, target: str) -> None:
            with contextlib.suppress(FileNotFoundError):  # workers have sockets, and temporary files
                if os.path.isfile(source):
                    shutil.copy2(source, target)

        self.trace.seen["saved"] = Seen(where, step, None)
        with lifted():
            target = self.plan.derive(RESUMED).path("files")
            shutil.copytree(sandbox.current().upper.folder, target, symlinks=True, copy_function=copy)

    def stop(self) -> NoReturn:
        """End the script, since there is no more to see."""
        self.see("stopped")
        self.finish()
        self.leave()

    def finish(self) -> None:
        """Complete the trace."""
        if self.is_rank and not self.done:
            self.done = True
            self.end_batch()
            with self.paused:
                for callback in self.on_finish:
                    callback()
            self.save()
            self.plan.path(self.rank, "done").touch()


def call_site(least: Owner = Owner.USER) -> CallSite:
    """The innermost line of the user's own files, or with `Owner.PACKAGE`, of anyone's but torch's."""
    in_main = None
    for frame in callsite.frames():
        owner = callsite.owner(frame.f_code.co_filename)
        if owner >= least:
            return callsite.place(frame.f_code.co_filename, frame.f_lineno)
        if owner and frame.f_globals.get("__name__") == "__main__":  # the script is an installed program
            in_main = in_main or callsite.place(frame.f_code.co_filename, frame.f_lineno)
    return in_main


def called_by_user() -> bool:
    """Whether the script makes this call itself, and no framework does for it."""
    return call_site(Owner.PACKAGE) == call_site()


def store(tensors: dict[str, torch.Tensor], path: Path) -> None:
    """Write tensors for the runs that follow."""
    save_file({name: t.detach().to("cpu", copy=True).contiguous() for name, t in tensors.items()}, path)


def fetch(path: Path) -> dict[str, torch.Tensor]:
    """What `store` has written, mapped into memory; nothing if there is no such file."""
    if not path.exists():
        return {}
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
