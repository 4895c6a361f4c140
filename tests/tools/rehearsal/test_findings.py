"""Findings name the right line and cure, wherever the fault happens."""

from pathlib import Path

import pytest

from onemesh.job.launcher import Script
from onemesh.tools.rehearsal.rehearsing import rehearse

NCCL = """import torch, torch.distributed as dist
dist.init_process_group("nccl"); rank = dist.get_rank(); torch.cuda.set_device(rank)
"""
THREAD = """import torch, threading
def work(): torch.ones(2).cuda() + {}
thread = threading.Thread(target=work); thread.start(); thread.join()
"""
WORKER = """import torch
class Data:
    x = torch.ones(4, 2).cuda()
    def __len__(self): return len(self.x)
    def __getitem__(self, index): return {}
list(torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"))
"""
RESUME = """import torch
model = torch.nn.Linear(3, 3); optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(3)).sum().backward(); optimizer.step(); optimizer.load_state_dict(optimizer.state_dict())
model.cuda()(torch.ones(3).cuda()).sum().backward(); optimizer.step()
"""
REPLICA = """import torch
class Net(torch.nn.Linear):
    def forward(self, x): return x + self.table
net = Net(1, 1).cuda(); net.table = torch.ones(3).cuda()
torch.nn.DataParallel(net)(torch.ones(4, 3))
"""
BATCH = """import torch, onemesh as om
x = om.Run().split(torch.ones(4, 3))
stray = {}
(x * stray).sum().item()
"""
OBJECTS = NCCL + "dist.all_gather_object([None, None], torch.ones(1).cuda())"
UNEVEN = """
def full(size, value): return torch.full((size, 2), float(value), device="cuda")
def same(got, expected): assert all(a.is_cuda and a.equal(b) for a, b in zip(got, expected, strict=True))
for first in (0, 1):
    out = [full(first, -1), full(3, -1)]
    dist.all_gather(out, full(3 if rank else first, rank), async_op=True).wait()
    same(out, [full(first, 0), full(3, 1)])
out = full(rank + 1, -1)
dist.reduce_scatter(out, [full(1, rank + 1), full(2, rank + 10)], dist.ReduceOp.MAX)
same([out], [full(rank + 1, 11 if rank else 2)])
out = [full(1 + rank * peer, -1) for peer in range(2)]
dist.all_to_all(out, [full(1 + rank * peer, 10 * rank + peer) for peer in range(2)])
same(out, [full(1 + rank * peer, 10 * peer + rank) for peer in range(2)])
"""


@pytest.fixture
def rehearsed(tmp_path, monkeypatch):
    def run(source, ranks=None, gpus=1):
        Path("train.py").write_text(source)
        return rehearse(Script("train.py"), ranks, gpus, capture=True)[0]

    monkeypatch.chdir(tmp_path)
    return run


CASES = {
    "thread": (THREAD.format("torch.ones(2)"), None, 1, "mismatch", 2, "device="),
    "index in a worker": (WORKER.format("self.x[index]"), None, 1, "forked", 5, "on the CPU"),
    "product in a worker": (WORKER.format("self.x * 2"), None, 1, "forked", 5, "on the CPU"),
    "copy in a worker": (WORKER.format("self.x.cpu()"), None, 1, "forked", 5, "on the CPU"),
    "optimizer state": (RESUME, None, 1, "mismatch", 4, "move the model first"),
    "attribute of a replica": (REPLICA, None, 2, "mismatch", 3, "register_buffer"),
    "table beside a batch": (BATCH.format("torch.ones(3)"), 2, 2, "mismatch", 4, "made at train.py:3"),
    "new rows": (BATCH.format("torch.randn(len(x), 3)"), 2, 2, "mismatch", 4, "made at train.py:3"),
    "rows on the host": (BATCH.format("x.cpu()"), 2, 2, "mismatch", 4, "made at train.py:3"),
    "rows in NumPy": (BATCH.format("x.numpy()"), 2, 2, "mismatch", 3, ".cpu()"),
    "objects": (OBJECTS, 2, 2, "foreign-gpu", 3, ".cpu()"),
}


@pytest.mark.parametrize("name", CASES)
def test_finding_has_its_line_and_cure(rehearsed, name):
    source, ranks, gpus, kind, line, cure = CASES[name]
    verdict = rehearsed(source, ranks, gpus)
    assert {(found.kind, found.where) for found in verdict.findings} == {(kind, f"train.py:{line}")}, verdict
    assert all(cure in found.hint for found in verdict.findings), verdict
    assert (verdict.code, verdict.notes) == (1, [])


def test_another_error_in_a_thread_is_a_note(rehearsed):
    verdict = rehearsed(THREAD.format("{}[0]"))
    assert (verdict.code, [note.kind for note in verdict.notes]) == (0, ["thread"])
    assert "note: a thread died of KeyError: 0 (train.py:2)" in str(verdict)


def test_nccl_takes_uneven_lists(rehearsed):
    verdict = rehearsed(NCCL + UNEVEN, 2, 2)
    assert verdict.code == 0, verdict


@pytest.mark.parametrize("trains", [False, True])
def test_a_script_that_never_reaches_a_step_gets_a_note(rehearsed, trains):
    source = "import torch; w = torch.ones(1, device='cuda', requires_grad=True); torch.optim.SGD([w])\n"
    verdict = rehearsed(source + "w.sum().backward()" * trains)
    assert verdict.code == 0
    assert ["no training step was rehearsed" in note.message for note in verdict.notes] == [True] * (
        not trains
    )
