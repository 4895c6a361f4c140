"""Make a module's parameters and buffers global, or change their layout."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from onemesh.errors import PlacementError
from onemesh.global_tensor.core import GlobalTensor, convert
from onemesh.global_tensor.sbp import summed

M = TypeVar("M", bound=nn.Module)

_replaced = WeakIdKeyDictionary()
"""For each local parameter that was replaced: its name, and weak references to its module and successor."""


def replace_tensors(module: M, lay_out: Callable[[dict[str, torch.Tensor]], Sequence[torch.Tensor]]) -> M:
    """Put `lay_out`'s results in place of the tensors, which it gets by name. Tied ones stay tied.

    A tensor that is global already remains the same object, since modules outside this one may share it.
    """
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    names: dict[int, str] = {}
    distinct = {name: tensor for name, tensor in named if names.setdefault(id(tensor), name) == name}
    replacements = {}
    with torch.no_grad():
        for (name, old), new in zip(distinct.items(), lay_out(distinct), strict=True):
            if isinstance(old, GlobalTensor):
                new = old if new is old else _change_in_place(old, new)
            elif isinstance(old, nn.Parameter):
                new = nn.Parameter(new, old.requires_grad)
                owner = module.get_submodule(name.rpartition(".")[0])
                _replaced[old] = name, weakref.ref(owner), weakref.ref(new)
                _watch_optimizers()
            replacements[id(old)] = new
    for name, old in named:
        path, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(path), attribute, replacements[id(old)])
    return module


def check_ties(name: str, tensor: torch.Tensor) -> None:
    """Raise if another module shared this local parameter, and now has a global one in its place."""
    if tensor in _replaced:
        _, owner, successor = _replaced[tensor]
        if (module := owner()) is not None and any(each is successor() for each in module.parameters()):
            raise PlacementError(
                f"`{name}` is tied to a parameter of a {type(module).__name__} that an earlier to_global "
                "made global, and this call would untie them",
                hint="call `to_global` first on a module that holds both, and then on its parts",
            )


def _change_in_place(old: GlobalTensor, new: Any) -> GlobalTensor:
    grad = old.grad if old.is_leaf else None
    old.data = new
    if isinstance(grad, GlobalTensor):
        old.grad = convert(grad, summed(new.sbp), new._layout.mesh)
    return old


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_replaced)


def _refuse_replaced(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Raise if an optimizer holds replaced parameters: it would train nothing, with no error."""
    for group in optimizer.param_groups if _replaced else ():
        for parameter in group["params"]:
            if parameter in _replaced and parameter.grad is None and parameter.requires_grad:
                name = _replaced[parameter][0]
                raise PlacementError(
                    f"this optimizer holds `{name}` as it was before to_global replaced it",
                    hint="make the optimizer after the model's `to_global`",
                )
