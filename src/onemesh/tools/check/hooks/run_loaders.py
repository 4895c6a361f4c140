"""With `om.Run`: bring the script to an epoch's end, its evaluation and a checkpoint, in few steps."""

import collections
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from onemesh._torch.patches import Original
from onemesh._util.callsite import user_line
from onemesh.run import Run
from onemesh.state.storage import locations
from onemesh.step.data.indexed import Indexed
from onemesh.tools import sandbox
from onemesh.tools.check.probe import FURTHER_STEPS, Probe
from onemesh.tools.check.trace import CallSite, Loader, Pass
from onemesh.tools.sandbox.interception import lifted
from onemesh.tools.spread import loaders as spread_loaders

_ENDLESS = 1 << 15  # batches
_LONG_EVALUATION = 128  # batches


class RunLoaders:
    """After `--steps` steps, each pass skips to its last batch once it has trained."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self._trace = probe, probe.trace
        self._datasets: list[Any] = []  # held, so that their ids stay theirs
        self._saved_folders: set[Path] = set()
        self._just_saved: tuple[int, CallSite] | None = None

    def install(self) -> None:
        patches = self._probe.patches
        patches.enter_context(locations.redirected(self._own_checkpoint))
        patches.wrap(Indexed, "_batches", self._indexed_batches)
        patches.wrap(Run, "loader", self._loader)
        patches.wrap(Run, "resume", self._resume)
        patches.wrap(Run, "save", self._save)
        if self._probe.plan.spread:
            patches.wrap(spread_loaders.Pass, "orders", self._spread_batches)
            patches.wrap(DataLoader, "__init__", self._torch_loader)

    def has_seen_enough(self) -> bool:
        """Whether the run that records can end after this step. Those that follow end where it did."""
        probe, trace = self._probe, self._trace
        if probe.plan.reference or probe.number < probe.plan.steps:
            return False
        epochs = collections.Counter(one.loader for one in trace.passes if one.trains)
        if not epochs or probe.number >= probe.plan.steps + FURTHER_STEPS:
            return True
        # A scheduler that a checkpoint lacks may show only in the epoch after the resumed one.
        saved = trace.seen.get("saved")
        can_resume = probe.number >= saved.step + 3 if saved else "resumes" not in trace.seen
        return max(epochs.values()) > 1 and can_resume and all(one.passes for one in trace.loaders.values())

    def batch_given(self) -> None:
        """By now the script has written whatever goes with its checkpoint."""
        if self._just_saved and not self._probe.plan.reference and "saved" not in self._trace.seen:
            self._probe.keep_files(*self._just_saved)

    def _indexed_batches(self, original: Original, source: Any, *args: Any) -> Iterator[Any]:
        """An epoch is too long to wait for, so a pass over a loader is cut short."""
        return self._cut_short(original(source, *args), source.dataset, source)

    def _spread_batches(self, original: Original, one: Any) -> Iterator[Any]:
        """An epoch is too long to wait for, so a pass over a loader is cut short."""
        return self._cut_short(original(one), one.dataset, one.sampler)

    def _cut_short(self, batches: Iterator[Any], dataset: Any, source: object) -> Iterator[Any]:
        probe, backwards = self._probe, self._trace.backwards
        self._enter(dataset).passes += 1
        self._trace.passes.append(one := Pass(str(id(source)), 0, None, probe.number))
        for number, batch in enumerate(batches):
            one.trains = self._trace.backwards > backwards
            if probe.number >= probe.plan.steps if one.trains else number >= _LONG_EVALUATION:
                rest = collections.deque(itertools.islice(batches, _ENDLESS), maxlen=1)
                one.cut_at = number if rest else None
                yield rest[0] if rest else batch
                return
            yield batch

    def _loader(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """The check goes on until the script has read each loader that it made."""
        loader = original(*args, **kwargs)
        self._expect(loader.dataset)
        return loader

    def _torch_loader(self, original: Original, loader: Any, *args: Any, **kwargs: Any) -> None:
        """The check goes on until the script has read each loader that it made."""
        original(loader, *args, **kwargs)
        if self._trace.is_spread(self._probe.plan) and loader.batch_sampler is not None:
            self._expect(loader.dataset)

    def _expect(self, dataset: Any) -> None:
        if hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset):
            self._enter(dataset).where = user_line()

    def _enter(self, dataset: Any) -> Loader:
        """All loaders over one data set count as one."""
        if (name := str(id(dataset))) not in self._trace.loaders:
            self._trace.loaders[name] = Loader(None, len(self._datasets))
            self._datasets.append(dataset)
        return self._trace.loaders[name]

    def _resume(self, original: Original, run: Run, *args: Any, **kwargs: Any) -> Any:
        """A resume is tried only in a script that asks for one before it trains."""
        if not self._trace.backwards and run.batch is None:  # a later one goes back, and does not restart
            self._probe.see("resumes", where=user_line())
        return original(run, *args, **kwargs)

    def _save(self, original: Original, run: Run, *args: Any, **kwargs: Any) -> Any:
        """The first checkpoint is kept for the resume, so it must be complete when the call returns."""
        probe, seen = self._probe, self._trace.seen
        # In a pass that was cut, the loader's position is not that of its batch.
        usable = probe.number and (probe.number < probe.plan.steps or run.batch is None)
        if usable and "resumes" in seen and "saved" not in seen:
            self._just_saved, kwargs["wait"] = (probe.number, user_line()), True
        return original(run, *args, **kwargs)

    def _own_checkpoint(self, kind: str, path: Path) -> Path:
        """Each run starts from scratch: `run.resume` finds only what the check has saved. So checkpoints go
        straight to the sandbox's upper layer, even where `--write` names their folder.
        """
        overlay = sandbox.current()
        with lifted():
            place = Path(overlay.find(str(path)).path)
        if kind not in ("run.save", "run.resume", "run.load") or place.is_relative_to(overlay.upper.folder):
            return path
        own = Path(overlay.upper.root + str(place))
        if kind == "run.save":
            self._saved_folders.add(own)
        elif kind == "run.load" and self._saved_folders.isdisjoint((own, *own.parents)):
            return path
        own.parent.mkdir(parents=True, exist_ok=True)
        return own
