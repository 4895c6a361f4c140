"""One save: agree on the state, write each rank's file, commit."""

import contextlib
import mmap
from collections.abc import Mapping
from typing import Any

import torch
import xxhash

from onemesh._util.wording import some
from onemesh.errors import Error
from onemesh.job.comm.group import Job
from onemesh.state.checkpoint import frozen, manifest, ownership, version_2
from onemesh.state.checkpoint.capture import Capture
from onemesh.state.checkpoint.faults import agree, attempt, on_main, warn
from onemesh.state.checkpoint.folder import Draft
from onemesh.state.checkpoint.keeping import Keeper, last_finite
from onemesh.state.checkpoint.version_2 import DataFile, Receipt

KIND = "run.save"
_ALIGN = 64
_MADV_POPULATE_WRITE = 23


class Save:
    """A save that all ranks have agreed on. Making it touches no file."""

    def __init__(self, job: Job, state: Mapping[str, Any], run_state: Any, trainable_only: bool) -> None:
        def capture() -> tuple[int, dict[str, int]]:
            self._capture = Capture(job, state, run_state, trainable_only)
            outline = xxhash.xxh3_64_intdigest(ascii(self._capture.outline()).encode())
            return outline, self._capture.digests()

        outlines, digests = zip(*agree(job, KIND, capture), strict=True)
        found = self._capture
        del self._capture
        if len(set(outlines)) > 1:
            raise ownership.disagreement(job, KIND, found.outline())
        if differing := [name for name in found.entries if len({each[name] for each in digests}) > 1]:
            warn(job, f"the ranks hold different values of {some(differing)}; the checkpoint has rank 0's")
        for name in sorted(found.frozen):
            found.entries[name].fingerprints.update(frozen.fingerprints(job, KIND, found.frozen[name]))
        self._entries, self._weights = found.entries, found.shared.weights

        def share_out() -> DataFile:
            tensors = dict(sorted(found.shared.tensors.items()))  # the ranks' dicts may differ in order
            file = DataFile(tensors, ownership.my_parts(job, tensors))
            file.add_run_state(found.run, found.own.tensors)
            return file

        self._file = attempt(job, KIND, share_out)

    def detach(self, spare: torch.Tensor | None) -> torch.Tensor:
        """Copy this rank's blocks to the host, so that training can go on. Returns memory to reuse."""
        views = self._file.views
        sizes = [-(-view.nbytes // _ALIGN) * _ALIGN for view in views.values()]
        if spare is None or len(spare) < sum(sizes):
            spare = _new_memory(sum(sizes) + sum(sizes) // 1024 + 4096)  # a run state varies in length
        offset = 0
        for (key, view), size in zip(views.items(), sizes, strict=True):
            views[key] = spare[offset : offset + view.nbytes].view(view.dtype).view(view.shape).copy_(view)
            offset += size
        return spare

    def write(self, job: Job, keeper: Keeper, draft: Draft, keep: int | None) -> None:
        """Write and commit the checkpoint, then delete old ones. After a failure nothing of it is left."""

        def write_file() -> Receipt:
            if not draft.renames:  # a mounted bucket shows an empty folder only on the machine that made it
                draft.folder.make_folder()
            return self._file.write(draft.folder / version_2.data_name(job.rank), self._weights)

        def commit() -> None:
            catalog = version_2.join(self._file.described, receipts)
            names = list(map(version_2.data_name, range(job.size)))
            keeper.commit(draft, names, manifest.dumps(self._entries, not_finite, catalog, keeper.spared))

        try:
            receipts = job.collect(attempt(job, KIND, write_file), KIND)
            found = {name for each in receipts for name in each.not_finite}
            not_finite = [name for name in self._weights if name in found]
            on_main(job, KIND, commit)
        except Exception:
            with contextlib.suppress(OSError, Error):
                if job.rank == 0 and keeper.holds():
                    draft.discard()
            raise
        if keep is not None:
            on_main(job, f"{KIND} (deleting old checkpoints)", lambda: keeper.prune(keep))
        if not_finite:
            message = f"{draft.final} has weights that are not finite: {some(not_finite)}"
            with contextlib.suppress(OSError, Error):
                if finite := last_finite(draft.final.parent):
                    message += f"; the last with finite weights is {finite}, which `resume` takes"
            warn(job, message)


def _new_memory(size: int) -> torch.Tensor:
    """Host memory with its pages at hand. A fault for each small page would take longer than the copy."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        for advice in (mmap.MADV_HUGEPAGE, _MADV_POPULATE_WRITE):
            with contextlib.suppress(OSError):  # this kernel lacks it
                memory.madvise(advice)
    return torch.frombuffer(memory, dtype=torch.uint8)
