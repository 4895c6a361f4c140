"""A loss in microbatches has the uncut batch's gradient, or is the error that names `parts=`."""

import functools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from ranks import Cases, distance
from torch import nn
from torch.utils.checkpoint import checkpoint

import onemesh as om

ROWS, TIME, WIDTH = 12, 5, 3
CLASSES = torch.tensor([0.3, 1.1, 2.7], dtype=torch.float64)
# By the number of ranks: parts of one row, a short last part, a single part, even parts, and uneven ones.
SIZES = {1: (1, 5, 12), 2: (2,), 3: (3,)}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(WIDTH, 4), nn.Tanh(), nn.Linear(4, WIDTH))
        self.spread, self.norm = nn.Parameter(torch.tensor(0.3)), nn.BatchNorm1d(WIDTH)
        self.beta, self.batch_size = 0.25, ROWS
        self.register_buffer("center", torch.zeros(WIDTH))

    def forward(self, x):
        return self.body(x)

    def noisy(self, x):
        return F.linear(x, F.dropout(self.body[0].weight))


def batch():
    """Two rows have no token that counts."""
    own = torch.Generator().manual_seed(0)
    x, y = torch.randn(ROWS, TIME, WIDTH, generator=own), torch.randint(WIDTH, (ROWS, TIME), generator=own)
    lengths = torch.tensor([3, 5, 0, 0, 1, 4, 2, 5, 1, 3, 4, 1])
    return x, y.masked_fill(torch.arange(TIME) >= lengths[:, None], -100)


def entropy(m, x, y, **options):
    return F.cross_entropy(m(x).flatten(0, 1), y.flatten(), **options)


def each(m, x, y):
    return entropy(m, x, y, reduction="none").view_as(y)


def masked(m, x, y):
    return (m(x).square().sum(2) * (y >= 0)).sum()


def chances(m, x, y):
    return -each(m, x, y).sum(1)


def penalty(m):
    return 0.01 * sum(p.square().sum() for p in m.body.parameters())


def over(total, count):
    return total / count


def count_in_a_variable(m, x, y):
    rows = len(x)
    tokens = rows * TIME
    return m(x).square().sum() / tokens + sum(out.abs().sum() / rows for out in (m(x), m(-x)))


def unpacked_shape(m, x, y):
    b, t, _ = x.shape
    return m(x).view(b * t, -1).square().sum() / (b * t)


def added_in_place(m, x, y):
    loss = torch.zeros(())
    for sign in 1, -1:
        loss += entropy(m, sign * x, y, reduction="sum")
    loss /= (y != -100).sum()
    return loss


def guarded_by_an_if(m, x, y):
    count = (y >= 0).sum()
    return masked(m, x, y) / count if count > 0 else m(x).sum() * 0


def guarded_by_a_plain_zero(m, x, y):
    return entropy(m, x, y) if (y >= 0).any() else torch.tensor(0.0, requires_grad=True)


def picked_by_a_list(m, x, y):
    keep = torch.tensor((y[:, 0] > 0).tolist())
    return m(x)[keep].square().mean() if keep.any() else 0 * m(x).sum()


def in_chunks(m, x, y):
    pairs = zip(m(x).flatten(0, 1).chunk(3), y.flatten().chunk(3), strict=True)
    return sum(F.cross_entropy(a, b, reduction="sum") for a, b in pairs) / (y != -100).sum()


def loop_over_rows(m, x, y):
    loss = 0
    for row, labels in zip(m(x), y, strict=True):
        loss = loss + (row.square().sum(1) * (labels >= 0)).sum() / ((labels >= 0).sum() + 1)
    return loss / len(x)


def sequence_mask(m, x, y):
    lengths = (y >= 0).sum(1) + 1
    keep = torch.arange(lengths.max().clamp(max=TIME)) < lengths[:, None]
    return (m(x)[:, : keep.shape[1]].sum(2) * keep).sum() / keep.sum()


def dpo(m, x, y):
    both = chances(m, torch.cat([x, -x]), torch.cat([y, y]))
    chosen, rejected = both[: len(x)], both[len(x) :]
    return -F.logsigmoid(m.beta * (chosen - rejected - x[:, 0, 0])).mean()


