"""With `om.Run`, a check also sees an epoch's end, an evaluation, a resume, lists and experts."""

import pytest
from check_plants import check, source_at
from jobs import write
from ranks import some, thorough

from onemesh.tools.check import preloading

SCRIPT = """
run = om.Run(seed=0)
images = [torch.randn(3, 2 + i % 3) for i in range(2003)]
data = run.loader(images, 6, shuffle=True, collate_fn=list)
valid = run.loader(torch.randn(11, 3), 4)
model = run.model(torch.nn.Linear(3, 1))
opt = torch.optim.Adam(model.parameters(), 0.01)
plan = torch.optim.lr_scheduler.LambdaLR(opt, lambda epoch: 0.5**epoch)
state = {"model": model, "opt": opt, "plan": plan}  # the loader goes on by itself
run.resume("ckpt", state)
for epoch in data.epochs(50):
    for batch in data:
        opt.zero_grad()
        loss = model(torch.stack([image.mean(1) for image in batch])).square().mean()
        loss.backward()
        opt.step()
    plan.step()
    total = 0
    for x in valid:
        total += model(x).sum().item()
    print(f"rank {RANK} saw {len(x)}")
    print(x)
    run.print(f"score {total / 11:.4f} in {time.time() % 1:.3f} s")
    run.save("ckpt", state, keep=1, wait=False)
"""
# The ranks' means weigh alike, which shows only where they have different numbers of rows.
UNWEIGHED = {"seed=0": "exact=False", "loss.backward()": "run.backward(loss, 1)", "print(x)": ""}
UNWEIGHED["model(x).sum()"] = "run.sum(model(x).sum())"
FAULTS = {
    "end of an epoch": (UNWEIGHED, "inexact", "run.backward("),
    "printed": ({"seed=0": "exact=False", "print(x)": ""}, "inexact", "score"),
    "resume": ({', "plan": plan': ""}, "resume", "run.save("),
    "uneven split": (UNWEIGHED | {"2003": "2004"}, "inexact", "run.backward("),
}
EXPERTS = """
from transformers import OlmoeConfig, OlmoeForCausalLM
run = om.Run(seed=0)
sizes = dict(vocab_size=20, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
experts = dict(num_experts=4, num_experts_per_tok=2, experts_implementation="eager")
model = run.model(OlmoeForCausalLM(OlmoeConfig(**sizes, **experts, num_key_value_heads=2, eos_token_id=0)))
opt = torch.optim.SGD(model.parameters(), 0.5)
for x in run.loader(torch.randint(2, 20, (14, 5)), 7):
    out = model(input_ids=x, labels=x, output_router_logits=True)
    out.loss.backward()
    opt.step()
"""


def checked(folder, body, changes=(), n=3):
    for old, new in dict(changes).items():
        assert old in body
        body = body.replace(old, new)
    write(folder, body)
    return check(folder, options=("--devices", "cpu", "--steps", 2, "-n", n))


def test_a_sound_script_passes_through_all_of_it(tmp_path):
    code, result = checked(tmp_path, SCRIPT)
    assert (code, result["findings"], result["notes"]) == (0, [], []), result
    assert 2 < result["steps"] < 8 and not (tmp_path / "ckpt").exists()


@pytest.mark.parametrize("name", some(FAULTS, "printed", "resume"))
def test_a_fault_beyond_the_first_steps_is_named(tmp_path, name):
    changes, cause, line = FAULTS[name]
    code, result = checked(tmp_path, SCRIPT, changes, n=2)
    (finding,) = result["findings"]
    assert (code, finding["kind"], result["ranks"]) == (1, cause, 4 if name == "uneven split" else 2), result
    assert line in source_at(tmp_path, finding["where"])


@thorough
def test_experts_and_their_balancing_loss_pass(tmp_path):
    pytest.importorskip("transformers")
    preloading.preload(EXPERTS)
    code, result = checked(tmp_path, EXPERTS, n=2)
    assert code == 0 and result["compared"]["module outputs"], result


def test_an_optimizer_that_rounds_inside_passes_on_shards(tmp_path):
    body = """
    run = om.Run(seed=0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 7, bias=False), torch.nn.Linear(7, 4, bias=False))
    opt = torch.optim.Muon(run.model(model, shard=True).parameters(), 0.02)
    for x in run.loader(torch.randn(10, 4), 5):
        run.backward((model(x) - x).square().mean())
        opt.step()
    """
    code, result = checked(tmp_path, body, n=2)
    assert code == 0 and {note["kind"] for note in result["notes"]} <= {"rounding"}, result


@pytest.mark.parametrize(("factor", "code"), [pytest.param("1", 0, marks=thorough), ("(1 + RANK // 2)", 1)])
def test_a_mesh_sets_the_ranks_and_the_layout(tmp_path, factor, code):
    body = f"""
    run = om.Run(seed=0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 4))
    run.model(model, shard=True, tensor_plan={{"0": "columns", "2": "rows"}})
    assert run.world_size == 1 or run.mesh["tensor"].size() == 2
    opt = torch.optim.Adam(model.parameters())
    for x in run.loader(torch.randn(10, 4), 5):
        ((model(x) - x) * {factor}).square().mean().backward()
        opt.step()
    """
    write(tmp_path, body)
    found, result = check(tmp_path, options=("--devices", "cpu", "--mesh", "tensor=2"))
    assert (found, result["ranks"]) == (code, 4), result
    assert not code or result["difference"]["what"] == "the loss"


def test_a_run_that_another_file_makes_is_found(tmp_path):
    body = """
    run = om.Run()
    opt = torch.optim.SGD((model := run.model(torch.nn.Linear(1, 1))).parameters(), run.world_size)
    run.backward(model(run.split(torch.ones(3, 1))).mean())
    opt.step()
    """
    write(tmp_path, body, "inner.py")
    (tmp_path / "train.py").write_text("import inner")
    assert (
        check(tmp_path, options=("--devices", "cpu", "-n", 2, "--steps", 1))[1]["difference"]["cause"]
        == "world size"
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("changes", "code"), [("loss", 0), ("(loss * (1 + RANK))", 1)])
def test_ranks_share_a_real_gpu(tmp_path, changes, code):
    write(tmp_path, SCRIPT.replace("loss.backward", f"{changes}.backward"))
    found, result = check(tmp_path, options=("--devices", "0", "--steps", 2))
    assert (found, result["ranks"]) == (code, 3), result
