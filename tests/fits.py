"""Fit a script that is given as text, in the current folder."""

from pathlib import Path

from jobs import Job, line_of, write

# Each fit is forked from this process, and so finds these imported.
import onemesh.cli.fit
import onemesh.job.launcher.agent
import onemesh.tools.check.preloading
import onemesh.tools.fit.dry_run
import onemesh.tools.fit.search
import onemesh.tools.spread.hidden_run
import onemesh.tools.spread.in_place_sharding  # noqa: F401
from onemesh.job.launcher import Script
from onemesh.tools.fit import gpus
from onemesh.tools.fit.answer import Answer, Question
from onemesh.tools.fit.attempts import fit

START = """
import torch.nn.functional as F
from torch import nn
def stack(width=4096, depth=4):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(depth)))
def train(model, loss=lambda y: y.sum(), rows=8, **options):
    opt = torch.optim.AdamW(model.parameters(), **options)
    while True:
        opt.zero_grad()
        loss(model(torch.ones(rows, 4096, device="cuda"))).backward()
        opt.step()
"""
WEIGHTS = 4 * 4096 * 4096 * 4  # the bytes of `stack()`


RUN = """
run = om.Run(precision="bf16")
class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4096, 16384, bias=False), nn.GELU(), nn.Linear(16384, 4096, bias=False))
with torch.device("meta"):
    model = nn.Sequential(*(Block() for _ in range(2)))
run.model(model, shard=True)
opt = torch.optim.AdamW(model.parameters())
data = run.loader(torch.ones(32, 1, 1), 16, microbatch=4)
state = {"model": model, "opt": opt}
run.resume("out", state)
for step, parts in data.steps(100):
    opt.zero_grad()
    for x in parts:
        loss = run.backward(model(x.expand(-1, 4096, 4096)).square().mean())
    opt.step()
    run.print(run.should_stop())
    (run.save("out", state) / "notes.txt").write_text("beside it")
"""


def asked(body, ranks=1, gpu="h100", **options):
    write(Path.cwd(), START + body)
    return fit(Script("train.py"), Question(ranks, gpus.named(gpu), **options))


def answered(body, *args, **options):
    answer = asked(body, *args, **options)
    assert isinstance(answer, Answer), str(answer)
    return answer


def line(text):
    return line_of(Path.cwd(), text)


def command(*args):
    with Job(Path.cwd(), "fit", *args) as job:
        return job.wait()