def grpo(m, x, y, by_token):
    now, mask, advantages = -each(m, x, y), y >= 0, x[:, :1, 0]
    change, away = (now - now.detach()).exp(), x[..., 1] - now
    losses = -torch.min(change * advantages, change.clamp(0.8, 1.2) * advantages)
    losses = (losses + m.beta * (away.exp() - away - 1)) * mask
    if by_token:
        return losses.sum() / mask.sum().clamp(min=1.0)
    return (losses.sum(-1) / mask.sum(-1).clamp(min=1.0)).mean()


def gradient_penalty(m, x, y, reduce):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(reduce(m(x)), x, create_graph=True)
    return (slope.flatten(1).norm(dim=1) - 1).square().mean()


def diffusion(m, x, y):
    noise, level = torch.randn_like(x), torch.rand(len(x), 1, 1)
    return F.mse_loss(m(x + level * noise), noise)


def written_into_a_vector(m, x, y):
    losses = torch.zeros(7)
    losses[0] = entropy(m, x, y)
    return losses.sum() + m(x).square().mean()


def penalty_over_rows(m, x, y):
    rows, _, _ = x.size()
    return m(x).square().mean() + penalty(m) / rows


def counted_in_a_loop(m, x, y):
    total = count = 0
    for row in x:
        total, count = total + m(row).square().mean(), count + 1
    return total / count


def counted_in_an_attribute(m, x, y):
    def mean(self):
        return self(x).square().sum() / self.rows

    m.rows = len(x)
    return mean(m)


def divided_through_a_view(m, x, y):
    losses = m(x).square().sum().view(1)
    loss = losses[0]
    losses /= len(x)
    return loss


def weighed_by_a_dict(m, x, y):
    losses, weights = {"a": entropy(m, x, y), "b": entropy(m, -x, y)}, dict(zip("ab", (1, 4), strict=True))
    return sum(losses[name] * weights[name] for name in losses)


def running_center(m, x, y):
    m.center.mul_(0.9).add_(x.mean((0, 1)), alpha=0.1)
    return m(x).square().mean()


def memory_bank(m, x, y):
    m.center[y[:, 0] % WIDTH] = x[:, 0, 0]
    return m(x + m.center.clone()).square().mean()


def queue(m, x, y):
    m.center = torch.cat([x[:, 0, 0], torch.zeros(WIDTH)])[:WIDTH]
    return m(x).square().mean()


class Fused(torch.autograd.Function):
    """A token mean that works out its gradient in forward."""

    @staticmethod
    def forward(ctx, out, mask):
        count = mask.sum().clamp(min=1)
        ctx.save_for_backward(2 * out * mask[..., None] / count)
        return (out.square().sum(2) * mask).sum() / count

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0] * gradient, None


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, by_all_rows):
        scale = x.abs().mean() if by_all_rows else x.abs().mean(-1, keepdim=True)
        return (x / scale).round() * scale

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


