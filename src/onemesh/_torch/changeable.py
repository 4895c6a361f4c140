"""Parameters that become DTensors, and whole again, in place. `swap_tensors` refuses those with weak refs.

Under `onemesh spread --shard` a script's optimizer may hold a parameter before that is sharded.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from onemesh._torch import dtensor, wrappers
from onemesh._torch.patches import Original, Patches

Convert = Callable[[torch.Tensor], torch.Tensor]


class _Slots(torch.Tensor):
    __slots__ = DTensor.__slots__


class Parameter(_Slots, nn.Parameter):
    """Python lets an object change its class only for one with the same slots."""

    __torch_function__ = wrappers.no_torch_function


def make_changeable(patches: Patches) -> None:
    """A plain parameter lacks DTensor's slots, so new ones get our class, which optimizers must accept too.

    Those that FSDP2 and the compiler make for themselves stay plain.
    """
    original: Any = nn.Parameter.__new__

    def new(kind: type, data: Any = None, requires_grad: bool = True) -> Any:
        caller = str(sys._getframe(1).f_globals.get("__name__"))
        if kind is nn.Parameter and not caller.startswith(
            ("torch.distributed.", "torch._dynamo", "onemesh.")
        ):
            kind = Parameter
        return original(kind, data.detach() if type(data) is Parameter else data, requires_grad)

    patches.set(nn.Parameter, __new__=staticmethod(new))
    for kinds in dtensor.FOREACH_TYPES:
        kinds.append(Parameter)
        patches.callback(kinds.remove, Parameter)


def can_change(tensor: torch.Tensor) -> bool:
    return type(tensor) in (Parameter, DTensor)


def become(parameter: Any, values: torch.Tensor, is_parameter: bool = True) -> None:
    """`parameter.data = values`, which torch refuses between DTensors and plain tensors. Drops `.grad`."""
    with wrappers.functions_off():
        new: Any = values.detach() if type(values) is DTensor else Parameter(values.detach(), False)
        new.requires_grad_(parameter.requires_grad)
        parameter.__class__, new.__class__ = type(new), type(parameter)
        for slot in DTensor.__slots__:
            setattr(parameter, slot, getattr(values, slot, None))
        parameter._is_param = is_parameter
        wrappers.swap(parameter, new)


def wrap_conversions(patches: Patches, takes: Callable[[nn.Parameter, Convert], bool]) -> None:
    """`Module.to` has no hook, and would put whole parameters on the GPU. `takes` may convert each."""

    def apply(original: Original, module: nn.Module, convert: Convert, *args: Any, **kwargs: Any) -> Any:
        own = module._parameters
        left = {name: p for name, p in own.items() if p is None or not takes(p, convert)}
        vars(module)["_parameters"] = left
        try:
            return original(module, convert, *args, **kwargs)
        finally:
            own.update(left)
            vars(module)["_parameters"] = own

    def apply_to_unit(original: Original, module: Any, convert: Convert, *args: Any, **kwargs: Any) -> Any:
        for parameter in list(module.parameters()):  # which may take the module from FSDP2
            takes(parameter, convert)
        method = functools.partial(original, module) if isinstance(module, FSDPModule) else module._apply
        return method(convert, *args, **kwargs)

    patches.wrap(nn.Module, "_apply", apply)
    patches.wrap(FSDPModule, "_apply", apply_to_unit)


def is_only_user(tensor: torch.Tensor) -> bool:
    """Whether no other tensor or array has the same memory, which only the storage's use count tells."""
    return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2)  # one is Python's storage
