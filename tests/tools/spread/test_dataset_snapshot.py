"""What reading some rows has changed in a data set is found, and undone."""

import collections
import copy
import logging

import numpy as np
import pytest
import torch

from onemesh.tools.spread.dataset_snapshot import Snapshot


class Rows:
    def __init__(self):
        self.count, self.bad, self.seen, self.recent = 0, [1], {2}, collections.deque([3], 1)
        self.order, self.pair = collections.OrderedDict(a=1, b=2), ([], np.zeros((2, 2)))
        self.samples = [{"label": at} for at in range(1000)]
        self.cache, self.flags = dict.fromkeys(range(500), 0), torch.zeros(1000)
        self.labels, self.shape, self.log = np.full(1000, np.nan), [3, 4], logging.Logger("rows")


@pytest.mark.parametrize(
    "change",
    [
        "rows.count += 1",
        "rows.new = torch.ones(2)",
        "rows.bad.insert(0, 7)",
        "rows.bad.pop()",
        "rows.seen.add(7)",
        "rows.recent.append(7)",
        "rows.order.move_to_end('a')",
        "rows.pair[0].append(7)",
        "rows.pair[1][1, 1] = 7",
        "rows.samples[7] = None",
        "rows.samples[7]['image'] = np.ones(3)",
        "rows.samples.append(7)",
        "rows.cache[7] += 1",
        "rows.cache['key'] = 7",
        "rows.flags[7] = 1",
        "rows.labels[7] = 1",
    ],
)
def test_a_change_is_undone(change):
    rows = Rows()
    expected, snapshot = copy.deepcopy(vars(rows) | {"log": None}), Snapshot(rows, [7, "name"])
    exec(change)
    assert snapshot.undo() == [True]
    np.testing.assert_equal(*(as_plain(each) for each in (vars(rows) | {"log": None}, expected)))


def as_plain(state):
    return state | {"order": list(state["order"].items()), "flags": state["flags"].numpy()}


def test_an_equal_value_or_a_librarys_cache_is_no_change():
    snapshot = Snapshot(rows := Rows(), [7])
    rows.shape, rows.flags = [3, 4], torch.zeros(1000)
    rows.log.isEnabledFor(logging.INFO)
    assert snapshot.undo() == []


def test_a_removal_from_a_large_list_cannot_be_undone():
    snapshot = Snapshot(rows := Rows(), [7])
    del rows.samples[7]
    assert snapshot.undo() == [False]
