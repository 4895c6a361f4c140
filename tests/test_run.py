"""What a Run sets up, refuses and undoes."""

import copy
import os
import pickle
import random
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import Cases, error_of, on_ranks, weights
from torch import nn

import onemesh as om

cases = Cases()


def step(run, model, rows=6):
    return run.backward(model(run.split(torch.ones(rows, 2))).square().mean())


@cases
def a_model_stays_itself_and_gets_rank_zeros_values(run):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model[0].bias.data.fill_(run.rank + 1)
    model[1].num_batches_tracked.fill_(run.rank + 7)
    keys = list(model.state_dict())
    assert run.model(model) is model
    assert (model[0].bias.tolist(), model[1].num_batches_tracked.item()) == ([1, 1], 7)
    assert (list(model.state_dict()), type(model[1])) == (keys, nn.BatchNorm1d)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin.eval()(torch.ones(1, 2)), model.eval()(torch.ones(1, 2)))


@cases
def all_generators_are_seeded_alike(run):
    draws = run.gather(torch.tensor([[torch.rand(()), np.random.rand(), random.random()]]))
    assert (
        draws.tolist()
        == [[draws[0, 0], np.random.RandomState(0).rand(), random.Random(0).random()]] * run.world_size
    )


@cases
def added_parameters_need_another_call(run):
    model = run.model(nn.Sequential(nn.Linear(2, 2)))
    model.append(nn.Linear(2, 1))
    assert "was added to the Sequential after run.model" in error_of(lambda: step(run, model))
    step(run, run.model(model))
    assert model[1].weight.grad is not None


@cases
def bad_input_gets_one_clear_error(run):
    model = run.model(nn.Linear(2, 1))
    loss = model(torch.ones(2)).sum()
    refused = {
        "one floating-point element, not a torch.float64 tensor [3, 1]": lambda: run.backward(
            model(torch.ones(3, 2))
        ),
        "not a float": lambda: run.backward(1.0),
        "at least 0, not -1": lambda: run.backward(loss, -1),
        "at least 0, not nan": lambda: run.mean(loss, torch.tensor(float("nan"))),
        "one number, not a Tensor [2]": lambda: run.backward(loss, torch.ones(2)),
        "a loss that requires grad": lambda: run.backward(loss.detach()),
        "takes a torch.nn.Module": lambda: run.model(torch.ones(1)),
        "lazy module": lambda: run.model(nn.LazyLinear(2)),
        "has no such block": lambda: run.model(nn.Sequential(nn.Linear(2, 2)), shard=[nn.Conv2d]),
        "value of `run.batch`": lambda: run.using([torch.ones(1)]),
        "positive integer": lambda: run.microbatches(torch.ones(2), 0),
    }
    if run.world_size > 1:
        refused["weight [1, 2] in torch.float64 on rank 0"] = lambda: run.model(nn.Linear(2, run.rank + 1))
    for words, action in refused.items():
        assert words in error_of(action)


@cases
def a_microbatch_takes_one_backward_and_no_split(run):
    model = run.model(nn.Linear(2, 1))
    opt = torch.optim.SGD(model.parameters())
    for x in run.microbatches(run.split(torch.ones(12, 2)), 2):
        assert "call `run.backward(loss)`" in error_of(model(x).mean().backward)
        run.backward(model(x).mean())
        for action in (lambda: run.backward(model.bias.sum()), lambda: run.split(torch.ones(2))):
            assert "inside a microbatch" in error_of(action)
        break
    assert model.weight.grad is None
    assert "before the last microbatch" in error_of(opt.step)


@cases
def a_nan_from_a_weightless_rank_names_the_cure(run):
    model = run.model(nn.Linear(2, 1))
    mask = torch.full((1, 1), float(run.is_main))
    loss = run.mean((model(torch.ones(1, 2)) * mask).sum() / mask.sum(), mask.sum())
    said = []
    try:
        run.backward(loss)
    except om.InvalidArgumentError as error:
        said = [error.hint]
    assert ["/ run.sum(mask.sum())" in hint for hint in said] == [True] * (run.world_size > 1)
    model.zero_grad()
    run.backward(run.sum((model(torch.ones(1, 2)) * mask).sum()) / run.sum(mask.sum()))
    assert model.bias.grad.item() == pytest.approx(1)


@cases
def ranks_that_are_out_of_step_are_told(run):
    if run.world_size > 1:
        model, batches = run.model(nn.Linear(2, 1)), iter(run.loader(torch.ones(20, 2), 4))
        x = [next(batches) for _ in range(1 + run.is_main)][-1]
        assert "rank 0 skipped one" in error_of(lambda: model(x).mean())
        assert "on the same batch" in error_of(lambda: model(x).backward(torch.ones_like(x[:, :1])))
        assert "on the same batch" in error_of(lambda: run.sum(1))


