"""Notice that reading some rows has changed a data set, and undo that.

    def __getitem__(self, index):
        if is_damaged(index):
            self.bad.append(index)  # only the rank that reads this row would know

Once that is undone, every rank can read the whole batch, and make all its changes in one device's order.
"""

import collections
import contextlib
import functools
import numbers
import sys
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from onemesh._util import callsite
from onemesh.step.data import introspection

_SMALL = 256  # entries. Of a larger container only the length and the entries of the rows are saved.
_MOST_ENTRIES = 4096  # in all, since a snapshot is taken for each batch
_SEQUENCES = (list, collections.deque, set)


class Snapshot:
    """The attributes and containers of a data set before it reads some `indices`.

    A library's objects, such as tokenizers and open files, are left out: they could not be put back safely.

    Attributes:
        large: The containers that are saved only in part.
    """

    def __init__(self, dataset: Any, indices: Iterable[Any]) -> None:
        rows = [int(index) for index in indices if isinstance(index, numbers.Integral) and int(index) >= 0]
        self._saved: dict[int, _Saved] = {}
        todo, room = collections.deque([(getattr(dataset, "__dict__", None), True)]), _MOST_ENTRIES
        while todo and room > 0:
            thing, descends = todo.popleft()
            if type(thing) is tuple and descends:
                todo += ((member, True) for member in thing[:_SMALL])
            elif (container := _container_of(thing)) is not None and id(container) not in self._saved:
                saved = self._saved[id(container)] = _Saved(container, rows)
                room -= len(saved.values) + 1
                if descends and not isinstance(container, np.ndarray):
                    # A sample may be changed in place, but what it holds is not searched.
                    todo += ((x, saved.is_complete) for x in saved.values if type(x) not in (int, float, str))
        self.large = [saved.container for saved in self._saved.values() if not saved.is_complete]

    def undo(self) -> list[bool]:
        """Put back the containers that have changed. For each of them: whether that could be done."""
        return [saved.restore() for saved in self._saved.values() if saved.has_changed()]


class _Saved:
    """A shallow copy of a list, a deque, a set, a dict or an array, or of its entries at some rows."""

    def __init__(self, container: Any, rows: list[int]) -> None:
        self.container, self._length, self._rows = container, len(container), rows
        self.is_complete = (container.size if isinstance(container, np.ndarray) else self._length) <= _SMALL
        self._keys, self.values = self._read()

    def _read(self) -> tuple[Sequence[Any], list[Any]]:
        x = self.container
        if isinstance(x, dict):
            keys = list(x) if self.is_complete else [row for row in self._rows if row in x]
            return keys, [dict.get(x, key) for key in keys]  # a subclass may act on a look-up
        if self.is_complete:
            return range(len(x)), list(x)
        has_rows = isinstance(x, list) or getattr(x, "ndim", 0) == 1
        keys = [row for row in self._rows if row < self._length] if has_rows else []
        return keys, [x[key] for key in keys]

    def has_changed(self) -> bool:
        """An entry that was replaced by an equal one is no change."""
        if len(self.container) != self._length:
            return True
        keys, values = self._read()
        with contextlib.suppress(Exception):  # `==` on tensors gives no bool
            if keys == self._keys and values == self.values:
                return False
        pairs = zip(self.values, values, strict=False)
        return keys != self._keys or any(a is not b and fingerprint(a) != fingerprint(b) for a, b in pairs)

    def restore(self) -> bool:
        """False if entries are gone that were not saved."""
        x = self.container
        if self.is_complete and not isinstance(x, np.ndarray):
            x.clear()
        elif len(x) < self._length:
            return False
        if self.is_complete and isinstance(x, _SEQUENCES):
            (x.update if isinstance(x, set) else x.extend)(self.values)
            return True
        while len(x) > self._length and not isinstance(x, set):  # adding to a set again does no harm
            x.popitem() if isinstance(x, dict) else x.pop()
        for key, value in zip(self._keys, self.values, strict=True):
            x[key] = value
        return True


def fingerprint(thing: Any) -> int:
    """A number from samples of all that `thing` holds, which is alike in all processes."""
    return introspection.fingerprint(introspection.reach(thing, "", code=False))


def _container_of(thing: Any) -> Any:
    """What holds the state of `thing`: itself, its `__dict__`, or an array over its memory. Else None."""
    if type(thing) is torch.Tensor and thing.is_cpu:
        with contextlib.suppress(TypeError, RuntimeError):  # NumPy lacks its dtype, or it has a gradient
            thing = thing.numpy()
    if isinstance(thing, np.ndarray):
        if thing.size <= _SMALL:
            thing = thing.reshape(-1)  # a copy if it is not contiguous, in which nothing changes
        return thing if thing.flags.writeable and not thing.dtype.names else None
    if isinstance(thing, (dict, *_SEQUENCES)):
        return thing
    return getattr(thing, "__dict__", None) if _is_the_users(type(thing)) else None  # type: ignore[arg-type]


@functools.cache
def _is_the_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    in_script = kind.__module__ == "__main__" or (file and callsite.owner(file) is callsite.Owner.USER)
    return bool(in_script) or issubclass(kind, Dataset | SimpleNamespace)
