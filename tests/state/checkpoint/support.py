"""Small models and states for the checkpoint tests."""

import gc
import itertools
import json
import os
import shutil
import signal

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from onemesh.job.join import join
from onemesh.state.checkpoint import Checkpoints, manifest

CHANGES = ("mkdir", "pwrite", "fsync", "rename", "replace", "unlink", "rmdir")


def world():
    return join(torch.device("cpu"), "gloo")


def save(path, state, **options):
    return Checkpoints().save(world(), path, state, {}, **options)


def load(path, state):
    Checkpoints().load(world(), path, state)
    return state


class Net(nn.Module):
    """Tied weights, a buffer, and sizes that no rank count divides; `gate` leaves some shards empty."""

    def __init__(self, seed=0, width=5):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(7, width)
        self.body = nn.Sequential(nn.Linear(width, 11), nn.Tanh(), nn.Linear(11, width))
        self.gate = nn.Linear(width, 1)
        self.head = nn.Linear(width, 7, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.randn(width))
        self.double()

    def forward(self, tokens):
        hidden = self.body(self.embed(tokens) + self.shift)
        return self.head(hidden * self.gate(hidden).sigmoid())


def shard(model):
    mesh = init_device_mesh("cpu", (world().size,))
    fully_shard(model.body, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(model, opt, steps):
    """Every rank takes the same rows, so the mean of their gradients is one device's."""
    tokens = torch.arange(7)
    for _ in range(steps):
        opt.zero_grad()
        nn.functional.cross_entropy(model(tokens), tokens.roll(1)).backward()
        opt.step()


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def weights(model):
    return {name: whole(tensor) for name, tensor in model.state_dict().items()}


def same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def rewrite(checkpoint, change):
    """Change a manifest and give it a checksum that fits."""
    document = json.loads((checkpoint / "manifest.json").read_bytes())
    del document["checksum"]
    change(document)
    (checkpoint / "manifest.json").write_bytes(manifest.seal(document))


def killed(work, moment):
    """Fork, and return whether the child was killed. `moment` runs in the parent."""
    pid = os.fork()
    if pid == 0:
        gc.freeze()  # a collection would copy every page of the parent's objects
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    moment(pid)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


def die_at(number):
    """Make this process kill itself before its `number`-th change to the file system."""
    calls = itertools.count()

    def fatal(real):
        return lambda *args: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == number else real(*args)

    for name in CHANGES:
        setattr(os, name, fatal(getattr(os, name)))


def before_each_call(folder, work):
    """Copies of `folder` as a kill before each of `work`'s system calls would leave it, and at the end."""
    copies, copying = [], []

    def copy():
        copying.append(True)
        copies.append(shutil.copytree(folder, folder.with_name(f"{folder.name}-{len(copies)}")))
        copying.clear()

    def copy_first(real):
        return lambda *args: (copying or copy(), real(*args))[1]

    with pytest.MonkeyPatch.context() as patch:
        for name in CHANGES:
            patch.setattr(os, name, copy_first(getattr(os, name)))
        work()
    copy()
    return copies
