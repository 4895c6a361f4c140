"""Notice, on the first calls and then now and then, what would make a sharded model's numbers wrong."""

from typing import Any

import torch

from onemesh._util import nest
from onemesh.errors import RankError
from onemesh.step.current.step import Step

_CLOSE = 1e-3  # a GPU's kernels may give two ranks inputs that differ in their last bits


def require_same_inputs(step: Step, model: str, inputs: Any) -> None:
    """Ranks along `tensor` add up their parts of a layer, which must be parts of the same rows."""
    mine = []
    for tensor in nest.tensors(inputs):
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