EXACT = {
    "mean": lambda m, x, y: m(x).square().mean(),
    "mse": lambda m, x, y: F.mse_loss(m(x), x),
    "batchmean": lambda m, x, y: F.kl_div(m(x).log_softmax(2), x.softmax(2), reduction="batchmean"),
    "mean over dims in turn": lambda m, x, y: m(x).square().mean(0).sum(1).mean(),
    "ignore_index": entropy,
    "class weights": lambda m, x, y: entropy(m, x, y, weight=CLASSES, label_smoothing=0.1),
    "classes on dim 1": lambda m, x, y: nn.NLLLoss()(m(x).log_softmax(2).mT, y),
    "mask": lambda m, x, y: masked(m, x, y) / (y >= 0).sum(),
    "picked": lambda m, x, y: m(x)[y >= 0].square().mean(),
    "picked, over their len": lambda m, x, y: m(x)[y >= 0].square().sum() / len(y[y >= 0]),
    "picked by a list": picked_by_a_list,
    "masked_select": lambda m, x, y: each(m, x, y).masked_select(y >= 0).mean(),
    "nanmean": lambda m, x, y: m(x).sum(2).masked_fill(y < 0, math.nan).nanmean(),
    "a mean over a mean": lambda m, x, y: each(m, x, y).mean() / (y >= 0).double().mean(),
    "/ len(x)": lambda m, x, y: m(x).square().sum() / len(x),
    "/ (len(x) * constant)": lambda m, x, y: m(x).square().sum() / (len(x) * x.size(1) * math.log(2)),
    "/ (len(x) + 1)": lambda m, x, y: m(x).square().sum() / (len(x) + 1),
    "1 / len(x) *": lambda m, x, y: 1.0 / len(x) * m(x).square().sum() * 0.5,
    "/ size(0)": lambda m, x, y: m(x).square().sum().div(x.size(0)),
    "/ float(shape[0])": lambda m, x, y: m(x).square().sum() / float(x.shape[0]),
    "/ numel()": lambda m, x, y: over(m(x).square().sum(), x.numel()),
    "/ n.item()": lambda m, x, y: masked(m, x, y) / (y >= 0).sum().item(),
    "/ int(n)": lambda m, x, y: masked(m, x, y) / int((y >= 0).sum()),
    "/ float n.item()": lambda m, x, y: masked(m, x, y) / ((y >= 0).double().sum().item() + 1e-6),
    "/ max(n.item(), 1)": lambda m, x, y: masked(m, x, y) / max((y >= 0).sum().item(), 1),
    "/ max(1, n)": lambda m, x, y: m(x).square().sum() / max(1, (y >= 0).sum()),
    "/ clamp": lambda m, x, y: m(x).square().sum() / (y >= 0).sum().clamp(min=4),
    "/ clamp.item()": lambda m, x, y: masked(m, x, y) / torch.clamp((y >= 0).sum(), 1).item(),
    "/ maximum": lambda m, x, y: masked(m, x, y) / torch.maximum((y >= 0).sum(), torch.tensor(1)),
    "/ (n + eps)": lambda m, x, y: masked(m, x, y) / ((y >= 0).double().sum() * WIDTH + 1e-3),
    "* (1 / n)": lambda m, x, y: masked(m, x, y) * (1 / (y >= 0).double().sum()),
    "over a count of other things": lambda m, x, y: m(x).square().sum() / (y >= 0).sum() + penalty(m),
    "a count in a variable": count_in_a_variable,
    "an unpacked shape": unpacked_shape,
    "added in place": added_in_place,
    "guarded by an if": guarded_by_an_if,
    "guarded by a plain zero": guarded_by_a_plain_zero,
    "nan_to_num": lambda m, x, y: entropy(m, x, y).nan_to_num(),
    "divided by len, then summed": lambda m, x, y: (m(x).square() / len(x)).sum() + penalty(m),
    "divided by a count, then summed": lambda m, x, y: (each(m, x, y) / (y >= 0).sum()).sum(),
    "a test that all parts pass": lambda m, x, y: torch.where(x.isnan().any(), 0, m(x)).square().mean(),
    "in chunks": in_chunks,
    "a sequence mask": sequence_mask,
    "sum": lambda m, x, y: entropy(m, x, y, reduction="sum"),
    "sum / literal": lambda m, x, y: m(x).view(len(x), -1).square().sum() / 12,
    "sum / global": lambda m, x, y: m(x).view(len(x), -1).square().sum() / (ROWS * TIME),
    "sum / len(dataset)": lambda m, x, y: m(x).square().sum() / len(CLASSES),
    "sum / argument": lambda m, x, y: over(m(x).square().sum(), 6000) + over(m(x).sum(), 0.5),
    "sum of sums": lambda m, x, y: F.mse_loss(m(x), x, reduction="sum") - 0.5 * m(-x).exp().sum(),
    "mean * len(x)": lambda m, x, y: m(x).square().mean() * len(x) / ROWS,
    "mean * tokens": lambda m, x, y: entropy(m, x, y) * (y != -100).sum(),
    "two means over rows": lambda m, x, y: F.cross_entropy(m(x[:, 0]), y[:, 0].abs() % 3) + m(x).abs().mean(),
    "two means over tokens": lambda m, x, y: entropy(m, x, y) + 0.1 * m(x)[y >= 0].square().mean(),
    "stacked means": lambda m, x, y: torch.stack([entropy(m, x, y), entropy(m, -x, y)]).mean(),
    "learnt weights of terms": lambda m, x, y: entropy(m, x, y) * (-m.spread).exp() + m.spread,
    "a penalty beside a size": lambda m, x, y: m(x).square().sum() / x.size(0) + penalty(m) / 2,
    "weighed by a dict": weighed_by_a_dict,
    "a penalty": lambda m, x, y: entropy(m, x, y) + penalty(m),
    "a term times 0": lambda m, x, y: entropy(m, x, y) + 0.0 * m(x).sum(),
    "read for a log": lambda m, x, y: [x.std().item(), x.mean().item(), (m(x) * m.beta).square().mean()][-1],
    "run.mean and run.sum": lambda m, x, y: m.run.sum(masked(m, x, y)) / m.run.sum((y >= 0).sum()),
    "a loop over the rows": loop_over_rows,
    "stacked rows": lambda m, x, y: torch.stack([m(row).square().mean().sqrt() for row in x]).mean(),
    "dropout": lambda m, x, y: entropy(m, F.dropout(x), y),
    "checkpoint": lambda m, x, y: checkpoint(lambda x: entropy(m, F.dropout(x), y), x, use_reentrant=False),
    "diffusion": diffusion,
    "one draw for all rows": lambda m, x, y: m(x * torch.rand(1) + torch.randn(2, 1, 1).sum()).mean(),
    "noise on a weight": lambda m, x, y: m.noisy(x).square().mean(),
    "dpo": dpo,
    "grpo by token": functools.partial(grpo, by_token=True),
    "grpo by row": functools.partial(grpo, by_token=False),
    "a gradient penalty": functools.partial(gradient_penalty, reduce=torch.sum),
    "a Function that gives a mean": lambda m, x, y: Fused.apply(m(x), y >= 0),
    "a Function on rows": lambda m, x, y: Rounded.apply(m(x), False).square().mean(),
}

