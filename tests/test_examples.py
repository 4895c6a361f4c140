"""The examples do their work, and pass `check` and `rehearse`. SEEDS=20 checks each with twenty seeds."""

import json
import os
import re
import shutil
import signal
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import sklearn.datasets  # noqa: F401  # once, for all the jobs that are forked from here
import torch
from jobs import Job, wait_until
from ranks import thorough
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

EXAMPLES = Path(__file__).parent.parent / "examples"
REAL = "distilbert/distilgpt2"


def onemesh(folder, *args):
    with Job(folder, *args) as job:
        assert job.wait(280).code == 0, job.out + job.err
    return job


def run(folder, n, name, *args):
    job = onemesh(folder, "run", "-n", n, "--devices", "cpu", EXAMPLES / name, *args)
    assert "ExactnessWarning" not in job.err
    return job.out


def figures(text, after):
    return [float(figure) for figure in re.findall(rf"{after} ([\d.e+-]+)", text)]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """Real prose: part of the language reference that comes with Python."""
    path = tmp_path_factory.mktemp("text") / "reference.txt"
    path.write_text(topics["objects"] + "\n\n" + topics["naming"][:2000], encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def small_arguments(text, tmp_path_factory):
    tiny = tmp_path_factory.mktemp("tiny")
    GPT2LMHeadModel(GPT2Config(n_positions=16, n_embd=8, n_layer=1, n_head=2)).save_pretrained(tiny)
    AutoTokenizer.from_pretrained(REAL).save_pretrained(tiny)
    sizes = ["--steps", 3, "--batch-size", 5, "--microbatch", 2, "--length", 12, "--save-every", 2]
    return lambda name: (
        [text, "--model", tiny, "--shard", *sizes] if name == "finetune.py" else ["--epochs", 1]
    )


NAMES = ["digits.py", "fastspeech.py", "two_towers.py", "finetune.py"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 1))))
@pytest.mark.parametrize("name", NAMES)
def test_an_example_passes_check(tmp_path, small_arguments, name, seed):
    job = onemesh(
        tmp_path, "check", "--devices", "cpu", EXAMPLES / name, *small_arguments(name), "--seed", seed
    )
    assert job.out.startswith("same: 3 ranks")


@thorough
@pytest.mark.parametrize("name", NAMES)
def test_an_example_passes_rehearse(tmp_path, small_arguments, name):
    assert (
        "1    rank 1" in onemesh(tmp_path, "rehearse", "-n", 2, EXAMPLES / name, *small_arguments(name)).err
    )


@thorough
def test_a_packed_adapter_on_a_mesh_has_one_ranks_losses(tmp_path, small_arguments):
    given = [*small_arguments("finetune.py"), "--lora", "--pack"]
    one = run(tmp_path, 1, "finetune.py", *given, "--out", "one")
    mesh = ["-n", 4, "--devices", "cpu", "--mesh", "shard=2,tensor=2"]
    job = onemesh(tmp_path, "run", *mesh, EXAMPLES / "finetune.py", *given)
    assert "ExactnessWarning" not in job.err and (tmp_path / "tuned/adapter/adapter_config.json").exists()
    assert len(losses := figures(one, "loss")) == 3
    assert figures(job.out, "loss") == pytest.approx(losses, 1e-5)


@thorough
def test_digits_are_learnt_to_the_same_weights_on_one_rank_and_on_three(tmp_path):
    for n in (1, 3):
        out = run(tmp_path, n, "digits.py", "--float64", "--save", f"{n}.safetensors")
        assert figures(out, r"accuracy on \d rank\(s\):")[0] > 95
    assert figures(run(tmp_path, 1, "distance.py", "1.safetensors", "3.safetensors"), "weights:")[0] < 1e-9


def test_a_plain_script_is_spread_to_the_same_weights_as_the_manual_shows(tmp_path):
    one = run(tmp_path, 1, "one_device.py", "1.safetensors")
    options = "-n", 3, "--shard", "--devices", "cpu"
    three = onemesh(tmp_path, "spread", *options, EXAMPLES / "one_device.py", "3.safetensors")
    assert three.out == one and figures(one, "accuracy:")[0] > 95
    assert one.splitlines()[0] in (EXAMPLES.parent / "docs/spread.md").read_text()
    assert figures(run(tmp_path, 1, "distance.py", "1.safetensors", "3.safetensors"), "weights:")[0] < 1e-9


@pytest.mark.parametrize("name", ["fastspeech.py", "two_towers.py"])
def test_the_loss_falls(tmp_path, name):
    first, *_, last = figures(run(tmp_path, 2, name, "--epochs", 3), r"\d: (?:mel )?loss")
    assert last < 0.7 * first


@thorough
@pytest.mark.timeout(900)
def test_the_real_fine_tune_has_one_loss_curve_and_lowers_perplexity(tmp_path, text):
    sizes = [text, "--steps", 4, "--batch-size", 5, "--microbatch", 2, "--length", 20]
    one, two = (run(tmp_path, n, "finetune.py", *sizes, "--out", f"on {n}") for n in (1, 2))
    sizes += ["--shard", "--out", "sharded"]
    with Job(
        tmp_path, "run", "-n", 2, "--devices", "cpu", "--grace", 200, EXAMPLES / "finetune.py", *sizes
    ) as job:
        wait_until(lambda: "step 2:" in job.out or job.ended(), 250)
        os.kill(job.pid, signal.SIGTERM)
        stopped = job.wait(250).out
    assert 0 < len(figures(stopped, "loss")) < 4, job.err
    resumed = stopped + run(tmp_path, 3, "finetune.py", *sizes)
    (before,), (after,) = figures(one, "before:"), figures(one, "after:")
    assert after < 0.95 * before
    for other in (two, resumed):
        assert figures(other, "(?:loss|before:|after:)") == pytest.approx(
            [before, *figures(one, "loss"), after], 1e-4
        )
    first, second = (
        AutoModelForCausalLM.from_pretrained(tmp_path / out / "model") for out in ("on 1", "sharded")
    )
    torch.testing.assert_close(first.lm_head.weight, second.lm_head.weight, atol=1e-4, rtol=0)
    shutil.rmtree(tmp_path)  # two gigabytes


RECIPES = sorted(path.name for path in (EXAMPLES / "recipes").glob("*.py"))


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_learns_and_passes_check_and_rehearse(tmp_path, name):
    import torch_geometric.nn  # noqa: F401  # as above
    import torchmetrics  # noqa: F401

    script = EXAMPLES / "recipes" / name
    checked = onemesh(tmp_path, "check", "--devices", "cpu", "--steps", 3, script)
    assert checked.out.startswith("same: 3 ranks")
    rehearsed = onemesh(tmp_path, "rehearse", "-n", 2, "--write", "runs", script)
    assert "ExactnessWarning" not in rehearsed.err + checked.err
    (metrics,) = tmp_path.glob("runs/*/metrics.jsonl")
    losses = [json.loads(line)["loss"] for line in metrics.read_text().splitlines()]
    assert sum(losses[-5:]) < 0.8 * sum(losses[:5])


@thorough
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_passes_fit(tmp_path, name):
    onemesh(tmp_path, "fit", "-n", 2, "--gpu", "h100", EXAMPLES / "recipes" / name)
