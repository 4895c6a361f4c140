"""Gather in half precision the weights that autocast would cast, and keep one device's numbers.

The model is handed a float32 tensor with no memory. Casting it to the half dtype, as autocast does, gives
the gathered values. Any other use gathers the float32 values, which then stand for the weight until its
block is freed.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from onemesh._torch import wrappers
from onemesh.step.models import tensor_plan, weight_functions
from onemesh.step.models.shard_writes import Float32, in_float32

Tensor = torch.Tensor

_CAST_BY_AUTOCAST = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CASTING = weight_functions.names("linear addmm matmul __matmul__ conv1d conv2d conv3d")


def is_cast(module: nn.Module, name: str) -> bool:
    """Whether a module's forward is known to use a parameter only where autocast casts it."""
    if isinstance(module, nn.MultiheadAttention):
        return name.endswith("proj_weight")
    stock = any(type(module).forward is kind.forward for kind in (nn.Linear, *_CAST_BY_AUTOCAST))
    return name == "weight" and (stock or tensor_plan.is_transposed(module))


def widened(half: Tensor) -> Tensor:
    """The float32 weight of which `half` is the rounding."""
    float32 = in_float32(half)
    return _standing_for(half, lambda half: _wrap(half.detach(), float32, lambda values: values))


def memory_of(weight: Tensor) -> Tensor | None:
    """What a write to a weight changes. One that was gathered in half precision may have none yet."""
    return weight._float32.values if isinstance(weight, _Widened) else weight


class _Widened(Tensor):
    """A weight or a view of it: `rounded` in half precision, and `_view` of the values of `_float32`."""

    __torch_function__ = wrappers.no_torch_function
    rounded: Tensor
    _float32: Float32
    _view: Callable[[Tensor], Tensor]

    def _writable(self) -> Tensor:
        return self._view(self._float32.writable()).detach()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        self._writable().copy_(values.detach())

    def data_ptr(self) -> int:
        return self._writable().data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        return self._writable().numpy(force=force)

    def tolist(self) -> Any:
        return self._writable().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self._writable().__dlpack__(**options)

    def untyped_storage(self) -> Any:
        """It must not gather: the shard of a split weight is asked for it at moments that differ by rank."""
        if self._float32.values is None:
            return super().untyped_storage()
        return self._float32.writable().untyped_storage()

    def before_shards(self, name: str, args: Any, kwargs: Any, is_kernel: bool) -> Any:
        """All ranks gather now what only those that hold rows would ask for. C++ gets real memory."""
        if is_kernel and any(x is self for x in args):
            return [_standing_for(x, _Widened._writable) if x is self else x for x in args], kwargs
        casts = name in _CASTING and torch.is_autocast_enabled(self.device.type)
        if not (casts or name in weight_functions.CONVERSIONS or _is_view(name)):
            self._float32.read()
        return None

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["rounded"], None

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first, name = kwargs or {}, args[0], op.overloadpacket.__name__
        if isinstance(first, cls):
            rounded, float32, view_of = first.rounded, first._float32, first._view
            if op in wrappers.CASTS:
                dtype, device = kwargs.get("dtype", args[1] if args[1:] else None), kwargs.get("device")
                if float32.digest is None and dtype == rounded.dtype and device in (None, rounded.device):
                    float32.was_cast = True
                    return rounded.detach()
            elif op.is_view and name != "to" and op is not torch.ops.aten.view.dtype:
                views = op(rounded, *args[1:], **kwargs)
                if isinstance(views, Tensor):
                    return _wrap(views, float32, lambda values: op(view_of(values), *args[1:], **kwargs))
                return [
                    _wrap(view, float32, lambda values, at=at: op(view_of(values), *args[1:], **kwargs)[at])  # type: ignore[misc]
                    for at, view in enumerate(views)
                ]
        may_write = op.is_view or weight_functions.writes(name) or "out" in kwargs or op.namespace != "aten"
        given, named = wrappers.map_only(
            cls, lambda x: x._writable() if may_write else x._view(x._float32.read()), (args, kwargs)
        )
        result = op(*given, **named)
        return first if result is given[0] else result


def _wrap(rounded: Tensor, float32: Float32, view_of: Callable[[Tensor], Tensor]) -> Tensor:
    layout = {"strides": rounded.stride(), "storage_offset": rounded.storage_offset()}
    weight = wrappers.empty(_Widened, rounded.shape, torch.float32, rounded, **layout)
    weight.rounded, weight._float32, weight._view = rounded, float32, view_of
    return weight


def _standing_for(x: Tensor, make: Callable[[Any], Tensor]) -> Tensor:
    """`make(x)`, which passes its gradient on to `x` as it is."""
    return weight_functions.linear_map(x, make, lambda gradient: gradient)


@functools.cache
def _is_view(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    return any(getattr(packet, overload).is_view for overload in getattr(packet, "overloads", list)())
