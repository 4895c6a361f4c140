"""`onemesh check` on scripts without `om.Run`. THOROUGH=1 plants each fault by itself, and cures it."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch
from check_plants import (
    CURES,
    FRAMEWORKS,
    PLANTS,
    SCRIPTS,
    check,
    cure_of,
    is_cured,
    names,
    prepare,
    source_at,
)
from jobs import Job
from ranks import some, thorough

from onemesh.tools.check import preloading
from onemesh.tools.check.hooks import conditions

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


def own(folder, body, *options, start=START, before=None):
    (folder / "train.py").write_text(HEAD + start + textwrap.dedent(body))
    return check(folder, options=("--devices", "cpu", "--steps", 2, *options), before=before)


def kinds(result, part="findings"):
    return sorted(one["kind"] for one in result[part])


def with_imports(framework):
    preloading.preload((SCRIPTS / f"with_{framework}.py").read_text())


def planted(folder, framework, *changes):
    with_imports(framework)
    prepare(folder, framework, *changes)
    return check(folder, options=("--devices", "cpu", "--steps", 3))[1]


@pytest.mark.parametrize("framework", some(FRAMEWORKS, "ddp", "fsdp"))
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
    assert result["steps"] >= 2 and result["largest"] < 1e-4
    assert result["compared"]["evaluations"] or framework == "fabric"
    assert kinds(result, "notes") == ["same-dropout"] * (framework == "trainer")
    assert files() == before


@pytest.mark.parametrize(
    ("framework", "faults"),
    [
        ("small", "plateau, early stop, root, statistics, schedule"),
        ("small", "skip, own buffer, hook"),
        ("small", "resume, batch norm"),
        ("small", "unfrozen, new sampler"),
        ("ddp", "no set_epoch, padded, noise, token mean"),
        ("ddp", "no sampler, past"),
        ("ddp", "one epoch, gather"),
        ("accelerate", "reseeded, padded, noise, sum, schedule"),
        ("lightning", "noise, gather, root, logged"),
        ("trainer", "count"),
    ],
)
def test_planted_faults_are_named_at_their_lines(tmp_path, framework, faults):
    plants = [PLANTS[framework][fault] for fault in faults.split(", ")]
    result = planted(tmp_path, framework, *(plant.changes for plant in plants))
    assert (result["verdict"], kinds(result)) == ("different", sorted(plant.kind for plant in plants)), result
    assert all(names(tmp_path, result, framework, plant) for plant in plants), result
    assert all("onemesh spread" in one["hint"] or one["kind"] == "resume" for one in result["findings"])
    assert "hook" not in faults or "0.bias is 2 times one device's" in result["findings"][1]["message"]


def test_a_decision_that_the_ranks_agree_on_and_a_resume_that_goes_on_pass(tmp_path):
    plants = [PLANTS["small"][fault] for fault in ("resume", "guard", "batch norm")]
    harmless = {"optimizer.zero_grad()": "optimizer.zero_grad()\n        if x.max() > 9: print(x)"}
    result = planted(
        tmp_path, "small", *(one for plant in plants for one in (plant.changes, plant.mend)), harmless
    )
    assert (result["verdict"], result["notes"]) == ("same", []), result


def test_each_cure_has_a_plant():
    covered = {cure_of(framework, plant)[:2] for framework in PLANTS for plant in PLANTS[framework].values()}
    assert covered == {(cause, framework) for cause in CURES for framework in CURES[cause]}


@thorough
@pytest.mark.parametrize(("framework", "fault"), [(one, fault) for one in PLANTS for fault in PLANTS[one]])
def test_each_fault_is_named_and_its_cure_works(tmp_path, framework, fault):
    plant = PLANTS[framework][fault]
    assert names(tmp_path, result := planted(tmp_path, framework, plant.changes), framework, plant), result
    if plant.mend:
        assert is_cured(result := planted(tmp_path, framework, plant.changes, plant.mend), plant), result


def test_code_whose_comparisons_are_heard_does_what_it_did():
    source = """
class Limits:
    within = 0 < 2 <= 2 != any(m > 0 for m in range(2))
found = [1 < n < 4 or n is None for n in range(5)], all(*[[1 > 0]]), (lambda x=2 >= 3: x)(), f"{1 == 1}"
if (score := 3) > (best := 1) + 1:
    best, waited = score, 0
