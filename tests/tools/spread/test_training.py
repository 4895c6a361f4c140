"""`onemesh spread` trains what `python` trains."""

import contextlib
import shutil
import sys

# The ranks are forked from this process, and so need not import them.
import accelerate  # noqa: F401
import lightning  # noqa: F401
import peft  # noqa: F401
import pytest
import torch
import torchmetrics  # noqa: F401
from jobs import Job
from ranks import thorough
from spreading import assert_same, assert_same_text, start, tensors_of
from transformers import LlamaForCausalLM, Trainer  # noqa: F401

with contextlib.suppress(ImportError):  # each process that saves a model would compile its 1,000 patterns
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("llama")

LOOPS = [
    "with_a_loader",
    "without_a_loader",
    "with_noise",
    "with_odd_data",
    "with_rows_that_change_their_data_set",
    "with_a_changing_model",
    "with_inputs_that_matter",
]
FRAMEWORKS = ["with_accelerate", "with_lightning", "with_the_trainer", "with_peft"]
UNDER_AUTOCAST = """
import copy, torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(6)))
optimizer, saved = torch.optim.SGD(model.parameters(), 0.1), []
[x] = torch.utils.data.DataLoader(torch.randn(6, 16), 6)
x.requires_grad_()
hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
with torch.autocast("cpu"), hooks:
    loss = model(x).float().square().mean()
print(sum(t.shape == (16, 16) and t.untyped_storage().nbytes() > 0 for t in saved))
loss.backward()
optimizer.step()
print(loss.item(), model(x).square().mean().item(), copy.deepcopy(model)(x).square().mean().item())
torch.save(model.state_dict(), "a.pt")
"""
EARLY_ALIASES = """
import torch
from torch import nn

inner, x = nn.Linear(4, 3), torch.randn(6, 4)
early, copy = inner.state_dict(), inner.bias.detach().clone()
inner(x)
late, outer = inner.state_dict(), nn.Sequential(inner, nn.Linear(3, 1))
outer(x).sum().backward()
torch.optim.SGD(outer.parameters(), 0.1).step()
print(torch.equal(late["bias"], inner.bias), not torch.equal(copy, inner.bias))
print(early["bias"])
"""
AT_THE_LIMITS = """
import torch
from onemesh.errors import UnimplementedError

class Rows(torch.utils.data.Dataset):
    def __init__(self, change):
        self.change, self.paths, self.counts, self.bad = change, list(range(640)), [0] * 640, []

    def __len__(self):
        return 4

    def __getitem__(self, row):
        if row == 3:
            exec(self.change)
        return torch.ones(2), row == 3

refused = "del self.paths[row]", "self.counts[10] += 1"
for change in *refused, "self.bad.append(row)", "self.counts[row] += 1", "":
    rows = Rows(change)
    try:
        for _, is_bad in torch.utils.data.DataLoader(rows, 4):
            rows.counts[10] += 0 if change else is_bad.sum().item()
        print(rows.bad, sum(rows.counts))
    except UnimplementedError as error:
        print("make the change in the loop" in str(error))

model = torch.nn.Linear(2, 1)
for _ in range(4):
    model(torch.ones(1, 2)).sum().backward()
torch.optim.SGD(model.parameters()).step()
"""
OPTIONS = [
    "-n 2",
    "-n 3 --shard",
    pytest.param("-n 3", marks=thorough),
    pytest.param("-n 2 --shard --recompute", marks=thorough),
    pytest.param("-n 4 --mesh tensor=2", marks=thorough),
]


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    return start(tmp_path_factory.mktemp("loops"), "python", "loops.py", *LOOPS)


@pytest.fixture(scope="module")
def frameworks(tmp_path_factory):
    return start(tmp_path_factory.mktemp("frameworks"), "python", "frameworks.py", *FRAMEWORKS)


@pytest.mark.parametrize("options", OPTIONS)
def test_loops_match_one_device(options, loops, tmp_path):
    job = start(tmp_path, f"spread {options}", "loops.py", *LOOPS)
    assert_same(job, loops, 1e-9)
    assert job.err.count("onemesh: spreading") == 1
    assert ("sharded" in job.err) == ("--" in options)


