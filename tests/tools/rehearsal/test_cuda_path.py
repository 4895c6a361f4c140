"""onemesh's own CUDA path, on 2 and 4 virtual GPUs and on real ones, against one rank on the CPU."""

import contextlib
import functools
import itertools
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from ranks import distance, error_of, float64, thorough, whole
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import onemesh as om
import onemesh.run  # each rank is forked from this process
import onemesh.step.models.sharding
from onemesh._util import pytree

CASES = {}


def case(tolerance=1e-9, sharded_too=True, **options):
    def add(function):
        for shard in (False, True)[: 1 + sharded_too]:
            name = function.__name__ + "_sharded" * shard
            CASES[name] = (functools.partial(function, shard=shard), options, tolerance)

    return add


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm, self.outer = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 4)

    def forward(self, x):
        hidden = F.dropout(self.norm(self.inner(x)), 0.2, self.training)
        heads = hidden.view(len(x), 1, 3, 2)
        hidden = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1 * self.training).flatten(1)
        return x + self.outer(hidden) + 0.1 * torch.randn_like(x)


def network():
    return nn.Sequential(Block(), Block(), nn.Linear(4, 3))


def rows(n=13):
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(n, 4, generator=generator), torch.randint(3, (n,), generator=generator))


def weights(model):
    return [whole(tensor) for tensor in model.state_dict().values()]


def train(run, model, optimizer, batches, ema=None):
    losses = []
    for x, y in batches:
        assert x.device == y.device == run.device
        optimizer.zero_grad()
        losses.append(run.backward(F.cross_entropy(model(x), y)))
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if ema:
            ema.update()
    return losses


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


@case()
def dropout_batch_norm_and_a_short_batch(run, folder, shard):
    model = run.model(network(), shard=shard)
    assert {tensor.device for tensor in model.state_dict().values()} == {run.device}
    data = run.loader(rows(), batch_size=5, shuffle=True, num_workers=1, pin_memory=run.device.type == "cuda")
    return train(run, model, sgd(model), data), weights(model)


@case()
def microbatches_recomputation_and_reductions(run, folder, shard):
    model = run.model(nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 3)), shard=shard)
    optimizer, results = sgd(model), []
    for batch in run.loader(rows(), batch_size=10):
        for x, y in run.microbatches(batch, 2):
            run.backward(F.cross_entropy(checkpoint(model, x, use_reentrant=False), y))
        out = model(batch[0])
        results.append(run.backward(out.logsumexp(0).mean() + out.square().sum() / 99))
        optimizer.step()
        totals = run.sum({"rows": len(out), "cpu": batch[1].cpu().sum()}), run.mean(out.detach().mean())
        results.append([torch.as_tensor(total) for _, total in pytree.leaves(totals)])
    results.append(run.gather(run.split(rows().tensors)))
    results.append(run.broadcast(torch.full((2,), run.rank + 1.0, device=run.device)))
    assert results[-1].device == run.device
    return results, weights(model)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x - x.mean(0)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient.clamp(-0.1, 0.1)


@case()
def rows_that_meet(run, folder, shard):
    model, found = run.model(nn.Linear(4, 4), shard=shard), []
    for x, y in run.loader(rows(11), batch_size=5):
        scale = torch.ones(4, device=x.device, requires_grad=True)
        out = model(torch.cat([x, x + torch.randn(len(x), 4, device=x.device)])) * scale
        out.register_hook(lambda gradient: gradient / gradient.norm())
        first, second = Reversed.apply(out.tanh()).chunk(2)
        loss = F.cross_entropy(first @ second.T, torch.arange(len(x), device=x.device))
        loss = loss + out[out > 0].sum() + first[y.argsort(stable=True)].cumsum(0).sum() + out[-1].norm()
        loss = loss + om.local_map(torch.sin)(first).std() + torch.as_tensor(x).flip(0).mul(second).mean()
        found += torch.autograd.grad(loss, scale, retain_graph=True)
        loss.backward()
        found += [scale.grad, whole(model.weight.grad), torch.tensor(y.tolist())]
    return found


@case()
def built_on_meta(run, folder, shard):
    with torch.device("meta"):
        model = network()
    model = run.model(model, shard=shard)
    return train(run, model, sgd(model), run.loader(rows(), batch_size=8)), weights(model)


