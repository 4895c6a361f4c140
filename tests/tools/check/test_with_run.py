"""`onemesh check` names each fault, and lets rounding pass."""

import json
import math
from types import SimpleNamespace

import check_plants  # noqa: F401  (it imports what each check needs)
import pytest
import torch
from jobs import Job, line_of, write
from ranks import some, thorough

from onemesh.tensor.axis import Axis
from onemesh.tensor.owners import Owners, Placement
from onemesh.tensor.sharded import from_local
from onemesh.tools.check import compare, printed
from onemesh.tools.check.compare import Piece

SCRIPT = """
import numpy as np, torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
run = om.Run(seed=0)
# after the run
x, y = torch.randn(40, 5, 4), torch.randint(3, (40, 5)).masked_fill(torch.rand(40, 5) < 0.4, -100)
y[:, 0] = 1
data = run.loader(TensorDataset(x, y), 8, shuffle=True)
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.ReLU(), nn.Linear(8, 3))
opt = torch.optim.AdamW(run.model(model).parameters(), lr=0.01)
for _, (x, y) in data.steps(100):
    # in the loop
    opt.zero_grad()
    F.cross_entropy(model(x).transpose(1, 2), y).backward()
    opt.step()
"""
RAGGED = """
def pad(rows):
    return [nn.utils.rnn.pad_sequence(c, True, v) for c, v in zip(zip(*rows), (0, -100))]
data = run.loader([(x[i, : 1 + i % 5], y[i, : 1 + i % 5]) for i in range(40)], 5, collate_fn=pad)
model = """
POOL = """
class Pool(nn.Module):
    def forward(self, x):
        return x + x.mean(1, keepdim=True)
"""
WAVES = """
class Wave(nn.BatchNorm1d):
    def forward(self, x):
        return torch.sin(4 * super().forward(x))
model = """

DRAWING = """
class Noisy(TensorDataset):
    def __getitem__(self, at):
        x, y = super().__getitem__(at)
        return x + np.random.default_rng().random(), y
data = run.loader(Noisy("""
MIXING = """x = x - x.mean(0) + torch.randn(len(x), 5, 4)[:, : x.shape[1]] + x[torch.randperm(len(x))]
    x = om.local_map(torch.tanh)(x + torch.tensor(np.random.rand(*x.shape)).float())"""
COLLATE = "collate_fn=om.local_map(lambda rows: [z.flip(0) for z in torch.utils.data.default_collate(rows)])"
INEXACT = {"seed=0": "exact=False", "nn.Dropout(0.1)": "nn.Identity()"}
WEIGHED = {"F.cross_entropy(": "run.backward(F.cross_entropy(", ".backward()": ", (y != -100).sum())"}
PARTS = {"F.cross_entropy(": "for x, y in run.microbatches((x, y), 2): run.backward(F.cross_entropy("}
PARTS[".backward()"] = ")"

# By fault: the changes, the cause, what differs first, and a piece of its line.
FAULTS = {
    "scaled rate": ({"lr=0.01": "lr=0.01 * run.world_size"}, "world size", "the learning rate", "opt.step"),
    "seed": (
        {"model = ": "np.random.seed(RANK)\nmodel = ", "# in the loop": MIXING},
        "seed",
        "input",
        "tanh",
    ),
    "rank": ({"# in the loop": "x = x + RANK"}, "rank", "the input of Sequential", "backward("),
    "rank in parts": (PARTS | {"# in the loop": "x = x + RANK"}, "rank", "the input of Seq", "backward("),
    "hook": (
        {"# in the loop": "model[0].bias.register_hook(lambda g: g * run.world_size)"},
        "world size",
        "gradient of 0.bias",
        "backward(",
    ),
    "local_map": (
        {"# in the loop": "x = om.local_map(lambda x: x - x.mean(0))(x)"},
        *("local_map", "the output of om.local_map", "local_map"),
    ),
    "collate": ({"shuffle=True": COLLATE}, "samples", "the batch", "steps"),
    "unseeded": ({"\ndata = run.loader(TensorDataset(": DRAWING}, "unseeded", "the batch", "steps"),
    "own token mean": (INEXACT, "inexact", "the loss", "backward("),
    "own dropout": (WEIGHED | {"seed=0": "exact=False"}, "inexact", "the output of 1 (Dropout)", "backward("),
}
SOUND = {
    "rows that meet, and padding that leaks": {
        "model = ": POOL + RAGGED,
        "nn.ReLU()": "Pool()",
        "# in the loop": MIXING,
    },
    "sharded microbatches": PARTS | {"model(model)": "model(model, shard=True)"},
    "amplified rounding": {"model = ": WAVES, "nn.ReLU()": "*[Wave(5) for _ in range(6)]"},
    "own rows": INEXACT | WEIGHED | {"model = ": RAGGED},  # always run by the test of checkpoints
    "bf16": {"seed=0": "precision='bf16'"},
}


def check(folder, changes, *options):
    body = SCRIPT
    for old, new in changes.items():
        assert old in body
        body = body.replace(old, new)
    write(folder, body)
    with Job(folder, "check", "--devices", "cpu", "--steps", 3, *options, "train.py") as job:
        return job.wait()


