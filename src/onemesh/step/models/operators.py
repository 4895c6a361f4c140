"""Tell kinds of torch's functions by name, be they `torch.add`, `Tensor.add_` or `+`."""

import functools
from collections.abc import Iterator
from typing import Any

import torch


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ALIASES = {
    "truediv": "div",
    "floordiv": "div",
    "mod": "remainder",
    "invert": "bitwise_not",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
}
_ELEMENTWISE = {"hardswish", "leaky_relu", "logsigmoid", "masked_fill", "where", "zero", "fill", "copy"}
CONVERSIONS = names("""
    to type type_as cpu cuda float double half bfloat16 int long bool contiguous clone detach zeros_like
    ones_like full_like empty_like
""")
"""They make a tensor of their first argument's shape, and read no other argument's values."""


@functools.cache
def writes(name: str) -> bool:
    """Whether the function changes its first argument."""
    if name.startswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and is_pointwise(f"__{name[3:]}"))
    return name.endswith("_")


@functools.cache
def is_pointwise(name: str) -> bool:
    """Whether each element of the result comes from the operands' elements at its place, with no draw."""
    bare = name.strip("_")
    spellings = [bare, bare[1:]] if name.startswith(("__r", "__i")) else [bare]
    for each in (_ALIASES.get(each, each) for each in spellings):
        packet = getattr(torch.ops.aten, each, None) if each else None
        overloads = set(getattr(packet, "overloads", list)()) & {
            "default",
            "Tensor",
            "Scalar",
            "Tensor_Scalar",
        }
        tags = {tag for overload in overloads for tag in getattr(packet, overload).tags}
        if each in _ELEMENTWISE or (
            torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
        ):
            return True
    return False


@functools.cache
def is_view(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    return any(getattr(packet, overload).is_view for overload in getattr(packet, "overloads", list)())


def tensors(values: Any) -> Iterator[torch.Tensor]:
    """The tensors among a function's arguments, also in lists."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors(value)
