"""Checksums of data, and the checks that all ranks read the same."""

import math
from typing import Any

import numpy as np
import torch
import xxhash

from onemesh._util import pytree
from onemesh._util.seeds import key
from onemesh.errors import InvalidArgumentError
from onemesh.job.comm.agreement import require_same
from onemesh.job.comm.group import Group
from onemesh.tensor.sharded import is_sharded

BY_ITSELF = "a rank that reads a loader by itself does so under `run.alone()`"


def as_bytes(x: torch.Tensor) -> bytes:
    """The elements of a dense tensor of any dtype, on any device."""
    flat = torch.empty(x.numel(), dtype=x.dtype, device="cpu")
    return flat.copy_(x.detach().reshape(-1)).view(torch.uint8).numpy().tobytes()


def digest(data: Any) -> str:
    """A checksum of the tensors, arrays, numbers and strings in a pytree."""
    state = xxhash.xxh3_64()
    for _, leaf in pytree.leaves(data):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not is_sharded(leaf):
            state.update(as_bytes(leaf))
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            state.update(leaf.tobytes())
        elif isinstance(leaf, int | float | str | bytes | np.generic):
            state.update(repr(leaf).encode())
    return state.hexdigest()[:8]


def require_same_settings(group: Group, settings: dict[str, Any], dataset: Any) -> None:
    """Raise unless the ranks' loaders agree, also in some samples of a map-style `dataset` that is given."""
    if group.size == 1:
        return
    checksum = digest(_held(dataset, 64)) if dataset is not None and settings["samples"] else None
    found = group.exchange(settings | {"checksum": checksum}, "loader")
    for name in ("samples", "batch_size", "shuffle", "name", "lanes", "checksum"):
        what = {"samples": "the data set's length", "checksum": "the data set's checksum"}.get(name, name)
        require_same(
            [one.get(name) for one in found],
            f"pass run.loader the same data set, but {what} is",
            "pass the whole data set on every rank; build random data after `om.Run`, "
            "from the generators that it seeds, or from one with a fixed seed",
            InvalidArgumentError,
        )


def require_same_batch(group: Group, place: str, batch: str) -> None:
    """Raise unless all ranks are at this `place` in a loader, and have read a `batch` so described."""
    places, batches = zip(*group.exchange((place, batch), "a loader's next batch"), strict=True)
    require_same(places, "be at the same place in a loader, but they are at", BY_ITSELF)
    hint = "a stream or sampler must not divide itself by rank, nor use an unseeded generator"
    require_same(batches, f"read the same data, but {place} is", hint)


def summarize(dataset: Any) -> int:
    """A number that tells data sets apart: by length, and by the shapes and rough values of a few samples.

    It depends on no name or path. Nor does rounding change it, since the data may come from a model.
    """
    parts: list[object] = [len(dataset) if hasattr(dataset, "__len__") else None]
    for _, leaf in pytree.leaves(_held(dataset, 3) if parts[0] else [])[:24]:
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_meta:
            parts += [tuple(leaf.shape), *map(_rough, leaf.detach().reshape(-1)[:2].tolist())]
        elif isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biuf":
            parts += [leaf.shape, *map(_rough, leaf.reshape(-1)[:2].tolist())]
        elif isinstance(leaf, int | float):
            parts.append(_rough(leaf))
    return key(*parts)


def _rough(value: complex) -> float:
    return float(np.floor(2 * math.asinh(value.real) + 0.37))  # no round number lies on a border


def _held(dataset: Any, count: int, depth: int = 0) -> list[Any]:
    """`count` samples of each thing that a data set holds in memory.

    No sample is read through the data set, since that may open files or draw numbers. Strings that an
    object holds are left out, since paths may differ by machine.
    """
    if isinstance(dataset, torch.Tensor | np.ndarray | list | tuple | range):
        return [dataset[index] for index in probes(len(dataset), count)]
    found = []
    for name, value in getattr(dataset, "__dict__", {}).items():
        if "cache" in name:
            continue
        several = isinstance(value, tuple | list) and name in ("tensors", "datasets")
        for member in value if several else [value]:
            if isinstance(member, torch.utils.data.Dataset) and depth < 4:
                found += _held(member, count, depth + 1)
            elif _is_numeric(member) and hasattr(dataset, "__len__") and len(member) >= len(dataset):
                found += _held(member, count)
    return found


def probes(length: int, count: int) -> list[int]:
    """At most `count` indices, spread over `length`."""
    return list(range(0, length, max(1, length // count))[:count])


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list) and value:
        kinds = torch.Tensor, np.ndarray, int, float
        return all(isinstance(leaf, kinds) for _, leaf in pytree.leaves(value[0]))
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0
