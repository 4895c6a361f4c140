"""Where ranks hold nothing, all keep one order of collectives, with sharding, recomputation and experts."""

import functools

import pytest
import torch
import torch.nn.functional as F
from ranks import THOROUGH, Cases, distance, plain, weights
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import onemesh as om

cases = Cases()


class Experts(nn.Module):
    """No token takes the last expert, and a rank's few tokens miss others."""

    def __init__(self, skips):
        super().__init__()
        self.skips, self.gate, self.norm = skips, nn.Linear(4, 3), nn.LayerNorm(4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)) for _ in range(4)
        )

    def forward(self, x):
        tokens = self.norm(x).flatten(0, -2)
        scores = self.gate(tokens).softmax(-1)
        best, choice = scores.max(-1)
        out = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            (taken,) = torch.where(choice == number)
            if len(taken) or not self.skips:
                out.index_add_(0, taken, expert(tokens[taken]) * best[taken, None])
        return x + out.view(x.shape) * (1 + scores.mean(0).square().sum())


class Net(nn.Module):
    def __init__(self, through=None):
        super().__init__()
        self.first, self.head = nn.Linear(4, 4), nn.Linear(4, 2)
        self.layers = nn.Sequential(Experts(True), Experts(False), nn.Linear(4, 4))
        self.through = through or (lambda layers, x: layers(x))

    def forward(self, x):
        return self.head(self.through(self.layers, self.first(x)))


def rows():
    """Batches of 5 rows and of 1. Only the first row of each is marked."""
    x = torch.randn(6, 2, 4)
    x[:, 0, 0] = torch.tensor([1, -1, -1, -1, -1, 1])
    return x


def fit(run, model, loss_of, **options):
    opt = torch.optim.SGD(run.model(model, shard=True, **options).parameters(), 0.1, weight_decay=0.1)
    for x in run.loader(rows(), 5):
        opt.zero_grad()
        loss_of(model, x).backward()
        opt.step()
    return weights(model)


def step(loss_of):
    def case(run):
        return fit(run, Net(), loss_of, recompute=True)

    return cases(functools.wraps(loss_of)(case))


@step
def all_rows(model, x):
    return model(x).square().mean()


@step
def one_row_and_another(model, x):
    return (model(x[0]) * model(x[-1])).mean()


@step
def a_mask_before(model, x):
    return model(x[x[:, 0, 0] > 0]).square().mean() + model(x[x[:, 0, 0] > 2]).sum()


@step
def a_mask_and_a_row_after(model, x):
    out = model(x)
    return out[x[:, 0, 0] > 0].square().mean() + out[-1].prod()


@step
def a_weight_outside_the_forward(model, x):
    hidden = model.layers[0](model.first(x))
    return (
        F.linear(hidden[0], model.head.weight).sum() + F.conv1d(hidden.mT, model.head.weight[..., None]).std()
    )


@step
def a_branch_in_local_map(model, x):
    gate = om.local_map(lambda y, marked: y * marked[:, None, None] if marked.any() else torch.zeros_like(y))
    return gate(model(x), x[:, 0, 0] > 0).square().mean()


def checkpointed(through):
    def case(run):
        return fit(run, Net(through), lambda model, x: model(x).square().mean() + model(x[0]).sum())

    return cases(functools.wraps(through)(case))


@checkpointed
def a_checkpoint_around_several_blocks(layers, x):
    return checkpoint(layers, x, use_reentrant=False)


@checkpointed
def reentrant_checkpoints(layers, x):
    return checkpoint_sequential(layers, 3, x, use_reentrant=True)


@checkpointed
def a_block_in_local_map(layers, x):
    return om.local_map(layers[2])(layers[0](x)) + layers[1](x)


@cases
def a_model_in_local_map(run):
    model = nn.Sequential(nn.Linear(4, 4), nn.Flatten(), nn.Linear(8, 1))
    return fit(run, model, lambda model, x: om.local_map(model)(x).square().mean())


@cases
def microbatches_of_one_row(run):
    model = run.model(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)), shard=True, recompute=True)
    for x in run.microbatches(run.split(rows()[:5]), 1):
        run.backward(model(x[x[:, :, 1] > 0]).square().mean())
    return [p.grad.full_tensor() if run.world_size > 1 else p.grad for p in model.parameters()]


@pytest.mark.parametrize("n", [2, 3, 4] if THOROUGH else [4])
@cases.each()
def test_ranks_match_plain_torch(case, n):
    assert all(distance(found, plain(case)) < 1e-9 for found in cases.results(case, n))
