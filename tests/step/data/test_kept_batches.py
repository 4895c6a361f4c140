"""Training does not depend on the ranks, however a script gets its batches and whenever it uses them."""

import itertools

import pytest
import torch
from ranks import Cases, distance, weights
from torch import nn

cases = Cases()
ROWS = torch.linspace(-2, 2, 50, dtype=torch.float64).view(25, 2).sin()


def train(run, batches):
    model = run.model(nn.Sequential(nn.Linear(2, 5), nn.Dropout(0.5)))
    opt = torch.optim.SGD(model.parameters(), 0.1)
    for x in batches:
        opt.zero_grad()
        y = model(x / len(x))
        (y - torch.randn_like(y)).square().mean().backward()
        opt.step()
    return weights(model)


@cases
def from_a_list(run):
    return train(run, list(run.loader(ROWS, 12)) * 2)


@cases
def from_a_cycle(run):
    return train(run, itertools.islice(itertools.cycle(run.loader(ROWS, 12)), 7))


@cases
def from_the_first_of_each_epoch(run):
    loader = run.loader(ROWS, 10, shuffle=True)
    return train(run, (next(iter(loader)) for _ in range(3)))


@cases
def from_one_batch_ahead(run):
    return train(run, (x for x, _ in itertools.pairwise(run.loader(ROWS, 4))))


@cases
def from_two_loaders(run):
    pairs = zip(run.loader(ROWS, 10), run.loader(ROWS, 4, shuffle=True), strict=False)
    return train(run, map(torch.cat, pairs))


@cases
def from_whole_tensors_after_a_loop(run):
    return [train(run, run.loader(ROWS, 10)), train(run, [ROWS] * 3)]


@cases
def from_rollouts_that_are_drawn_while_a_split_is_current(run):
    return train(run, (run.split(ROWS[:7] + torch.randn(7, 1)) for _ in range(3)))


@pytest.mark.filterwarnings("error::onemesh.SpeedWarning")
@cases.each()
def test_on_ranks(case):
    (expected,) = cases.results(case, 1)
    assert max(distance(found, expected) for found in cases.results(case, 3)) < 1e-12
