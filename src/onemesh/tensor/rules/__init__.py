"""The rules: for each function that has one, how it runs on shards. `table` says what a rule is."""

import functools
from collections.abc import Callable

import torch

from onemesh._torch import functions
from onemesh.tensor.rules import (  # noqa: F401  (they enter their rules)
    aten_layers,
    batch_norm,
    draws,
    flash_and_liger,
    indexing,
    joins,
    layers,
    losses,
    pointwise,
    products,
    reductions,
    selections,
    views,
)
from onemesh.tensor.rules.aten import for_operator, is_elementwise
from onemesh.tensor.rules.pointwise import is_pointwise
from onemesh.tensor.rules.table import PYTHON, RULES, Answer, Function

__all__ = ["PYTHON", "find", "for_operator", "is_elementwise", "is_pointwise", "trusts_operator"]


@functools.lru_cache(4096)
def find(func: Function) -> Callable[..., Answer] | None:
    """The rule for a function."""
    if func in PYTHON:
        return PYTHON[func]
    name = functions.native_name(func)
    if name is None or (name in RULES and not name.startswith("aten::")):
        return RULES.get(name or "")
    bare = name.removeprefix("aten::")
    if bare in ("_to_copy", "detach", "alias"):
        return pointwise.convert
    # Some overloads of `max` and `where` are elementwise, and others are not.
    is_tagged = torch.Tag.pointwise in getattr(func, "tags", ()) and bare != "equal"
    return pointwise.each if is_tagged or trusts_operator(bare) else None


def trusts_operator(name: str) -> bool:
    """Whether the rule of an aten operator is sure to fit. Rules are written for Python's signatures."""
    return name in ("_to_copy", "detach", "alias") or (is_pointwise(name) and name not in RULES)
