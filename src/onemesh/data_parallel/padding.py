"""Pad sequences of different lengths, and mask the padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from onemesh._util import pytree
from onemesh.errors import InvalidArgumentError, ShapeMismatchError

Lengths = torch.Tensor | Sequence[int] | np.ndarray[Any, Any]


def make_pad_mask(lengths: Lengths, maxlen: int | None = None) -> torch.Tensor:
    """A mask that is True at the padding after each sequence.

    Args:
        lengths: Each sequence's length. The mask is made on their device.
        maxlen: The padded length; by default the greatest of `lengths`. In a replica, pass the padded
            tensor's own length, as its rows may not include the batch's longest.

    Returns:
        A bool tensor of shape `[*lengths.shape, maxlen]`.

    Example:
        ```py
        om.make_pad_mask([3, 1])  # [[False, False, False], [False, True, True]]
        ```
    """
    sizes = lengths if isinstance(lengths, torch.Tensor) else as_tensor(np.array(lengths))
    if not isinstance(sizes, torch.Tensor):
        raise InvalidArgumentError(f"expected lengths that are integers, but got {lengths!r:.80}")
    if sizes.numel() and (sizes.is_floating_point() or sizes.is_complex() or sizes.dtype == torch.bool):
        raise InvalidArgumentError(
            f"expected lengths that are integers, but got {sizes.dtype}", hint="convert them with .long()"
        )
    shortest, longest = torch.stack(tuple(sizes.aminmax())).tolist() if sizes.numel() else (0, 0)
    if shortest < 0:
        raise InvalidArgumentError(f"expected lengths of at least 0, but got {shortest}")
    if maxlen is not None and maxlen < longest:
        raise InvalidArgumentError(
            f"expected a maxlen of at least {longest}, the greatest length, but got {maxlen}",
            hint="if the sequences were cut or subsampled, change their lengths too",
        )
    return torch.arange(longest if maxlen is None else maxlen, device=sizes.device) >= sizes.unsqueeze(-1)


def make_non_pad_mask(lengths: Lengths, maxlen: int | None = None) -> torch.Tensor:
    """A mask that is True within each sequence: the opposite of `make_pad_mask`, with its arguments."""
    return ~make_pad_mask(lengths, maxlen)


def pad_to_largest(
    tensors: Sequence[torch.Tensor], pad_value: float, what: str, keep_dim: int | None = None
) -> list[torch.Tensor]:
    """Pad the end of every dim but `keep_dim` to its greatest size among `tensors`."""
    shapes = [list(tensor.shape) for tensor in tensors]
    if len({len(shape) for shape in shapes}) > 1:
        odd = next(shape for shape in shapes if len(shape) != len(shapes[0]))
        raise ShapeMismatchError(
            f"expected {what} to have one number of dims, but got shapes {shapes[0]} and {odd}",
            hint="a squeeze() without a dim drops every dim of size 1; name the dim",
        )
    largest = [max(sizes) for sizes in zip(*shapes, strict=True)]
    padded = []
    for tensor, shape in zip(tensors, shapes, strict=True):
        missing = [most - size for most, size in zip(largest, shape, strict=True)]
        if keep_dim is not None:
            missing[keep_dim] = 0
        ends = [amount for extra in reversed(missing) for amount in (0, extra)]
        padded.append(torch.nn.functional.pad(tensor, ends, value=pad_value) if any(ends) else tensor)
    return padded


def pad_collate(batch: Sequence[Any], pad_value: float = 0) -> Any:
    """A `collate_fn` like the default one, which pads tensors and arrays at the end of each dim.

    Args:
        batch: Samples: tensors, arrays, numbers, strings, or pytrees of them. A list of numbers is a
            sequence.
        pad_value: What to pad with. Bind it with `functools.partial`.

    Returns:
        One sample's structure, with a tensor for each tensor, array and number, and a list for all else.

    Example:
        ```py
        samples = [{"mel": torch.ones(n, 80), "frames": n} for n in (170, 303)]
        om.pad_collate(samples)["mel"].shape  # [2, 303, 80]
        ```
    """
    if not len(batch):
        raise InvalidArgumentError("expected at least one sample, but got an empty batch")
    return _collate(list(batch), pad_value, "sample")


def _collate(values: list[Any], pad_value: float, path: str) -> Any:
    if all(isinstance(value, list) for value in values):
        items = [item for value in values for item in value]
        if items and all(isinstance(item, int | float | np.number) for item in items):
            values = list(_numbers(items).split([len(value) for value in values]))
        elif items and all(isinstance(item, str) for item in items):
            return values
    members = same_members(values, path, "samples")
    if members is not None:
        collated = {key: _collate(column, pad_value, f"{path}[{key!r}]") for key, column in members.items()}
        return pytree.rebuild(values[0], collated)
    if all(isinstance(value, int | float) for value in values):
        return _numbers(values)
    tensors = [as_tensor(value) for value in values]
    if all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        return default_collate(pad_to_largest(tensors, pad_value, path))  # in a worker, into shared memory
    return values


def _numbers(numbers: list[Any]) -> torch.Tensor:
    """Numbers as one tensor; floats keep their 64 bits, as in the default `collate_fn`."""
    return torch.from_numpy(np.array(numbers))


def as_tensor(value: Any) -> Any:
    """A NumPy array or scalar of numbers as a tensor; anything else as it is."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        # A copy, since torch takes no read-only array, negative stride or foreign byte order.
        return torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("="), order="C"))
    return value


def same_members(values: list[Any], path: str, owners: str) -> dict[Any, list[Any]] | None:
    """For containers of one structure, each key's values; None if they are no containers."""
    members = [pytree.children(value) for value in values]
    if all(found is None for found in members):
        return None
    keys = [None if found is None else set(found) for found in members]
    for value, found in zip(values, keys, strict=True):
        if found != keys[0]:
            raise ShapeMismatchError(
                f"expected all {owners} to have one structure, "
                f"but {path} is {_outline(values[0])} in one and {_outline(value)} in another",
                hint="give each the same keys and members, with None where there is no value",
            )
    return {key: [found[key] for found in members if found is not None] for key in members[0] or {}}


def _outline(value: Any) -> str:
    members = pytree.children(value)
    kind = "None" if value is None else f"a {type(value).__name__}"
    if members is None:
        return kind
    return f"{kind} of {len(members)}" if isinstance(value, list | tuple) else f"{kind} with {list(members)}"
