"""Gather in half precision the weights that autocast would cast, and keep one device's numbers.

The model is handed a float32 tensor with no memory. Casting it to the half dtype, as autocast does, gives
the gathered values. Any other operator gets the float32 values, by a gather of its own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from onemesh._torch import wrappers
from onemesh.step.models import linear_layers, operators

_CAST_BY_AUTOCAST = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def is_cast(module: nn.Module, name: str) -> bool:
    """Whether a module's forward is known to use a parameter only where autocast casts it."""
    if isinstance(module, nn.MultiheadAttention):
        return name.endswith("proj_weight")
    stock = any(type(module).forward is kind.forward for kind in (nn.Linear, *_CAST_BY_AUTOCAST))
    return name == "weight" and (stock or linear_layers.is_transposed(module))


def widened(half: torch.Tensor, exact: Callable[[], torch.Tensor]) -> torch.Tensor:
    """The float32 weight of which `half` is the rounding. `exact` gathers its values."""
    return _Widen.apply(half, exact)  # type: ignore[no-any-return]


class _Widened(torch.Tensor):
    __torch_function__ = wrappers.no_torch_function
    rounded: torch.Tensor
    exact: Callable[[], torch.Tensor]

    def data_ptr(self) -> int:
        """A kernel gets float32 values, which live as long as this."""
        if "_values" not in vars(self):
            self._values = torch.empty_like(self.rounded, dtype=self.dtype).copy_(self.exact())
        return self._values.data_ptr()

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["rounded"], None

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if isinstance(first, cls):
            rounded, exact = first.rounded, first.exact
            if op in wrappers.CASTS:
                dtype = kwargs.get("dtype", args[1] if args[1:] else None)
                if dtype == rounded.dtype and kwargs.get("device") in (None, rounded.device):
                    return rounded.detach()
            elif (
                op.is_view
                and op.overloadpacket is not torch.ops.aten.to
                and op is not torch.ops.aten.view.dtype
            ):
                views = op(rounded, *args[1:], **kwargs)
                if isinstance(views, torch.Tensor):
                    return _wrap(views, lambda: op(exact(), *args[1:], **kwargs))
                return [
                    _wrap(view, lambda at=at: op(exact(), *args[1:], **kwargs)[at])  # type: ignore[misc]
                    for at, view in enumerate(views)
                ]
            elif operators.writes(op.overloadpacket.__name__):
                op(rounded, *args[1:], **kwargs)
                return first
        args, kwargs = wrappers.map_only(cls, lambda weight: weight.exact(), (args, kwargs))
        return op(*args, **kwargs)


def _wrap(rounded: torch.Tensor, exact: Callable[[], torch.Tensor]) -> torch.Tensor:
    layout = {"strides": rounded.stride(), "storage_offset": rounded.storage_offset()}
    weight = wrappers.empty(_Widened, rounded.shape, torch.float32, rounded, **layout)
    weight.rounded, weight.exact = rounded, exact
    return weight


class _Widen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, half: torch.Tensor, exact: Callable[[], torch.Tensor]) -> torch.Tensor:
        return _wrap(half.detach(), exact)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient, None
