"""Each kind of draw gives a row the same numbers, whichever rank or microbatch holds it."""

import math

import pytest
import torch
import torch.nn.functional as F
from ranks import Cases, distance, error_of, on_ranks
from scipy import stats
from torch import distributions, nn

import onemesh as om

cases = Cases()


def half(x):
    return torch.full_like(x, 0.5)


# Each takes rows of the shape [4, 6], and returns its numbers with the rows on dim 0.
KINDS = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "dropout1d": lambda x: F.dropout1d(x, 0.5),
    "dropout3d": lambda x: F.dropout3d(x[..., None, None], 0.5),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.5, True),
    "feature_alpha_dropout": lambda x: F.feature_alpha_dropout(x, 0.5, True),
    "native_dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "merged rows": lambda x: F.dropout(x.flatten(0, 1), 0.5).view(x.shape),
    "attention": lambda x: F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None], dropout_p=0.5),
    "rand": lambda x: torch.rand(len(x), 5),
    "randn": lambda x: torch.randn(x.shape, dtype=torch.complex128).imag,
    "randint": lambda x: torch.randint(1000, (len(x),)),
    "rand_like": lambda x: torch.rand_like(x, dtype=torch.bfloat16),
    "randint_like": lambda x: torch.randint_like(x, -5, 50),
    "random_": lambda x: torch.empty(x.shape, dtype=torch.int64).random_(),
    "bernoulli": lambda x: torch.bernoulli(half(x)),
    "bernoulli out": lambda x: torch.bernoulli(half(x), out=torch.empty_like(x)),
    "normal": lambda x: torch.normal(x, half(x)),
    "uniform_": lambda x: x.clone().uniform_(-2, 3),
    "multinomial": lambda x: torch.multinomial(x[:, 0], 3),
    "multinomial with replacement": lambda x: torch.multinomial(x[:, 0], 9, True),
    "a class per row": lambda x: torch.multinomial(torch.ones(50), len(x), True),
    "categorical": lambda x: distributions.Categorical(x).sample(),
    "gumbel_softmax": lambda x: F.gumbel_softmax(x),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "trunc_normal_": lambda x: nn.init.trunc_normal_(torch.empty_like(x), a=-9, b=9),
    "several samples": lambda x: distributions.Normal(x, 1.0).rsample((3,)).transpose(0, 1),
    "poisson": lambda x: torch.poisson(9 * x),
    "beta": lambda x: distributions.Beta(x, x).rsample(),
    "gamma": lambda x: distributions.Gamma(x, x).sample(),
    "beta of plain numbers": lambda x: distributions.Beta(1.5, 1.0).sample((len(x),)),
}
SHARED = {
    "coin": lambda: torch.rand([]),
    "coin of one element": lambda: torch.rand(1),
    "literal shape": lambda: torch.randn(2, 3),
    "permutation": lambda: torch.randperm(50),
    "beta": lambda: distributions.Beta(1.0, 1.0).sample(),
}


def draw_all(run, size):
    found = []
    for batch in run.loader(torch.ones(16, 4, 6), 7):
        parts = [batch] if size is None else run.microbatches(batch, size)
        drawn = [([draw(x) for draw in KINDS.values()], [draw() for draw in SHARED.values()]) for x in parts]
        rows = run.gather([torch.cat(pieces) for pieces in zip(*(own for own, _ in drawn), strict=True)])
        found.append(
            dict(zip([*KINDS, *(f"shared {name}" for name in SHARED)], rows + drawn[-1][1], strict=True))
        )
    return found


@cases
def whole(run):
    return draw_all(run, None)


@cases
def in_microbatches(run):
    return draw_all(run, 1)


@pytest.mark.parametrize(("case", "n"), [(whole, 3), (in_microbatches, 1), (in_microbatches, 3)])
def test_draws_do_not_depend_on_ranks_or_microbatches(case, n):
    (expected,) = cases.results(whole, 1)
    for found in cases.results(case, n):
        for mine, theirs in zip(found, expected, strict=True):
            assert [name for name in mine if not torch.allclose(mine[name], theirs[name], 1e-12, 0)] == []


def test_rows_and_steps_get_different_numbers():
    ((first, second, _),) = cases.results(whole, 1)
    assert [name for name in first if torch.equal(first[name], second[name])] == []
    assert [name for name in KINDS if (first[name] == first[name][0]).all()] == []


@cases
def stated_rows(run):
    x = run.split(torch.ones(9, 3, 3))
    with run.rows(-1):
        last = torch.rand(3, 3, len(x))
    with run.rows(None):
        shared = torch.rand(len(x), 2)[:3]
    return run.gather(last.permute(2, 0, 1)), shared


@cases
def two_views_in_one_forward(run):
    model, x = run.model(nn.Dropout()), run.split(torch.ones(7, 9))
    found = model(torch.cat([x, x])).chunk(2)
    with run.rows(0, copies=2):
        return run.gather([*found, *model(torch.cat([x, x])).chunk(2)])


@cases
def weight_dropout_and_a_draw_of_one_rank_alone(run):
    layer, x = run.model(nn.Linear(2, 2)), run.split(torch.ones(6, 2))
    if run.is_main:
        with run.alone():
            torch.rand(3)
    return F.dropout(layer.weight).detach(), run.gather(F.dropout(x @ layer.weight).detach())


@cases
def rows_joined_with_others_and_a_loop_over_rows(run):
    x = run.split(torch.ones(8, 31))
    return run.gather([F.dropout(torch.cat([x, torch.ones(3, 31)])), *(F.dropout(row) for row in x)])


