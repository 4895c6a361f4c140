"""Lead a script with a Run to the end of an epoch, to its evaluation and to a checkpoint, in few steps."""

import collections
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from onemesh._torch.patches import Original, Patches
from onemesh._util.callsite import user_line
from onemesh.run import Run
from onemesh.step.data.indexed import Indexed
from onemesh.tools.check import own_checkpoints
from onemesh.tools.check.findings import Log
from onemesh.tools.spread.loaders import Pass

_FURTHER_STEPS = 10
_ENDLESS = 1 << 15  # batches
_LONG_EVALUATION = 128  # batches


class Course:
    """After `limit` steps, each pass skips to its last batch once it has trained."""

    def __init__(self, log: Log, limit: int) -> None:
        self._log, self._limit = log, limit
        self._unread: dict[int, str | None] = {}  # by data set, the line of a loader
        self._trained: collections.Counter[int] = collections.Counter()  # by loader, its passes that trained
        self._just_saved: tuple[int, str | None] | None = None

    def install(self, patches: Patches, copy: Path | None) -> None:
        """With `copy`, the script's changes to files are copied there once they hold a checkpoint."""
        self._copy = copy
        patches.wrap(
            Indexed, "_batches", lambda go, one, *args: self._batches(go(one, *args), one.dataset, one)
        )
        if self._log.spread:
            patches.wrap(Pass, "orders", lambda go, one: self._batches(go(one), one.dataset, one.sampler))
            patches.wrap(DataLoader, "__init__", self._torch_loader)
        patches.wrap(Run, "loader", self._loader)
        patches.wrap(Run, "resume", self._resume)
        patches.wrap(Run, "save", self._save)

    def is_over(self) -> bool:
        """Whether, after this step, there is no more to see."""
        log = self._log
        if log.steps < self._limit:
            return False
        seen = (
            max(self._trained.values(), default=0) > 1 and not self._unread and (log.saved or not log.resumes)
        )
        # A scheduler that a checkpoint lacks may show only in the epoch after the resumed one.
        seen = seen and (log.saved is None or log.steps >= log.saved[0] + 3)
        if not (seen or not self._trained or log.steps >= self._limit + _FURTHER_STEPS):
            return False
        for where in self._unread.values():
            message = "not checked: the script had not read this loader when the check ended it"
            log.notes.append(("not-checked", where, message, "pass it arguments that bring that part sooner"))
        return True

    def batch_given(self) -> None:
        """By now the script has written whatever goes with its checkpoint."""
        if self._just_saved and self._copy and self._log.saved is None:
            own_checkpoints.copy_changes(self._copy)
            self._log.saved = self._just_saved

    def _loader(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        loader = original(*args, **kwargs)
        self._expect(loader.dataset)
        return loader

    def _torch_loader(self, original: Original, loader: Any, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        if self._log.spread and loader.batch_sampler is not None:
            self._expect(loader.dataset)

    def _expect(self, dataset: Any) -> None:
        if hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset):
            self._unread[id(dataset)] = user_line()

    def _resume(self, original: Original, run: Run, *args: Any, **kwargs: Any) -> Any:
        if not self._log.backwards and run.batch is None:  # a later one goes back, and does not restart
            self._log.resumes = self._log.resumes or user_line()
        return original(run, *args, **kwargs)

    def _save(self, original: Original, run: Run, *args: Any, **kwargs: Any) -> Any:
        log = self._log
        # In a pass that was cut, the loader's position is not that of its batch.
        usable = log.resumes and log.steps and (log.steps < self._limit or run.batch is None)
        if usable and log.saved is None:
            self._just_saved, kwargs["wait"] = (log.steps, user_line()), True
        return original(run, *args, **kwargs)

    def _batches(self, batches: Iterator[Any], dataset: Any, source: object) -> Iterator[Any]:
        log = self._log
        backwards, counted = log.backwards, False
        self._unread.pop(id(dataset), None)
        for number, batch in enumerate(batches):
            trains = log.backwards > backwards
            if trains and not counted:
                counted = True
                self._trained[id(source)] += 1
            if log.steps >= self._limit if trains else number >= _LONG_EVALUATION:
                rest = collections.deque(itertools.islice(batches, _ENDLESS), maxlen=1)
                log.cut |= bool(rest)
                yield rest[0] if rest else batch
                return
            yield batch
