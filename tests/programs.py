"""Train small programs on several ranks, and tell what they learnt and what was said."""

import functools
import linecache
import warnings
from typing import NamedTuple

import numpy as np
import torch
from ranks import Plain, float64, weights
from torch import nn

import onemesh as om


class Outcome(NamedTuple):
    weights: list
    said: list  # each warning's text, and the source of its line


class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("level", torch.zeros(4))


def outcome(train, **options):
    with float64(), warnings.catch_warnings(record=True) as caught, om.Run(device="cpu", **options) as run:
        warnings.simplefilter("always")
        try:
            learnt = weights(train(run))
        except om.Error as error:
            return Outcome([], [str(error)])
    found = [one for one in caught if one.category in (om.ExactnessWarning, om.SpeedWarning)]
    return Outcome(learnt, [(str(one.message), linecache.getline(one.filename, one.lineno)) for one in found])


def train(program, batch_size, microbatch, run):
    """`program(model, x)` gives a loss. `x` is [rows, 4, 4]."""
    model = run.model(Net())
    opt = torch.optim.SGD(model.parameters(), 0.1)
    np.random.seed(0)
    for batch in run.loader(torch.randn(2 * batch_size, 4, 4), batch_size):
        opt.zero_grad()
        for x in run.microbatches(batch, microbatch) if microbatch else ():
            run.backward(program(model, x))
        if not microbatch:
            program(model, batch).backward()
        opt.step()
    return model


def in_plain_pytorch(program, batch_size):
    with float64():
        return Outcome(weights(train(program, batch_size, None, Plain())), [])


def _all(trainers, options):
    return [outcome(each, **options) for each in trainers]


def on_world(n, trainers, **options):
    """For each function of `run`: rank 0's weights, and what all ranks said."""
    by_rank = [_all(trainers, options)] if n == 1 else om.launch(_all, n, trainers, options, timeout=120)
    return [
        Outcome(each[0].weights, [s for one in each for s in one.said]) for each in zip(*by_rank, strict=True)
    ]


class Programs(dict):
    """Programs by name, which share one world for each setting."""

    __hash__ = object.__hash__

    @functools.cache  # noqa: B019
    def outcomes(self, n, batch_size, microbatch=None):
        trainers = [functools.partial(train, program, batch_size, microbatch) for program in self.values()]
        return dict(zip(self, on_world(n, trainers), strict=True))
