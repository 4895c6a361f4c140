"""Several ranks on one GPU give one rank's answer: replicated, sharded, and resumed on another count."""

import contextlib
import sys

import jobs
import pytest
import torch
from ranks import distance

import onemesh as om

SCRIPT = """
import torch, onemesh as om
from torch import nn

torch.set_default_dtype(torch.float64)
found = {}
for shard in False, True:
    run = om.Run(device="cuda")
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, eps=0.1), nn.Dropout(0.2)) for _ in range(2)]
    model = run.model(nn.Sequential(*blocks), shard=shard)
    opt = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    data = run.loader(torch.randn(23, 4, device="cpu"), 7, shuffle=True)
    state, folder = {"model": model, "opt": opt, "data": data}, f"{sys.argv[1]}-{shard}"
    run.resume(folder, state)
    for step, x in data.steps(int(sys.argv[2])):
        opt.zero_grad()
        loss = run.backward((model(x) - x).square().mean())
        opt.step()
    run.save(folder, state)
    found[shard] = [loss.cpu(), run.gather(model.eval()(run.split(torch.ones(3, 4)))).detach().cpu()]
assert run.device == torch.device("cuda:0")
if run.is_main:
    torch.save(found, f"{sys.argv[1]}.pt")
"""


@pytest.mark.parametrize(
    ("virtual", "backend"),
    [(True, "nccl"), *(pytest.param(False, name, marks=pytest.mark.gpu) for name in ("nccl", "gloo"))],
)
def test_three_ranks_and_then_two_end_as_one_does(tmp_path, virtual, backend):
    jobs.write(tmp_path, SCRIPT)
    with om.testing.virtual_gpus(1) if virtual else contextlib.nullcontext():
        for devices, name, steps in ("0", "one", 6), ("0,0,0", "many", 3), ("0,0", "many", 6):
            arguments = ["run", "--timeout", "60", "--devices", devices, "train.py", name, str(steps)]
            command = None if virtual else [sys.executable, "-m", "onemesh", *arguments]
            with jobs.Job(
                tmp_path, *arguments, env={"ONEMESH_SHARED_BACKEND": backend}, command=command
            ) as job:
                job.wait()
                said = [line for line in job.err.splitlines() if "[c10d]" not in line]  # as without DNS
                assert (job.code, said) == (0, [])
    assert distance(torch.load(tmp_path / "many.pt"), torch.load(tmp_path / "one.pt")) < 1e-9