# These are refused on any number of ranks, also where the batch is one part.
CHANGED = {
    "BatchNorm": lambda m, x, y: m.norm(m(x).flatten(0, 1)).sin().mean(),
    "in-batch negatives": lambda m, x, y: F.cross_entropy(m(x[:, 0]) @ x[:, 1].T, torch.arange(len(x))),
    "mixup": lambda m, x, y: m(x + x[torch.randperm(len(x))]).square().mean(),
    "flip": lambda m, x, y: m(x + x.flip(0)).square().mean(),
    "roll": lambda m, x, y: m(x + x.roll(1, 0)).square().mean(),
    "neighbours": lambda m, x, y: (m(x)[1:] - m(x)[:-1]).square().mean(),
    "all but the first": lambda m, x, y: m(x[1:]).square().mean(),
    "centred": lambda m, x, y: m(x - x.mean(0)).square().mean(),
    "centred by item()": lambda m, x, y: m(x - x.mean().item()).square().mean(),
    "scaled by item()": lambda m, x, y: m(x / (x.abs().max().item() + 1e-8)).square().mean(),
    "scaled by len": lambda m, x, y: m(x / len(x)).square().mean(),
    "scaled by a sum": lambda m, x, y: m(x / x.abs().sum()).square().mean(),
    "softmax over rows": lambda m, x, y: (m(x).softmax(0) * x).sum(),
    "tokens and rows": lambda m, x, y: entropy(m, x, y) + m(x).square().mean(),
    "a sum and a mean": lambda m, x, y: m(x).square().mean() + m(x).sum(),
    "a sum and a penalty": lambda m, x, y: m(x).square().sum() + penalty(m),
    "a penalty over len(x)": lambda m, x, y: m(x).square().mean() + penalty(m) / len(x),
    "a penalty over shape[0]": lambda m, x, y: m(x).square().mean() + 2 * (penalty(m) / x.shape[0]),
    "a penalty over an unpacked size": penalty_over_rows,
    "a draw for each row": lambda m, x, y: m(torch.stack([row * torch.rand(()) for row in x])).mean(),
    "rmse": lambda m, x, y: F.mse_loss(m(x), x).sqrt(),
    "dice": lambda m, x, y: 1 - (m(x).sigmoid() * (x > 0)).sum() / (m(x).sigmoid().sum() + 1),
    "balancing": lambda m, x, y: (m(x).softmax(2).mean((0, 1)) * (x > 0).double().mean((0, 1))).sum(),
    "variance": lambda m, x, y: m(x).var(),
    "the largest": lambda m, x, y: m(x).max(),
    "the hardest": lambda m, x, y: each(m, x, y).flatten().topk(3).values.mean(),
    "a norm": lambda m, x, y: m(x).norm(),
    "/ sqrt(len(x))": lambda m, x, y: m(x).square().sum() / math.sqrt(len(x)),
    "/ len(x) ** 2": lambda m, x, y: m(x).square().sum() / len(x) ** 2,
    "/ min(len(x), 8)": lambda m, x, y: m(x).square().sum() / min(len(x), 8),
    "mean / len(x)": lambda m, x, y: m(x).square().mean() / len(x),
    "/ its own value": lambda m, x, y: m(x).square().mean() / x.square().mean().item(),
    "written into a vector": written_into_a_vector,
    "a running center": running_center,
    "a memory bank": memory_bank,
    "a queue": queue,
    "the gradient of a mean": functools.partial(gradient_penalty, reduce=torch.mean),
    "a Function on all rows": lambda m, x, y: Rounded.apply(m(x), True).square().mean(),
    "run.gather": lambda m, x, y: m.run.gather(m(x)).square().mean(),
}

