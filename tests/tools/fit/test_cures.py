"""What `onemesh fit` proposes for a script that does not fit: a search, `spread`, an axis, a chunked loss."""

import json
import re
import signal
from pathlib import Path

import pytest
from fits import RUN, START, WEIGHTS, answered, command
from jobs import Job, wait_until, write

from onemesh.tools.fit import describe, gpus
from onemesh.tools.fit.answer import Question
from onemesh.tools.fit.search import layouts
from onemesh.tools.spread import Spread

ROOT = Path(__file__).parents[3]


def described(answer):
    return describe.report(answer, Question(answer.ranks, gpus.named("h100"))).text


def searched(body, *options):
    write(Path.cwd(), START + body)
    job = command(*options, "--search", "--json", "answer.json", "train.py")
    print(job.out, job.err)
    assert job.code == 0
    report = json.loads(Path("answer.json").read_text())
    found = report["options"]
    assert job.err.count("\n  fits: ") == len(found) and job.out == report["report"] + "\n"
    assert report["ok"] and not report["findings"] and len(report["notes"]) == (not report["fits"])
    return job.out, job.out.partition("These fit")[2].splitlines()[1:], found


def test_the_layouts_of_a_search():
    def meshes(*args):
        return [[layout.mesh for layout in series] for series in layouts(*args)]

    assert meshes(1, 8, 4) == [[None]]
    assert meshes(4, 8, 4) == [
        ["shard=4"],
        ["shard=2,context=2", "shard=1,context=4"],
        ["shard=2,tensor=2", "shard=1,tensor=4"],
        [None],
    ]
    assert meshes(8, 8, 1) == [["shard=8"], ["shard=1,context=8"], ["shard=1,tensor=8"], [None]]
    assert meshes(8, 2, 0)[:2] == [["replicate=4,shard=2"], ["shard=8"]]
    assert meshes(8, 2, 0)[-3:-1] == [["replicate=4,shard=1,tensor=2"], ["shard=4,tensor=2"]]


def test_a_search_lists_what_fits_and_its_first_line_does():
    body = RUN.replace("(32, 1, 1), 16, microbatch=4", "(20, 1, 1), 10, microbatch=5")
    out, table, options = searched(body, "-n", 2, "--gpu", "6.4GiB")
    assert "does not fit" in out.splitlines()[0] and len(options) > 1
    best = options[0]
    assert f"--mesh {best['mesh']}" in table[1]
    settings = ", ".join(f"{name}={best[name]}" for name in ("shard", "recompute", "offload"))
    changed = body.replace("shard=True", settings).replace("microbatch=5", f"microbatch={best['microbatch']}")
    answer = answered(changed, 2, "6.4GiB", mesh=best["mesh"])
    assert answer.fits and (answer.flops, answer.sent) == (best["flops"], best["sent"])
    assert answer.allocated == pytest.approx(best["allocated"], rel=0.001)  # it ran only some of the parts


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_search_that_is_ended_leaves_no_process(number):
    body = """
run = om.Run()
if os.environ.get("ONEMESH_MESH"):
    open("started/file", "w").close()
    time.sleep(100)
train(run.model(stack(depth=1)))
"""
    write(Path.cwd(), START + body)
    with Job(Path.cwd(), "fit", "-n", 2, "--search", "--write", "started", "train.py") as job:
        wait_until(Path("started/file").exists)
        job.processes()[[process.pid for process in job.processes()].index(job.pid)].send_signal(number)
        assert job.wait(20).code != 0
        wait_until(lambda: not job.processes(), 20 if number == signal.SIGKILL else 0)


def test_a_script_for_one_device_is_told_of_spread_which_a_search_makes_fit():
    body = "train(stack(depth=1).cuda(), rows=1 << 16)"
    alone = answered(body, 2, "t4")
    first = described(alone).splitlines()[0]
    assert "nothing is divided" in first and "`onemesh spread -n 2`" in first
    out, table, options = searched(body, "-n", 2, "--gpu", "t4", "--spread")
    assert "nothing is divided" not in out
    assert table[0].split()[:4] == ["onemesh", "spread", "memory", "step"]
    assert (seconds := [one["step_seconds"] for one in options]) == sorted(seconds) and len(set(seconds)) > 1
    assert any(row.split()[:3] == ["--shard", "--mesh", "shard=2"] for row in table)
    assert next(one["flops"] for one in options if one["mesh"] == "shard=2") == alone.flops / 2


def test_the_options_of_spread_count():
    body = "train(nn.Sequential(*(stack(depth=2) for _ in range(2))).cuda(), rows=4096)"
    sharded = answered(body, 4, spread=Spread(shard=True), mesh="replicate=2")
    assert sharded.parts["optimizer"] >= WEIGHTS > sharded.copied
    least = answered(body, 4, spread=Spread(recompute=True, offload=True))
    assert least.parts["optimizer"] == 0 and least.copied > WEIGHTS / 2 and least.flops > sharded.flops


def test_a_long_row_fits_with_the_context_axis():
    body = """
run = om.Run(precision="bf16")
model = run.model(nn.ModuleList([nn.Embedding(8, 4096), nn.Linear(4096, 4096)]))
opt = torch.optim.SGD(model.parameters())
for ids in run.loader(torch.ones(2, 1 << 17, dtype=torch.int64), 1):
    heads = model[1](model[0](ids)).unflatten(2, (32, -1)).transpose(1, 2)
    F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).mean().backward()
    opt.step()
"""
    whole, cut = (answered(body, 8, "8GiB", mesh=mesh) for mesh in (None, "context=8"))
    assert (whole.fits, cut.fits) == (False, True) and "--search" in described(whole)
    assert cut.flops == whole.flops / 8 and cut.allocated < whole.allocated / 4


def test_a_chunked_loss_is_named_where_it_helps_and_the_manuals_does():
    manual = re.search(
        r"^from torch.utils.checkpoint.*?(?=^run =)", (ROOT / "docs/mesh.md").read_text(), re.M | re.S
    )
    body = """
run = om.Run(precision="bf16")
body, head = run.model(nn.Embedding(1 << 17, 256)), run.model(nn.Linear(256, 1 << 17))
opt = torch.optim.SGD([*body.parameters(), *head.parameters()])
for ids in run.loader(torch.ones(4, 1 << 14, dtype=torch.int64), 2):
    LOSS.backward()
    opt.step()
"""
    plain = body.replace("LOSS", "F.cross_entropy(head(body(ids)).flatten(0, 1).float(), ids.flatten())")
    answer = answered(plain, 2, "10GiB")
    assert not answer.fits and "it fits with a loss that is computed in 8 chunks" in described(answer)
    assert answered(manual[0] + body.replace("LOSS", "chunked_loss(head, body(ids), ids)"), 2, "10GiB").fits
    assert answered(plain, 2, "2.2GiB").chunks is None
