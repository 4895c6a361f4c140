"""What follows the steps: evaluations and saves."""

import pickle
import socket
from pathlib import Path

import cloudpickle
import pytest
from fits import answered, line
from ranks import thorough

from onemesh.tools.fit.gpus import GIB
from onemesh.tools.fit.loop_hooks import Loops, loops, rewritten
from onemesh.tools.fit.timing import Step, Task

# Each is one script, which must then have called these after its second step.
HURRIED = {
    "a period": ("for i in range(1, 999):\n step()\n if i % 500 == 0: did('eval')\ndid('end')", "eval end"),
    "its last": ("for i in range(999):\n step()\n if i % 50 == 50 - 1: did('eval')", "eval"),
    "no test": ("for i in range(1, 999):\n step()\n if i % 50: continue\n did('eval')", "eval"),
    "helpers": (
        "def due(i, n): return i > 0 and not i % n != 0\n"
        "for i in range(999):\n step()\n if due(i, 10): did('log')\n if due(i, 90): did('save')",
        "log save",
    ),
    "at the top": (
        "i = 0\nwhile True:\n if i > 0 and i % 50 == 0: did('eval')\n did('zero')\n step()\n i += 1\n"
        " if i > 900: break",
        "eval",
    ),
    "thresholds": (
        "for i in range(999):\n step()\n if i >= 900: break\n if 50 <= i: did('eval')\n"
        " if i in (7, 9): did('save')\n if i == 0 or 1 > 2 or i < 0: did('never')",
        "eval save",
    ),
    "epochs": (
        "for e in range(9):\n for i, x in enumerate(range(99)):\n  did('zero')\n  step()\n"
        " for j in range(1, 3):\n  if j % 7 == 0: did('never')\n"
        " if (e + 1) % 5 == 0: did('eval')\ndid('end')",
        "eval end",
    ),
    "a generator": (
        "def data():\n while True: yield 1\nrows = data()\nfor x in rows:\n step()\ndid(str(next(rows)))",
        "1",
    ),
}


@pytest.mark.parametrize("name", HURRIED)
def test_a_script_is_hurried_to_what_comes_later(name, monkeypatch):
    monkeypatch.setattr("onemesh.tools.fit.loop_hooks.loops", own := Loops())
    own.on, own.steps, done = True, [Step(0)], []

    def step():
        assert not own.shorten
        own.steps[-1].tasks.append(Task("product", 0, flops=1))
        own.steps.append(Step(0))
        own.end_step()
        if len(own.steps) == 3:
            own.shorten = iter
            done.clear()

    exec(
        rewritten(f"# backward\n{HURRIED[name][0]}".encode(), "train.py"), {"step": step, "did": done.append}
    )
    assert done == HURRIED[name][1].split()


def test_rewritten_code_does_what_it_did_and_can_be_sent_to_another_process():
    source = '''"""It calls backward."""
from __future__ import annotations
import numpy as np
def work(n):
    found = []
    for i, (a, b) in enumerate(zip(range(n), "abcdef"), 1):
        while i % 2 == 0 and "%d" % i != "4" and b not in found:
            found.append(b)
        else:
            found.append([j for j in range(a) if j % 2])
        if (np.arange(3) % 2 == 0).all() or not a % 5 or 0 < a < 2:
            continue
        if a == 4:
            break
    return found, work.__code__.co_firstlineno
'''
    exec(source, plain := {})
    exec(rewritten(source.encode(), "train.py"), ours := {})
    assert ours["__onemesh__"] is loops and ours["__doc__"] == plain["__doc__"]
    assert pickle.loads(cloudpickle.dumps(ours["work"]))(6) == plain["work"](6)


TRAIN = """
model = nn.Sequential(stack(depth=1), *(nn.ReLU() for _ in range(100))).cuda()
opt, rows = torch.optim.SGD(model.parameters()), torch.ones(1 << 10, 4096, device="cuda")
loader = torch.utils.data.DataLoader(range(1 << 12))
for step in range(1, 100_000):
    model(rows[:1]).sum().backward()
    opt.step()
    if step % 5000 == 0:
        with torch.no_grad():
            EVALUATE
"""
PILES = {  # of 4096 results of 16 MiB each
    "torch.cat([model(rows) for _ in range(1 << 12)])  # here": 128,
    "kept = rows[:0]\n            for _ in loader: kept = torch.cat([kept, model(rows)])  # here": 128,
    "y, kept = 0, []\n            for _ in loader: last, y = y, model(rows); kept.append(y.cpu())": 0,
}


@pytest.mark.parametrize("code", PILES, ids=["a list", "a cat", "on the host"])
def test_what_piles_up_over_an_evaluation_counts_without_running_all_of_it(code):
    answer = answered(TRAIN.replace("EVALUATE", code))
    assert answer.allocated / GIB == pytest.approx(PILES[code], abs=0.25)
    assert answer.fits or (answer.peak["where"], answer.peak["step"]) == (line("# here"), 3)
    assert "are like its first" in " ".join(answer.assumptions)


def test_a_save_counts_and_nobody_hears_that_the_training_is_done():
    Path("saving.py").write_text(
        "def maybe_save(model, step):  # after backward\n"
        "    if step % 100 == 0:\n"
        "        return [p.detach().repeat(64, 1) for p in model.parameters()]\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as server:
        body = f"""
import saving, socket
model = stack(depth=1).cuda()
opt = torch.optim.SGD(model.parameters())
for step in range(1, 1000):
    model(torch.ones(4096).cuda()).sum().backward()
    opt.step()
    saving.maybe_save(model, step)
open("out/done", "w").close()
socket.create_connection({server.getsockname()})
"""
        answer = answered(body, write=("out",))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert answer.allocated > 4 * GIB and answer.peak["where"] == "saving.py:3"
    assert f"Nothing after {line('create_connection')} needs more" in " ".join(answer.assumptions)
    assert not Path("out/done").exists()


def test_generate_ends_at_its_greatest_length_and_its_cache_counts():
    assert pytest.importorskip("transformers").GPT2LMHeadModel  # each fit is forked from this process
    body = """
import transformers as hf
model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1)).cuda()
opt, prompts = torch.optim.SGD(model.parameters()), torch.ones(1024, 8, dtype=torch.int64).cuda()
for _ in range(100):
    x = model.generate(prompts[:2], max_new_tokens=3, do_sample=True)
    assert x.shape == (2, 11)
    model(x, labels=x).loss.backward()
    opt.step()
model.generate(prompts, max_new_tokens=1016)
"""
    keys = 1024 * 1024 * 768 * 4
    assert answered(body).allocated == pytest.approx(3 * keys, rel=0.1)  # with values, and a `cat` of either


@thorough
def test_lightning_validates_though_its_epoch_is_long():
    pytest.importorskip("lightning")
    body = """
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = stack(depth=1)
    def training_step(self, x, _):
        return self.layers(x).sum()
    def validation_step(self, x, _):
        self.layers(x.expand(1 << 18, -1))
        raise ValueError("the end")
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
loader = torch.utils.data.DataLoader(torch.ones(1, 4096).expand(10_000, -1))
trainer = lightning.Trainer(num_sanity_val_steps=0, check_val_every_n_epoch=5, min_epochs=9, logger=False)
trainer.fit(Model(), loader, loader)
"""
    answer = answered(body)
    assert answer.allocated > 4 * GIB and answer.peak["where"] == line("1 << 18")
    assert "it cannot go on: ValueError: the end" in " ".join(answer.assumptions)