@case()
def checkpoints_and_ema(run, folder, shard):
    def build():
        model = run.model(network(), shard=shard)
        return {
            "model": model,
            "opt": torch.optim.AdamW(model.parameters(), eps=1e-3),
            "data": run.loader(rows(), batch_size=5, shuffle=True),
            "ema": om.EMA(model, 0.5),
            "host_ema": om.EMA(model, 0.5, device="cpu"),
            "best": torch.zeros(2, device=run.device),
        }

    def go(state, steps):
        batches = (batch for _, batch in state["data"].steps(steps))
        losses = train(run, state["model"], state["opt"], batches, state["ema"])
        state["host_ema"].update()
        return losses

    first = build()
    go(first, 2)
    first["best"] += 1
    run.save(folder / "ckpt", first, wait=False)
    expected = go(first, 4), weights(first["model"])
    run.save_weights(first["model"], folder / "weights.safetensors")
    run.close()
    run = om.Run(device=run.device.type)  # as a restarted job would
    second = build()
    assert run.resume(folder / "ckpt", second)
    assert second["best"].device == run.device and second["best"].tolist() == [1, 1]
    torch.testing.assert_close((go(second, 4), weights(second["model"])), expected, rtol=0, atol=0)
    averaged = []
    for name in ("ema", "host_ema"):
        with second[name].applied():
            averaged.append(weights(second["model"]))
    loaded = run.model(network(), shard=shard)
    run.load_weights(loaded, folder / "weights.safetensors")
    run.close()
    return expected, averaged, weights(loaded)


def half_precision(run, folder, shard):
    model = run.model(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).float(), shard=shard)
    seen, optimizer, losses = set(), sgd(model), []
    model[1].register_forward_hook(lambda module, args, out: seen.add(out.dtype))
    for step, (x, y) in run.loader(rows(), batch_size=8).steps(6):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x.float()), y)
        overflows = step == 1 and seen == {torch.float16}
        losses.append(run.backward(loss * (1e9 if overflows else 1)))
        assert not overflows or model[0].weight.grad is None
        optimizer.step()
    assert seen in ({torch.float16}, {torch.bfloat16})
    return losses[2:], weights(model)


@case(2e-3, precision="fp16")
def fp16_with_an_overflow(run, folder, shard):
    return half_precision(run, folder, shard)


@case(1e-2, precision="bf16")
def bf16(run, folder, shard):
    return half_precision(run, folder, shard)


@case(sharded_too=False)
def alone_on_rank_0(run, folder, shard):
    model = run.model(network())
    if run.is_main:
        with run.alone():
            model(run.to_device(rows().tensors[0]))
    return train(run, model, sgd(model), run.loader(rows(), batch_size=8)), weights(model)


@case(exact=False)
def without_exactness(run, folder, shard):
    drawing, model = run.model(network(), shard=shard), run.model(nn.Linear(4, 3), shard=shard)
    train(run, drawing, sgd(drawing), run.loader(rows(16), batch_size=8))  # its numbers depend on the ranks
    return train(run, model, sgd(model), run.loader(rows(), batch_size=8)), weights(model)


def run_cases(device, folder):
    results = {}
    for name, (function, options, _) in CASES.items():
        with float64(), om.Run(device=device, **options) as run:
            assert str(run.device) == ("cpu" if device == "cpu" else f"cuda:{run.local_rank}")
            results[name] = pytree.map_tensors(lambda t: t.detach().cpu(), function(run, Path(folder, name)))
    return results


@functools.cache
def results(n, device, virtual):
    with contextlib.ExitStack() as stack:
        gpus = stack.enter_context(om.testing.virtual_gpus(n)) if virtual else None
        found = om.launch(run_cases, n, device, stack.enter_context(tempfile.TemporaryDirectory()))
    if gpus:
        assert gpus.usage == {rank: [rank] for rank in range(n)}
        assert gpus.findings == []
    return found


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("n", "virtual"),
    [
        (1, True),
        (2, True),
        pytest.param(4, True, marks=thorough),
        *(pytest.param(n, False, marks=pytest.mark.gpu(n)) for n in (1, 2, 4)),
    ],
    ids=[f"{n} {kind}" for kind, n in itertools.product(("virtual", "real"), (1, 2, 4))],
)
def test_gpus_give_the_cpus_answer(name, n, virtual):
    expected = results(1, "cpu", False)[0][name]
    for found in results(n, "auto", virtual):
        assert distance(found[name], expected) <= CASES[name][2]


def test_a_rank_that_takes_a_mean_by_itself_gets_no_number():
    def main():
        with om.Run() as run:
            out = run.model(nn.Linear(4, 1))(run.split(torch.ones(4, 4)))
            if run.is_main:
                return out.sum().isnan().item(), error_of(run.close)
            return out.sum().isnan().item(), error_of(run.close)

    with om.testing.virtual_gpus(2):
        found = om.launch(main, 2)
    assert all(nan and "must read a sharded tensor together" in error for nan, error in found)


def test_fused_attention_dropout_draws_the_cpus_numbers_and_no_warning():
    def main(device):
        with om.Run(device=device) as run, warnings.catch_warnings():
            warnings.simplefilter("error", om.SpeedWarning)
            x = run.split(torch.randn(3, 2, 4, 8))
            return run.gather(F.scaled_dot_product_attention(*[torch.cat([x, x])] * 3, dropout_p=0.5)).cpu()

    with om.testing.virtual_gpus(2):
        found = om.launch(main, 2, "cuda")
    assert distance(found[0], main("cpu")) < 1e-6
