"""Gather in half precision the weights that autocast would cast, and keep one device's numbers.

The model is handed a float32 tensor with no memory. Casting it to the half dtype, as autocast does, gives
the gathered values. Any other use gathers the float32 values, which then stand for the weight until its
block is freed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from onemesh._torch import wrappers
from onemesh.step.models import linear_layers, operators
from onemesh.step.models.shard_writes import Float32

Tensor = torch.Tensor

_CAST_BY_AUTOCAST = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CASTING = operators.names("linear addmm matmul __matmul__ conv1d conv2d conv3d")


def is_cast(module: nn.Module, name: str) -> bool:
    """Whether a module's forward is known to use a parameter only where autocast casts it."""
    if isinstance(module, nn.MultiheadAttention):
        return name.endswith("proj_weight")
    stock = any(type(module).forward is kind.forward for kind in (nn.Linear, *_CAST_BY_AUTOCAST))
    return name == "weight" and (stock or linear_layers.is_transposed(module))


def widened(half: Tensor, wide: Float32) -> Tensor:
    """The float32 weight of which `half` is the rounding."""
    return _StandIn.apply(half, lambda: _wrap(half.detach(), wide, lambda values: values))  # type: ignore[no-any-return]


def memory_of(weight: Tensor) -> Tensor | None:
    """What a write to a weight changes. One that was gathered in half precision may have none yet."""
    return weight._wide.values if isinstance(weight, _Widened) else weight


class _Widened(Tensor):
    """A weight or a view of it: `rounded` in half precision, and `_part` of the values of `_wide`."""

    __torch_function__ = wrappers.no_torch_function
    rounded: Tensor
    _wide: Float32
    _part: Callable[[Tensor], Tensor]

    def _lent(self) -> Tensor:
        return self._part(self._wide.lend()).detach()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        self._lent().copy_(values.detach())

    def data_ptr(self) -> int:
        return self._lent().data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        return self._lent().numpy(force=force)

    def tolist(self) -> Any:
        return self._lent().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self._lent().__dlpack__(**options)

    def untyped_storage(self) -> Any:
        """It must not gather: the shard of a split weight is asked for it at moments that differ by rank."""
        return super().untyped_storage() if self._wide.values is None else self._wide.lend().untyped_storage()

    def before_shards(self, name: str, args: Any, kwargs: Any, is_kernel: bool) -> Any:
        """All ranks gather now what only those that hold rows would ask for. C++ gets real memory."""
        if is_kernel and any(x is self for x in args):
            return [_StandIn.apply(x, self._lent) if x is self else x for x in args], kwargs
        casts = name in _CASTING and torch.is_autocast_enabled(self.device.type)
        if not (casts or name in operators.CONVERSIONS or operators.is_view(name)):
            self._wide.read()
        return None

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["rounded"], None

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first, name = kwargs or {}, args[0], op.overloadpacket.__name__
        if isinstance(first, cls):
            rounded, wide, part = first.rounded, first._wide, first._part
            if op in wrappers.CASTS:
                target = kwargs.get("dtype", args[1] if args[1:] else None), kwargs.get("device")
                if not wide.is_lent and target in ((rounded.dtype, None), (rounded.dtype, rounded.device)):
                    wide.was_cast = True
                    return rounded.detach()
            elif op.is_view and name != "to" and op is not torch.ops.aten.view.dtype:
                views = op(rounded, *args[1:], **kwargs)
                if isinstance(views, Tensor):
                    return _wrap(views, wide, lambda values: op(part(values), *args[1:], **kwargs))
                return [
                    _wrap(view, wide, lambda values, at=at: op(part(values), *args[1:], **kwargs)[at])  # type: ignore[misc]
                    for at, view in enumerate(views)
                ]
        lends = op.is_view or operators.writes(name) or "out" in kwargs or op.namespace != "aten"
        given, named = wrappers.map_only(
            cls, lambda x: x._lent() if lends else x._part(x._wide.read()), (args, kwargs)
        )
        result = op(*given, **named)
        return first if result is given[0] else result


def _wrap(rounded: Tensor, wide: Float32, part: Callable[[Tensor], Tensor]) -> Tensor:
    layout = {"strides": rounded.stride(), "storage_offset": rounded.storage_offset()}
    weight = wrappers.empty(_Widened, rounded.shape, torch.float32, rounded, **layout)
    weight.rounded, weight._wide, weight._part = rounded, wide, part
    return weight


class _StandIn(torch.autograd.Function):
    """What `make` gives passes its gradient on to `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, make: Callable[[], Tensor]) -> Tensor:
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, None
