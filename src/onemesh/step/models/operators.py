"""Tell kinds of torch's functions by name, be they `torch.add`, `Tensor.add_` or `+`."""

import functools

import torch

from onemesh.tensor import rules
from onemesh.tensor.rules.table import plain_name


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They make a tensor of their first argument's shape, and read no other argument's values.
CONVERSIONS = names("""
    to type type_as cpu cuda float double half bfloat16 int long bool contiguous clone detach zeros_like
    ones_like full_like empty_like
""")


@functools.cache
def writes(name: str) -> bool:
    """Whether the function changes its first argument."""
    return name == "__setitem__" or (plain_name(name).endswith("_") and not plain_name(name).endswith("__"))


def is_pointwise(name: str) -> bool:
    """Whether each element of the result comes from the operands' elements at its place, with no draw."""
    return name in ("where", "logsigmoid") or (rules.is_pointwise(name) and name not in ("max", "min"))


@functools.cache
def is_view(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    return any(getattr(packet, overload).is_view for overload in getattr(packet, "overloads", list)())
