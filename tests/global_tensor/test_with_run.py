"""Global tensors beside an `om.Run`, under another launcher, and on GPUs."""

import sys

import jobs
import pytest
import torch
import torch.nn.functional as F
from global_helpers import B, P, S, assert_value, lay_out
from ranks import error_of, thorough
from shards import calls
from torch import nn

import onemesh as om


def _train(folder, layout, steps):
    """Go on from the newest checkpoint. The last batch has one row, so some ranks hold nothing."""
    with om.Run(seed=0, device="cpu") as run:
        placement = om.placement("cpu")
        model = nn.Sequential(nn.Linear(3, 5), nn.Dropout(0.3), nn.RReLU(), nn.Linear(5, 2)).double()
        om.to_global(om.to_global(model, placement, B), sbp=layout)
        optimizer, ema = torch.optim.AdamW(model.parameters(), lr=0.1), om.EMA(model, decay=0.5)
        data = run.loader(torch.utils.data.TensorDataset(torch.randn(9, 3).double(), torch.arange(9) % 2), 4)
        state = {"model": model, "optimizer": optimizer, "ema": ema, "data": data}
        run.resume(folder, state)
        for _, batch in data.steps(steps):
            x, y = (om.to_global(part, placement, S(0)) for part in batch)
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            ema.update()
        run.save(folder, state)
        weights = [p.detach().full_tensor().clone() for p in model.parameters()]
        with ema.applied():
            return weights, [p.detach().full_tensor().clone() for p in model.parameters()]


@pytest.mark.filterwarnings("ignore")
def test_training_resumes_in_another_layout_on_other_ranks_with_its_ema(tmp_path):
    expected = om.launch(_train, 1, tmp_path / "straight", B, 6)[0]
    om.launch(_train, 3, tmp_path / "resumed", S(0), 4)
    for found in om.launch(_train, 2, tmp_path / "resumed", B, 6):
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)
    assert not torch.equal(expected[0][0], expected[1][0])


def _from_a_batch():
    with om.Run(device="cpu") as run:
        whole, p = torch.arange(20.0).view(5, 4), om.placement("cpu")
        x = run.split(whole)
        with calls() as made, om.global_tensor.traffic() as transfers:
            rows = om.to_global(x, p, S(0))
        assert not made and not sum(size for _, size in transfers)
        assert_value(rows, whole)
        for where, sbp in ((p, B), (p, S(1)), (om.placement("cpu", [2, 0]), S(0))):
            for view in (lambda t: t, torch.t, lambda t: torch.cat([t, t]), lambda t: t[3]):
                if view(whole).ndim > 1 or sbp != S(1):
                    assert_value(om.to_global(view(x), where, sbp).to_global(p), view(whole))
        assert_value(om.tensor(x, placement=p, sbp=S(1)), whole)
        for mix in (lambda: x + rows, lambda: rows + x):
            assert "beside a global one" in error_of(mix)
        om.to_global(x.requires_grad_() * 3, p, S(1)).square().sum().backward()
        assert torch.equal(x.grad, 18 * whole)
        model = run.model(nn.Linear(4, 4))
        assert "pass `x.detach()`" in error_of(lambda: om.to_global(model(x), p, S(0)))


def test_a_batchs_tensor_keeps_its_value():
    om.launch(_from_a_batch, 3)


def _in_microbatches():
    with om.Run(device="cpu") as run:
        p, rows = om.placement("cpu"), torch.arange(5.0)
        weight = om.ones(1, placement=p, sbp=B, requires_grad=True)

        def accumulate(backward):
            for part in run.microbatches(run.split(rows), parts=2):
                backward((om.to_global(part, p, S(0)) * weight).mean(), len(part) / 5)

        assert "call `loss.backward()`" in error_of(lambda: accumulate(lambda loss, _: run.backward(loss)))
        accumulate(lambda loss, share: (loss * share).backward())
        run.backward((om.to_global(run.split(rows), p, S(0)) * weight).mean())
        return weight.grad.item()


def test_a_run_refuses_to_weigh_a_global_loss_and_the_cure_works():
    assert om.launch(_in_microbatches, 3) == pytest.approx([4] * 3)


@thorough
def test_torchrun_and_a_process_group_of_the_scripts_own(tmp_path):
    jobs.write(
        tmp_path,
        """
        dist.init_process_group("gloo")
        x = om.to_global(torch.full((RANK + 1,), RANK + 1), om.placement("cpu"), om.sbp.split(0))
        open(f"rank{RANK}", "w").write(str(x.tolist()))
        """,
    )
    port = f"--master-port={jobs.free_port()}"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", port, "train.py"]
    with jobs.Job(tmp_path, command=command) as job:
        assert job.wait().code == 0, job.err
    assert [(tmp_path / f"rank{rank}").read_text() for rank in (0, 1)] == ["[1, 2, 2]"] * 2


def _on_gpus():
    torch.manual_seed(0)
    gpus, host = om.placement("cuda"), om.placement("cpu", [1])
    whole = torch.randn(6, 5, dtype=torch.float64, requires_grad=True)
    x = lay_out(whole, gpus, S(0))
    assert x.to_local().device == torch.device("cuda", om.global_tensor.rank())
    y = x
    for sbp in (B, S(1), P, S(0), S(1), B, P, B):
        y = y.to_global(sbp=sbp)
    y = y.to_global(om.placement("cuda", [0])).to_global(host)
    assert y.to_local().device.type == "cpu"
    y.square().sum().backward()
    assert x.grad.to_local().is_cuda
    assert_value(x.grad.cpu(), 2 * whole)
    assert (x.cpu().placement, x.cpu().cuda().placement) == (om.placement("cpu"), gpus)

    reference = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.ReLU6(), nn.MaxPool1d(2)).double()
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.ReLU6(), nn.MaxPool1d(2)).double()
    model.load_state_dict(reference.state_dict())
    batch = torch.randn(5, 2, 6, dtype=torch.float64)
    for each, rows in ((reference, batch), (om.to_global(model, gpus, B), lay_out(batch, gpus, S(0)))):
        each(rows).square().mean().backward()
        nn.utils.clip_grad_norm_(each.parameters(), 0.1)
        torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9).step()
    for found, expected in zip(model.state_dict().values(), reference.state_dict().values(), strict=True):
        assert_value(found.cpu(), expected, 1e-9)

    masks = []
    for placement, sbp in ((gpus, S(0)), (gpus, S(1)), (gpus, B)):
        torch.manual_seed(1)
        masks.append(F.dropout(om.ones(5, 3, placement=placement, sbp=sbp)).tolist())
    assert masks[0] == masks[1] == masks[2]


def test_cuda_placements_on_virtual_gpus():
    with om.testing.virtual_gpus(2):
        om.launch(_on_gpus, 2)


@pytest.mark.gpu(count=2)
def test_cuda_placements_on_real_gpus():
    om.launch(_on_gpus, 2)
