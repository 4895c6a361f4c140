"""Deep copies of sharded models, and the hints for scripts that shard by themselves."""

import copy
import io

import pytest
import torch
from ranks import Cases, distance, plain, thorough, weights
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn, update_bn

from onemesh._util.shards import is_shard
from onemesh.job.monitor.hints import hint_for

cases, split = Cases(), Cases(mesh="tensor=2")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.norm = nn.Embedding(7, 4), nn.BatchNorm1d(4)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)) for _ in "ab")
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        x = self.norm(self.tokens(ids))
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def train(run, model, *averages):
    opt = torch.optim.SGD(model.parameters(), 0.1)
    for ids in run.loader(torch.arange(10) % 7, 5):
        opt.zero_grad()
        nn.functional.cross_entropy(model(ids), (ids + 1) % 7).backward()
        opt.step()
        for average in averages:
            average.update_parameters(model)


@split
@cases
def averages(run):
    torch.manual_seed(0)
    plan = {"blocks.*.0": "columns", "blocks.*.2": "rows"}
    model = run.model(Net(), shard=True, recompute=True, tensor_plan=plan)
    mean = AveragedModel(model)
    decayed = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True)
    train(run, model, mean, decayed)
    update_bn(run.loader(torch.arange(7), 4), mean)
    assert list(map(is_shard, mean.parameters())) == list(map(is_shard, model.parameters()))
    assert mean.module.head.weight is mean.module.tokens.weight
    with torch.no_grad():
        return weights(model, mean, decayed), mean.eval()(torch.arange(3)), decayed.eval()(torch.arange(3))


@split
@cases
def a_copy_trains_by_itself(run):
    torch.manual_seed(0)
    model = run.model(Net(), shard=True)
    train(run, model)
    twin, block = run.model(copy.deepcopy(model)), copy.deepcopy(model.blocks[0])
    train(run, twin)
    again = copy.deepcopy(twin)
    train(run, model)
    with torch.no_grad():
        return weights(model, twin, again), block(torch.ones(2, 4)), again.eval()(torch.arange(3))


@cases
def a_pickle_is_one_devices(run):
    torch.manual_seed(0)
    torch.save(run.model(Net(), shard=True), file := io.BytesIO())
    assert b"onemesh" not in file.getvalue()
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert {type(p) for p in model.parameters()} == {nn.Parameter}
    return weights(model)


@cases.each()
def test_copies_are_as_on_one_device(case):
    assert all(distance(found, plain(case)) < 1e-9 for found in cases.results(case, 2))


@thorough
@split.each()
def test_copies_are_as_on_one_device_along_the_tensor_axis(case):
    assert all(distance(found, plain(case)) < 1e-9 for found in split.results(case, 4))


def hint_of(action):
    with pytest.raises((RuntimeError, AssertionError)) as caught:
        action()
    return hint_for(str(caught.value))


@cases
def hints_cure_scripts_that_shard_by_themselves(run):
    torch.manual_seed(0)
    model, scale, x = nn.Linear(4, 4), nn.Parameter(torch.ones(4)), torch.ones(2, 4)
    twin, weight = copy.deepcopy(model), model.weight
    if run.world_size > 1:
        for each in model, twin:
            fully_shard(each)
        assert "before `fully_shard`" in hint_of(lambda: copy.deepcopy(model))
        assert "full_tensor()" in hint_of(lambda: x @ model.weight)
        weight, both = model.weight.full_tensor(), [model.weight, scale]
        for parameter in both:
            parameter.grad = torch.zeros_like(parameter)
        assert "foreach=False" in hint_of(torch.optim.SGD(both, foreach=True).step)
        torch.optim.SGD(both, foreach=False).step()
    with torch.no_grad():
        return x @ weight, twin(x)
