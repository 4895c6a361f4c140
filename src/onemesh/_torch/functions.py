"""What kind of thing a function is that reaches `__torch_function__`, and how to get past its check."""

import functools
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch

from onemesh._torch import operators

Function = Callable[..., Any]

_NATIVE = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


def native_name(func: Function) -> str | None:
    """The name of one of torch's C++ functions or methods; of another library's operator, `library::name`."""
    if isinstance(func, types.FunctionType):  # it stands for a custom Function
        return getattr(func, "rule_name", None)
    if isinstance(func, _NATIVE):
        owner = getattr(func, "__objclass__", None) or func
        return func.__name__ if (owner.__module__ or "torch").partition(".")[0] == "torch" else None
    return operators.qualified_name(func)


def by_position(func: Function, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The same call of an aten function, with as few keywords for its tensors as can be."""
    packet, best = getattr(torch.ops.aten, native_name(func) or "?", None), (args, kwargs)
    for overload in getattr(packet, "overloads", list)():
        schema = operators.schema(getattr(packet, overload))
        names = [
            "input" if one.name == "self" else one.name for one in schema.arguments if not one.kwarg_only
        ]
        moved = list(itertools.takewhile(kwargs.__contains__, names[len(args) :]))
        if len(args) + len(moved) > len(best[0]) and any(torch.is_tensor(kwargs[name]) for name in moved):
            best = (*args, *map(kwargs.get, moved)), {k: v for k, v in kwargs.items() if k not in moved}
    return best


class _Unchecked(dict[str, Any]):
    """A module's live globals, in which no argument overrides anything."""

    def __init__(self, names: dict[str, Any]) -> None:
        super().__init__(dict.fromkeys(_CHECKS, lambda *_: False), __name__=names["__name__"])
        self._names = names

    def __missing__(self, name: str) -> Any:
        return self._names[name]


@functools.cache
def body(func: Function) -> Function | None:
    """A function that torch writes in Python, without its check for `__torch_function__`; else None."""
    if not isinstance(func, types.FunctionType) or func.__globals__["__name__"].partition(".")[0] != "torch":
        return None
    cells = [
        types.CellType(body(inner) or inner)
        if isinstance(inner := cell.cell_contents, types.FunctionType) and inner is not func
        else cell
        for cell in func.__closure__ or ()
    ]
    twin = types.FunctionType(
        func.__code__, _Unchecked(func.__globals__), func.__name__, func.__defaults__, tuple(cells)
    )
    twin.__kwdefaults__ = func.__kwdefaults__
    return twin


# Whether `vmap`, `torch.func.grad` or their kin are running.
transforming: Callable[[], bool] = torch._C._are_functorch_transforms_active
# What `F.cross_entropy` calls.
cross_entropy: Function = torch._C._nn.cross_entropy_loss
# The functions and the methods as C++ has them, whatever stands in their place.
NATIVE_FUNCTIONS: Any = torch._C._VariableFunctions
NATIVE_METHODS = dir(torch._C.TensorBase)
