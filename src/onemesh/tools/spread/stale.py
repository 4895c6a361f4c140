"""Tensors that the script took from a model's weights, such as a `state_dict`, before those moved."""

import contextlib
import functools
import gc
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from onemesh._torch import changeable
from onemesh._torch.local_parts import local
from onemesh._util.shards import is_shard
from onemesh.errors import UnimplementedError
from onemesh.step.models import shard_aliases

Tensor = torch.Tensor


@contextlib.contextmanager
def following(model: nn.Module) -> Iterator[None]:
    """A block in which the weights get new memory. Shards of them follow; others refuse their next use."""
    weights = [p for p in model.parameters() if p.dim()]
    shards = [(p, shard_aliases.others(p)) for p in weights if is_shard(p)]
    stale = _sharing([p for p in weights if not (is_shard(p) or changeable.is_only_user(p))])
    yield
    for parameter, aliases in shards:
        fitting = [x for x in aliases if x.placements == parameter.placements]  # type: ignore[attr-defined]
        shard_aliases.move(fitting, local(parameter))
        stale += [x for x in aliases if not any(x is one for one in fitting)]
    for x in stale:
        x.__class__ = _refusing(type(x))


def _sharing(weights: list[nn.Parameter]) -> list[Tensor]:
    storages = {id(storage): storage for storage in map(Tensor.untyped_storage, weights)}
    tensors = (x for x in gc.get_objects() if type(x) is Tensor) if storages else ()
    return [x for x in tensors if changeable.has_storage(x) and id(x.untyped_storage()) in storages]


@functools.cache
def _refusing(kind: type) -> Any:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise UnimplementedError(
            "this tensor shared its memory with a weight that `--shard` has moved, so it is out of date",
            hint="take `state_dict()`, `.data` or `detach()` after the model's first call, or clone it",
        )

    return type(kind.__name__, (kind,), {"__slots__": (), "__torch_function__": classmethod(refuse)})
