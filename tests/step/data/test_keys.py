"""A loader's order and random numbers depend on its own data and name, and on no unrelated loader."""

import itertools

import pytest
import torch
from torch.utils import data

import onemesh as om
from onemesh._util.seeds import key
from onemesh.step.data import loader_state

ROWS = torch.linspace(-3, 3, 24).view(12, 2)


@pytest.fixture
def run():
    with om.Run(device="cpu") as run:
        yield run


def noise(loader):
    return [torch.randn_like(x).tolist() for x in loader]


def order(loader):
    return torch.cat(list(loader)).tolist()


def after(others, rows=ROWS, **options):
    with om.Run(device="cpu") as run:
        for other in others:
            noise(run.loader(other, 4))
        return noise(run.loader(rows, 4, **options))


def test_only_loaders_of_the_same_data_change_the_numbers_of_an_unnamed_one():
    assert after([ROWS[:5], -ROWS, ROWS[:, :1], lambda: iter(ROWS)]) == after([])
    assert after([ROWS]) != after([])


def test_rounding_in_the_data_changes_no_number():
    assert after([], ROWS * (1 + 1e-6) + 1e-7) == after([])


def test_a_named_loader_has_numbers_of_its_own():
    assert after([ROWS], name="a") == after([], name="a") != after([], name="b") != after([])


def test_a_loader_that_is_made_anew_gets_new_numbers_also_when_its_count_was_forgotten(run, monkeypatch):
    monkeypatch.setattr(loader_state, "_MOST_KINDS", 2)
    rounds = [noise(run.loader(ROWS, 12, name=name)) for name in "aabcabca"]
    assert all(one != other for one, other in itertools.combinations(rounds, 2))
    assert len(run.state_dict()["loaders"]["counts"]) == 2


def test_an_unnamed_loader_keeps_the_released_order_and_a_named_one_has_its_own(run):
    released = torch.randperm(12, generator=torch.Generator().manual_seed(key(0, 0))).tolist()
    plain, a, again, b = (order(run.loader(range(12), 5, shuffle=True, name=n)) for n in (None, *"aab"))
    assert released == plain != a == again != b


@pytest.mark.parametrize("how", [{"shuffle": True}, {"sampler": data.RandomSampler(range(12))}], ids=list)
def test_loaders_are_paired_only_by_name(run, how):
    orders = [order(run.loader(range(12), 4, name=name, **how)) for name in (None, None, None, "a", "b", "b")]
    assert orders[-1] == orders[-2]
    assert len(set(map(tuple, orders))) == 5


@pytest.mark.parametrize("in_sampler", [False, True])
def test_generators_of_one_seed_pair_them_and_one_generator_does_not(run, in_sampler):
    def make(generator):
        if in_sampler:
            return run.loader(
                range(12), 4, sampler=data.WeightedRandomSampler([1] * 12, 12, generator=generator)
            )
        return run.loader(range(12), 4, shuffle=True, generator=generator)

    one, other = (torch.Generator().manual_seed(1) for _ in range(2))
    first, twin, second = map(order, [make(one), make(other), make(one)])
    assert first == twin != second


def test_a_second_loader_that_an_earlier_release_saved_in_mid_epoch_keeps_its_order(run):
    first, second, later = (run.loader(range(12), 4, shuffle=True) for _ in range(3))
    old = {"epoch": 0, "batch": 1, "step": 1, "seed": 0, "number": 2, "cursor": None, "order_held": False}
    second.load_state_dict(old)
    later.load_state_dict(second.state_dict())
    assert order(second) == order(later) == order(first)[4:]
