"""What a step costs: buckets start during backward, and a token mean is one small call with no wait."""

import functools
import itertools
import sys

import torch
import torch.nn.functional as F
from ranks import Plain, distance, float64
from shards import calls
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import onemesh as om
from onemesh._torch.patches import Patches
from onemesh._util import bucket_plan, pytree
from onemesh.step.gradients import buckets, summing
from onemesh.tools.virtual_gpu import arrivals


class Network(nn.Module):
    """Only the first rows take the side road, which has no BatchNorm, and reads a late weight early."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(layer for _ in range(4) for layer in (nn.Linear(4, 4), nn.BatchNorm1d(4)))
        )
        self.side = nn.Linear(4, 4)

    def forward(self, x):
        x, aside = self.layers[:4](x), x[:, 0] > 0
        if aside.any():
            x = x + aside[:, None] * (self.side(x) + self.layers[6].bias)
        return self.layers[4:](x)


def _gradients(run, early):
    model, x = run.model(Network()), torch.randn(7, 4)
    x[:, 0] = torch.tensor([1, 2, -1, -2, -3, -1, -2])
    x = run.split(x).requires_grad_()
    (x := x * 1).register_hook(lambda _: early())
    model(x).sin().mean().backward()
    return [p.grad for p in model.parameters()]


def test_buckets_start_between_the_calls_of_batch_norm():
    def main():
        started, early = [], []
        with float64(), Patches() as patches, om.Run(device="cpu") as run:
            patches.set(bucket_plan, plan=functools.partial(bucket_plan.plan, limit=1), BUCKET_BYTES=1)
            patches.wrap(buckets.Reduction, "_start", lambda start, *args: started.append(start(*args)))
            return _gradients(run, lambda: early.append(len(started))), early, len(started)

    with float64():
        expected = _gradients(Plain(), lambda: None)
    for gradients, early, count in om.launch(main, 3):
        assert distance(gradients, expected) < 1e-9
        assert count == 18 and early[0] >= 16


def test_a_token_mean_is_one_small_call_and_buckets_start_in_the_last_microbatch():
    def main():
        started, early = [], []
        with Patches() as patches, om.Run(device="cpu") as run:
            patches.set(bucket_plan, plan=functools.partial(bucket_plan.plan, limit=1), BUCKET_BYTES=1)
            patches.wrap(buckets.Reduction, "_start", lambda start, *args: started.append(start(*args)))
            model = run.model(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)))
            batch = run.split((torch.randn(8, 4), torch.tensor([0, -100, 1, 2, -100, -100, 0, 1])))

            def loss_of(x, y):
                (hidden := model[0](x)).register_hook(lambda _: early.append(len(started)))
                return F.cross_entropy(model[1:](hidden), y)

            with calls() as whole:
                loss_of(*batch).backward()
            started.clear()
            with calls() as parts:
                for part in run.microbatches(batch, 2):
                    run.backward(loss_of(*part))
        return whole, [call for call in parts if call[0] != "AllToAll"], early, len(started)

    assert om.launch(main, 2) == [([("AllReduce", 2)], [("AllReduce", 2)] * 2, [4, 0, 4], 6)] * 2


def test_a_token_mean_makes_the_host_wait_for_no_gpu():
    losses = [
        lambda out, y: F.cross_entropy(out, y),
        lambda out, y: (out.square().sum(1) * (y >= 0)).sum() / (y >= 0).sum().clamp(min=1),
    ]

    def gradients(run, model, batch):
        found = []
        for loss_of, size in itertools.product(losses, (None, 2)):
            model.zero_grad()
            for x, y in run.microbatches(batch, size) if size else [batch]:
                run.backward(loss_of(model(x), y))
            found.append(model.weight.grad)
        return found

    def main():
        waits = []

        def wait(until=None):
            """To be safe, virtual GPUs also count each backward, `where` and index that is no int."""
            name, args = map(sys._getframe(1).f_locals.get, ("name", "args"))
            by_slices = name in ("__getitem__", "__setitem__") and not pytree.tensors([args[1]])
            waits.extend([name] * (until is None and name not in ("backward", "where") and not by_slices))

        with float64(), om.Run() as run, Patches() as patches:
            model = run.model(nn.Linear(4, 3))
            batch = run.split((torch.randn(8, 4), torch.tensor([-100] * 4 + [1, -100, 0, 2])))
            for _ in range(4):  # the first steps compare the ranks' weights
                gradients(run, model, batch)
            patches.set(arrivals, wait=wait)
            model.bias.to("cpu", non_blocking=True)  # they watch for waits while a copy is under way
            found, during = gradients(run, model, batch), list(waits)
            found[0].sum().item()
            return during, waits[len(during) :], [x.cpu() for x in found]

    with om.testing.virtual_gpus(2):
        results = om.launch(main, 2)
    for during, after, found in results:
        assert (during, after[:1]) == ([], ["item"])
        assert distance(found[1::2], found[::2]) < 1e-9


def test_a_factor_on_the_device_is_not_rounded_to_the_gradients_dtype():
    class AsOnAGpu(TorchDispatchMode):
        """A GPU's kernel casts its operands to their common dtype. The CPU's keeps a 0-dim one wide."""

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.mul_.Tensor:
                args = args[0], args[1].to(torch.result_type(*args))
            return op(*args, **(kwargs or {}))

    factor = torch.tensor(1 + 2**-8 - 2**-12, dtype=torch.float64)  # bf16 would round it to 1
    gradients = [torch.linspace(1, 2, 100).bfloat16(), torch.tensor(1.99).bfloat16()]
    expected = [(gradient.double() * factor).bfloat16() for gradient in gradients]
    assert not torch.equal(gradients[0], expected[0])
    with AsOnAGpu():
        summing._multiply(gradients, factor)
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)
