"""Split layers, half-precision gathers and offloading on a GPU, which the ranks share."""

import contextlib
import sys

import jobs
import pytest
import torch
from ranks import distance

import onemesh as om

SCRIPT = """
import warnings, torch, torch.nn.functional as F, onemesh as om
from torch import nn

warnings.filterwarnings("ignore", ".*attention dropout")

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        q, k, v = self.qkv(x).view(len(x), 3, 3, 2, 4).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=0.2 * (x.dtype == torch.float64))
        return x + self.out(F.dropout(mixed.transpose(1, 2).flatten(2), 0.2))

found = []
for dtype, offload in (torch.float64, False), (torch.float64, True), (torch.float32, True):
    run = om.Run(device="cuda", precision="bf16" if dtype == torch.float32 else "fp32")
    model = nn.Sequential(Block(), Block()).to(dtype)
    model[1].unused = nn.Parameter(torch.ones(4, dtype=dtype))
    run.model(model, shard=True, offload=offload, recompute=offload)
    opt, figures = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5), []
    for x in run.loader(torch.randn(8, 3, 8, dtype=dtype), 3):
        opt.zero_grad()
        figures += [run.backward(model(x).square().mean()), nn.utils.clip_grad_norm_(model.parameters(), 0.5)]
        opt.step()
    weight = model[0].qkv.weight
    homes = {t.device.type for t in (weight, weight.grad, opt.state[weight]["momentum_buffer"])}
    assert homes == {"cpu" if offload else "cuda"}
    assert model[1].unused.grad is None
    found.append([figure.item() for figure in figures])
if run.is_main:
    torch.save(torch.tensor(found, dtype=torch.float64), f"{run.world_size}.pt")
"""


@pytest.mark.parametrize("virtual", [True, pytest.param(False, marks=pytest.mark.gpu)])
def test_four_ranks_end_as_one_does(tmp_path, virtual):
    jobs.write(tmp_path, SCRIPT)
    with om.testing.virtual_gpus(1) if virtual else contextlib.nullcontext():
        for devices in "0", "0,0,0,0":
            arguments = ["run", "--timeout", "60", "--devices", devices, "--mesh", "tensor=2", "train.py"]
            command = None if virtual else [sys.executable, "-m", "onemesh", *arguments]
            with jobs.Job(tmp_path, *arguments, command=command) as job:
                job.wait()
                assert job.code == 0, job.err
    one, four = (torch.load(tmp_path / f"{ranks}.pt") for ranks in (1, 4))
    assert max(distance(found, one[0]) for found in (one[1], four[0], four[1])) < 1e-9
    assert distance(four[2], one[2]) < 2e-2
