"""Make one device's batch from the samples that each rank has read, whatever the collate function does.

The ranks send each other their samples, and each collates all. Large tensors stay behind: the function gets
them sharded, with one owner each, so that stacking, padding and joining them moves nothing.
"""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from onemesh._util.fields import fields, map_fields
from onemesh._util.nest import PerRow
from onemesh._util.wording import by_rank
from onemesh.errors import InvalidArgumentError, ShapeMismatchError
from onemesh.tensor.axis import Axis
from onemesh.tensor.owners import Kind, Owners, Placement
from onemesh.tensor.sharded import from_local

Tensor = torch.Tensor

_CALL = "a loader's next batch"
_LARGE, _LARGE_INDICES = 4 << 10, 64 << 10  # bytes. Collate functions often read tokens, and seldom pixels


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.large: list[Tensor] = []
        self.classes: dict[str, type] = {}

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, type) and "<locals>" in obj.__qualname__:  # the other ranks' samples show it too
            self.classes[obj.__qualname__] = obj
            return obj.__qualname__
        if type(obj) is not Tensor or obj.layout != torch.strided:
            return None
        if obj.ndim and obj.nbytes >= (_LARGE_INDICES if obj.dtype in (torch.int32, torch.int64) else _LARGE):
            self.large.append(obj)
            return obj.dtype, tuple(obj.shape), obj.device.type, len(self.large) - 1
        data = obj.detach().cpu().contiguous().view(-1).as_strided((obj.numel(),), (1,)).view(torch.uint8)
        return obj.dtype, tuple(obj.shape), obj.device.type, data.numpy().tobytes()


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, own: _Packer, axis: Axis, sender: int) -> None:
        super().__init__(io.BytesIO(data))
        self._own, self._axis, self._sender = own, axis, sender

    def persistent_load(self, pid: Any) -> Any:
        if isinstance(pid, str):
            return self._own.classes[pid]
        dtype, shape, device, held = pid
        if isinstance(held, bytes):
            flat = (
                torch.frombuffer(bytearray(held), dtype=dtype)
                if held
                else torch.empty(0, dtype=dtype, device="cpu")
            )
            return flat.view(shape).to(device)
        mine = self._sender == self._axis.rank
        local = self._own.large[held] if mine else torch.empty(0, *shape[1:], dtype=dtype, device=device)
        return from_local(local, self._axis, Placement(0, Owners.item(shape[0], self._sender)))


def _exchange(axis: Axis, mine: Any) -> list[Any]:
    """What each rank has, with its large tensors sharded."""
    packer = _Packer(file := io.BytesIO())
    try:
        packer.dump(mine)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InvalidArgumentError(
            f"each rank must collate all samples, but these cannot be sent to the others: {error}",
            hint="pass `whole_batch=True`, so that each reads them all; or if the function keeps samples apart, "
            "`collate_fn=om.local_map(collate)`",
        ) from error
    return [
        _Unpacker(data, packer, axis, rank).load()
        for rank, data in enumerate(axis.group.exchange(file.getvalue(), _CALL))
    ]


def _in_order(axis: Axis, rows: Owners, lists: Sequence[Sequence[Any]]) -> list[Any]:
    """The entries of all rows, from each rank's for its own. A rank without rows has read a filler."""
    ranks = axis.held(rows).each()
    places = np.empty(rows.size, np.int64)
    places[np.argsort(ranks, kind="stable")] = np.concatenate(
        [np.arange(count) for count in axis.held(rows).counts]
    )
    return [
        lists[rank][place % len(lists[rank])]
        for rank, place in zip(ranks.tolist(), places.tolist(), strict=True)
    ]


def all_samples(axis: Axis, rows: Owners, mine: Sequence[Any]) -> list[Any]:
    """The samples of all `rows`, from this rank's."""
    return _in_order(axis, rows, _exchange(axis, list(mine)))


def joined(axis: Axis, rows: Owners, mine: Any, alike: bool) -> Any:
    """The batch, from what each rank has collated of its own rows. If they are known to be `alike`, with no call."""
    held = axis.held(rows)
    count = max(held.count, 1)

    def has_items(node: Any) -> bool:
        if isinstance(node, PerRow) or not isinstance(node, list | tuple) or hasattr(node, "_fields"):
            return isinstance(node, PerRow)
        columns = any(
            isinstance(entry, list | tuple) and len(entry) == count and not fields(entry) for entry in node
        )
        return (
            len(node) == count
            and not columns
            and not any(x.shape[:1] == (count,) for x in fields(node).values())
        )

    def is_leaf(node: Any) -> bool:
        return has_items(node) or isinstance(node, np.ndarray)

    found: list[Any] = []
    map_fields(lambda leaf: found.append(leaf) or leaf, mine, is_leaf)  # type: ignore[func-returns-value]
    outline = [(tuple(x.shape), x.dtype) if isinstance(x, Tensor) and x.ndim else x for x in found]
    everyone = [outline] * axis.size if alike else _exchange(axis, outline)
    if len(set(map(len, everyone))) > 1:
        raise ShapeMismatchError(
            f"the ranks must collate batches of one structure, but their fields number {by_rank(list(map(len, everyone)))}",
            hint="give all samples the same keys, and put a list with an item for each row into an `om.PerRow`",
        )
    leaves = iter(
        [_leaf(axis, rows, leaf, [each[at] for each in everyone], alike) for at, leaf in enumerate(found)]
    )
    return map_fields(lambda _: next(leaves), mine, is_leaf)


def _leaf(axis: Axis, rows: Owners, mine: Any, everyone: list[Any], alike: bool) -> Any:
    held = axis.held(rows)
    if isinstance(mine, np.ndarray):
        return np.stack(_in_order(axis, rows, everyone)) if mine.ndim else mine
    if not isinstance(mine, Tensor):
        return type(mine)(_in_order(axis, rows, everyone))
    if not mine.ndim:
        return everyone[0]
    shapes, dtypes = zip(*everyone, strict=True)
    if len({shape[1:] for shape in shapes}) > 1 or len(set(dtypes)) > 1:
        kinds = [f"{list(shape)} in {dtype}" for shape, dtype in everyone]
        raise ShapeMismatchError(
            f"the rows of a batch must be alike but for dim 0, but a field is {by_rank(kinds)}",
            hint="pad the samples in a `collate_fn`, without `om.local_map`, so that it sees all of them",
        )
    counts = [shape[0] * bool(count) for shape, count in zip(shapes, held.counts, strict=True)]
    if not (alike or (len(set(shapes)) == 1 and len(mine) == max(held.count, 1))) and counts != held.counts:
        if not held.in_order:
            raise ShapeMismatchError(
                f"microbatches need a row for each sample, but a field of {held.counts} samples has {counts}",
                hint="leave out `om.local_map`, so that the loader can collate each part by itself",
            )
        rows = Owners.of(counts, None, Kind.JOINED)
    return from_local(mine if held.count else mine[:0], axis, Placement(0, rows))
