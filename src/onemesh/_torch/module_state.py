"""What checkpoints and averages need to know of a module, and `nn.Module` does not tell in public."""

import itertools
import operator
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

_WRAPPERS = re.compile(r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module)\.")
_ONLY_COPY = ("torch.nn.modules.", "torch.distributed.fsdp.")


def plain_names(names: Iterable[str]) -> list[str]:
    """The names without what `torch.compile`, activation checkpointing and DDP add to them."""
    plain = [_WRAPPERS.sub("", name) for name in names]
    while plain and all(name.startswith("module.") for name in plain):
        plain = [name.removeprefix("module.") for name in plain]
    return plain


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The dict in which a module keeps its buffers. `buffers()` is too slow to call in every step."""
    return module._buffers


def persistent_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The live parameters and persistent buffers, under all their names. `state_dict` would run its hooks."""
    found: dict[str, torch.Tensor] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                found[f"{path}.{name}" if path else name] = tensor
    return found


class ChangeDetector:
    """Tells whether a model has gained, lost or replaced a tensor or submodule, far faster than a walk."""

    def __init__(self, model: nn.Module) -> None:
        found: list[Any] = [each for m in model.modules() for each in (m._parameters, m._buffers, m._modules)]
        registries = [each for each in found if isinstance(each, dict)]
        self._empty = [each for each in registries if not each]
        # The last member is a sentinel, which comes at another place if the number of the others has changed.
        self._views = [*(each.values() for each in registries if each), [object()]]
        self._members = list(itertools.chain.from_iterable(self._views))

    def changed(self) -> bool:
        """Whether that has happened since this object was made."""
        members = itertools.chain.from_iterable(self._views)
        return any(self._empty) or not all(map(operator.is_, members, self._members))


def customises_loading(model: nn.Module) -> bool:
    """Whether `load_state_dict` does more than copy, so that a load has to call it. Its hooks are private."""
    for module in model.modules():
        pre_hooks = [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]
        steps = [type(module).load_state_dict, type(module)._load_from_state_dict]
        for step in (*steps, *pre_hooks, *module._load_state_dict_post_hooks.values()):
            if not (getattr(step, "__module__", None) or "").startswith(_ONLY_COPY):
                return True
    return False
