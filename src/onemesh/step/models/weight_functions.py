"""What sharded and half-precision weights both need to take over torch's functions."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from onemesh._torch import wrappers
from onemesh.tensor.rules.table import plain_name

Tensor = torch.Tensor


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They make a tensor of their first argument's shape, and read no other argument's values.
CONVERSIONS = names("""
    to type type_as cpu cuda float double half bfloat16 int long bool contiguous clone detach zeros_like
    ones_like full_like empty_like
""")


@functools.cache
def writes(name: str) -> bool:
    """Whether the function changes its first argument, as `add_` and `__iadd__` do."""
    return name == "__setitem__" or (plain_name(name).endswith("_") and not plain_name(name).endswith("__"))


class _LinearMap(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, function: Callable[[Any], Tensor], adjoint: Callable[[Any], Tensor]
    ) -> Any:
        ctx.adjoint = adjoint
        with wrappers.functions_off():
            return function(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        with wrappers.functions_off():
            return ctx.adjoint(gradient), None, None


def linear_map(x: Tensor, function: Callable[[Any], Tensor], adjoint: Callable[[Any], Tensor]) -> Tensor:
    """`function(x)`, whose backward is `adjoint`: a move such as that from a DTensor to its local tensor."""
    return _LinearMap.apply(x, function, adjoint)  # type: ignore[no-any-return]