@pytest.mark.parametrize("options", [pytest.param(OPTIONS[0], marks=thorough), *OPTIONS[1:]])
def test_frameworks_match_one_device(options, frameworks, tmp_path):
    job = start(tmp_path, f"spread {options}", "frameworks.py", *FRAMEWORKS)
    assert_same(job, frameworks, 1e-6)  # a Llama's norms and loss are in float32
    assert job.err.count("SpeedWarning") == ("tensor" in options)  # that axis cannot split the first model


def test_dropout_and_augmentation_agree_between_rank_counts(tmp_path):
    one, *others = (
        start(tmp_path / str(number), f"spread {options}", "loops.py", "with_dropout_and_augmentation")
        for number, options in enumerate(["-n 1", "-n 2 --shard --recompute", "-n 3"])
    )
    for job in others:
        assert_same(job, one, 1e-9)


def test_under_autocast_no_rank_keeps_the_casts_of_all_weights(tmp_path):
    (tmp_path / "train.py").write_text(UNDER_AUTOCAST)
    one, two = (
        start(tmp_path / command, command, tmp_path / "train.py")
        for command in ("python", "spread -n 2 --shard")
    )
    assert one.out.split()[0] == "6" and two.out.split()[0] == "1"  # the last block stays whole
    assert_same_text(two.out[1:], one.out[1:], 2e-2)
    torch.testing.assert_close(*(tensors_of(job.folder / "a.pt") for job in (one, two)), rtol=0, atol=2e-3)


def test_an_alias_of_a_weight_follows_it_or_refuses_its_use(tmp_path):
    (tmp_path / "train.py").write_text(EARLY_ALIASES)
    job = start(tmp_path / "job", "spread -n 2 --shard", tmp_path / "train.py", fails=True)
    assert job.out == "True True\n" and "after the model's first call, or clone it" in job.err


@pytest.fixture(scope="module")
def limits(tmp_path_factory):
    (script := tmp_path_factory.mktemp("limits") / "train.py").write_text(AT_THE_LIMITS)
    return start(script.parent, "spread -n 2", script)


def test_a_change_that_the_ranks_cannot_repeat_is_refused_and_each_cure_works(limits):
    assert limits.out.splitlines() == ["True", "True", "[3] 0", "[] 1", "[] 1"]


def test_a_batch_with_fewer_rows_than_ranks_is_told_an_equal_one(limits):
    assert "spreading Linear (3 weights) over 2 ranks; batches of 1 row stay whole" in limits.err
    assert "A batch size of 2 with 2 accumulation steps has the same 4 rows" in limits.err


def test_it_runs_as_a_module_too(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\ntorch.nn.Linear(2, 2)(torch.ones(4, 2)).sum().backward()"
    )
    with Job(tmp_path, command=[sys.executable, "-m", "onemesh", "spread", "-n", "2", "train.py"]) as job:
        assert job.wait().code == 0, job.err


def test_the_first_of_three_ranks_does_a_third_of_the_work(tmp_path):
    """No rank has more rows than the first."""
    one, three = (
        int(start(tmp_path / command, command, "frameworks.py", "counting_flops").out.split()[-1])
        for command in ("python", "spread -n 3")
    )
    assert 0.3 * one < three < 0.45 * one


def test_a_killed_run_resumes_on_other_ranks_and_under_python(tmp_path):
    script = "frameworks.py", "until_killed"
    start(tmp_path / "whole", "python", *script)
    start(tmp_path / "spread", "spread -n 2 --shard", *script, env={"KILL": "1"}, fails=True)
    assert [path.name for path in (tmp_path / "spread/resumed").iterdir()] == ["checkpoint-2"]
    shutil.copytree(tmp_path / "spread", tmp_path / "python")
    start(tmp_path / "spread", "spread -n 3 --shard", *script)
    start(tmp_path / "python", "python", *script)
    expected, *found = (
        tensors_of(tmp_path / n / "resumed/model.safetensors") for n in ("whole", "spread", "python")
    )
    torch.testing.assert_close(found, [expected] * 2, rtol=1e-6, atol=1e-6)