# These are exact, or refused where onemesh cannot tell. `weight=` then makes them exact.
UNCLEAR = {
    "len as an argument": lambda m, x, y: over(m(x).square().sum(), len(x)),
    "counted in a loop": counted_in_a_loop,
    "counted in an attribute": counted_in_an_attribute,
    "divided through a view": divided_through_a_view,
    "a term of rows that left torch": lambda m, x, y: (
        m(x).mean() + m(torch.tensor(x.tolist())).square().mean()
    ),
    "len of a list": lambda m, x, y: m(x).square().sum() / len(y.tolist()),
    "a list of rows": lambda m, x, y: over(sum(each := [m(row).square().sum() for row in x]), len(each)),
    "a float times a size": lambda m, x, y: m(x).square().sum() / (math.log(2) * x.shape[0]),
    "Size.numel()": lambda m, x, y: m(x).square().sum() / x.shape.numel(),
    "np.prod": lambda m, x, y: m(x).square().sum() / np.prod(x.shape),
    "a tensor of len": lambda m, x, y: m(x).square().sum() / torch.tensor(len(x)),
    "a sum of ones": lambda m, x, y: m(x).square().sum() / torch.ones(len(x)).sum(),
    "rows over len, then negated": lambda m, x, y: (-(m(x).square() / len(x))).sum(),
    "rows over an argument": lambda m, x, y: over(m(x).square(), len(x)).sum(),
    "weights that add up to 1": lambda m, x, y: (m(x).square() * ((x == x) / (x == x).sum())).sum(),
    "each row over a list's len": lambda m, x, y: sum(m(row).sum() / len(y.tolist()) for row in x),
}
LOSSES = EXACT | CHANGED | UNCLEAR


def gradients(model):
    return [torch.zeros_like(p) if p.grad is None else p.grad.clone() for p in model.parameters()]


def cut_in(run, model, data, loss_of, sizes, weight=None):
    """For each size: how far the parts are from the uncut batch, or the error."""
    model.zero_grad()
    data = run.split(data)
    torch.manual_seed(1)
    (loss := loss_of(model, *data)).backward()
    uncut = [p.grad for p in model.parameters()]
    return [outcome(run, model, data, loss_of, size, weight, loss, uncut) for size in sizes]


def outcome(run, model, data, loss_of, size, weight, loss, uncut):
    for parameter, gradient in zip(model.parameters(), uncut, strict=True):
        parameter.grad = None if gradient is None else gradient.clone()
    expected = gradients(model)
    torch.manual_seed(1)
    try:
        for part in run.microbatches(data, size):
            found = run.backward(loss_of(model, *part), weight and weight(*part))
    except om.InvalidArgumentError as error:
        return (
            str(error) if distance(gradients(model), expected) == 0 else f"after .grad changed: {error.where}"
        )
    again = [new - old for new, old in zip(gradients(model), expected, strict=True)]
    return max(distance(again, expected), abs(found.item() - loss.item()) / (abs(loss.item()) + 1))