@cases
def a_sampler_without_a_rule(run):
    return run.gather(distributions.Binomial(20, half(run.split(torch.ones(8, 3)))).sample())


@cases
def a_script_that_seeds_or_restores_gets_the_same_numbers_again(run):
    def noise(x):
        return torch.rand_like(x)

    found = []
    for x in run.loader(torch.ones(12, 2), 6):
        state = torch.get_rng_state()
        first = noise(x)
        torch.set_rng_state(state)
        assert torch.equal(noise(x), first)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(5)
            found.append(run.gather(noise(x)))
        assert not torch.equal(noise(x), first)
    assert torch.equal(*found)
    own = torch.Generator().manual_seed(1)
    run.split(torch.ones(6))
    assert torch.rand(2, generator=own).tolist() == torch.rand(2, generator=own.manual_seed(1)).tolist()
    return found


@pytest.mark.parametrize("case", cases.all[2:], ids=lambda case: case.__name__)
def test_ranks_match_one_rank(case):
    assert all(distance(found, cases.results(case, 1)) == 0 for found in cases.results(case, 3))


def test_a_lone_draw_ends_the_job_with_its_cure():
    def case(run):
        model, x = run.model(nn.Linear(2, 2)), run.split(torch.ones(4, 2))
        if run.is_main:
            torch.rand(3)
        return error_of(lambda: F.dropout(model(x)).sum().backward())

    assert all("run.alone()" in error for error in on_ranks(2, case))


def test_inexact_runs_keep_masks_apart_and_buffers_alike():
    def case(run):
        model = run.model(nn.Sequential(nn.Dropout(), nn.BatchNorm1d(40)))
        out = model(run.split(torch.ones(4, 40)))
        run.backward(out.square().mean())
        return out.tolist(), model[1].running_mean.tolist()

    first, second = on_ranks(2, case, exact=False)
    assert first[0] != second[0]
    assert first[1:] == second[1:]


LAWS = {
    "uniform": (lambda x: x.uniform_(), stats.uniform()),
    "normal": (lambda x: x.normal_(1, 2), stats.norm(1, 2)),
    "exponential": (lambda x: x.exponential_(2), stats.expon(scale=0.5)),
    "cauchy": (lambda x: x.cauchy_(1, 2), stats.cauchy(1, 2)),
    "log_normal": (lambda x: x.log_normal_(0, 0.5), stats.lognorm(0.5)),
    "gamma": (lambda x: distributions.Gamma(x.fill_(0.3), 1).sample(), stats.gamma(0.3)),
    "beta": (lambda x: distributions.Beta(x.fill_(2), 0.5).sample(), stats.beta(2, 0.5)),
}
COUNTS = {
    "bernoulli": (lambda x: x.bernoulli_(0.3), stats.bernoulli(0.3)),
    "bernoulli of a tensor": (lambda x: torch.bernoulli(x.fill_(0.8)), stats.bernoulli(0.8)),
    "integers": (lambda x: x.random_(2, 9), stats.randint(2, 9)),
    "geometric": (lambda x: x.geometric_(0.4), stats.geom(0.4)),
    "poisson": (lambda x: torch.poisson(x.fill_(3.5)), stats.poisson(3.5)),
    "poisson of a high rate": (lambda x: torch.poisson(x.fill_(1e4)) - 9995, stats.poisson(1e4, loc=-9995)),
    "multinomial": (
        lambda x: torch.multinomial(torch.tensor([1.0, 2, 1]).repeat(200, 1), 500, True),
        stats.binom(2, 0.5),
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", [*LAWS, *COUNTS])
def test_draws_follow_their_law(name, dtype):
    draw, law = {**LAWS, **COUNTS}[name]
    with om.Run(device="cpu") as run:
        values = draw(run.split(torch.empty(200, 500, dtype=dtype))).flatten().double()
    if name in LAWS:
        assert stats.kstest(values, law.cdf).pvalue > 1e-3
    else:
        assert max(abs((values <= k).double().mean() - law.cdf(k)) for k in range(12)) < 2 / math.sqrt(
            len(values)
        )


def test_masks_are_uncorrelated_between_rows_columns_calls_and_steps():
    with om.Run(device="cpu") as run:
        steps = [[F.dropout(x) for _ in range(8)] for x in run.loader(torch.ones(8 * 48, 12, 64), 48)]
    signs = torch.stack([torch.stack(calls) for calls in steps]) - 1
    for dim, size in enumerate(signs.shape):
        lines = signs.movedim(dim, 0).flatten(1)
        scores = (lines @ lines.T / math.sqrt(lines.shape[1]))[tuple(torch.triu_indices(size, size, 1))]
        assert stats.kstest(scores, "norm").pvalue > 1e-3
        assert scores.abs().max() < 4.5
    corners = (
        signs[:, :, 1:, :, 1:] * signs[:, :, :-1, :, 1:] * signs[:, :, 1:, :, :-1] * signs[:, :, :-1, :, :-1]
    )
    assert corners.mean().abs() < 4 / math.sqrt(corners.numel())


def test_bad_arguments_still_raise():
    with om.Run(device="cpu") as run:
        x = run.split(torch.ones(3, 2))
        for draw in (
            lambda: x.bernoulli_(2),
            lambda: torch.bernoulli(x * 2),
            lambda: torch.multinomial(-x, 1),
        ):
            with pytest.raises(RuntimeError):
                draw()
