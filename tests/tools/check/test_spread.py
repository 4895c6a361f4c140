"""`check` and `rehearse` with `--spread`, and with long rows."""

import json

import pytest
from check_plants import check, source_at
from jobs import Job, write
from ranks import thorough
from spreading import SCRIPTS

import onemesh.tools.spread.hidden_run
import onemesh.tools.spread.in_place_sharding  # noqa: F401  (each check is forked from this process)
from onemesh.tools.check import preloading

ONE_DEVICE = """
import torch.nn.functional as F
from torch.utils.data import DataLoader

class Writer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = torch.nn.Embedding(11, 8), torch.nn.Linear(8, 11)

    def forward(self, ids):
        x = F.dropout(self.tokens(ids), 0.1).unflatten(2, (2, 4)).transpose(1, 2)
        return self.head(F.scaled_dot_product_attention(x, x, x, is_causal=True).transpose(1, 2).flatten(2))

model, texts = Writer().cuda(), torch.randint(11, (3001, 13))
opt = torch.optim.AdamW(model.parameters())
loader, valid = DataLoader(texts[:ROWS], 5, shuffle=True), DataLoader(texts[:7], 4)
for epoch in range(2):
    for ids in loader:
        ids = ids.cuda()
        F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
        opt.step()
    with torch.no_grad():
        print(sum(model(ids.cuda()).mean().item() for ids in valid), time.time() % 1)
"""
WITH_RUN = {
    "model, texts = Writer().cuda()": "run = om.Run(seed=0)\nmodel, texts = run.model(Writer(), shard=True)",
    "DataLoader(": "run.loader(",
    ".cuda()": "",
    ", time.time() % 1": "",
    "print": "run.print",
}


def script(folder, changes=(), rows=3001):
    body = ONE_DEVICE.replace("ROWS", str(rows))
    for old, new in dict(changes).items():
        assert old in body
        body = body.replace(old, new)
    write(folder, body)


@pytest.mark.parametrize(
    ("changes", "options", "ranks"),
    [
        ({}, "--spread --shard --mesh context=2 -n 2", 2),
        pytest.param({}, "--spread --shard --mesh context=2", 4, marks=thorough),
        pytest.param(WITH_RUN, "--mesh context=2 -n 2", 2, marks=thorough),
        pytest.param({}, "--spread --recompute", 3, marks=thorough),
        pytest.param(WITH_RUN, "--spread -n 2", 2, marks=thorough),
    ],
)
def test_an_unseeded_script_passes_up_to_its_second_epoch(tmp_path, changes, options, ranks):
    script(tmp_path, changes)
    code, result = check(tmp_path, options=("--devices", "cpu", "--steps", 2, *options.split()))
    assert (code, result["ranks"], result["notes"]) == (0, ranks, []), result
    assert 2 < result["steps"] < 7 and all(result["compared"].values()), result


def test_a_value_that_differs_between_the_processes_is_named(tmp_path):
    own = "(ids) * (1 + __import__('ctypes').CDLL(None).getpid() % 997 / 100), 0.1"
    script(tmp_path, {"(ids), 0.1": own}, rows=5)
    code, result = check(tmp_path, options=("--devices", "cpu", "--spread", "-n", 2))
    (finding,) = result["findings"]
    assert (code, finding["kind"]) == (1, "path") and "self.head(" in source_at(tmp_path, finding["where"])


@pytest.mark.parametrize(
    ("changes", "options", "kinds"),
    [
        ({}, "--spread --shard --mesh context=2", []),
        ({"ids = ids.cuda()": "pass"}, "--spread", ["mismatch"]),
        pytest.param(WITH_RUN, "-n 4 --mesh context=2", [], marks=thorough),
    ],
)
def test_a_rehearsal_gives_each_rank_a_gpu(tmp_path, changes, options, kinds):
    script(tmp_path, changes, rows=7)
    with Job(tmp_path, "rehearse", "--json", "found.json", *options.split(), "train.py") as job:
        job.wait()
    found = json.loads((tmp_path / "found.json").read_text())
    assert [finding["kind"] for finding in found["findings"]] == kinds, job.err
    assert [[gpu["gpu"] for gpu in rank["gpus"]] for rank in found["usage"]][:2] == [[0], [1]]
    assert len(job.out.splitlines()) == 2 * (not kinds)


@thorough
@pytest.mark.parametrize("name", ["with_accelerate", "with_lightning", "with_the_trainer", "with_peft"])
def test_frameworks_pass(tmp_path, name):
    preloading.preload(
        "import accelerate, lightning, peft\nfrom transformers import LlamaForCausalLM, Trainer"
    )
    options = "--devices", "cpu", "--spread", "--shard", "-n", 2
    code, result = check(tmp_path, name, script=SCRIPTS / "frameworks.py", options=options)
    assert code == 0 and result["compared"]["gradients"], result
