"""Kernels of flash-attn and Liger run on the shards. These stand-ins have their names."""

import inspect

import pytest
import shards
import torch
import torch.nn.functional as F
from ranks import Cases, plain
from torch import nn

cases, seen = Cases(), []


def kernel(name, compute):
    """A Function of that name, whose `forward` has the arguments of `compute`."""

    def forward(ctx, *args):
        seen.append(args[0].numel())
        assert all(
            type(x) in (torch.Tensor, nn.Parameter) and x.data_ptr() for x in args if torch.is_tensor(x)
        )
        ctx.args = [x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in args]
        with torch.enable_grad():
            ctx.result = compute(None, *ctx.args)
        return shards.map_tensors(torch.detach, ctx.result)

    def backward(ctx, *gradients):
        results = ctx.result if isinstance(ctx.result, tuple) else [ctx.result]
        pairs = [(y, g) for y, g in zip(results, gradients, strict=True) if y is not None and y.requires_grad]
        torch.autograd.backward(*zip(*pairs, strict=True))
        return tuple(getattr(x, "grad", None) for x in ctx.args)

    forward.__signature__ = inspect.signature(compute)
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), members).apply


def attend(ctx, q, k, v, dropout_p, causal):
    q, k, v = (x.transpose(-3, -2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(-3, -2)


def attend_packed(ctx, q, k, v, cu_seqlens_q, cu_seqlens_k, dropout_p, causal):
    pieces = (
        x.split(ends.diff().tolist()) for x, ends in ((q, cu_seqlens_q), (k, cu_seqlens_k), (v, cu_seqlens_k))
    )
    return torch.cat([attend(ctx, *each, dropout_p, causal) for each in zip(*pieces, strict=True)])


def fused_loss(ctx, _input, weight, target, bias=None, ce_weight=None, ignore_index=-100, reduction="mean"):
    logits, count = _input @ weight.T, (target != ignore_index).sum()
    total = F.cross_entropy(logits, target, reduction="sum")
    accuracy = (logits.argmax(1) == target).sum() / count
    return total / (count.clamp(min=1) if reduction == "mean" else 1), None, accuracy, logits.argmax(1)


flash, flash_packed = kernel("FlashAttnFunc", attend), kernel("FlashAttnVarlenFunc", attend_packed)
rms_norm = kernel("LigerRMSNormFunction", lambda ctx, X, W, eps: F.rms_norm(X, W.shape, W, eps))
swiglu = kernel("LigerSiLUMulFunction", lambda ctx, a, b: F.silu(a) * b)
rope = kernel("LigerRopeFunction", lambda ctx, q, k, cos, sin: (q * cos[:, None], k * sin[:, None]))
liger_loss, other_loss = (
    kernel("LigerFusedLinearCrossEntropyFunction", fused_loss),
    kernel("Other", fused_loss),
)


def step(run, loss_of, microbatch=None):
    model = run.model(nn.ParameterList([torch.randn(4), torch.randn(9, 16)]))
    labels = torch.randint(9, (6, 5)).masked_fill(
        torch.arange(5) >= torch.tensor([[5, 3, 0, 0, 2, 4]]).T, -100
    )
    table, batch = torch.rand(1, 5, 4), run.split((torch.randn(6, 5, 4, 4), labels))
    seen.clear()
    for x, y in run.microbatches(batch, microbatch) if microbatch else [batch]:
        x = rms_norm(x, model[0], 0.1)
        q, k = (
            each.transpose(1, 2)
            for each in rope(x.transpose(1, 2), x[:, :, :2].transpose(1, 2), table, table)
        )
        x = swiglu(flash(q, k, k.sin(), 0.0, True), x)
        loss, *others = loss_of(x, model[1], y)
        loss = run.backward(loss)
    return loss, shards.whole([] if microbatch else others), [p.grad for p in model]


def of_all_tokens(function, *options):
    return lambda x, head, y: function(x.view(-1, 16), head, y.flatten(), *options)


@cases
def a_mean_over_tokens(run):
    found = step(run, of_all_tokens(liger_loss))
    assert max(seen) == 6 * 80 // run.world_size
    return found


@cases
def a_sum_over_tokens(run):
    return step(run, of_all_tokens(liger_loss, None, None, -100, "sum"))


@cases
def in_microbatches(run):
    return step(run, of_all_tokens(liger_loss), 1)


@cases
def a_fused_loss_without_a_rule(run):
    return step(run, of_all_tokens(other_loss))


@cases
def unpadded_sequences(run):
    def loss_of(x, head, y):
        kept = (y != -100) | (torch.arange(5) < 1)
        ends, tokens = F.pad(kept.sum(1).cumsum(0), (1, 0)).int(), x[kept]
        tokens = flash_packed(tokens, tokens[:, :2], tokens[:, 2:], ends, ends, 0.0, True)
        assert seen[-1] < tokens.numel() or run.world_size == 1
        return liger_loss(tokens.flatten(1), head, y[kept])

    return step(run, loss_of)


@pytest.mark.parametrize("n", [2, 3])
@cases.each()
def test_ranks_match_plain_pytorch(case, n):
    for found in cases.results(case, n):
        shards.assert_same(found, plain(case))
