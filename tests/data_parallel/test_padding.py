import functools

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import onemesh as om


@pytest.mark.parametrize(
    "convert", [list, tuple, np.array, torch.tensor, lambda sizes: torch.tensor(sizes).int()]
)
def test_masks_mark_the_padding(convert):
    expected = [[False, False, False], [False, True, True], [True, True, True]]
    assert om.make_pad_mask(convert([3, 1, 0])).tolist() == expected
    assert om.make_non_pad_mask(convert([2, 1]), maxlen=3).tolist() == [
        [True, True, False],
        [True, False, False],
    ]


def test_masks_are_made_on_the_device_of_the_lengths(virtual_gpus):
    lengths = torch.tensor([2, 1], device="cuda:1")
    assert om.make_pad_mask(lengths).device == om.make_non_pad_mask(lengths, 4).device == lengths.device


def test_masks_of_no_rows_and_of_a_table_of_lengths():
    assert om.make_pad_mask([], 3).shape == (0, 3)
    assert om.make_pad_mask(torch.ones(2, 4, dtype=torch.long), 3).shape == (2, 4, 3)


@pytest.mark.parametrize(
    ("lengths", "maxlen", "text"),
    [
        ([1.5], None, "integers"),
        ([2, -1], None, "at least 0"),
        ([5], 4, "at least 5"),
        (["a"], None, "integers"),
    ],
)
def test_bad_lengths_are_refused(lengths, maxlen, text):
    with pytest.raises(om.InvalidArgumentError, match=text):
        om.make_pad_mask(lengths, maxlen)


def test_pad_collate_pads_every_dim_through_nests():
    samples = [
        {
            "mel": torch.ones(1, 2),
            "audio": (np.ones(2, np.int16), 2),
            "ids": [7, 8],
            "words": ["a"],
            "no": None,
        },
        {
            "mel": torch.ones(2, 1),
            "audio": (np.ones(1, np.int16), 1),
            "ids": [],
            "words": ["b", "c"],
            "no": None,
        },
    ]
    (batch,) = DataLoader(samples, batch_size=2, collate_fn=functools.partial(om.pad_collate, pad_value=-1))
    assert batch["mel"].tolist() == [[[1, 1], [-1, -1]], [[1, -1], [1, -1]]]
    assert [part.tolist() for part in batch["audio"]] == [[[1, 1], [1, -1]], [2, 1]]
    assert (batch["audio"][0].dtype, batch["ids"].dtype) == (torch.int16, torch.int64)
    assert batch["ids"].tolist() == [[7, 8], [-1, -1]]
    assert (batch["words"], batch["no"]) == ([["a"], ["b", "c"]], [None, None])


def test_pad_collate_is_the_default_where_nothing_is_ragged():
    samples = [
        {"x": torch.randn(2, 3), "y": n, "w": n / 2, "on": n > 0, "z": np.float32(n)} for n in range(3)
    ]
    torch.testing.assert_close(om.pad_collate(samples), default_collate(samples), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("samples", "error", "text"),
    [
        ([], om.InvalidArgumentError, "empty batch"),
        (
            [{"x": torch.ones(2)}, {"x": torch.ones(2, 2)}],
            om.ShapeMismatchError,
            r"sample\['x'\] to have one number",
        ),
        ([{"x": 1}, {"y": 1}], om.ShapeMismatchError, "one structure"),
    ],
)
def test_samples_that_do_not_fit_are_refused(samples, error, text):
    with pytest.raises(error, match=text):
        om.pad_collate(samples)
