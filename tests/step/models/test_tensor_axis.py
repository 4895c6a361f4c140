"""The `tensor` axis, alone and inside rows, gives the whole's values, and common functions gather nothing."""

import functools
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from ranks import THOROUGH, distance, float64
from shards import calls, cut, whole
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformer_zoo import gpt2, llama

import onemesh as om
from onemesh.step.current import step as steps


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0] ** 2


def heads(x):
    return x.view(2, 3, 4, 6).transpose(1, 2)


def changed(change):
    def function(x, y):
        x = x * 1
        view = heads(x)
        change(view, y)
        return Cube.apply(view) + heads(x)

    return function


# Of `x`, which is [2, 3, 24] and split on its last dim, and of `y`, a whole tensor of that shape.
ON_SHARDS = {
    "pointwise": lambda x, y: torch.where(x > y, 2 - x, -F.silu(x) * y[0, 0]) / (1 + y[..., :1] ** 2),
    "conversions": lambda x, y: (x.to(y).clone() + torch.ones_like(x)).contiguous() * y.type_as(x),
    "merged dims": lambda x, y: heads(x).reshape(8, 3, 6).unsqueeze(0).squeeze(0).unflatten(0, (2, 4)),
    "rotation": lambda x, y: torch.cat([-heads(x)[..., 3:], heads(x)[..., :3]], dim=-1),
    "repeated heads": lambda x, y: heads(x)[:, :, None].expand(2, 4, 2, 3, 6).reshape(2, 8, 3, 6),
    "interleaved heads": lambda x, y: heads(x).repeat_interleave(2, dim=1),
    "runs": lambda x, y: torch.mul(*torch.cat([x, y], -1).chunk(2, dim=-1)) + torch.cat([x, x], 2)[..., 24:],
    "stack": lambda x, y: torch.stack([x, y], 1).unbind(1)[1] + torch.stack([y, x], -1)[0, :, :, 1],
    "norms": lambda x, y: F.layer_norm(heads(x), (6,), y[0, 0, :6]) * F.normalize(heads(x), dim=-1),
    "means": lambda x, y: heads(x).pow(2).mean(-1, keepdim=True).sum(0).softmax(1),
    "products": lambda x, y: (heads(x) @ heads(y).mT) + torch.einsum("bhqd,bkd->bhqk", heads(x), y[..., :6]),
    "attention": lambda x, y: F.scaled_dot_product_attention(heads(x), heads(y), heads(x), y[0, :, :3]),
    "a cache": lambda x, y: torch.cat([torch.tensor([]), heads(x)], -2).index_select(0, torch.tensor([1, 1])),
    "dropout": lambda x, y: F.dropout(x) + F.dropout(heads(x).mT).sum(-1).view(2, 24)[:, None],
    "attention dropout": lambda x, y: F.scaled_dot_product_attention(*[heads(x)] * 3, dropout_p=0.5),
    "in place": changed(lambda view, y: view.mul_(y[0, 0, :6])),
    "assignment": changed(lambda view, y: view.__setitem__((slice(None), slice(1, 3)), y[0, 0, 0])),
    "a custom function": lambda x, y: Cube.apply(Cube.apply(x) + y) * 2,
    "a checkpoint": lambda x, y: checkpoint(lambda x: x.sin() * y, x, use_reentrant=False),
}
GATHERED = {
    "along the split": lambda x, y: x.softmax(-1) + x.sum(-1, keepdim=True) + F.layer_norm(x, (24,)),
    "across the shards": lambda x, y: (x * 1)[..., 5:17] + (x * 1).view(2, 3, 3, 8)[..., :4].flatten(2),
    "other splits meet": lambda x, y: heads(x)[..., :4].sum(2) @ heads(x)[..., :4].sum(2).mT,
    "no rule": lambda x, y: x.flip(-1).sort(1).values + x.max(),
    "into a whole": lambda x, y: (y * 1).add_(x),
    "first without gradients": lambda x, y: torch.no_grad()(lambda: x.max())() * x,
}
# These take one row or sum over the rows, which is a call along that axis.
ACROSS_ROWS = "pointwise", "stack", "norms", "means", "attention", "in place", "assignment"


def _functions(run):
    results = {}
    for name, function in (ON_SHARDS | GATHERED).items():
        torch.manual_seed(0)
        inputs = [x.requires_grad_() for x in torch.randn(2, 2, 3, 24).unbind()]
        run.split(torch.ones(2))  # draws are keyed while a batch is current
        x, y = (cut(each) if run.world_size == 4 else each for each in inputs)
        x = cut(x, 2, axis=steps.active.tensor_axis) if run.world_size > 1 else x
        with calls() as made:
            output = function(x, y)
        gradients = torch.autograd.grad(output, inputs, torch.randn(output.shape), materialize_grads=True)
        results[name] = whole([output.detach(), *gradients]), made
    return results


def _block(run, make):
    """The collectives and FLOPs of a step with three blocks, less those of one with two."""
    made, flops = [], []
    for layers in 2, 3:
        model = run.model(make(layers), shard=True).train()
        ids = run.split(torch.randint(22, (4, 5)))
        with calls() as found, FlopCounterMode(display=False) as counter:
            model(ids, labels=ids).loss.backward()
        made.append(Counter(found))
        flops.append(counter.get_total_flops())
    return dict(made[1] - made[0]), flops[1] - flops[0]


BLOCKS = {
    "llama": lambda layers: llama(num_hidden_layers=layers),
    "gpt2": lambda layers: gpt2(n_layer=layers),
}


def _run():
    with float64(), om.Run(device="cpu", mesh="tensor=2") as run:
        return _functions(run) | {name: _block(run, make) for name, make in BLOCKS.items()}


@functools.cache
def results(ranks):
    return om.launch(_run, ranks) if ranks > 1 else _run()


@pytest.mark.parametrize("ranks", [2, 4] if THOROUGH else [4])
@pytest.mark.parametrize("name", ON_SHARDS | GATHERED)
def test_a_function_matches_that_of_the_whole(name, ranks):
    for found, made in (each[name] for each in results(ranks)):
        assert distance(found, results(1)[name][0]) < 1e-12
        if ranks == 2 or name not in ACROSS_ROWS:
            assert bool(made) == (name in GATHERED), made


@pytest.mark.parametrize("ranks", [2, 4] if THOROUGH else [4])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_divides_its_work_for_four_sums_of_activations(name, ranks):
    for made, flops in (each[name] for each in results(ranks)):
        assert made == {("AllReduce", 4 * 5 * 16 * 2 // ranks): 4}
        assert flops == results(1)[name][1] / ranks
