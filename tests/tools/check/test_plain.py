"""`onemesh check` on scripts without `om.Run`. benchmarks/check_sweep.py plants each fault by itself."""

import re
import textwrap
from pathlib import Path

import pytest
from check_plants import FRAMEWORKS, PLANTS, SCRIPTS, check, names, prepare, source_at
from jobs import Job

import onemesh.tools.check.plain.job
import onemesh.tools.virtual_gpu.switch  # noqa: F401  (each check is forked from this process)
from onemesh.tools.check import imports

HEAD = """\
import os, random, numpy as np, torch, torch.distributed as dist, torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset
"""
START = """\
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = TensorDataset(torch.randn(41, 4), torch.randn(41, 1))
"""


def own(folder, body, *options, start=START):
    (folder / "train.py").write_text(HEAD + start + textwrap.dedent(body))
    return check(folder, options=("--devices", "cpu", "--steps", 2, *options))


def kinds(result, part="findings"):
    return sorted(remark["kind"] for remark in result[part])


def with_imports(framework):
    pytest.importorskip(
        {"ddp": "torch", "fsdp": "torch", "trainer": "transformers"}.get(framework, framework)
    )
    imports.preload((SCRIPTS / f"with_{framework}.py").read_text())


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_correct_script_passes_and_leaves_the_folders_as_they_were(tmp_path, framework):
    with_imports(framework)
    prepare(tmp_path, framework)
    (tmp_path / "out" / "checkpoint-1").mkdir(parents=True)  # the Trainer would delete it
    for name in ("out/checkpoint-1/weights", "model.pt"):
        (tmp_path / name).write_text("mine")

    def files():
        paths = (
            p for p in tmp_path.rglob("*") if p.suffix not in (".out", ".err") and "pycache" not in str(p)
        )
        return {path: path.is_file() and path.read_text() for path in paths}

    before = files()
    code, result = check(tmp_path, options=("--devices", "cpu", "--steps", 2))
    assert (code, result["verdict"]) == (0, "same"), result
    assert result["steps"] >= 2 and result["compared"]["evaluations"] and result["largest"] < 1e-4
    assert kinds(result, "notes") == ["same-dropout"] * (framework == "trainer")
    assert files() == before


@pytest.mark.parametrize(
    ("framework", "faults"),
    [
        ("ddp", "no set_epoch, padded, noise, token mean"),
        ("ddp", "seed by rank, sum"),
        ("ddp", "no sampler, past"),
        ("ddp", "one epoch, gather"),
        ("ddp", "outside, not finite"),
        ("ddp", "accumulation"),
        ("accelerate", "reseeded, padded, noise, sum"),
        ("accelerate", "no sampler, never synced"),
        ("lightning", "padded, noise, gather"),
        ("trainer", "token mean"),
    ],
)
def test_planted_faults_are_named_at_their_lines(tmp_path, framework, faults):
    with_imports(framework)
    plants = [PLANTS[framework][fault] for fault in faults.split(", ")]
    prepare(tmp_path, framework, *(plant[0] for plant in plants))
    code, result = check(tmp_path, options=("--devices", "cpu", "--steps", 2))
    assert (code, kinds(result)) == (1, sorted(plant[1] for plant in plants)), result
    assert all(names(tmp_path, result, plant) for plant in plants), result


def test_what_may_be_meant_is_a_note_at_its_line(tmp_path):
    code, result = own(
        tmp_path,
        """
        loader = DataLoader(data, 4, sampler=DistributedSampler(data))
        net = DDP(nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 1)))
        opt = torch.optim.SGD(net.parameters(), 0.01 * world)
        for x, y in loader:
            F.mse_loss(net(x), y).backward()
            opt.step()
        """,
        *("-n", 3),
    )
    assert (code, result["verdict"], result["steps"]) == (0, "same", 3), result
    lines = {
        "batch-norm": "net(x)",
        "same-dropout": "net(x)",
        "learning-rate": "SGD",
        "padded-rows": "Sampler",
    }
    assert kinds(result, "notes") == sorted(lines)
    assert all(lines[note["kind"]] in source_at(tmp_path, note["where"]) for note in result["notes"])


