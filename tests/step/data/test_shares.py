from collections.abc import MutableMapping
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import onemesh as om
from onemesh.step.data import row_slicing


def take(batch, total, rows, memory):
    return row_slicing.slice_rows(batch, total, rows, memory)


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 200), st.integers(1, 40))
def test_shares_cover_each_row_once_and_are_even(total, world_size):
    held = [row_slicing.share(total, rank, world_size) for rank in range(world_size)]
    assert [row for share in held for row in share] == list(range(total))
    assert [len(share) for share in held] == [len(part) for part in np.array_split(range(total), world_size)]


@pytest.mark.parametrize("total", [2, 3, 4])
def test_fields_are_told_from_rows_even_if_they_are_as_many(total):
    x, names = torch.arange(total), tuple("abcd"[:total])
    boxes = [{"boxes": torch.ones(5 + row, 4)} for row in range(total)]
    batch = [x, names, {"boxes": boxes, "size": (8, 8), "lambda": torch.tensor(0.3)}]
    assert row_slicing.count(batch) == total
    got_x, got_names, rest = take(batch, total, range(1, 2), {})
    assert (got_x.tolist(), got_names, rest["size"]) == ([1], ("b",), (8, 8))
    assert [len(entry["boxes"]) for entry in rest["boxes"]] == [6]
    assert [part.tolist() for part in take([x] * total, total, range(1), {})] == [[0]] * total


def test_lists_of_ragged_tensors_have_an_entry_per_row():
    images = [torch.ones(3, 5), torch.ones(3, 6)]
    batch = (images, [{"boxes": torch.ones(1, 4)}, {"boxes": torch.ones(7, 4)}])
    assert row_slicing.count(batch) == 2
    mine, targets = take(batch, 2, range(1, 2), {})
    assert ([image.shape for image in mine], len(targets[0]["boxes"])) == ([(3, 6)], 7)


class Wrapped(MutableMapping):
    def __init__(self, **fields):
        self._fields = fields

    def __getitem__(self, name):
        return self._fields[name]

    def __setitem__(self, name, value):
        self._fields[name] = value

    def __delitem__(self, name):
        del self._fields[name]

    def __iter__(self):
        return iter(self._fields)

    def __len__(self):
        return len(self._fields)


class AttrDict(dict):
    def __init__(self, **fields):
        super().__init__(fields)
        self.__dict__ = self


@pytest.mark.parametrize(
    ("kind", "read"), [(Wrapped, lambda part: part["x"]), (AttrDict, lambda part: part.x)]
)
def test_each_part_of_a_scripts_own_mapping_has_its_own_rows(kind, read):
    batch = kind(x=torch.arange(3))
    with om.Run(device="cpu") as run:
        assert [read(part).tolist() for part in run.microbatches(run.split(batch), 1)] == [[0], [1], [2]]
    assert read(batch).tolist() == [0, 1, 2]


def test_a_field_without_rows_is_named():
    with pytest.raises(om.ShapeMismatchError, match=r"batch\['y'\] has the shape \[3, 4\]"):
        take({"x": torch.ones(4), "y": torch.ones(3, 4)}, 4, range(2), {})


def test_earlier_batches_tell_rows_from_fields_that_are_as_many():
    def batch(total):
        images, views = [torch.ones(3, 5)] * total, [torch.ones(total, 4)] * 3
        return {"images": images, "views": views, "classes": ["cat", "dog", "bird"]}

    with pytest.raises(om.ShapeMismatchError, match="either could be the rows"):
        take(batch(3), 3, range(1), {})
    memory = {}
    for total in (4, 3):
        mine = take(batch(total), total, range(1), memory)
        assert [tuple(t.shape) for t in mine["images"] + mine["views"]] == [(3, 5), (1, 4), (1, 4), (1, 4)]
        assert len(mine["classes"]) == 3


def test_an_object_that_cannot_be_cut_is_refused():
    with pytest.raises(om.InvalidArgumentError, match="SimpleNamespace that holds rows"):
        take([torch.ones(4), SimpleNamespace(x=torch.ones(4))], 4, range(2), {})
