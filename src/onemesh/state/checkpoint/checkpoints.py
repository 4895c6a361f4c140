"""Save, load and resume: all that `Run` does with checkpoints goes through `Checkpoints`."""

import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from onemesh._util.gc_pause import uncollected
from onemesh._util.wording import listing, some
from onemesh.errors import CheckpointError, NotFoundError, require_integer
from onemesh.job.comm.group import Job
from onemesh.job.environment import who
from onemesh.state.checkpoint import folder, members, weights_load, weights_save
from onemesh.state.checkpoint.all_ranks import AllRanks
from onemesh.state.checkpoint.background import BackgroundSave, Staging, side_job
from onemesh.state.checkpoint.folder import SaveFolder
from onemesh.state.checkpoint.load import Load
from onemesh.state.checkpoint.save import Save, not_finite_message
from onemesh.state.checkpoint.tensor_io import Reader
from onemesh.state.storage.files import DamageError, Place

PathLike = str | os.PathLike[str]

_CLAIMS = 16  # folders. A script may save to a new one each time


class Checkpoints:
    """The checkpoints of one run. All ranks of `job` make each call, and all get the same error."""

    save_weights = staticmethod(weights_save.save_weights)
    load_weights = staticmethod(weights_load.load_weights)

    def __init__(self) -> None:
        self._pending: BackgroundSave | None = None
        self._staging = Staging()
        self._passed_over: set[Place] = set()  # the checkpoints that a load or resume has found unfit
        self._folders: dict[Place, SaveFolder] = {}  # the one that was saved to last comes last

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
        ranks, root = self._start(job, "run.save", path)
        keep = None if keep is None else require_integer("keep", keep, 1)
        save = Save(ranks, state, run_state, trainable_only)
        if not wait:
            AllRanks(job, "run.save(wait=False)").run(lambda: self._staging.copy(save.file.views))
        target = self._folder(job, root)
        draft = ranks.on_main(target.begin)
        if wait:
            save.write(ranks, target, draft, keep)
        else:
            write = functools.partial(save.write, AllRanks(side_job(job), ranks.kind), target, draft, keep)
            self._pending = BackgroundSave(write, str(draft.final), is_main=job.rank == 0)
        return draft.final.address

    @uncollected()
    def load(self, job: Job, path: PathLike, state: Mapping[str, Any]) -> Any:
        """Restore `state` from the newest checkpoint under `path`, and return this rank's run state."""
        ranks, root = self._start(job, "run.load", path)
        found = _candidates(ranks, root)
        newest = next(found, None)
        if newest is None:
            raise NotFoundError(
                f"there is no checkpoint in {root}",
                hint=ranks.on_main(lambda: folder.suggestion(root))
                or "`run.resume` goes on where there is none yet; `run.load_weights` reads safetensors",
            )
        with Reader(newest) as reader:
            try:
                load = Load(ranks, reader, state)
                load.verify(any_base=True)
            except DamageError as error:
                self._passed_over.add(newest)
                older = next(found, None)
                hint = f"`run.resume` falls back on an older one, or name it: {older}" if older else None
                raise CheckpointError(error.message, hint=error.hint or hint) from None
            if names := load.diverged():
                message = f"{not_finite_message(newest, names)}; `run.resume` passes over such a one"
                ranks.warn(message, always=True)
            return load.apply()

    @uncollected()
    def resume(self, job: Job, path: PathLike, state: Mapping[str, Any]) -> Any:
        """As `load`, from the newest checkpoint that is whole and finite. None if there is none at all."""
        ranks, root = self._start(job, "run.resume", path)
        if names := members.without_scheduler(state):
            ranks.warn(
                f"{some(names)} has a learning-rate scheduler that the state lacks, so a resume would start "
                "its schedule again; put it in the state, or make it after run.resume with `last_epoch`"
            )
        # If none is finite, the model may have infinities by design, as in a mask that is a parameter.
        for allows_masks in (False, True):
            unfit: dict[Place, str] = {}
            for candidate in _candidates(ranks, root):
                with Reader(candidate) as reader:
                    try:
                        load = Load(ranks, reader, state)
                        if names := load.diverged() if allows_masks else load.not_finite:
                            raise DamageError(not_finite_message(candidate, names))
                        load.verify(any_base=False)
                    except DamageError as error:
                        unfit[candidate] = error.message
                        continue
                    self._passed_over.update(unfit)
                    _warn_of_resume(ranks, candidate, list(unfit.values()), load.unused)
                    return load.apply()
            if not unfit:
                if near := ranks.on_main(lambda: folder.suggestion(root)):
                    message = f"nothing was resumed: {root} has no numbered checkpoint, but {near}"
                    ranks.warn(message, always=True)
                return None
        raise CheckpointError(
            listing(f"no checkpoint in {root} is whole and finite", list(unfit.values())),
            hint="if it is being copied, wait for the end; else restore one from a copy, or move the "
            "folder away to start from scratch. `run.load` takes weights that are not finite",
        )

    def finish(self) -> None:
        """Wait for a save in the background, and raise its failure."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.finish()

    def close(self) -> None:
        """As `finish`, free the memory that background saves reuse, and let other jobs save here."""
        try:
            self.finish()
        finally:
            self._staging = Staging()
            self._folders.clear()

    def _start(self, job: Job, kind: str, path: PathLike) -> tuple[AllRanks, Place]:
        ranks = AllRanks(job, kind)
        ranks.run(self.finish)  # a save under `run.alone()` is pending on one rank only
        return ranks, ranks.resolve(path)

    def _folder(self, job: Job, root: Place) -> SaveFolder:
        if job.size == 1 and who().rank:  # under `run.alone()`, in a folder that rank 0 may have or want
            return SaveFolder(root, self._passed_over, claims=root not in self._folders)
        self._folders[root] = self._folders.pop(root, SaveFolder(root, self._passed_over))
        if len(self._folders) > _CLAIMS:
            del self._folders[next(iter(self._folders))]
        return self._folders[root]


def _candidates(ranks: AllRanks, root: Place) -> Iterator[Place]:
    """The checkpoints that rank 0 finds, newest first."""
    found = folder.checkpoints(root)
    while (candidate := ranks.on_main(lambda: next(found, None))) is not None:
        yield candidate


def _warn_of_resume(ranks: AllRanks, taken: Place, faults: list[str], unused: list[str]) -> None:
    if faults:
        title = f"resuming from the older {taken}. The newer ones stay until you delete them, whatever `keep`"
        ranks.warn(listing(f"{title} is", faults), always=True)
    if unused:
        ranks.warn(
            f"{taken} also holds {some(unused)}, which the state does not ask for; put that in the state "
            "before run.resume, or call run.load to restore only a part"
        )
