"""Which of torch's collectives carry our calls."""

import collections
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import onemesh as om


def carriers():
    """The sums of a step with BatchNorm, beside what travels as bytes."""
    calls = collections.Counter()

    def count(holder, name):
        original = getattr(holder, name)

        def counted(*args, **kwargs):
            tensor = next(arg for arg in args if isinstance(arg, torch.Tensor))
            calls[name] += tensor.dtype != torch.uint8
            return original(*args, **kwargs)

        return mock.patch.object(holder, name, counted)

    with om.Run() as run:
        model = run.model(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
        x = run.split(torch.randn(6, 2))
        with count(dist, "all_reduce"), count(dist, "all_gather"):
            run.backward(model(x).tanh().mean())
    return dict(+calls)


def test_virtual_gpus_run_the_collectives_that_nccl_would():
    with om.testing.virtual_gpus(2):
        assert om.launch(carriers, 2) == [{"all_reduce": 3}] * 2  # the mean, BatchNorm and the gradients


@pytest.mark.skipif(torch.cuda.is_available(), reason="the ranks would take GPUs")
def test_cpu_ranks_send_a_small_sum_with_the_mark_of_its_call():
    assert om.launch(carriers, 2) == [{"all_reduce": 2}] * 2
