"""Give any rank the whole of any tensor, a slab at a time, by way of the storage.

Each rank writes its shards to a file of its own, as for a checkpoint. That takes no collective on weights,
so an upload that fails can start over, and no rank ever holds more than a slab.
"""

from collections.abc import Iterator, Mapping

import torch
from torch.distributed.tensor import DTensor

from onemesh._torch import local_parts
from onemesh.job.comm.group import Job
from onemesh.state.checkpoint import ownership, tensor_io, version_2
from onemesh.state.checkpoint.faults import attempt, on_main
from onemesh.state.checkpoint.tensor_io import Reader
from onemesh.state.storage.place import Place
from onemesh.tensor.sharded import Sharded


class Shards:
    """All ranks make it. `folder` is a name to use, for the caller to `discard`."""

    def __init__(self, job: Job, kind: str, tensors: Mapping[str, torch.Tensor], folder: Place) -> None:
        self._tensors, self._folder = tensors, folder
        # Statistics that differ by rank are rank 0's, whoever writes them in the end.
        passed = {
            key: tensor
            for key, tensor in sorted(tensors.items())
            if type(tensor) is Sharded
            or (job.size > 1 and (isinstance(tensor, DTensor) or ownership.is_small(tensor)))
        }
        self._names = {key: str(number) for number, key in enumerate(passed)}
        if job.size == 1:
            for tensor in tensors.values():
                local_parts.before_read(tensor)
        if not passed:
            return
        named = dict(zip(self._names.values(), passed.values(), strict=True))

        def write() -> version_2.Receipt:
            file = version_2.DataFile(named, ownership.my_parts(job, named))
            folder.make_folder()
            return file.write(folder / version_2.data_name(job.rank))

        receipts = job.collect(attempt(job, kind, write), kind)
        document = on_main(job, kind, lambda: version_2.join(version_2.describe(named), receipts))
        self._stored = version_2.Gridded(folder, document).tensors

    def chunks(self, key: str) -> Iterator[tuple[torch.Tensor, memoryview]]:
        """As `tensor_io.chunks`, for the whole tensor."""
        tensor = self._tensors[key]
        if not tensor.numel():
            return
        if key not in self._names:
            yield from tensor_io.chunks(local_parts.local(tensor).detach())
            return
        stored = self._stored[self._names[key]]
        with Reader(self._folder) as reader:
            for start, shape in tensor_io.slabs(stored.shape, stored.dtype):
                slab = torch.empty(shape, dtype=stored.dtype, device="cpu")
                reader.fill_block(slab, start, stored)
                yield from tensor_io.chunks(slab)

    @staticmethod
    def discard(folder: Place) -> None:
        folder.delete(folder.listing())
        folder.remove_folder()
