"""The members of a user's state dict: modules, optimizers, objects with a state of their own, and values."""

import inspect
import random
from collections.abc import Hashable, Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from onemesh.errors import InvalidArgumentError
from onemesh.state.checkpoint.encoding import MAX_DEPTH, fields, is_omegaconf
from onemesh.tensor.sharded import Sharded


@dataclass
class Member:
    """One thing in the state, with the container and key under which it can be replaced."""

    name: str
    value: Any
    container: Any
    key: Any

    @property
    def kind(self) -> str:
        """One of the manifest's kinds."""
        if isinstance(self.value, nn.Module):
            return "module"
        if isinstance(self.value, torch.optim.Optimizer):
            return "optimizer"
        return "object" if _is_stateful(self.value) else "value"

    @property
    def replaceable(self) -> bool:
        """Whether its container takes a new value."""
        return isinstance(self.container, MutableMapping | list) or fields(self.container) is not None

    def replace(self, value: Any) -> None:
        if isinstance(self.container, MutableMapping | list):
            self.container[self.key] = value
        else:
            object.__setattr__(self.container, self.key, value)


_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def _is_stateful(value: Any) -> bool:
    if is_omegaconf(value):
        return False
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return isinstance(value, _GENERATORS) or (not isinstance(value, type) and all(map(callable, methods)))


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, Mapping):  # to walk OmegaConf's would resolve it
        return () if is_omegaconf(value) else value.items()
    return (fields(value) or {}).items()


def _holds_stateful(value: Any, depth: int = 0) -> bool:
    if depth > MAX_DEPTH:
        raise InvalidArgumentError(f"the state is nested over {MAX_DEPTH} deep, or holds itself")
    return any(
        _is_stateful(item) or _holds_stateful(item, depth + 1)
        for _, item in _children(value)
        if not isinstance(item, int | float | str)
    )


def flatten(state: Mapping[str, Any]) -> list[Member]:
    """The state's members. A container with a model in it gives one for each item: `models/0`."""
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise InvalidArgumentError(
            f"the state must be a dict with string keys, but is a {type(state).__name__}: {state!r:.60}",
            hint='pass {"model": model, "opt": opt}',
        )
    if is_omegaconf(state):
        hint = 'pass {"config": config}'
        raise InvalidArgumentError("the state must be a dict, but is a config", hint=hint)
    found: dict[str, Member] = {}

    def walk(container: Any, prefix: str) -> None:
        for key, value in _children(container):
            name = f"{prefix}{key}"
            if not _is_stateful(value) and _holds_stateful(value):
                walk(value, f"{name}/")
            elif name in found:
                raise InvalidArgumentError(f"two members of the state are both called {name!r}")
            else:
                found[name] = Member(name, value, container, key)

    walk(state, "")
    return list(found.values())


def without_scheduler(state: Mapping[str, Any]) -> list[str]:
    """The optimizers that a scheduler has marked with `initial_lr`, but that no object in the state holds."""
    found = flatten(state)
    parts = [each.value for each in found if each.kind == "object"]
    parts += [value for part in parts for value in _attributes(part).values()]  # in a wrapper
    held = {
        id(group)
        for part in parts
        for group in getattr(_attributes(part).get("optimizer"), "param_groups", ())
    }
    return [
        each.name
        for each in found
        if each.kind == "optimizer"
        and any("initial_lr" in group and id(group) not in held for group in each.value.param_groups)
    ]


def _attributes(thing: Any) -> Mapping[str, Any]:
    return getattr(thing, "__dict__", {})


def get_state(holder: Any, trainable_only: bool = False) -> Any:
    """The state of an object or a random generator."""
    if isinstance(holder, torch.Generator | np.random.RandomState):
        return holder.get_state()
    if isinstance(holder, random.Random):
        return holder.getstate()
    if isinstance(holder, np.random.Generator):
        return holder.bit_generator.state
    if trainable_only and "trainable_only" in inspect.signature(holder.state_dict).parameters:
        return holder.state_dict(trainable_only=True)
    return holder.state_dict()


def set_state(holder: Any, state: Any) -> None:
    """The inverse of `get_state`."""
    if isinstance(holder, torch.Generator | np.random.RandomState):
        holder.set_state(state)
    elif isinstance(holder, random.Random):
        holder.setstate(state)
    elif isinstance(holder, np.random.Generator):
        holder.bit_generator.state = state
    else:
        holder.load_state_dict(state)


def module_state(module: nn.Module) -> dict[str, Any]:
    """The state dict, with the live tensors themselves where the module's own `state_dict` allows."""
    if not isinstance(module, nn.Module):
        raise InvalidArgumentError(f"expected a torch.nn.Module, but got a {type(module).__name__}")
    accepted = inspect.signature(module.state_dict).parameters.values()
    if any(each.name == "keep_vars" or each.kind is each.VAR_KEYWORD for each in accepted):
        return module.state_dict(keep_vars=True)
    return module.state_dict()


def is_weight(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a parameter or takes gradients. Only those have to be finite."""
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def identity(tensor: torch.Tensor) -> Hashable:
    """A key that is equal for tied tensors, and alike on all ranks even where a shard is empty."""
    if isinstance(tensor, DTensor | Sharded) or nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return id(tensor)
    if tensor.layout != torch.strided or not (tensor.numel() and tensor.data_ptr()):
        return id(tensor)
    views = (tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg())
    return tensor.device, tensor.data_ptr(), views
