"""Read weights under the names that transformers gives them in memory, which its files may not have.

Its own table says which keys are renamed, and which tensors are fused, as Mixtral's experts are.
"""

import copy
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from onemesh.state.checkpoint.grids import Index
from onemesh.state.checkpoint.tensor_io import Stored

Read = Callable[[Stored], torch.Tensor]


def translate(model: nn.Module, stored: Mapping[str, Stored], keys: Mapping[str, Any]) -> dict[str, Stored]:
    """`stored` as `from_pretrained` would see it, for a model whose state dict has `keys`."""
    loading = sys.modules.get("transformers.core_model_loading")  # transformers 4 renames nothing
    if loading is None or not isinstance(model, sys.modules["transformers"].PreTrainedModel):
        return dict(stored)
    table = sys.modules["transformers.conversion_mapping"].get_model_conversion_mapping(model)
    renamings = [entry for entry in table if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in table if isinstance(entry, loading.WeightConverter)]
    found: dict[str, Stored] = {}
    sources: dict[str, dict[str, list[Stored]]] = {}
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, keys)
        if name not in keys or pattern is None:
            found[name if name in keys else key] = stored[key]
        else:
            sources.setdefault(name, {}).setdefault(pattern, []).append(stored[key])
    for name, given in sources.items():
        converter = next(each for each in converters if next(iter(given)) in each.source_patterns)
        convert = functools.partial(_convert, model, converter, name, given)
        outline = convert(lambda each: each.empty("meta"))
        if arranged := _arranged(converter, given):
            found[name] = arranged
            continue
        for key, like in outline.items():
            found[key] = Stored(like.dtype, tuple(like.shape))
            found[key].compute = functools.partial(
                lambda convert, key, read: convert(read)[key], convert, key
            )
    return found


def _convert(
    model: Any, converter: Any, name: str, given: dict[str, list[Stored]], read: Read
) -> dict[str, torch.Tensor]:
    """What one of transformers' converters makes of the tensors that `read` gives for those `given`."""
    converter = copy.deepcopy(converter)
    for pattern, tensors in given.items():
        for each in tensors:
            converter.add_tensor(name, name, pattern, functools.partial(read, each))
    results = converter.convert(name, model=model, config=model.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}


def _arranged(converter: Any, given: dict[str, list[Stored]]) -> Stored | None:
    """The result as pieces, if the converter only stacks and joins. Each rank then reads just its shard."""
    values = [given[pattern] for pattern in converter.source_patterns if pattern in given]
    if len({each.dtype for tensors in values for each in tensors}) > 1:
        return None
    for operation in converter.operations:
        if type(operation).__name__ == "MergeModulelist":
            dim = operation.dim
            values = [[_cat([_unsqueeze(each, dim) for each in tensors], dim)] for tensors in values]
        elif type(operation).__name__ == "Concatenate":
            values = [[_cat([each for tensors in values for each in tensors], operation.dim)]]
        else:
            return None
    return values[0][0] if len(values) == 1 else None


def _unsqueeze(stored: Stored, dim: int) -> Stored:
    dim %= len(stored.shape) + 1

    def wider(index: Index, entry: int) -> Index:
        return (*index[:dim], entry, *index[dim:])

    pieces = [p._replace(start=wider(p.start, 0), shape=wider(p.shape, 1)) for p in stored.pieces()]
    return Stored(stored.dtype, wider(stored.shape, 1), pieces)


def _cat(tensors: list[Stored], dim: int) -> Stored:
    dim, end, pieces = dim % len(tensors[0].shape), 0, []

    def with_entry(index: Index, entry: int) -> Index:
        return (*index[:dim], entry, *index[dim + 1 :])

    for stored in tensors:
        pieces += [p._replace(start=with_entry(p.start, p.start[dim] + end)) for p in stored.pieces()]
        end += stored.shape[dim]
    return Stored(tensors[0].dtype, with_entry(tensors[0].shape, end), pieces)