cases = Cases()


@cases
def all_losses(run):
    model = run.model(Net())
    model.run = run
    sizes = SIZES[run.world_size]
    found = {}
    for name, loss in LOSSES.items():
        found[name] = cut_in(run, model, batch(), loss, sizes)
        model.center = torch.zeros(WIDTH)
    for name, loss in UNCLEAR.items():
        found[name, "weight"] = cut_in(
            run, model, batch(), loss, [5 // run.world_size + 1], lambda x, y: len(x)
        )
    return found


def is_exact(found, tolerance=1e-9):
    return isinstance(found, float) and found < tolerance


def is_refused(found):
    return isinstance(found, str) and "parts=n" in found and "test_microbatches.py:" in found


def outcomes(case, name):
    """On 1, 2 and 3 ranks, each of which must have come to the same end."""
    worlds = [[found[name] for found in cases.results(case, n)] for n in (1, 2, 3)]
    assert all(found == ranks[0] for ranks in worlds for found in ranks)
    return [one for ranks in worlds for one in ranks[0]]


@pytest.mark.parametrize("name", EXACT)
def test_a_loss_has_the_uncut_batchs_gradient(name):
    assert [one for one in outcomes(all_losses, name) if not is_exact(one)] == []


@pytest.mark.parametrize("name", CHANGED)
def test_what_a_cut_changes_is_refused(name):
    assert [one for one in outcomes(all_losses, name) if not is_refused(one)] == []


@pytest.mark.parametrize("name", UNCLEAR)
def test_an_unclear_divisor_is_refused_and_weight_cures_it(name):
    found = outcomes(all_losses, name)
    assert [one for one in found if not (is_exact(one) or (is_refused(one) and "weight=" in one))] == []
    assert all(map(is_exact, outcomes(all_losses, (name, "weight"))))


@cases
def language_models(run):
    """Their losses are in float32. The experts' balancing loss compares all tokens."""
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "max_position_embeddings": 8}
    llama = {"num_key_value_heads": 1, "attention_dropout": 0.1, **sizes}
    t5 = {"vocab_size": 9, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    models = {
        "llama": hf.LlamaForCausalLM(hf.LlamaConfig(**llama)),
        "gpt2": hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=1)),
        "bert": hf.BertForMaskedLM(hf.BertConfig(**sizes)),
        "t5": hf.T5ForConditionalGeneration(hf.T5Config(**t5, decoder_start_token_id=0)),
        "mixtral": mixtral(output_router_logits=False),
        "balanced": mixtral(),
    }
    return {
        name: cut_in(run, run.model(model).train(), texts(), of_texts, [1 + run.world_size % 2])
        for name, model in models.items()
    }


def mixtral(output_router_logits=True):
    torch.manual_seed(0)
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 3}
    config = hf.MixtralConfig(**sizes, **heads, output_router_logits=output_router_logits)
    config.router_aux_loss_coef = 0.5
    return hf.MixtralForCausalLM(config).float()  # the experts' grouped product has no float64


def texts():
    ids = torch.randint(2, 9, (7, TIME), generator=torch.Generator().manual_seed(0))
    return ids, torch.arange(TIME) < torch.tensor([5, 2, 1, 4, 3, 5, 2])[:, None]


def of_texts(model, ids, mask):
    return model(ids, attention_mask=mask.long(), labels=ids.masked_fill(~mask, -100)).loss


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5", "mixtral"])
def test_a_hugging_face_model_has_the_uncut_batchs_gradient(name):
    assert [one for one in outcomes(language_models, name) if not is_exact(one, 1e-5)] == []


def test_a_balancing_loss_is_refused():
    assert all("parts=n" in str(one) for one in outcomes(language_models, "balanced"))