@pytest.mark.parametrize("name", some(FAULTS, "scaled rate", "rank", "local_map", "unseeded", "hook"))
def test_a_fault_is_named_with_its_place_and_cause(tmp_path, name):
    changes, cause, what, line = FAULTS[name]
    job = check(tmp_path, changes, "--json", *([] if name in ("hook", "local_map") else ["-n", 2]))
    assert job.code == 1, job.out + job.err
    found = json.loads(job.out)["difference"]
    assert (found["cause"], found["step"], found["where"]) == (cause, 1, line_of(tmp_path, line))
    assert what in found["what"] and (name != "hook" or "3 times" in found["values"])


@pytest.mark.parametrize("seeding", ["# after the run", pytest.param("run = om.Run(seed=0)", marks=thorough)])
@pytest.mark.quick
def test_a_ranks_seed_is_named_when_it_makes_the_run_refuse(tmp_path, seeding):
    seeded = "run = om.Run(seed=RANK)" if "=" in seeding else "torch.manual_seed(RANK)"
    job = check(tmp_path, {seeding: seeded}, "-n", 2)
    assert job.code == 1, job.out + job.err
    assert f"a seed is taken from the rank ({line_of(tmp_path, 'RANK)')})" in job.out


@pytest.mark.parametrize("name", some(SOUND, *list(SOUND)[:3]))
def test_a_sound_script_passes(tmp_path, name):
    assert_sound(name, check(tmp_path, SOUND[name], "--json"))


def assert_sound(name, job):
    assert job.code == 0, job.out + job.err
    uncompared = [kind for kind, count in json.loads(job.out)["compared"].items() if not count]
    # Own rows are padded to their own length. Ranks have different numbers of microbatches.
    assert uncompared == {"own rows": ["draws", "module outputs"], "sharded microbatches": ["draws"]}.get(
        name, []
    )
    assert ("telling rounding" in job.err) == (name == "amplified rounding")


def test_a_shard_is_compared_with_its_part_of_what_was_kept():
    whole, axis = torch.randn(4, 40), Axis("rows", 0, SimpleNamespace(size=2, rank=1))
    owners = Owners.even(10, 2).merged(4, 1)
    mine = whole[:, axis.held(owners).indices].clone()
    piece, kept = Piece(from_local(mine, axis, Placement(1, owners))), [Piece(whole[:, :32])]
    mine[:, -1] = 0  # beyond the columns that were kept
    assert compare.match(piece, kept, 32) == 0
    mine[:, 0] = 0
    assert compare.match(piece, kept, 32) > 0.01
    assert compare.match(piece, [Piece(whole[1:])], None) == math.inf


def test_checkpoints_are_neither_read_nor_written(tmp_path):
    (tmp_path / "ckpt").mkdir()
    files = {tmp_path / "ckpt" / "manifest.json": "mine", tmp_path / "model.pt": "mine too"}
    for path, text in files.items():
        path.write_text(text)
    saves = "run.resume('ckpt', {}); run.save('ckpt', {}, keep=1); "
    saves += "run.save_weights(model, 'w'); torch.save(1, 'model.pt')"
    assert_sound("own rows", check(tmp_path, SOUND["own rows"] | {"# in the loop": saves}, "--json"))
    assert {
        path: path.read_text() for path in [*(tmp_path / "ckpt").iterdir(), tmp_path / "model.pt"]
    } == files
    assert not (tmp_path / "w").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"opt.step()": "pass"}, "never steps"),
        ({"run = om.Run(seed=0)": "sys.exit()"}, "never steps"),
        ({"# in the loop": "1 / 0"}, "ZeroDivisionError"),
        ({"# in the loop": "1 / (1 - RANK)"}, "though it runs on one"),
    ],
)
def test_a_script_that_cannot_be_checked_exits_with_2(tmp_path, changes, words):
    job = check(tmp_path, changes, "-n", 2)
    assert (job.code, job.out) == (2, "")
    assert words in job.err


USES_ITS_SAVES = """
    folder = run.save("ckpt", {"best": 3}, keep=1)
    (folder / "notes.json").write_text("{}")
    for path in ("ckpt", folder, f"ckpt/{folder.name}"):
        run.load(path, state := {"best": None})
        assert state["best"] == 3
    assert run.resume("ckpt", state)
    run.save_weights(model[0], "w.safetensors")
    assert not run.load_weights(twin := nn.Linear(4, 8, device="meta"), path="w.safetensors").missing_keys
    assert torch.equal(twin.weight, model[0].weight)
    torch.save(5, f"{RANK}.tmp")
    os.replace(f"{RANK}.tmp", f"{RANK}.pt")
    assert torch.load(f=f"{RANK}.pt") == 5
"""


@thorough
def test_a_script_reads_back_what_it_saved_and_leaves_no_file(tmp_path):
    job = check(tmp_path, {"# in the loop": USES_ITS_SAVES})
    assert job.code == 0, job.out + job.err
    assert [path.name for path in tmp_path.iterdir() if path.suffix not in (".out", ".err")] == ["train.py"]


def test_times_sizes_and_counts_of_ranks_are_no_results():
    line = "12:30:05 top1 acc:0.750 loss=1.5e-3 n 21 in 3.2s, time 4.1, 80 it/s, 2 GiB on 3 ranks, rank 0"
    assert [(number.value, number.digits) for number in printed.numbers(line)] == [
        (0.75, 3),
        (1.5e-3, 2),
        (21, 2),
    ]