def test_a_scheduler_that_steps_once_per_rank_is_a_note(tmp_path):
    with_imports("accelerate")
    body = """
        acc = Accelerator()
        opt = torch.optim.SGD((net := nn.Linear(4, 1)).parameters(), 1.0)
        net, opt, plan = acc.prepare(net, opt, torch.optim.lr_scheduler.LinearLR(opt, 1.0, 0.0, 4))
        for step in range(4):
            acc.backward(net(torch.randn(2, 4, device=acc.device)).mean())
            opt.step()
            plan.step()
    """
    code, result = own(tmp_path, body, start="from accelerate import Accelerator\n")
    assert (code, result["verdict"], kinds(result, "notes")) == (
        2,
        "incomplete",
        ["not-compared", "scheduler"],
    )
    assert "0.5 on 2 ranks and 0.75 on one" in result["notes"][1]["message"]


def test_random_numbers_of_all_kinds_reach_the_one_rank(tmp_path):
    code, result = own(
        tmp_path,
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.rnn = nn.GRU(4, 4, 2, dropout=0.5, batch_first=True)
                self.layer = nn.TransformerEncoderLayer(4, 2, 8, 0.5, batch_first=True)

            def forward(self, x):
                x = torch.utils.checkpoint.checkpoint(self.layer, self.rnn(x)[0], use_reentrant=False)
                return torch.distributions.Normal(x, 0.1).rsample()

        def masked(rows):
            x = torch.stack([x for x, _ in rows])[:, None].repeat(1, 3, 1)
            return x * (torch.rand(x.shape) < 0.8)

        share = Subset(data, range(rank, 40, world))
        loader = DataLoader(share, 4, shuffle=True, collate_fn=masked, num_workers=1, persistent_workers=True)
        net = DDP(Net())
        opt = torch.optim.Adam(net.parameters())
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(rank)
        for epoch in range(2):
            for x in loader:
                mix = np.random.beta(1, 1) * random.random() * torch.rand(())
                x = x + mix * x[torch.randperm(len(x))] + torch.tensor(np.random.randn(*x.shape)).float()
                (net(x) * torch.randint(5, (len(x), 1, 1)) * x).mean().backward()
                opt.step()
        """,
    )
    assert (code, result["verdict"], result["steps"], result["notes"]) == (0, "same", 4, []), result


def test_rows_that_are_drawn_without_a_loader_are_compared(tmp_path):
    code, result = own(
        tmp_path,
        """
        net = DDP(nn.Linear(4, 1))
        opt = torch.optim.SGD(net.parameters(), 0.1)
        torch.manual_seed(rank)
        while True:
            x, y = data[torch.randint(len(data), (8 // world,))]
            F.mse_loss(net(x), y, reduction="sum").backward()
            opt.step()
        """,
    )
    assert (code, kinds(result)) == (1, ["summed-loss"]), result


def test_an_unseeded_split_is_named_and_a_generator_of_ones_own_is_no_finding(tmp_path):
    code, result = own(
        tmp_path,
        """
        torch.seed()
        train, rng = torch.utils.data.random_split(data, [32, 9])[0], np.random.default_rng(rank)
        net = DDP(nn.Linear(4, 1))
        opt = torch.optim.SGD(net.parameters(), 0.1)
        for x, y in DataLoader(train, 4, sampler=DistributedSampler(train)):
            F.mse_loss(net(x + torch.tensor(rng.normal(size=x.shape)).float()), y).backward()
            opt.step()
        """,
    )
    assert (code, kinds(result), kinds(result, "notes")) == (1, ["same-rows"], ["not-compared"]), result
    assert "random_split" in result["findings"][0]["hint"]


def test_a_stream_that_all_ranks_read_whole_is_named(tmp_path):
    code, result = own(
        tmp_path,
        """
        class Endless(IterableDataset):
            def __iter__(self):
                while True:
                    yield from data

        net = DDP(nn.Linear(4, 1))
        opt = torch.optim.SGD(net.parameters(), 0.1)
        for x, y in DataLoader(Endless(), 4):
            F.mse_loss(net(x), y).backward()
            opt.step()
        """,
    )
    assert (code, kinds(result)) == (1, ["same-rows"])
    assert "IterableDataset" in result["findings"][0]["hint"]


def test_ranks_may_slice_one_batch_and_drop_the_padding_after_a_gather(tmp_path):
    code, result = own(
        tmp_path,
        """
        net = DDP(nn.Linear(4, 1))
        opt = torch.optim.SGD(net.parameters(), 0.1)
        for x, y in DataLoader(data, 8, drop_last=True):
            F.mse_loss(net(x.chunk(world)[rank]), y.chunk(world)[rank]).backward()
            opt.step()
        valid = DataLoader(data, 8, sampler=DistributedSampler(data, shuffle=False))
        with torch.no_grad():
            mine = torch.cat([net(x) for x, _ in valid])
        dist.all_gather(parts := [torch.empty_like(mine) for _ in range(world)], mine)
        print(torch.stack(parts, 1).flatten()[: len(data)].mean().item())
        """,
    )
    assert (code, result["verdict"], result["notes"]) == (0, "same", []), result


@pytest.mark.parametrize(
    ("loss", "words", "options"),
    [
        ("F.mse_loss(net(x.view(4, 4)), y)", "on one rank: RuntimeError: shape", ["--strict"]),
        ("F.mse_loss(net(x), y, reduction='sum') / 4", "divided by one rank's batch size", []),
    ],
)
def test_a_batch_size_in_the_code_is_no_finding_but_is_told(tmp_path, loss, words, options):
    code, result = own(
        tmp_path,
        f"""
        net = DDP(nn.Linear(4, 1))
        opt = torch.optim.SGD(net.parameters(), 0.1)
        for x, y in DataLoader(data, 4, sampler=DistributedSampler(data, drop_last=True)):
            ({loss}).backward()
            opt.step()
        """,
        *options,
    )
    assert (code, result["verdict"]) == (2, "incomplete")
    assert words in result["notes"][0]["message"]


def test_a_script_that_spawns_a_fixed_number_of_ranks_is_followed(tmp_path):
    body = """
        def main(rank, world_size, store):
            dist.init_process_group("nccl", store, rank=rank, world_size=world_size)
            torch.cuda.set_device(rank)
            data = torch.arange(64.0).view(16, 4)
            net = DDP(nn.Linear(4, 1).cuda())
            opt = torch.optim.SGD(net.parameters(), 1e-6)
            for x in DataLoader(data, 2, sampler=DistributedSampler(data, world_size, rank)):
                net(x.cuda()).sum().backward()
                opt.step()

        if __name__ == "__main__":
            import tempfile
            torch.multiprocessing.spawn(main, (2, f"file://{tempfile.mkdtemp()}/store"), nprocs=2)
            torch.load("what the ranks would have saved")
    """
    code, result = own(tmp_path, body, "-n", 3, start="")
    assert (code, result["ranks"], kinds(result)) == (1, 2, ["summed-loss"]), result
    assert ".sum()" in source_at(tmp_path, result["findings"][0]["where"])


def test_a_script_for_one_device_is_refused(tmp_path):
    (tmp_path / "train.py").write_text(HEAD + "torch.optim.SGD(nn.Linear(1, 1).parameters()).step()")
    with Job(tmp_path, "check", "--devices", "cpu", "train.py") as job:
        assert job.wait().code == 2
    assert "joins no process group" in job.err


@pytest.mark.gpu(2)
@pytest.mark.parametrize("fault", [None, "token mean"])
def test_on_real_gpus(tmp_path, fault):
    prepare(tmp_path, "ddp", *([PLANTS["ddp"][fault][0]] if fault else []))
    code, result = check(tmp_path, options=("-n", 2))
    assert (code, kinds(result)) == ((1, ["token-mean"]) if fault else (0, [])) and result["steps"]


def test_the_manuals_script_gives_the_output_that_it_shows(tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "checking.md").read_text()
    script, shown = re.findall(r"```(?:python|text)\n(.*?)```", page, re.S)[:2]
    (tmp_path / "train.py").write_text(script)
    with Job(tmp_path, "check", "--devices", "cpu", "train.py") as job:
        assert job.wait().code == 1
    for line, found in zip(shown.splitlines()[1:], job.out.splitlines(), strict=False):
        assert found.startswith(line.removesuffix("..."))
    assert len(job.out.splitlines()) >= 5
