"""BatchNorm over the global batch, against plain PyTorch."""

import contextlib
import functools

import pytest
import shards
import torch
from ranks import Cases, distance, error_of, float64, on_ranks, plain, weights
from torch import nn
from torch.nn.functional import batch_norm

import onemesh as om

cases = Cases()


def normalised(run, norm, shape, offset=0.0, penalty=False):
    model = run.model(nn.Sequential(nn.Linear(shape[-1], shape[-1]), norm, nn.Tanh()))
    opt, found = torch.optim.SGD(model.parameters(), 0.1), []
    for rows in (7, 2, 4):
        x = run.split(functools.partial(torch.randn, rows, *shape)).add(offset).requires_grad_()
        loss = model(x).sub(0.3).square().mean()
        if penalty:
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            loss = loss + slope.square().mean()
        opt.zero_grad()
        found.append(run.backward(loss))
        opt.step()
    return weights(model), found


@cases
def one_dim(run):
    return normalised(run, nn.BatchNorm1d(3, eps=0.1), (3,))


@cases
def two_dims_without_weights_or_running_statistics(run):
    return normalised(run, nn.BatchNorm2d(3, affine=False, track_running_stats=False), (3, 2, 4))


@cases
def three_dims(run):
    return normalised(run, nn.BatchNorm3d(2, momentum=None), (2, 2, 2, 3))


@cases
def a_mean_far_from_zero(run):
    return normalised(run, nn.BatchNorm1d(2), (2, 1), offset=1e3)[1]


@cases
def gradient_penalty(run):
    return normalised(run, nn.BatchNorm1d(3), (3, 4), penalty=True)


@cases
def rows_that_were_gathered(run):
    model = run.model(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    run.backward(model[1](run.gather(model[0](run.split(torch.randn(5, 2))))).tanh().square().mean())
    return weights(model), model[0].weight.grad


@cases
def frozen_not_placed_and_as_a_function(run):
    model, frozen = run.model(nn.Linear(2, 2)), nn.BatchNorm1d(2).requires_grad_(False)
    x = frozen(model(run.split(torch.randn(4, 2)))).tanh()
    x = batch_norm(x, None, None, training=True).exp()
    run.backward(torch.batch_norm(x, None, None, None, None, True, 0.1, 1e-5, False).sin().mean())
    return model.weight.grad, frozen.running_var


@cases
def on_rows_that_one_rank_holds(run):
    model, x = run.model(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))), torch.arange(12.0).view(6, 2)
    out, picked = model[0](x := run.split(x)), x[:, 0] < 3
    out.index_put((picked,), model[1](out[picked])).tanh().square().mean().backward()
    return weights(model), model[0].weight.grad


@pytest.mark.quick
@pytest.mark.parametrize("n", [2, 3])
@cases.each()
def test_ranks_match_plain_pytorch(case, n):
    assert all(distance(found, plain(case)) < 1e-9 for found in cases.results(case, n))


def test_the_kernels_for_gpus_match_plain_pytorch():
    chosen = one_dim, two_dims_without_weights_or_running_statistics, three_dims, gradient_penalty

    def on_gpus():
        found = []
        for case in chosen:
            with float64(), om.Run() as run:
                found.append(shards.map_tensors(torch.Tensor.cpu, case(run)))
        return found

    with om.testing.virtual_gpus(3):
        found = om.launch(on_gpus, 3)[0]
    assert distance(found, [plain(case) for case in chosen]) < 1e-9


def test_bf16_on_two_ranks_is_close_to_one_rank():
    def case(run):
        model = run.model(
            nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3)).to(memory_format=torch.channels_last)
        )
        run.backward(model(run.split(torch.randn(5, 2, 4, 4))).sub(1).tanh().square().mean())
        return [p.grad for p in model.parameters()], model[1].running_var

    assert distance(on_ranks(2, case, precision="bf16")[0], on_ranks(1, case, precision="bf16")[0]) < 1e-2


@pytest.mark.parametrize("n", [1, 2])
def test_microbatches_are_refused_with_a_cure_that_works(n):
    def case(run):
        model, batch = run.model(nn.BatchNorm1d(2)), run.split(torch.arange(12.0).view(6, 2) ** 2)
        with contextlib.closing(iter(run.microbatches(batch, 2))) as parts:
            error = error_of(lambda: model(next(parts)))
        for x in run.microbatches(batch, parts=2):
            run.backward(model(x).square().mean())
        return error, model.running_var

    expected = nn.BatchNorm1d(2)
    for x in (torch.arange(12.0).view(6, 2) ** 2).chunk(2):
        expected(x)
    for error, variance in on_ranks(n, case):
        assert "parts=" in error
        torch.testing.assert_close(variance, expected.running_var)
