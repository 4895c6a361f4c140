"""Notice what would make a sharded model's numbers wrong."""

import os
from typing import Any

import torch

from onemesh._util import pytree
from onemesh._util.callsite import here, place
from onemesh._util.wording import by_rank
from onemesh.errors import RankError
from onemesh.step.current.step import Step
from onemesh.tensor.context import context
from onemesh.tensor.sharded import peel

_CLOSE = 1e-3  # a GPU's kernels may give two ranks inputs that differ in their last bits


def require_same_call(step: Step, model: str, everyone: bool) -> None:
    """A lone call must not pair with the next of the other ranks: of `everyone`, or those along `tensor`."""
    group, line = step.mesh.job if everyone else step.mesh.tensor, here() or ("", 0)
    if group.distinct((os.path.basename(line[0]), line[1], context.mark), model)[1:]:
        lines = group.exchange(place(*line), model)
        found = f"are at {by_rank(lines)}" if len(set(lines)) > 1 else "have other batches at hand"
        raise RankError(
            f"all ranks must call {model} together, but they {found}",
            hint="run it on all ranks, and print on one",
        )


def require_same_inputs(step: Step, model: str, inputs: Any) -> None:
    """Ranks along `tensor` add up their parts of a layer, which must be parts of the same rows."""
    mine = []
    for tensor in (peel(x)[0] for x in pytree.tensors(inputs)):
        if type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_complex():
            values = tensor.detach().float().nan_to_num(0, 0, 0).double()
            mine.append((tuple(tensor.shape), values.sum().item(), values.abs().sum().item()))
    first, *others = step.mesh.tensor.exchange(mine, model)
    for other in others:
        if len(other) != len(first) or any(
            a[0] != b[0] or abs(a[1] - b[1]) > _CLOSE * a[2] for a, b in zip(first, other, strict=True)
        ):
            raise RankError(
                f"ranks along `tensor` must give {model} the same rows, but their inputs differ",
                hint="take rows from `run.loader` or `run.split`, and let nothing depend on `run.rank`",
            )
