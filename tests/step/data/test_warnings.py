"""Where the way that a script gets its rows would change the result, it is told, and the cure works."""

import itertools

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import Cases, distance, error_of, warnings_of, weights
from torch import nn
from torch.distributed import all_reduce

cases = Cases()
ROWS = torch.linspace(-2, 2, 50, dtype=torch.float64).view(25, 2).sin()
LINES = itertools.count()


def told(run, action, words):
    """Assert that several ranks get one warning with these words, and that one rank gets none."""
    said = warnings_of(action)
    with run.using(None):
        assert [words in text for text in run.gather(said)] == [True] * (run.world_size > 1), said


def at_new_line(function):
    """`function`, called from a line of its own, since a job gets each warning once for a line."""
    return eval(
        compile("\n" * next(LINES) + "lambda *a: function(*a)", "script.py", "eval"), {"function": function}
    )


def train(run, batches, change=lambda x: x / 2):
    backward = at_new_line(run.backward)
    torch.manual_seed(0)
    model = run.model(nn.Sequential(nn.Linear(2, 5), nn.Dropout(0.5)))
    opt = torch.optim.SGD(model.parameters(), 0.1)
    for x in batches:
        opt.zero_grad()
        backward((model(change(x)) - 1).square().mean())
        opt.step()
    return weights(model)


def outlives(name, batches):
    def case(run):
        told(run, lambda: train(run, batches(run.loader(ROWS, 10))), "loader.steps(n)")
        return train(run, (x for _, x in run.loader(ROWS, 10).steps(7)))

    case.__name__ = f"training_under_{name}_is_warned_of"
    cases(case)


outlives("list", list)
outlives("cycle", lambda loader: itertools.islice(itertools.cycle(loader), 7))
outlives("next_iter", lambda loader: (next(iter(loader)) for _ in range(3)))


@cases
def noise_beside_a_model_that_knows_its_rows_is_warned_of(run):
    model = run.model(nn.Linear(2, 1))

    def losses(batches):
        return [run.backward((model(x) - torch.randn_like(x[:, :1])).square().mean()) for x in batches]

    told(run, lambda: losses(list(run.loader(ROWS, 10))), "no batch is current")
    return losses(run.loader(ROWS, 10))


@cases
def training_with_no_batch_is_quiet_where_it_is_exact(run):
    kept = list(run.loader(ROWS, 10))
    results = [train(run, kept, change=lambda x: x), train(run, [ROWS] * 3)]
    with run.using(None):
        train(run, [ROWS + run.rank])
    return results


@cases
def a_collate_function_that_draws_for_each_row_is_warned_of(run):
    def masks(rows):
        return torch.stack(rows) + torch.rand(len(rows), 1)

    def own(rows, rng=np.random.default_rng(0)):  # noqa: B008
        return torch.stack(rows) + torch.from_numpy(rng.normal(size=(len(rows), 1)))

    def once(rows, rng=np.random.default_rng(0)):  # noqa: B008
        return torch.stack(rows) * rng.normal() * torch.rand(())

    class Seeded:
        def __call__(self, rows):
            generator = vars(self).setdefault("generator", torch.Generator())
            return torch.stack(rows) + torch.rand(len(rows), 1, generator=generator)

    found = []
    same = run.loader(torch.zeros(6, 2), 6, collate_fn=masks)
    told(run, lambda: found.extend(run.gather(x) for x in same), "whole_batch=True")
    assert len(found[0][:, 0].unique()) == 6
    told(run, lambda: list(run.loader(ROWS, 25, collate_fn=own)), "whole_batch=True")
    told(run, lambda: list(run.loader(ROWS, 25, collate_fn=Seeded())), "whole_batch=True")
    loaders = [
        run.loader(ROWS, 12, collate_fn=masks, whole_batch=True),
        run.loader(ROWS, 12, collate_fn=once),
    ]
    return [train(run, loader) for loader in loaders]


@cases
def a_split_that_is_still_current_is_named(run):
    policy = run.model(nn.Linear(2, 9))

    def act():
        return ROWS[:6], torch.distributions.Categorical(logits=policy(ROWS[:9]).detach()).sample()[:6]

    def learn(x, actions):
        return run.backward(nn.functional.cross_entropy(policy(x), actions))

    losses = []
    for _ in range(2):
        with run.using(None):
            rollout = act()
        losses.append(learn(*run.split(rollout)))
    x, _ = run.split(rollout)
    if run.world_size > 1:
        assert "run.using(None)" in error_of(lambda: run.split(torch.randn_like(x)))
    return losses


def count(run, reduce, train=True):
    model, seen = run.model(nn.Linear(2, 1)), 0
    for x in run.loader(ROWS[:7], 6):
        if run.world_size > 1:
            seen += reduce(torch.tensor(float(len(x))))
        else:
            seen += len(x)
        if train:
            run.backward(model(x).mean())
    return torch.as_tensor(float(seen))


@cases
def a_foreign_collective_that_counts_a_filler_is_warned_of(run):
    def summed(n):
        all_reduce(n)
        return n

    def collected(n):
        dist.all_gather(everyone := [torch.empty(()) for _ in range(run.world_size)], n)
        return sum(everyone)

    def largest(n):
        dist.all_reduce(n, dist.ReduceOp.MAX)
        return n

    told(run, lambda: count(run, summed), "all_reduce counts a filler")
    told(run, lambda: count(run, collected, train=False), "all_gather counts a filler")
    total = count(run, lambda n: n)
    told(run, lambda: run.world_size > 1 and dist.all_reduce(total), "the loop before this torch.distributed")
    count(run, largest)
    cured = [count(run, run.sum), count(run, lambda n: summed(n * (run.batch.rows > 0)), train=False)]
    assert cured == [7, 7]
    return cured


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@cases.each()
def test_on_ranks(case):
    (expected,) = cases.results(case, 1)
    assert max(distance(found, expected) for found in cases.results(case, 3)) < 1e-12
