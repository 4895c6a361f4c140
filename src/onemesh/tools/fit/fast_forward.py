"""Go on from the last step to the first evaluation and save, at the cost of a few forward passes.
The user's own loops have the hooks of `loop_hooks.py`. Those of libraries are patched here, through private
names, since neither a `DataLoader` nor a trainer can be told from outside to end early.
"""

import math
import os
import socket
import ssl
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NoReturn

import torch
from torch.utils.weak import WeakIdKeyDictionary

from onemesh._torch import data_loaders
from onemesh._torch.patches import Patches
from onemesh._util.import_hook import when_imported
from onemesh.tools import rewriting, sandbox
from onemesh.tools.fit import call_sites
from onemesh.tools.fit.call_sites import ACTIVATIONS, WEIGHTS
from onemesh.tools.fit.gpus import MIB, size
from onemesh.tools.fit.loop_hooks import loops, rewritten
from onemesh.tools.fit.recording import Allocation, Recording

# Budgets of work, each in tasks and in steps' worth of tasks, whichever is more: before loops are cut short,
# since the last loop that was, and in all.
_BEFORE_CUTS, _SINCE_A_CUT, _IN_ALL = (1000, 0.1), (4000, 2), (20_000, 6)
_PATIENCE = 10.0  # seconds, or as many as the steps took
_SLIGHT = 0.005  # of a GPU's memory
# A script that has not trained must not tell anyone that it has, nor upload a model, nor stop its machine.
_OUTWARD = frozenset(
    "socket.connect socket.sendto socket.getaddrinfo subprocess.Popen os.system os.exec os.posix_spawn "  # noqa: SIM905
    "builtins.input".split()
)


