"""Save, load and resume: all that `Run` does with checkpoints goes through `Checkpoints`."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from onemesh._util.gc_pause import uncollected
from onemesh._util.wording import listing, some
from onemesh.errors import CheckpointError, NotFoundError, require_integer
from onemesh.job.comm.group import Job
from onemesh.job.environment import who
from onemesh.state.checkpoint import folder, keeping, saving, weights_load, weights_save
from onemesh.state.checkpoint.background import Background, side_job
from onemesh.state.checkpoint.faults import agree, on_main, shared_place, warn
from onemesh.state.checkpoint.loading import Load
from onemesh.state.checkpoint.tensor_io import Reader
from onemesh.state.storage.files import DamageError
from onemesh.state.storage.place import Place

PathLike = str | os.PathLike[str]

_CLAIMS = 16  # folders. A script may save to a new one each time


class Checkpoints:
    """The checkpoints of one run. All ranks of `job` make each call, and all get the same error."""

    save_weights = staticmethod(weights_save.save_weights)
    load_weights = staticmethod(weights_load.load_weights)

    def __init__(self) -> None:
        self._pending: Background | None = None
        self._spare: torch.Tensor | None = None
        self._passed_over: set[Place] = set()
        self._keepers: dict[Place, keeping.Keeper] = {}

    @uncollected()
    def save(
        self,
        job: Job,
        path: PathLike,
        state: Mapping[str, Any],
        run_state: Any,
        *,
        keep: int | None = None,
        wait: bool = True,
        trainable_only: bool = False,
    ) -> Path | str:
        """Add a numbered checkpoint under `path`, and return its folder."""
        root = self._start(job, saving.KIND, path)
        keep = None if keep is None else require_integer("keep", keep, 1)
        save = saving.Save(job, state, run_state, trainable_only)

        def detach() -> None:
            self._spare = save.detach(self._spare)

        if not wait:
            agree(job, f"{saving.KIND}(wait=False)", detach)
        keeper = self._keeper(job, root)
        draft = on_main(job, saving.KIND, keeper.begin)
        if wait:
            save.write(job, keeper, draft, keep)
        else:
            side = side_job(job)
            self._pending = Background(
                lambda: save.write(side, keeper, draft, keep), str(draft.final), not job.rank
            )
        return draft.final.address

    @uncollected()
    def load(self, job: Job, path: PathLike, state: Mapping[str, Any]) -> Any:
        """Restore `state` from the newest checkpoint under `path`, and return this rank's run state."""
        kind = "run.load"
        root = self._start(job, kind, path)
        found = _candidates(job, kind, root)
        newest = next(found, None)
        if newest is None:
            raise NotFoundError(
                f"there is no checkpoint in {root}",
                hint=on_main(job, kind, lambda: folder.elsewhere(root))
                or "`run.resume` goes on where there is none yet; `run.load_weights` reads safetensors",
            )
        with Reader(newest) as reader:
            try:
                load = Load(job, kind, reader, state)
                load.check(any_base=True)
            except DamageError as error:
                self._passed_over.add(newest)
                older = next(found, None)
                hint = f"`run.resume` falls back on an older one, or name it: {older}" if older else None
                raise CheckpointError(error.message, hint=error.hint or hint) from None
            if names := load.spoiled():
                warn(job, f"{_not_finite(newest, names)}; `run.resume` passes over such a one", always=True)
            return load.apply()

    @uncollected()
    def resume(self, job: Job, path: PathLike, state: Mapping[str, Any]) -> Any:
        """As `load`, from the newest checkpoint that is whole and finite. None if there is none at all."""
        kind = "run.resume"
        root = self._start(job, kind, path)
        faults: dict[Place, str] = {}
        # If none is finite, the model may have infinities by design, as in a mask that is a parameter.
        for allows_masks in (False, True):
            faults.clear()
            for candidate in _candidates(job, kind, root):
                with Reader(candidate) as reader:
                    try:
                        load = Load(job, kind, reader, state)
                        if names := load.spoiled() if allows_masks else load.not_finite:
                            raise DamageError(_not_finite(candidate, names))
                        load.check(any_base=False)
                    except DamageError as error:
                        faults[candidate] = error.message
                        continue
                    self._passed_over.update(faults)
                    _warn_of_resume(job, candidate, list(faults.values()), load.unused)
                    return load.apply()
            if not faults:
                break
        if faults:
            raise CheckpointError(
                listing(f"no checkpoint in {root} is whole and finite", list(faults.values())),
                hint="if it is being copied, wait for the end; else restore one from a copy, or move the "
                "folder away to start from scratch. `run.load` takes weights that are not finite",
            )
        if near := on_main(job, kind, lambda: folder.elsewhere(root)):
            warn(job, f"nothing was resumed: {root} has no numbered checkpoint, but {near}", always=True)
        return None

    def close(self) -> None:
        """As `finish`, free the memory that background saves reuse, and let other jobs save here."""
        try:
            self.finish()
        finally:
            self._spare = None
            self._keepers.clear()

    def _start(self, job: Job, kind: str, path: PathLike) -> Place:
        if self._pending is not None or job.size > 1:
            agree(job, kind, self.finish)  # a save under `run.alone()` is pending on one rank only
        return shared_place(job, kind, path)

    def _keeper(self, job: Job, root: Place) -> keeping.Keeper:
        """It claims the folder on the rank where it begins a checkpoint."""
        if job.size == 1 and who().rank:  # under `run.alone()`, in a folder that rank 0 may have or want
            return keeping.Keeper(root, self._passed_over, claims=root not in self._keepers)
        keeper = self._keepers.pop(root, None) or keeping.Keeper(root, self._passed_over)
        self._keepers = {**dict(list(self._keepers.items())[1 - _CLAIMS :]), root: keeper}
        return keeper

    def finish(self) -> None:
        """Wait for a save in the background, and raise its failure."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.finish()


def _candidates(job: Job, kind: str, root: Place) -> Iterator[Place]:
    """The checkpoints that rank 0 finds, newest first."""
    found = folder.checkpoints(root)
    while (candidate := on_main(job, kind, lambda: next(found, None))) is not None:
        yield candidate


def _not_finite(path: Place, names: list[str]) -> str:
    return f"{path} has weights that are not finite: {some(names)}"


def _warn_of_resume(job: Job, taken: Place, faults: list[str], unused: list[str]) -> None:
    if faults:
        title = f"resuming from the older {taken}. The newer ones stay until you delete them, whatever `keep`"
        warn(job, listing(f"{title} is", faults), always=True)
    if unused:
        warn(
            job,
            f"{taken} also holds {some(unused)}, which the state does not ask for; put that in the state "
            "before run.resume, or call run.load to restore only a part",
        )
