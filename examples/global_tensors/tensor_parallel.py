"""An MLP split by columns, then by rows. Its hidden activations stay split, and one sum joins the output.

onemesh run -n 2 examples/global_tensors/tensor_parallel.py
"""

import copy

import compare
import torch
from torch import nn

import onemesh as om
from onemesh import sbp

torch.manual_seed(0)
reference = nn.Sequential(nn.Linear(16, 50), nn.GELU(), nn.Linear(50, 4)).double()

placement = om.placement(compare.DEVICE)
model = om.to_global(copy.deepcopy(reference), placement, sbp.broadcast)
up, _, down = model
# A Linear's weight is [outputs, inputs]: the first layer splits its outputs, and the second its inputs.
om.to_global(up, sbp=sbp.split(0))
down.weight = nn.Parameter(down.weight.to_global(sbp=sbp.split(1)))
if om.global_tensor.rank() == 0:
    print(up.weight.picture(), down.weight.picture(), sep="\n")


def everywhere(data):
    return om.tensor(data, placement=placement, sbp=sbp.broadcast)


compare.train(model, model, everywhere, everywhere)
compare.report(model, reference)
