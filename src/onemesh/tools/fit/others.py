"""What the other ranks would tell a Run's sharded tensors. Their rows are taken to be like this rank's."""

from typing import Any

import torch

from onemesh._torch import wrappers
from onemesh._torch.patches import Patches
from onemesh.job.comm.group import Group
from onemesh.tensor import items, redistribute
from onemesh.tensor.axis import Axis
from onemesh.tensor.collectives import AllGather, AllReduce, Collective
from onemesh.tensor.owners import Owners, Placement
from onemesh.tensor.rules import indexing
from onemesh.tensor.sharded import is_sharded
from onemesh.tools.fit import hollow, origins
from onemesh.tools.fit.ledger import Ledger
from onemesh.tools.fit.work import GATHER, Task
from onemesh.tools.virtual_gpu.labels import storage_of, unseen


class Others:
    """Answers for the ranks that a fit does not run.

    Attributes:
        indexed: The lines that have picked among the rows by indices without values.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.indexed: dict[str, None] = {}
        self._owner: int | None = None  # the one rank that has a term in the running call's sums

    def install(self, patches: Patches) -> None:
        patches.set(Group, fold=lambda group, value, merge, *args, **kwargs: merge([value] * group.size))
        patches.set(Group, collect=lambda group, value, *args, **kwargs: [value] * group.size)
        patches.wrap(Collective, "run", self._run)
        patches.wrap(items, "on_owner", self._on_owner)
        patches.wrap(indexing, "_strays", self._strays)
        patches.wrap(indexing, "_beside_targets", self._beside_targets)

    def _run(self, original: Any, call: Collective, x: torch.Tensor, *args: Any) -> torch.Tensor:
        """The fake group repeats this rank's bytes, which will not do where the ranks hold unlike amounts."""
        result: torch.Tensor = original(call, x, *args)
        with wrappers.unwatched():
            if isinstance(call, AllGather) and call.axis.size > 1 and call.axis.name != "tensor":
                self._ledger.steps[-1].tasks.append(Task(GATHER, None, result.nbytes, origin=origins.here()))
            if blank := hollow.blank_of(x):
                hollow.forget(result, blank)
            elif not isinstance(call, AllReduce):
                if result.numel() and (hollow.blank_of(result) or not x.numel()):
                    _repeat(x, result)
            elif self._owner is not None:
                hollow.forget(result) if self._owner else result.copy_(x)
        return result

    def _on_owner(self, original: Any, func: Any, args: Any, kwargs: Any, axis: Axis, owners: Any) -> Any:
        before, self._owner = self._owner, axis.rank_of(owners[0].holders[0])
        try:
            return original(func, args, kwargs, axis, owners)
        finally:
            self._owner = before

    def _unknown(self, indices: torch.Tensor) -> bool:
        with unseen():
            if unknown := hollow.blank_of(indices) is not None:
                self.indexed[str(origins.here())] = None
        return unknown

    def _strays(self, original: Any, indices: torch.Tensor, target: Owners) -> bool:
        return not self._unknown(indices) and original(indices, target)

    def _beside_targets(self, original: Any, indices: torch.Tensor, axis: Axis, target: Owners) -> Any:
        """Stand-ins would all point at the same row, and so give its rank all the work."""
        if is_sharded(indices, axis) or not self._unknown(indices):
            return original(indices, axis, target)
        return redistribute.shard(indices, axis, Placement(0, axis.even(len(indices)).as_kind(target.kind)))


def _repeat(x: torch.Tensor, result: torch.Tensor) -> None:
    """Fill `result` with the values of `x`, or if that is empty, with those that it is a view of."""
    values = x.reshape(-1) if x.numel() else x.new_empty(0).set_(storage_of(x))
    if result.numel() > 2 * values.numel():
        hollow.forget(result)
    else:
        result.copy_(values.repeat(2)[: result.numel()].view(result.shape))
        hollow.forget(result, None)