# For each loss under `parts=`: its `weight=`, and what a part then weighs.
WEIGHTS = {
    "ignore_index": (None, lambda x, y: (y >= 0).sum()),
    "stacked means": (None, lambda x, y: (y >= 0).sum()),
    "tokens and rows": (None, lambda x, y: len(x)),
    "sum": (None, lambda x, y: len(x)),
    "BatchNorm": (None, lambda x, y: len(x)),
    "in-batch negatives": (None, lambda x, y: len(x)),
    "centred": (None, lambda x, y: len(x)),
    "dice": (lambda x, y: (x > 0).sum(),) * 2,
    "run.gather": (None, lambda x, y: len(x)),
}


def by_hand(model, data, count, loss_of, weight):
    """The gradient that one device accumulates from so many batches."""
    model.zero_grad()
    parts = list(zip(*(x.tensor_split(count) for x in data), strict=True))
    total = sum(weight(*part) for part in parts)
    for part in parts:
        (loss_of(model, *part) * weight(*part) / total).backward()
    return gradients(model)


def in_parts(run, model, parts, loss_of, weight=None):
    model.zero_grad()
    for part in parts:
        run.backward(loss_of(model, *part), weight and weight(*part))
    return gradients(model)


@cases
def batches_of_their_own(run):
    model, experts, found = run.model(Net()), run.model(mixtral()), {}
    model.run = run
    for name, (given, weight) in WEIGHTS.items():
        with run.alone():
            expected = by_hand(model, batch(), 5, LOSSES[name], weight)
        parts = run.microbatches(run.split(batch()), parts=5)
        found[name] = [distance(in_parts(run, model, parts, LOSSES[name], given), expected)]
    with run.alone():
        expected = by_hand(experts, texts(), 3, of_texts, lambda ids, mask: len(ids))
    parts = run.microbatches(run.split(texts()), parts=3)
    found["mixtral"] = [distance(in_parts(run, experts, parts, of_texts), expected)]
    for parts in run.loader(torch.utils.data.TensorDataset(*texts()), 7, parts=3):
        found["mixtral"].append(distance(in_parts(run, experts, parts, of_texts), expected))
    return found


@pytest.mark.parametrize("name", [*WEIGHTS, "mixtral"])
def test_parts_accumulate_as_on_one_device_whatever_the_ranks(name):
    tolerance = 1e-5 if name == "mixtral" else 1e-9
    assert [one for one in outcomes(batches_of_their_own, name) if not is_exact(one, tolerance)] == []


@cases
def other_tensors_than_a_batchs(run):
    model, (x, y), found = run.model(Net()), batch(), {}

    def rollouts(m, x, y, advantages):
        return -(chances(m, x, y) * advantages).sum() / (y >= 0).sum()

    def compared(data, loss_of):
        model.zero_grad()
        loss_of(model, *data).backward()
        expected, sizes = gradients(model), [len(part[0]) for part in run.microbatches(data, 2)]
        assert sum(sizes) == len(data[0]) and max(sizes) == 2 * run.world_size
        return [distance(in_parts(run, model, run.microbatches(data, 2), loss_of), expected)]

    found["no batch"] = compared((x, y), entropy)
    for prompts, labels in run.loader(torch.utils.data.TensorDataset(x, y), ROWS):
        answers = prompts.repeat_interleave(4, 0) + torch.randn(4 * ROWS, TIME, WIDTH)
        rewards = answers[:, 0, 0].view(ROWS, 4)
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / rewards.std()).flatten()
        found["rollouts"] = compared((answers, labels.repeat_interleave(4, 0), advantages), rollouts)
        found["picked"] = compared((prompts[labels >= 0][:, None], labels[labels >= 0][:, None]), entropy)
        tokens = (labels >= 0).sum()
        for name, total in {"counted before": tokens, "an int counted before": tokens.item()}.items():
            model.zero_grad()
            for part in run.microbatches((prompts, labels), 1):
                run.backward(entropy(model, *part, reduction="sum") / total)
            found[name] = [distance(gradients(model), in_parts(run, model, [(prompts, labels)], entropy))]
    return found


@pytest.mark.parametrize(
    "name", ["no batch", "rollouts", "picked", "counted before", "an int counted before"]
)
def test_any_tensors_that_share_their_first_dim_are_cut(name):
    assert [one for one in outcomes(other_tensors_than_a_batchs, name) if not is_exact(one)] == []