"""
    sites = []

    class Listener:
        operand = staticmethod(lambda site, value: value)
        result = staticmethod(lambda site, answer: sites.append(site) or answer)

    plain, heard = {}, {conditions.NAME: Listener}
    exec(source, plain)
    exec(conditions._rewritten(source, "/mine/train.py"), heard)
    assert (heard["found"], heard["best"]) == (plain["found"], plain["best"]) and len(sites) == 10


def test_code_that_goes_to_another_program_is_left_as_it_is(tmp_path):
    code, result = own(
        tmp_path,
        """
        import types
        is_small = types.FunctionType((lambda x: x < 1).__code__, {"__builtins__": {}})  # as cloudpickle's
        assert is_small(0)
        net = DDP(nn.Linear(4, 1))
        net(data[rank::world][0][:8 // world]).mean().backward()
        torch.optim.SGD(net.parameters(), 0.1).step()
        """,
    )
    assert (code, kinds(result, "notes")) == (0, ["not-checked"]), result


def test_a_new_finding_needs_only_a_hook_and_a_diagnosis(tmp_path):
    def add_the_example():
        names = {"torch": torch, "Iterator": Iterator, "__name__": "example"}
        page = (Path(__file__).parents[3] / "docs/architecture.md").read_text()
        exec(page.partition("## Add a finding")[2].split("```")[1].removeprefix("py"), names)

    body = """
    net = DDP(nn.Linear(4, 1))
    torch.set_anomaly_enabled(True)
    for step in range(2):
        (loss := net(data[rank::world][0][:8 // world]).mean()).backward()
        if step > 100 and loss > 3:
            continue
        torch.optim.SGD(net.parameters(), 0.1).step()
    """
    code, result = own(tmp_path, body, before=add_the_example)
    lines = {note["kind"]: source_at(tmp_path, note["where"]) for note in result["notes"]}
    assert (code, sorted(lines)) == (0, ["anomaly-mode", "not-checked"]), result
    assert ".step()" in lines["anomaly-mode"]
    assert "loss > 3" in lines["not-checked"]  # a guard that was never reached


def test_what_may_be_meant_is_a_note_at_its_line(tmp_path):
    code, result = own(
        tmp_path,
        """
        loader = DataLoader(data, 4, sampler=DistributedSampler(data))
        net = DDP(nn.Sequential(nn.Linear(4, 6), nn.Dropout(), nn.Linear(6, 1)))
        opt = torch.optim.SGD(net.parameters(), 0.01 * world)
        for x, y in loader:
            F.mse_loss(net(x), y).backward()
            opt.step()
        """,
        *("-n", 3),
    )
    assert (code, result["verdict"], result["steps"]) == (0, "same", 3), result
    lines = {
        "same-dropout": "net(x)",
        "learning-rate": "SGD",
        "padded-rows": "Sampler",
    }
    assert kinds(result, "notes") == sorted(lines)
    assert all(lines[note["kind"]] in source_at(tmp_path, note["where"]) for note in result["notes"])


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
        pytest.param(
            "F.mse_loss(net(x), y, reduction='sum') / 4", "one rank's batch size", [], marks=thorough
        ),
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


@pytest.mark.parametrize("method", some(["fork", "spawn"], "fork"))
def test_a_script_that_starts_a_fixed_number_of_ranks_is_followed(tmp_path, method):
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
            store = f"file://{tempfile.mkdtemp()}/store"
            torch.multiprocessing.start_processes(main, (2, store), nprocs=2, start_method="METHOD")
            torch.load("what the ranks would have saved")
    """
    code, result = own(tmp_path, body.replace("METHOD", method), "-n", 3, start="")
    assert (code, result["ranks"], kinds(result)) == (1, 2, ["summed-loss"]), result
    assert ".sum()" in source_at(tmp_path, result["findings"][0]["where"])


def test_a_script_for_one_device_is_refused(tmp_path):
    (tmp_path / "train.py").write_text(HEAD + "torch.optim.SGD(nn.Linear(1, 1).parameters()).step()")
    with Job(tmp_path, "check", "--devices", "cpu", "train.py") as job:
        assert job.wait().code == 2
    assert "joins no process group" in job.err and "--spread" in job.err


@pytest.mark.gpu(2)
@pytest.mark.parametrize("fault", [None, "token mean"])
def test_on_real_gpus(tmp_path, fault):
    prepare(tmp_path, "ddp", *([PLANTS["ddp"][fault].changes] if fault else []))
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
