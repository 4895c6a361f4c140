"""Both at once on a 2 x 2 grid: its rows share out the batch, and its columns the hidden units.

onemesh run -n 4 examples/global_tensors/data_and_tensor_parallel.py
"""

import copy

import compare
import torch
from torch import nn

import onemesh as om
from onemesh.global_tensor.sbp import broadcast, split

torch.manual_seed(0)
reference = nn.Sequential(nn.Linear(16, 50), nn.GELU(), nn.Linear(50, 4)).double()

grid = om.placement(compare.DEVICE, [[0, 1], [2, 3]])
model = om.to_global(copy.deepcopy(reference), grid, [broadcast, broadcast])
up, _, down = model
om.to_global(up, sbp=[broadcast, split(0)])
down.weight = nn.Parameter(down.weight.to_global(sbp=[broadcast, split(1)]))


def by_rows(data):
    return om.tensor(data, placement=grid, sbp=[split(0), broadcast])


hidden = up(by_rows(torch.zeros(13, 16, dtype=torch.float64)))
if om.global_tensor.rank() == 0:
    print(hidden.picture())

compare.train(model, model, by_rows, by_rows)
compare.report(model, reference)
