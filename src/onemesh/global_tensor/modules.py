"""Replace a module's parameters and buffers by global tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from onemesh.errors import PlacementError

M = TypeVar("M", bound=nn.Module)

_replaced = WeakIdKeyDictionary()


def replace_tensors(module: M, convert: Callable[[dict[str, torch.Tensor]], Sequence[torch.Tensor]]) -> M:
    """Put `convert`'s results in place of the tensors, which it gets by name. Tied ones stay tied."""
    seats = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    names: dict[int, str] = {}
    distinct = {name: tensor for name, tensor in seats if names.setdefault(id(tensor), name) == name}
    replacements = {}
    with torch.no_grad():
        for (name, old), new in zip(distinct.items(), convert(distinct), strict=True):
            if new is not old and isinstance(old, nn.Parameter):
                new = nn.Parameter(new, old.requires_grad)
                _replaced[old] = name
                _watch_optimizers()
            replacements[id(old)] = new
    for name, old in seats:
        path, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(path), attribute, replacements[id(old)])
    return module


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_replaced)


def _refuse_replaced(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """An optimizer that holds the old parameters would train nothing, in silence."""
    for group in optimizer.param_groups if _replaced else ():
        for parameter in group["params"]:
            if parameter in _replaced and parameter.grad is None and parameter.requires_grad:
                raise PlacementError(
                    f"this optimizer holds `{_replaced[parameter]}` as it was before to_global replaced it",
                    hint="make the optimizer after the model's `to_global`",
                )