@cases
def a_weight_that_drifts_is_named(run):
    if run.world_size > 1:
        model = run.model(nn.Linear(2, 1))
        model.bias.data += run.rank * 1e-12
        assert "bias of Linear has drifted apart" in error_of(lambda: step(run, model))


@cases
def a_dropped_model_is_freed(run):
    model, table = run.model(nn.Linear(2, 1)), run.model(nn.Embedding(3, 2, sparse=True))
    step(run, model)
    dropped, kept = [weakref.ref(model.weight), weakref.ref(table.weight)], None if run.is_main else table
    del model, table
    assert [weight() is None for weight in dropped] == [True, kept is None]
    step(run, model := run.model(nn.Linear(2, 1)))
    assert model.weight.grad is not None and (kept is None or kept.weight.grad is None)


@pytest.mark.parametrize("n", [1, 3])
@cases.each()
def test_on_ranks(case, n):
    assert cases.results(case, n) == [None] * n


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "fp8"}, "precision must be fp32, bf16 or fp16"),
        ({"device": "tpu"}, "device must be auto, cpu, cuda"),
        ({"seed": 0.5}, "seed must be an integer"),
        ({"timeout": 0}, "timeout must be a positive number"),
    ],
)
def test_bad_settings_are_refused(options, words):
    with pytest.raises(ValueError, match=words) as caught:
        om.Run(**options)
    assert isinstance(caught.value, om.Error)
    assert "test_run.py:" in caught.value.where


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_is_refused():
    with pytest.raises(om.UnavailableError, match="needs a GPU"):
        om.Run(device="cuda")


def test_ranks_with_different_seeds_are_refused():
    (first, _) = om.launch(lambda: error_of(lambda: om.Run(seed=int(os.environ["RANK"]), device="cpu")), 2)
    assert "same seed, but it is 0 on rank 0; 1 on rank 1" in first


def test_one_rank_makes_no_process_group():
    with om.Run(device="cpu") as run:
        assert (run.rank, run.world_size, run.is_main, dist.is_initialized()) == (0, 1, True, False)


def test_closing_undoes_every_change():
    functions = F.batch_norm, torch.manual_seed, torch.get_rng_state
    first = om.Run(device="cpu", precision="BF16")
    model = first.model(nn.Linear(2, 1))
    first.split(torch.ones(2))
    om.Run(device="cpu").close()
    assert (F.batch_norm, torch.manual_seed, torch.get_rng_state) == functions
    torch.manual_seed(1)
    assert torch.equal(torch.rand(2), torch.rand(2, generator=torch.Generator().manual_seed(1)))
    model(torch.ones(2)).sum().backward()
    assert pickle.dumps(model).count(b"onemesh") == 0
    assert "this Run is closed" in error_of(lambda: first.sum(1))
    assert "this Run is closed" in error_of(lambda: first.model(nn.Linear(2, 1)))


def test_a_process_group_that_the_script_made_is_adopted():
    def main():
        dist.init_process_group("gloo")
        with om.Run(device="cpu") as run:
            total = run.sum(run.rank + 1)
        dist.barrier()
        dist.destroy_process_group()
        return total

    assert om.launch(main, 2) == [3, 3]


def test_the_same_seed_and_rank_count_repeat_bit_for_bit():
    def train(run):
        model = run.model(nn.Sequential(nn.Linear(2, 9), nn.Dropout(), nn.BatchNorm1d(9), nn.Linear(9, 1)))
        opt = torch.optim.Adam(model.parameters())
        for _, x in run.loader(torch.randn(30, 2), 8, shuffle=True).steps(6):
            opt.zero_grad()
            run.backward(model(x).square().mean())
            opt.step()
        return [tensor.tolist() for tensor in weights(model)]

    def with_two_seeds(run):
        first = train(run)
        with om.Run(device="cpu", seed=1) as other:
            return first, train(other)

    first, other = zip(*on_ranks(3, with_two_seeds), strict=True)
    assert list(first) == on_ranks(3, train) != list(other)


def test_importing_changes_nothing_in_torch():
    code = (
        "import torch, torch.nn.functional as F\n"
        "look = lambda: [dict(vars(x)) for x in (torch.Tensor, torch.nn.Module, F)]\n"
        "before = look()\n"
        "from onemesh import *\n"
        "changed = [k for a, b in zip(before, look()) for k in b if a.get(k) is not b[k]]\n"
        "assert not changed, changed"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
