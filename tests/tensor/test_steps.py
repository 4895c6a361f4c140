"""Steps as people write them for one device are exact, though all sizes coincide."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from programs import Programs, in_plain_pytorch
from ranks import distance, thorough
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint


def drop(x):
    return F.dropout(x, 0.5)


def mean(x):
    return (x - 1).square().mean()


def layer_drop(m, x):
    for odd in torch.empty(m.in_features).uniform_():
        if odd > 0.3:
            x = x + m(x).tanh()
    return m(x)


def sorted_and_put_back(m, x):
    order = x[:, 0, 0].argsort()
    return drop(m(x[order]))[order.argsort()] - x


def experts(m, x):
    tokens = x.flatten(0, 1)
    chosen, out = tokens.argmax(1), torch.zeros_like(tokens)
    for expert in chosen.unique():
        (picked,) = torch.where(chosen == expert)
        out.index_add_(0, picked, drop(m(tokens[picked])))
    return out


def recomputed(function):
    return lambda x: checkpoint(function, x, use_reentrant=False)


def from_the_host(m, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        return recomputed(lambda t: m(t.sin()))(m(x))


def packed_rnn(m, x):
    lengths = 1 + (x[:, :3, 0] > 0).sum(1)
    packed = rnn.pack_padded_sequence(m(x), lengths, batch_first=True, enforce_sorted=False)
    return rnn.pad_packed_sequence(packed._replace(data=drop(packed.data)), True, total_length=4)[0]


def drop_path(x):
    return x * x.new_empty((len(x),) + (1,) * (x.dim() - 1)).bernoulli_(0.7).div_(0.7)


def diffusion(m, x):
    steps, levels = torch.randint(4, (len(x),)), torch.linspace(0.1, 0.9, m.in_features)
    noise = torch.randn(x.shape)
    return F.mse_loss(m(levels[steps][:, None, None] * x + noise), noise)


def masked_tokens(m, x):
    kept = torch.rand(x.shape[:2]).argsort(1)[:, :2]
    mask = torch.ones(x.shape[:2]).scatter_(1, kept, 0)
    return ((m(x) - x).square().mean(-1) * mask).sum() / mask.sum()


def masked_words(m, x):
    words = x.argmax(2)
    chosen = torch.bernoulli(torch.full(words.shape, 0.6)).bool()
    chosen[:, 0] = True
    swapped, inputs = chosen & (torch.rand(words.shape) < 0.5), words.clone()
    inputs[swapped] = torch.randint(4, words.shape)[swapped]
    return F.cross_entropy(m(F.one_hot(inputs, 4).double())[chosen], words[chosen])


def grouped_samples(m, x):
    choices = torch.distributions.Categorical(logits=m(x[:, 0].repeat_interleave(4, 0)))
    rewards = (picked := choices.sample()).double().view(-1, 4)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 0.1)
    return -(choices.log_prob(picked) * advantages.view(-1)).mean()


def adversarial(m, x):
    noise = torch.empty_like(x).uniform_(-0.1, 0.1).requires_grad_()
    (slope,) = torch.autograd.grad(mean(m(x + noise)), noise)
    return mean(m(x + 0.1 * slope.sign() + 0.1 * slope / slope.norm(dim=(1, 2), keepdim=True)))


def frozen(module):
    for parameter in module.requires_grad_(False).parameters():
        parameter.copy_(torch.linspace(-1, 1, parameter.numel()).view(parameter.shape))
    return module


def mixup(x):
    return 0.7 * x + 0.3 * x[torch.randperm(len(x))]


def contrast(a, b):
    logits = a @ b.T
    return F.cross_entropy(logits, torch.arange(len(a)))


def balance(shares, odds):
    return (shares * odds).sum()


def routed(m, x):
    odds = m(x).flatten(0, 1).softmax(1)
    return F.one_hot(odds.argmax(1), 4).double().mean(0), odds.mean(0)


def labels(x):
    found = x.argmax(2).masked_fill(x[..., 0] > 0.5, -100)
    found[:, :2] = found[:, :2].clamp(min=0) - 100 * (x[:, :2, 0] > 9)
    found[:, 0] = found[:, 0].masked_fill(x[:, 0, 1] > 0, -100)
    return found


def token_mean(m, x, start=0):
    return F.cross_entropy(m(x)[:, start:].flatten(0, 1), labels(x)[:, start:].flatten())


def masked(m, x):
    return (m(x).square() * (x > -1)).sum() / (x > -1).sum()


def dice(m, x):
    odds, truth = m(x).sigmoid(), x > 0
    return 1 - (odds * truth).sum() / (odds.sum() + truth.sum())


def track(m, x, value):
    m.level.lerp_(value, 0.5)
    return mean(m(x))


def quantized(m, x):
    codes = F.one_hot((x - m.level).argmax(2), 4).double()
    m.level.lerp_((codes * x).sum((0, 1)) / codes.sum((0, 1)).clamp(min=1), 0.5)
    return mean(m(codes * m.level))


def assign(m, x, value):
    m.level = value
    return mean(m(x))


def penalty(m, x, reduce):
    (slope,) = torch.autograd.grad(reduce(m(x := x.clone().requires_grad_()).tanh()), x, create_graph=True)
    return mean(slope.norm(dim=2))


def centred(m, x):
    loss, m.centre = mean(m(x - getattr(m, "centre", 0))), x.mean(0)
    return loss


def halved(m, x):
    x = x.clone()
    x[: len(x) // 2] = 0
    return mean(m(x))


def coins_for_rows(m, x):
    coins = torch.rand(len(x))
    return mean(m(torch.stack([x[at] * 2 if coins[at] > 0.5 else x[at] for at in range(len(x))])))


def hardest_triplets(m, x):
    gaps, same = torch.cdist(y := m(x[:, 0]), y + 0.1), (kind := x[:, 1, 0] > 0)[:, None] == kind
    return F.relu((gaps * same).amax(1) - gaps.masked_fill(same, 9).min(1).values + 9).mean()


def correlated(m, x):
    a, b = ((z - z.mean(0)) / (z.std(0) + 0.1) for z in (m(x[:, 0]), m(x[:, 1])))
    c = a.T @ b / len(x)
    return (c.diagonal() - 1).square().sum() + c.flatten()[:-1].view(3, 5)[:, 1:].square().sum()


@torch.no_grad()
def sinkhorn(scores):
    q = scores.exp().T
    for _ in range(2):
        q /= q.sum(1, keepdim=True)
        q /= q.sum(0, keepdim=True)
    return q.T


def survival(m, x):
    risks = m(x[:, 0])[:, 0][x[:, 1, 0].argsort(descending=True)]
    return (risks.logcumsumexp(0) - risks).mean()


def cutmix(m, x):
    x, order, share = x.clone(), torch.randperm(x.size(0)), np.random.beta(1, 1)
    x[:, 1:3] = x[order, 1:3]
    return share * mean(m(x)) + (1 - share) * mean(m(x)[order] * x)


def queue(m, x):
    keys, m.queue = m(x[:, 1]).detach(), getattr(m, "queue", torch.zeros(40, 4))
    loss = (m(x[:, 0]) @ torch.cat([keys, m.queue.clone()]).T).logsumexp(1).mean()
    m.queue[: len(keys)] = keys
    return loss


def returns(m, x):
    total, found = 0, []
    for reward in x[:, 0, 0].tolist()[::-1]:
        found.insert(0, total := reward + 0.9 * total)
    return (m(x[:, 0]).log_softmax(1)[:, 0] * torch.tensor(found)).mean()


def by_class(m, x):
    y, kinds = m(x[:, 0]), x[:, 1].argmax(1)
    return torch.stack([y[kinds == kind].mean(0) for kind in kinds.unique()]).square().mean()


def ragged(m, x):
    rows = [row[: 1 + int(row[0, 0] > 0)] for row in m(x)]
    return mean(rnn.pad_sequence(rows)) + mean(torch.cat(rows))


# In these, rows meet, so microbatches would change them.
MIXING = {
    "a statistic": lambda m, x: mean(m(x - x.mean(0))),
    "a deviation": lambda m, x: mean(m(x / x.std())),
    "a median": lambda m, x: mean(m(x) - m(x).median()) + m(x).quantile(0.9),
    "a flip": lambda m, x: mean(m(x) * x.flip(0)),
    "the next row": lambda m, x: mean(m(x)[1:] - m(x)[:-1]) + mean(m(x) * x.roll(1, 0)),
    "a softmax over the rows": lambda m, x: mean(m(x).softmax(0)),
    "in-batch negatives": lambda m, x: contrast(m(x[:, 0]), x[:, 1]),
    "hardest triplets": hardest_triplets,
    "correlations": correlated,
    "a covariance": lambda m, x: mean(torch.cov(m(x).flatten(0, 1).T)),
    "sinkhorn": lambda m, x: -(sinkhorn(m(x[:, 0])) * m(x[:, 1]).log_softmax(1)).sum(1).mean(),
    "survival": survival,
    "the hardest half": lambda m, x: m(x).square().mean((1, 2)).topk(len(x) // 2).values.mean(),
    "a queue of keys": queue,
    "returns in Python": returns,
    "a mean for each class": by_class,
    "rows of their own lengths": ragged,
    "a balancing loss": lambda m, x: balance(*routed(m, x)),
    "dice": dice,
    "the root of a mean": lambda m, x: mean(m(x)).sqrt(),
    "the gradient of a mean": lambda m, x: penalty(m, x, torch.mean),
    "a penalty over the rows": lambda m, x: mean(m(x)) + m.weight.square().sum() / len(x),
    "places of the rows": lambda m, x: mean(m(x * (torch.arange(len(x)) / len(x))[:, None, None])),
    "half of the rows": halved,
    "two halves": lambda m, x: mean(torch.sub(*m(x)[: len(x) // 2 * 2].chunk(2))),
    "a statistic that is kept for the next step": centred,
    "the last row": lambda m, x: mean(m(x)[-1]),
    "a sum": lambda m, x: m(x).square().sum() / 120,
    "a token mean": token_mean,
    "a masked mean and a plain one": lambda m, x: masked(m, x) + mean(m(x)),
    "a mean of selected items": lambda m, x: mean(m(x)[x > -1]),
    "a buffer that is written": lambda m, x: track(m, x, x.mean((0, 1))),
    "a codebook": quantized,
    "a buffer that is assigned": lambda m, x: assign(m, x, x.amax((0, 1))),
    "a number that leaves torch": lambda m, x: mean(m(x / x.max().item())),
    "NumPy": lambda m, x: mean(m(torch.from_numpy(np.sort(x.numpy(), 0) + np.random.randn(*x.shape)))),
    "a branch on the rows": lambda m, x: mean(m(x) if x.sum() > 0 else m(m(x))),
    "an embedding that is renormed": lambda m, x: mean(
        F.embedding(x.argmax(2)[:, 0], m.weight, max_norm=0.3)
    ),
}
MIXING_DRAWS = {
    "a generator": lambda m, x: mean(m(x) + torch.randn(len(x), 4, 4, generator=torch.Generator())),
    "a draw in a loop": lambda m, x: mean(m(torch.stack([row * torch.rand(1) for row in x]))),
    "coins that are read one by one": coins_for_rows,
    "a multiple of the rows that meets none": lambda m, x: mean(m(torch.randn(3 * len(x), 4))),
    "mixup": lambda m, x: mean(m(mixup(x))),
    "cutmix": cutmix,
}
LAYOUTS = {
    "time first": lambda m, x: drop(m(x.transpose(0, 1).contiguous())),
    "rows last": lambda m, x: drop(m(x).permute(1, 2, 0).contiguous()),
    "rows times tokens": lambda m, x: drop(m(x.flatten(0, 1))),
    "time times rows": lambda m, x: drop(m(x.transpose(0, 1).flatten(0, 1))),
    "all in one dim": lambda m, x: drop(m(x).transpose(0, 1).flatten()),
    "two views": lambda m, x: drop(m(torch.cat([x, x.flip(1)]))),
    "stacked views": lambda m, x: drop(m(torch.stack([x, x, x, x]))),
    "windows": lambda m, x: F.scaled_dot_product_attention(*[m(x).reshape(-1, 4, 2, 1)] * 3, dropout_p=0.3),
    "einsum": lambda m, x: drop(torch.einsum("btd,bsd->tbs", m(x), x)),
    "channels": lambda m, x: F.dropout1d(m(x), 0.5),
    "in place": lambda m, x: F.dropout(m(x) + 1, 0.5, inplace=True),
    "a computed weight": lambda m, x: x @ drop(m.weight.tanh()),
    "noise on a weight": lambda m, x: F.linear(x, m.weight + torch.randn(m.weight.shape)),
    "shared directions": lambda m, x: m(x) @ torch.randn(m.in_features, m.out_features),
    "a mask for all rows": lambda m, x: m(x) * torch.rand(x.shape[1:]),
    "a literal 1": lambda m, x: m(x)[:, 0] * torch.rand(1, x.shape[2]),
    "locked dropout": lambda m, x: m(x).transpose(0, 1) * x.new_empty(1, len(x), 4).bernoulli_(0.5),
    "noise with time first": lambda m, x: (
        m(x).transpose(0, 1) + torch.randn(x.shape[1], len(x), x.shape[2]).exp()
    ),
    "noise for two views": lambda m, x: m(torch.cat([x, x])) * torch.rand(2 * len(x), 1, 1),
    "noise for merged rows": lambda m, x: m(x.flatten(0, 1)) * torch.rand(4 * len(x), 1),
    "noise added in place": lambda m, x: (
        m(x).transpose(0, 1).clone().add_(torch.randn(x.shape[1], len(x), 1))
    ),
    "latents that meet no rows": lambda m, x: drop(m(torch.randn(len(x), m.in_features))),
    "learnt queries": lambda m, x: drop(m.weight.expand(len(x), -1, -1)) + x,
    "queries with time first": lambda m, x: (
        drop(m(drop(m.weight[:, None].repeat(1, len(x), 1)))) + x.transpose(0, 1)
    ),
    "positions": lambda m, x: x + drop(m.weight[torch.arange(x.shape[1])]),
    "a random token of each row": lambda m, x: m(x[torch.arange(len(x)), torch.randint(4, (len(x),))]),
    "random tokens of each row": lambda m, x: m(
        x[torch.arange(len(x))[:, None], torch.rand(x.shape[:2]).argsort(1)[:, :2]]
    ),
    "two draws in one operator": lambda m, x: torch.addcmul(m(x), torch.rand(x.shape), torch.rand(x.shape)),
    "places as numbers": lambda m, x: m(x + (torch.arange(x.shape[1]) / x.shape[1])[:, None]),
    "drop path": lambda m, x: drop_path(m(x)),
    "layer drop": layer_drop,
    "sorted and put back": sorted_and_put_back,
    "experts": experts,
    "packed sequences": packed_rnn,
    "row by row": lambda m, x: torch.stack([drop(m(row)) for row in x]),
    "recomputed": lambda m, x: checkpoint(lambda t: drop(m(t)), x.transpose(0, 1), use_reentrant=False),
    "recomputed twice": lambda m, x: recomputed(recomputed(lambda t: drop(m(t.sin())).tanh()))(m(x)),
    "recomputed from the host": from_the_host,
    "recomputed experts": lambda m, x: checkpoint(experts, m, x, use_reentrant=False),
    "instance norm": lambda m, x: drop(F.instance_norm(m(x))),
    "group norm": lambda m, x: drop(F.group_norm(m(x), 2)),
    "the diagonal of pairs": lambda m, x: (m(x[:, 0]) @ x[:, 1].T).diagonal(),
}
MODULES = {
    "attention": (lambda: nn.MultiheadAttention(4, 4, 0.5), lambda f, x: f(*[x.transpose(0, 1)] * 3)[0]),
    "gru": (lambda: nn.GRU(4, 4, 3, dropout=0.2), lambda f, x: f(x.transpose(0, 1))[0]),
    "encoder": (lambda: nn.TransformerEncoderLayer(4, 2, 4, 0.5, batch_first=True), lambda f, x: f(x)),
    "decoder": (lambda: nn.TransformerDecoderLayer(4, 2, 4, 0.5), lambda f, x: f(*[x.transpose(0, 1)] * 2)),
    "lstm": (lambda: nn.LSTM(4, 4, 2, dropout=0.5, batch_first=True), lambda f, x: f(x)[0]),
}
LOSSES = {
    "diffusion": diffusion,
    "masked words": masked_words,
    "samples in groups": grouped_samples,
    "the direction of a gradient": adversarial,
    "a penalty over a constant": lambda m, x: mean(m(x)) / 4 + m.weight.square().sum() / 4,
    "a fixed count of masked tokens": masked_tokens,
    "a token mean without padding": lambda m, x: F.cross_entropy(m(x).flatten(0, 1), x.argmax(2).flatten()),
    "a sum divided by the rows": lambda m, x: m(x).square().sum() / (2 * len(x)),
    "divided and then summed": lambda m, x: (m(x).square() / len(x)).sum(),
    "a mean in two steps": lambda m, x: 0.1 * m(x).square().mean(0).sum() + m.weight.square().sum(),
    "a squared norm": lambda m, x: m(x).norm() ** 2 / len(x),
    "batchmean": lambda m, x: F.kl_div(m(x).log_softmax(2), x.softmax(2), reduction="batchmean"),
    "a loop over the rows": lambda m, x: sum(m(row).square().mean() for row in x) / len(x),
    "a statistic that is only looked at": lambda m, x: [x - x.mean(0), mean(m(x))][1],
    "a test of all rows": lambda m, x: mean(torch.where(x.isnan().any(), 0, m(x))),
}


def with_module(make, call):
    with torch.no_grad():
        module = frozen(make().double())
    return lambda m, x: mean(call(module, m(x)))


APART = Programs(
    {name: lambda m, x, f=f: mean(f(m, x)) for name, f in LAYOUTS.items()}
    | {name: with_module(*pair) for name, pair in MODULES.items()}
    | LOSSES
)
# Nothing shows that these keep the rows apart.
REFUSED = {
    "experts",
    "recomputed experts",
    "packed sequences",
    "row by row",
    "the diagonal of pairs",
    "sorted and put back",
    "the direction of a gradient",
    "a squared norm",
    "a statistic that is only looked at",
}
TIME_ON_DIM_0 = with_module(lambda: nn.LSTM(4, 4, 2, dropout=0.5), lambda f, x: f(x, f(x)[1])[0])
ALL = Programs(APART | MIXING | MIXING_DRAWS | {"time on dim 0": TIME_ON_DIM_0})


def differing(found, expected):
    return {
        name: found[name].said or found[name].weights
        for name in expected
        if found[name].said or not distance(found[name].weights, expected[name].weights) < 1e-9
    }


@pytest.mark.parametrize(
    ("n", "batch_size"), [pytest.param(2, 8, marks=thorough), (3, 4), (4, 3)], ids=["even", "uneven", "empty"]
)
def test_every_step_is_exact_and_quiet(n, batch_size):
    assert differing(ALL.outcomes(n, batch_size), ALL.outcomes(1, batch_size)) == {}


@pytest.mark.quick
def test_one_rank_is_plain_pytorch():
    plain = {name: in_plain_pytorch(program, 4) for name, program in MIXING.items()}
    assert differing(ALL.outcomes(1, 4), plain) == {}


def test_steps_that_keep_the_rows_apart_are_exact_in_microbatches_or_refused():
    found = differing(APART.outcomes(2, 8, 1), APART.outcomes(1, 8))
    assert {name: "parts=" in str(said) for name, said in found.items()} == dict.fromkeys(REFUSED, True)