class FastForward:
    """Hurries the script to its end, from the moment it is made. `stop(why)` ends the fit, from any thread.

    Attributes:
        notes: What was assumed of loops that were cut short.
        cut_at: The number of tasks when a loop was last cut short.
    """

    def __init__(self, recording: Recording, stop: Callable[[str], NoReturn], seconds: float) -> None:
        self.recording, self.notes, self.cut_at = recording, dict[str, None](), 0
        self._stop, self._process, patches = stop, os.getpid(), Patches()
        self._step, self._passes = len(recording.steps[-2].tasks), WeakIdKeyDictionary()
        sandbox.current().permits.withdraw()
        threading.Thread(target=self._watch, args=(max(_PATIENCE, seconds),), daemon=True).start()
        sys.addaudithook(lambda event, args: self._keep_inside(*args[:1]) if event in _OUTWARD else None)
        for owner, name in ((socket.socket, "send"), (socket.socket, "sendall"), (ssl.SSLSocket, "send")):
            patches.wrap(owner, name, self._send)
        patches.wrap(data_loaders.Base, "__next__", self._next_batch)
        _hurry_trainers(patches)
        loops.shorten = self._shorten
        os.register_at_fork(after_in_child=lambda: setattr(loops, "shorten", None))

    def has_spent(self, budget: tuple[int, float], since: int = 0) -> bool:
        return len(self.recording.steps[-1].tasks) - since > max(budget[0], budget[1] * self._step)

    def _watch(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self.has_spent(_IN_ALL):
            if self.has_spent(_SINCE_A_CUT, self.cut_at):
                break
            time.sleep(0.05)
        self._stop("it takes too long")

    def _keep_inside(self, target: Any = None) -> None:
        if getattr(target, "family", None) != socket.AF_UNIX and os.getpid() == self._process:
            self._stop("it would reach the network, another program or the keyboard")

    def _send(self, original: Any, connection: socket.socket, *args: Any, **kwargs: Any) -> Any:
        """A connection that is open already raises no audit event."""
        self._keep_inside(connection)
        return original(connection, *args, **kwargs)

    def _shorten(self, iterable: Any) -> Iterable[Any]:
        is_model = isinstance(iterable, torch.nn.Module) or call_sites.here().part == ACTIVATIONS
        return iterable if is_model else self._rounds(iter(iterable), _Rounds(self, _length(iterable)))

    @staticmethod
    def _rounds(items: Iterator[Any], rounds: "_Rounds") -> Iterator[Any]:
        while not rounds.are_enough():
            try:
                yield next(items)
            except StopIteration:
                return

    def _next_batch(self, original: Any, iterator: Any) -> Any:
        """A loop over a `DataLoader` is cut short in any library's code too."""
        if iterator not in self._passes:
            self._passes[iterator] = _Rounds(self, _length(iterator) - iterator._num_yielded)
        if self._passes[iterator].are_enough():
            raise StopIteration
        return original(iterator)


def _total(allocations: list[Allocation]) -> int:
    return sum(each.nbytes for each in allocations)


def _length(iterable: Any) -> float:
    try:
        return len(iterable) if isinstance(iterable, Sized) else math.inf
    except (TypeError, NotImplementedError):  # a loader of a stream
        return math.inf


class _Rounds:
    """A loop's rounds. Once they prove to be alike it ends, and what they keep stands for the rest."""

    def __init__(self, owner: FastForward, length: float) -> None:
        self._owner, self._left, self._is_last = owner, length + 1, False
        self._marks = [len(owner.recording.events)]  # among the events, where rounds that computed have ended
        self._tasks, self._joined = len(owner.recording.steps[-1].tasks), 0

    def are_enough(self) -> bool:
        """Before each round: whether to end the loop."""
        owner, recording, marks = self._owner, self._owner.recording, self._marks
        tasks, self._left = recording.steps[-1].tasks, self._left - 1
        computed, self._tasks = any(task.flops for task in tasks[self._tasks :]), len(tasks)
        if self._is_last or not computed:
            return self._is_last
        recording.flush()
        marks.append(len(recording.events))
        # A list keeps what the round before made. A `cat` makes one tensor anew, and longer.
        joined = [each for each in self._alive(*marks[-2:]) if each.operator == "cat"]
        growth = _total(joined) - self._joined
        self._joined += growth
        rounds, unknown = len(marks) - 1, self._left == math.inf
        if rounds < (5 if unknown else 2) or self._left < 3 or not owner.has_spent(_BEFORE_CUTS):
            return False  # of two nested iterators, the one with a length decides
        kept, where, owner.cut_at = self._alive(*marks[-3:-1]), call_sites.here(), len(tasks)
        if rounds > 2 and 4 * _total(self._alive(*marks[-4:-2])) < _total(kept):
            kept = []  # for one round only, as a batch that is fetched ahead
        each_round = _total(kept) + max(0, growth)
        if unknown:
            more = f" Each keeps {size(each_round)} more on the GPU." * (each_round >= MIB)
            owner.notes[f"The loop at {where} needs no more than in its first {rounds} rounds.{more}"] = None
            return True
        if each_round * self._left > _SLIGHT * recording.capacity:
            if rounds == 2:  # the first may have made what stays
                return False
            self._is_last = growth > 0  # one more `cat` shows the old beside the new
            left = int(self._left) - self._is_last
            for each in kept:
                recording.extend(each, each.nbytes * left)
            for each in joined if self._is_last else ():
                recording.extend(each, growth * left * each.nbytes // self._joined)
        owner.notes[f"All rounds of the loop at {where} are like its first few."] = None
        return not self._is_last

    def _alive(self, start: int, end: int) -> list[Allocation]:
        events = filter(None, self._owner.recording.events[start:end])
        made = (each for each, starts in events if starts and not each.is_more)
        return [each for each in made if each.block and each.part != WEIGHTS]


def _hurry_trainers(patches: Patches) -> None:
    """A `Trainer` and Lightning must evaluate and save now, if they ever would, and then stop."""

    def on_step_end(original: Any, handler: Any, args: Any, state: Any, control: Any, **more: Any) -> Any:
        control = original(handler, args, state, control, **more)
        control.should_evaluate |= args.eval_strategy == "steps"
        control.should_save |= args.save_strategy == "steps"
        control.should_training_stop = True
        return control

    def on_advance_end(original: Any, loop: Any, *args: Any, **kwargs: Any) -> Any:
        trainer, fitting = loop.trainer, loop.trainer.fit_loop
        trainer.should_stop, fitting.min_epochs, loop.min_steps = True, 0, None
        trainer.check_val_every_n_epoch = trainer.check_val_every_n_epoch and 1
        return original(loop, *args, **kwargs)

    if callbacks := sys.modules.get("transformers.trainer_callback"):
        patches.wrap(callbacks.CallbackHandler, "on_step_end", on_step_end)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if module := sys.modules.get(f"{package}.loops.training_epoch_loop"):
            patches.wrap(module._TrainingEpochLoop, "on_advance_end", on_advance_end)


def _shorten_generate(patches: Patches, module: Any) -> None:
    """Transformers' `generate` would ask fake tokens whether to end. It goes to its greatest length."""
    if not hasattr(module.GenerationMixin, "_has_unfinished_sequences"):
        return
    left: list[float] = []  # the tokens that the running call has yet to make
    tokens: list[Any] = []

    def count(original: Any, criteria: Any, ids: Any, *args: Any, **kwargs: Any) -> Any:
        left[:] = [(criteria.max_length or math.inf) - ids.shape[-1]]
        return original(criteria, ids, *args, **kwargs)

    def goes_on(original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        if not left or left[0] == math.inf:
            return original(*args, **kwargs)
        tokens[:] = tokens or [iter(loops.each(range(int(left[0]))))]
        if left.pop() > 0 and next(tokens[0], None) is not None:
            return True
        tokens.clear()
        return False

    patches.wrap(module.StoppingCriteriaList, "__call__", count)
    patches.wrap(module.GenerationMixin, "_has_unfinished_sequences", goes_on)


def install(patches: Patches) -> None:
    """The loops of the script, and of the user's modules, need their hooks before they are compiled."""
    rewriting.install(patches, rewritten)
    when_imported("transformers.generation.utils", lambda module: _shorten_generate(patches, module))
