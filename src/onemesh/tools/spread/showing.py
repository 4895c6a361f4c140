"""Print sharded tensors as one device would. All ranks run the script's `print`, so they can gather."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from onemesh._torch.patches import Original, Patches
from onemesh.tensor.redistribute import whole
from onemesh.tensor.sharded import Sharded, is_sharded


def show_batches(on_all_ranks: Callable[[], bool], undo: Patches) -> None:
    def text(original: Original, x: torch.Tensor, **options: Any) -> str:
        return (
            as_text(whole(x.detach()), x) if is_sharded(x) and on_all_ranks() else str(original(x, **options))
        )

    undo.wrap(Sharded, "__repr__", text)


def as_text(values: torch.Tensor, x: torch.Tensor) -> str:
    """The `repr` of `x`, which has these values."""
    if x.grad_fn is not None:
        return f"{repr(values)[:-1]}, grad_fn=<{x.grad_fn.name().rpartition('::')[2]}>)"
    if isinstance(x, nn.Parameter):
        return repr(nn.Parameter(values, x.requires_grad))
    return repr(values.requires_grad_(x.requires_grad))
