"""Random programs of torch's functions, with and without rules, give plain PyTorch's values and gradients.

`python tests/tensor/test_programs.py RANKS FIRST LAST` runs other seeds.
"""

import random
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

sys.path.insert(0, str(Path(__file__).parents[1]))
import shards
from ranks import THOROUGH, Plain, float64

import onemesh as om

SEEDS, LENGTH, MOST = 120 if THOROUGH else 48, 10, 600


class Program:
    """Each move takes a tensor made so far, and gives another. The choices depend only on whole shapes."""

    def __init__(self, seed, weight):
        self.chance, self.weight, self.made, self.moves = random.Random(seed), weight, [], []

    def __call__(self, *inputs):
        self.made += [x * self.weight[0, 0] + self.weight[1, 1] for x in inputs]
        for _ in range(LENGTH):
            name = self.chance.choice(MOVES)
            x = self.chance.choice(self.made[-3:])
            self.moves.append(f"{name}{list(x.shape)}")
            y = getattr(self, name)(x, self.chance.randrange(x.ndim))
            if y is not None and 0 < y.numel() <= MOST:
                self.made.append(y if y.ndim else y[None])
        return self.made

    def one_of(self, *choices):
        return self.chance.choice(choices)

    def like(self, x):
        """Another tensor of the shape of `x`, which may be sharded otherwise."""
        other = self.chance.choice([y for y in self.made if y.numel() >= x.numel()])
        return other.flatten()[: x.numel()].view(x.shape) if other.shape != x.shape else other

    def numbers(self, size, count):
        return torch.tensor([self.chance.randrange(-size, size) for _ in range(count)])

    def move_elementwise(self, x, dim):
        y = self.like(x)
        return self.one_of(lambda: x.sin(), lambda: x + y, lambda: x * y.cos(), lambda: x.where(y > 0.2, y))()

    def move_broadcast(self, x, dim):
        return x.unsqueeze(dim).tanh() - self.like(x).unsqueeze(dim + 1)

    def move_permute(self, x, dim):
        y = x.permute(self.chance.sample(range(x.ndim), x.ndim))
        return self.one_of(y, y.contiguous())

    def move_reshape(self, x, dim):
        factor = next((n for n in (2, 3) if not x.shape[dim] % n), 1)
        return self.one_of(
            lambda: x.flatten(dim, min(dim + 1, x.ndim - 1)),
            lambda: x.unflatten(dim, self.one_of((factor, -1), (-1, factor))),
            lambda: x.reshape(factor, -1),
            lambda: x.unsqueeze(dim).squeeze(),
        )().clone()

    def move_slice(self, x, dim):
        start, step = self.chance.randrange(x.shape[dim]), self.one_of(1, 1, 2)
        entry = self.one_of(start, slice(start, None, step), slice(start + 1), -1)
        return x[(*[slice(None)] * dim, entry)]

    def move_join(self, x, dim):
        pieces = self.one_of([x, self.like(x)], [x, torch.ones(x.shape), x.cos()], x.chunk(2, dim)[::-1])
        same = len({piece.shape for piece in pieces}) == 1
        return self.one_of(torch.cat, torch.stack if same else torch.cat)(pieces, dim)

    def move_rearrange(self, x, dim):
        return self.one_of(
            lambda: x.flip(dim),
            lambda: x.roll(2, dim),
            lambda: x.repeat_interleave(2, dim),
            lambda: x.repeat(*[1 + (at == dim) for at in range(x.ndim)]),
            lambda: F.pad(x, [0, 0] * (x.ndim - 1 - dim) + [1, 2]),
            lambda: x[None].expand(2, *x.shape).clone(),
        )()

    def move_reduce(self, x, dim):
        reduce = self.one_of(torch.sum, torch.mean, torch.amax, torch.logsumexp, torch.prod)
        return reduce(x.tanh(), dim, self.one_of(True, False))

    def move_along(self, x, dim):
        return self.one_of(
            lambda: x.softmax(dim),
            lambda: x.cumsum(dim).tanh(),
            lambda: x.sort(dim=dim, stable=True).values,
            lambda: F.normalize(x + 3, dim=dim),
            lambda: x - x.var(dim, correction=0, keepdim=True),
            lambda: F.layer_norm(x, x.shape[dim:], eps=0.1),
        )()

    def move_product(self, x, dim):
        rows = x.movedim(dim, -1)
        weight = self.weight.flatten()[torch.arange(2 * x.shape[dim]) % 9].view(2, -1)
        flat = rows.reshape(-1, x.shape[dim])
        return self.one_of(lambda: F.linear(rows, weight), lambda: flat @ self.like(flat).T)().tanh()

    def move_mask(self, x, dim):
        mask = self.like(x).detach() > self.one_of(0.1234, 0.7654)
        return self.one_of(lambda: x[mask], lambda: x[mask.reshape(len(x), -1)[:, 0]], lambda: x * mask)()

    def move_index(self, x, dim):
        index = self.numbers(x.shape[dim], self.one_of(1, 3, x.shape[dim]))
        own = (self.like(x).detach().abs() * 7.1234).long() % x.shape[dim]
        return self.one_of(
            lambda: x[(*[slice(None)] * dim, index)],
            lambda: x.gather(dim, own),
            lambda: torch.zeros(x.shape).scatter_add(dim, own, x),
            lambda: x.index_add(dim, own.movedim(dim, 0).reshape(x.shape[dim], -1)[:, 0], x.sin()),
        )()

    def move_write(self, x, dim):
        y, place = x.clone(), (*[slice(None)] * dim, self.one_of(0, slice(1, None), slice(None, None, 2)))
        view, values = y.transpose(0, dim), self.like(x)
        self.one_of(
            lambda: y.__setitem__(place, values[place]),
            lambda: y[place].mul_(2),
            lambda: y.__setitem__(values > 0.1234, 0.5),
            lambda: y.__setitem__(mask := values > 0.1234, values[mask]),
            lambda: y.unfold(dim, 1, 2).add_(1),
            lambda: view.add_(values.transpose(0, dim)),
        )()
        return y + view.transpose(0, dim)

    def move_write_into_a_whole(self, x, dim):
        y = self.one_of(torch.zeros, lambda shape: torch.tensor(0.0).repeat(shape))(x.shape)
        y[self.chance.randrange(len(x))] = x[0]
        y += x
        return y

    def move_read(self, x, dim):
        return self.one_of(
            lambda: x / (x.abs().max().item() + 1),
            lambda: x * len(x) / x.numel(),
            lambda: x + torch.tensor(x.tolist()).flip(0),
            lambda: x * torch.from_numpy(x.detach().numpy().cumsum(dim)).cos(),
            lambda: x.sin() if x.sum() > 0.1234 else x.cos(),
        )()

    def move_row_by_row(self, x, dim):
        if x.ndim < 2 or len(x) > 6:
            return None
        rows = [(row[: 1 + at % len(row)] * self.weight[2, 2]).sin() for at, row in enumerate(x)]
        return self.one_of(torch.cat, pad_sequence, lambda rows: torch.stack([row.sum() for row in rows]))(
            rows
        )

    def move_without_a_rule(self, x, dim):
        return self.one_of(
            lambda: torch.kron(x.contiguous(), torch.ones([1] * x.ndim)),
            lambda: x.median(dim, True).values.detach() * x,
            lambda: torch.take(x, self.numbers(x.numel(), 4)),
            lambda: torch.fft.ifft(x, dim=dim).real.clone(),
        )()

    def move_recompute(self, x, dim):
        def block(x):
            y = (x * self.weight[0, 1] - x.mean(dim, keepdim=True)).tanh()
            return y + y[y > 0.1234].sum().cos() + y[0]

        return checkpoint(block, x, use_reentrant=False)


