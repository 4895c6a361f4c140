"""Go on from the last step to the first evaluation and save, at the cost of a few forward passes."""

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
from torch.utils.data.dataloader import _BaseDataLoaderIter
from torch.utils.weak import WeakIdKeyDictionary

from onemesh._torch.patches import Patches
from onemesh.tools import sandbox
from onemesh.tools.fit import frameworks, origins
from onemesh.tools.fit.gpus import MIB, size
from onemesh.tools.fit.ledger import Allocation, Ledger
from onemesh.tools.fit.loops import loops

# In tasks, or in steps' worth of them if that is more: when loops are cut short; and when all is, counted
# from the last loop that was, or from the start.
_AT_LEISURE, _AT_A_STRETCH, _AT_MOST = (1000, 0.1), (4000, 2), (20_000, 6)
_PATIENCE = 10.0  # seconds, or as many as the steps took
_SLIGHT = 0.005  # of a GPU's memory
# A script that has not trained must not tell anyone that it has, nor upload a model, nor stop its machine.
_OUTWARD = frozenset(
    "socket.connect socket.sendto socket.getaddrinfo subprocess.Popen os.system os.exec os.posix_spawn "  # noqa: SIM905
    "builtins.input".split()
)


class Later:
    """What follows the steps. `stop(why)` ends the fit, from any thread.

    Attributes:
        notes: What was assumed of loops that were cut short.
        cut_at: The tasks so far, when one last was.
    """

    def __init__(self, ledger: Ledger, stop: Callable[[str], NoReturn], seconds: float) -> None:
        self.ledger, self.notes, self.cut_at = ledger, dict[str, None](), 0
        self._stop, self._process, patches = stop, os.getpid(), Patches()
        self._step, self._passes = len(ledger.steps[-2].tasks), WeakIdKeyDictionary()
        sandbox.current().permits.withdraw()
        threading.Thread(target=self._watch, args=(max(_PATIENCE, seconds),), daemon=True).start()
        sys.addaudithook(lambda event, args: self._keep_inside(*args[:1]) if event in _OUTWARD else None)
        for owner, name in ((socket.socket, "send"), (socket.socket, "sendall"), (ssl.SSLSocket, "send")):
            patches.wrap(owner, name, self._send)
        patches.wrap(_BaseDataLoaderIter, "__next__", self._next_batch)
        frameworks.hurry(patches)
        loops.shorten = self._shorten
        os.register_at_fork(after_in_child=lambda: setattr(loops, "shorten", None))

    def has_spent(self, budget: tuple[int, float], since: int = 0) -> bool:
        return len(self.ledger.steps[-1].tasks) - since > max(budget[0], budget[1] * self._step)

    def _watch(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self.has_spent(_AT_MOST):
            if self.has_spent(_AT_A_STRETCH, self.cut_at):
                break
            time.sleep(0.05)
        self._stop("it takes too long")

    def _keep_inside(self, target: Any = None) -> None:
        if getattr(target, "family", None) != socket.AF_UNIX and os.getpid() == self._process:
            self._stop("it would reach the network, another program or the keyboard")

    def _send(self, original: Any, connection: socket.socket, *args: Any, **kwargs: Any) -> Any:
        self._keep_inside(connection)
        return original(connection, *args, **kwargs)

    def _shorten(self, iterable: Any) -> Iterable[Any]:
        is_model = isinstance(iterable, torch.nn.Module) or origins.here().part == origins.ACTIVATIONS
        return iterable if is_model else self._rounds(iter(iterable), _Rounds(self, _length(iterable)))

    @staticmethod
    def _rounds(items: Iterator[Any], rounds: "_Rounds") -> Iterator[Any]:
        while not rounds.are_enough():
            try:
                yield next(items)
            except StopIteration:
                return

    def _next_batch(self, original: Any, iterator: Any) -> Any:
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
    """One loop's. It is cut short once they are seen to be alike, and what they keep stands for the rest."""

    def __init__(self, later: Later, length: float) -> None:
        self._later, self._left, self._is_last = later, length + 1, False
        self._marks = [len(later.ledger.events)]  # among the events, where rounds that computed have ended
        self._tasks, self._joined = len(later.ledger.steps[-1].tasks), 0

    def are_enough(self) -> bool:
        """Ask before each round."""
        later, ledger, marks = self._later, self._later.ledger, self._marks
        tasks, self._left = ledger.steps[-1].tasks, self._left - 1
        computed, self._tasks = any(task.flops for task in tasks[self._tasks :]), len(tasks)
        if self._is_last or not computed:
            return self._is_last
        ledger.settle()
        marks.append(len(ledger.events))
        # A list keeps what the round before made. A `cat` makes one tensor anew, and longer.
        joined = [each for each in self._alive(*marks[-2:]) if each.what == "cat"]
        growth = _total(joined) - self._joined
        self._joined += growth
        rounds, unknown = len(marks) - 1, self._left == math.inf
        if rounds < (5 if unknown else 2) or self._left < 3 or not later.has_spent(_AT_LEISURE):
            return False  # of two nested iterators, the one with a length decides
        kept, where, later.cut_at = self._alive(*marks[-3:-1]), origins.here(), len(tasks)
        if rounds > 2 and 4 * _total(self._alive(*marks[-4:-2])) < _total(kept):
            kept = []  # for one round only, as a batch that is fetched ahead
        each_round = _total(kept) + max(0, growth)
        if unknown:
            more = f" Each keeps {size(each_round)} more on the GPU." * (each_round >= MIB)
            later.notes[f"The loop at {where} needs no more than in its first {rounds} rounds.{more}"] = None
            return True
        if each_round * self._left > _SLIGHT * ledger.capacity:
            if rounds == 2:  # the first may have made what stays
                return False
            self._is_last = growth > 0  # one more `cat` shows the old beside the new
            left = int(self._left) - self._is_last
            for each in kept:
                ledger.extend(each, each.nbytes * left)
            for each in joined if self._is_last else ():
                ledger.extend(each, growth * left * each.nbytes // self._joined)
        later.notes[f"All rounds of the loop at {where} are like its first few."] = None
        return not self._is_last

    def _alive(self, start: int, end: int) -> list[Allocation]:
        events = filter(None, self._later.ledger.events[start:end])
        made = (each for each, starts in events if starts and not each.is_more)
        return [each for each in made if each.block and each.part != origins.WEIGHTS]
