"""Each version_*/ was written once, on 3 ranks. Every release must open them: never rewrite one."""

import math
import pathlib
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch
from ranks import on_ranks
from state.checkpoint.support import same, weights, whole
from torch import nn

import onemesh as om
from onemesh.state.checkpoint import manifest
from onemesh.state.checkpoint.summary import describe
from onemesh.state.storage.disk import Disk

HERE = pathlib.Path(__file__).parent
VERSIONS = pytest.mark.parametrize("version", range(1, manifest.VERSION + 1))

PLAIN = [
    {1: None, (2, "é"): True, "floats": [0.1, 2.0, -0.0, math.inf, -math.inf, math.nan], "big": -(2**70)},
    [OrderedDict(b=1, a=2), Counter({3: 2}), defaultdict(list, a=[1]), deque([1], 3), {1, 2}, frozenset({4})],
    [1 - 2j, range(1, 9, 2), b"\x00\xff", bytes(range(256)) * 2, pathlib.Path("a/b"), torch.Size([2, 3])],
    [torch.bfloat16, torch.device("cuda", 3), np.dtype("f2"), np.float32(0.1), np.arange(6.0).reshape(2, 3)],
    [torch.tensor([1j], dtype=torch.complex128), torch.tensor([1.5]).bfloat16(), torch.empty(0, 2)],
]


def make_state(run, shard):
    model = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 2, bias=False), nn.Linear(2, 4)).double()
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False).zero_()
    run.model(model, shard=shard)
    opt = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=9, momentum=0.5)
    return {
        "model": model,
        "opt": opt,
        "data": run.loader(range(10), batch_size=3),
        "ema": om.EMA(model, 0.5),
        "plain": None,
        "columns": None,
    }


@VERSIONS
def test_every_byte_matches_its_checksum(version):
    contents = manifest.read(Disk(HERE / f"version_{version}"))
    assert (contents.version, contents.catalog.ranks) == (version, 3)
    assert describe(HERE / f"version_{version}", check_bytes=True, list_tensors=True)[1] == []


@VERSIONS
@pytest.mark.parametrize("n", [1, 2, 3])
def test_it_loads_with_all_of_its_values(n, version):
    def script(run):
        state = make_state(run, shard=n == 2)
        run.load(HERE / f"version_{version}", state, run_state=True)
        drawn = np.random.randint(1000)
        model, opt, ema = state["model"], state["opt"], state["ema"].state_dict()
        counting = torch.arange(8.0).double()
        start = {"0.weight": counting.view(4, 2), "0.bias": counting[:4], "1.weight": counting.view(2, 4)}
        start["2.weight"], frozen = start["0.weight"], {"2.bias": torch.zeros(4).double()}
        # One step was taken, with a learning rate of 0.25 and gradients of 2.
        same(weights(model), {key: value - 0.5 for key, value in start.items()} | frozen)
        averages = {key: whole(value) for key, value in ema["averages"].items()}
        same(averages, {key: value - 0.25 for key, value in start.items()} | frozen)
        same(whole(opt.state[model[1].weight]["momentum_buffer"]), torch.full((2, 4), 2.0).double())
        assert (opt.param_groups[0]["lr"], ema["updates"]) == (0.25, 1)
        assert repr(state["plain"]) == repr(PLAIN)
        same(state["columns"], torch.arange(10).view(2, 5))
        assert [run.gather(batch).tolist() for batch in state["data"]] == [[3, 4, 5], [6, 7, 8], [9]]
        return drawn

    seeds = range(3) if n == 3 else [0] * n
    assert on_ranks(n, script) == [np.random.RandomState(seed).randint(1000) for seed in seeds]