MOVES = [name for name in vars(Program) if name.startswith("move_")]


def outcome(run, seed):
    chance = random.Random(seed)
    rows, numbers = chance.choice([1, 2, 3, 4, 5, 7]), torch.Generator().manual_seed(seed)
    model = nn.ParameterList([torch.randn(3, 3, generator=numbers)])
    program = Program(seed, run.model(model)[0])
    batch = run.split([torch.randn(rows, *shape, generator=numbers) for shape in ((4,), (2, 3))])
    try:
        made = program(*batch)
        sum(x.sin().mean() for x in made[-chance.choice([1, 3, 9]) :]).backward()
    except Exception as error:
        error.args = (*error.args, seed, program.moves)
        raise
    return shards.whole(made), model[0].grad


def faults(seeds):
    found = {}
    with float64():
        expected = [outcome(Plain(), seed) for seed in seeds]
        with om.Run(device="cpu") as run:
            for seed, right in zip(seeds, expected, strict=True):
                results = outcome(run, seed)
                try:
                    shards.assert_same(results, right)
                except AssertionError:
                    found[seed] = traceback.format_exc(0)
    return found


@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_random_programs_match_plain_pytorch(n):
    count = SEEDS // 4 if n == 1 else SEEDS
    assert om.launch(faults, n, range(1000 * n, 1000 * n + count), timeout=120) == [{}] * n


if __name__ == "__main__":
    ranks, first, last = map(int, sys.argv[1:])
    wrong = om.launch(faults, ranks, range(first, last), timeout=120)[-1]
    sys.exit(f"{wrong}" if wrong else None)
