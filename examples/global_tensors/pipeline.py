"""Two stages on two placements. `to_global` carries activations forward, and their gradients back.

    onemesh run -n 2 examples/global_tensors/pipeline.py

With more ranks, each stage is also data parallel, and the stages may differ in size.
"""

import copy

import compare
import torch
from torch import nn

import onemesh as om
from onemesh import sbp

torch.manual_seed(0)
reference = nn.Sequential(
    nn.Sequential(nn.Linear(16, 32), nn.Tanh()),
    nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4)),
).double()

ranks = om.placement(compare.DEVICE).ranks
middle = len(ranks) // 2
first = om.placement(compare.DEVICE, ranks[:middle] or ranks)
second = om.placement(compare.DEVICE, ranks[middle:])
model = copy.deepcopy(reference)
om.to_global(model[0], first, sbp.broadcast)
om.to_global(model[1], second, sbp.broadcast)


def forward(x):
    # All ranks run both stages. Outside a stage's placement, a rank only keeps track of shapes.
    return model[1](model[0](x).to_global(second))


compare.train(
    model,
    forward,
    lambda x: om.tensor(x, placement=first, sbp=sbp.split(0)),
    lambda y: om.tensor(y, placement=second, sbp=sbp.split(0)),
)
compare.report(model, reference)
