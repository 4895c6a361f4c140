"""Sum and join tensors that are each rank's own, for autograd too.

The loss of a job is then the sum of the ranks' weighted losses. A value that all ranks receive feeds each of
those, so its gradient is the sum of the gradients that the ranks find for it.
"""

import torch

from onemesh.step.current.step import Step
from onemesh.tensor.collectives import AllGather, AllReduce
from onemesh.tensor.owners import Owners, Placement


def _recorded(x: torch.Tensor, trains: bool) -> torch.Tensor:
    """If some rank's tensor `trains`, all record the call."""
    return x + x.new_zeros((), requires_grad=True) if trains and not x.requires_grad else x


def total(step: Step, x: torch.Tensor, trains: bool) -> torch.Tensor:
    if step.mesh.rows.size == 1:
        return x.clone()
    return AllReduce(step.own_axis, checked=False)(_recorded(x, trains))


def join(step: Step, x: torch.Tensor, counts: list[int], trains: bool) -> torch.Tensor:
    """The first `counts[r]` rows of each rank r's tensor, end to end."""
    mine = x[: counts[step.mesh.rows.rank]]
    if step.mesh.rows.size == 1:
        return mine.clone()
    return AllGather(step.own_axis, Placement(0, Owners.of(counts)), checked=False)(_recorded(mine, trains))
