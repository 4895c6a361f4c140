"""`x.data = y` for a shard.

In torch, `x` then has the memory of `y`, and an earlier `x.data` keeps the old values. FSDP2 needs a shard's
memory to stay, so the values are copied into it, and the aliases are pointed elsewhere instead.
"""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from onemesh._torch import local_parts
from onemesh._torch.local_parts import local

Tensor = torch.Tensor


def note(x: Tensor, alias: Tensor) -> None:
    """Remember that `alias` is `x.data` or `x.detach()`."""
    _group(x).update({x: None, alias: None})


def others(x: Tensor) -> list[Tensor]:
    """The aliases of `x` that are alive."""
    return [one for one in _group(x) if one is not x]


def separate(x: Tensor) -> None:
    """Before `x` gets other values: its aliases keep these."""
    if aliases := others(x):
        move(aliases, local(x).detach().clone())


def join(x: Tensor, value: Tensor) -> None:
    """After `x` has got the values of `value`, which is laid out alike: both are one memory from now on."""
    group = [value, *others(value)]
    if not any(isinstance(one, torch.nn.Parameter) for one in group):
        move(group, local(x))


def move(aliases: list[Tensor], memory: Tensor) -> None:
    """Give some DTensors other local memory."""
    for alias in aliases:
        _group(alias).pop(alias, None)
        local_parts.point_at(alias, memory.detach())
        _group(alias)[alias] = None


def _group(x: Tensor) -> Any:
    """The tensors that show the same values as `x`, as keys."""
    mine = local(x)
    groups = vars(mine.untyped_storage()).setdefault("_onemesh_aliases", {})
    if (place := (mine.storage_offset(), x.shape, x.stride())) not in groups:
        groups[place] = WeakIdKeyDictionary()
    return groups[place]
