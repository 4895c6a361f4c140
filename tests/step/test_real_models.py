"""Models with dropout, noise and BatchNorm: after training, any number of ranks holds one rank's weights."""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from ranks import THOROUGH, Cases, distance, weights
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset, default_collate
from transformers import BertForMaskedLM, GPT2LMHeadModel

# 12 rows and then 4, which is fewer than 5 ranks. One rank's share is 6, 4, 3, 2 or 1 rows, and the models
# use those sizes for other dims too.
ROWS, BATCH = 28, 12
pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")
cases, unsharded, sharded = Cases(), Cases(), {}


def both(case):
    """Register a case twice: replicated and sharded."""
    twin = functools.partial(case, shard=True)
    twin.__name__ = f"{case.__name__}_sharded"
    sharded[cases(twin)] = case
    return cases(unsharded(case))


def train(run, model, data, loss_of, shard, optimizer=torch.optim.SGD, **options):
    opt = optimizer(run.model(model, shard=shard).parameters(), lr=0.03, momentum=0.5, weight_decay=0.01)
    for _, batch in run.loader(data, BATCH, shuffle=True, **options).steps(20 if THOROUGH else 4):
        opt.zero_grad()
        loss_of(*batch).backward()
        opt.step()
    return weights(model)


def tokens(length=4):
    return TensorDataset(torch.randint(11, (ROWS, length)))


def points():
    return TensorDataset(torch.randn(ROWS, 4), torch.randint(3, (ROWS,)))


def next_token(logits, ids):
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), ids[:, 1:])


@both
def gpt2(run, shard=False):
    sizes = {"vocab_size": 11, "n_positions": 4, "n_embd": 6, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    return train(run, model, tokens(), lambda ids: next_token(model(ids).logits, ids), shard)


@both
def bert(run, shard=False):
    config = transformers.BertConfig(
        vocab_size=11, hidden_size=6, num_hidden_layers=2, num_attention_heads=3, intermediate_size=12
    )
    config.max_position_embeddings = 6
    model = BertForMaskedLM(config)

    def loss_of(ids):
        masked = ids.masked_fill(torch.rand(ids.shape) < 0.3, 1)
        return F.cross_entropy(model(masked).logits.transpose(1, 2), ids)

    return train(run, model, tokens(6), loss_of, shard)


class TimeFirst(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.embed, self.drop, self.body, self.head = (
            nn.Embedding(11, 4),
            nn.Dropout(0.2),
            body,
            nn.Linear(4, 11),
        )

    def forward(self, ids):
        x = self.drop(self.embed(ids.T))
        x = self.body(x)[0] if isinstance(self.body, nn.LSTM) else self.body(x, x)
        return self.head(F.dropout(x, 0.1)).transpose(0, 1)


@both
def transformer_time_first(run, shard=False):
    model = TimeFirst(nn.Transformer(4, 2, 1, 1, 6, dropout=0.2))
    return train(run, model, tokens(), lambda ids: next_token(model(ids), ids), shard)


@both
def lstm_time_first(run, shard=False):
    model = TimeFirst(nn.LSTM(4, 4, 2, dropout=0.3))
    return train(run, model, tokens(6), lambda ids: next_token(model(ids), ids), shard)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.SiLU(inplace=True))

    def forward(self, x):
        keep = x.new_empty((len(x), 1, 1, 1)).bernoulli_(0.8)
        return x + self.branch(x) * keep / 0.8


@both
def resnet_with_drop_path(run, shard=False):
    head = nn.Dropout2d(0.1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(4, momentum=None)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), Residual(), Residual(), *head, nn.Linear(4, 3))
    data = TensorDataset(torch.randn(ROWS, 3, 4, 4) + 3, torch.randint(3, (ROWS,)))
    return train(run, model, data, lambda x, y: F.cross_entropy(model(x), y), shard)


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(4, 8), nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))

    def forward(self, x):
        mean, log_std = self.encode(x).chunk(2, 1)
        rebuilt = self.decode(mean + log_std.exp() * torch.randn_like(mean))
        return F.mse_loss(rebuilt, x) + (mean.square() / 2 + (2 * log_std).exp() / 2 - log_std).mean()


@both
def vae(run, shard=False):
    model = VAE()
    return train(run, model, points(), lambda x, y: model(x), shard)


@both
def diffusion(run, shard=False):
    model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 4))

    def loss_of(x, y):
        time = torch.randint(1, 100, (len(x),))[:, None] / 100
        noise = torch.randn(x.shape)
        return F.mse_loss(model(torch.cat([(1 - time) * x + time * noise, time], 1)), noise)

    return train(run, model, points(), loss_of, shard)


class Recomputed(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.first = how, nn.Linear(4, 4)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), nn.Tanh()) for _ in range(2)
        )

    def forward(self, x):
        x = self.first(x)
        for number, layer in enumerate(self.layers):
            x = self.how(number, self.part, layer, x)
            x = self.how(number, F.dropout, x, 0.1)
        return x

    def part(self, layer, x):
        return layer(x + 0.1 * torch.randn_like(x))


def recomputing(run, shard, on):
    def how(number, function, *args):
        call = functools.partial(checkpoint, function, use_reentrant=number == 0) if on else function
        return call(*args)

    model = Recomputed(how)
    return train(run, model, points(), lambda x, y: F.cross_entropy(model(x), y), shard)


@both
def activation_checkpointing(run, shard=False):
    return recomputing(run, shard, on=True)


@cases
@unsharded
def no_activation_checkpointing(run):
    return recomputing(run, False, on=False)


class Langevin(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter.add_(torch.randn_like(parameter), alpha=0.01)


@both
def optimizer_that_adds_noise(run, shard=False):
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
    return train(run, model, points(), lambda x, y: F.cross_entropy(model(x), y), shard, Langevin)


@both
def noise_on_weights_in_the_loop(run, shard=False):
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))

    def loss_of(x, y):
        for parameter in model.parameters():
            parameter.data.add_(0.01 * torch.randn_like(parameter))
        return F.cross_entropy(model(x), y)

    return train(run, model, points(), loss_of, shard)


def mix(x, y):
    share, partner = torch.distributions.Beta(2.0, 2.0).sample(), torch.randperm(len(x))
    y = F.one_hot(y, 3).double()
    return share * x + (1 - share) * x[partner], share * y + (1 - share) * y[partner]


@both
def mixup_in_the_collate_function(run, shard=False):
    model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(), nn.Linear(6, 3))
    options = {"collate_fn": lambda samples: mix(*default_collate(samples))}
    return train(run, model, points(), lambda x, y: F.cross_entropy(model(x), y), shard, **options)


@both
def mixup_in_the_step(run, shard=False):
    model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(), nn.Linear(6, 3))

    def loss_of(x, y):
        x, y = mix(x, y)
        return F.cross_entropy(model(x), y)

    return train(run, model, points(), loss_of, shard)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.scale = nn.Linear(4, 3), nn.Parameter(torch.tensor(0.5))
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))  # the last is never chosen

    def forward(self, x):
        score, choice = self.gate(x).softmax(1).max(1)
        out = x
        for number in choice.unique().tolist():
            rows = (choice == number).nonzero()[:, 0]
            out = out.index_add(0, rows, self.experts[number](x[rows]) * score[rows, None] * self.scale)
        return out


@both
def routed_experts_and_a_scalar(run, shard=False):
    model = nn.Sequential(Routed(), nn.Dropout(0.1), Routed())
    result = train(run, model, points(), lambda x, y: F.cross_entropy(model(x), y), shard)
    assert model[0].experts[3].weight.grad is None
    assert model[0].scale.grad is not None
    return result


@pytest.mark.parametrize("n", [2, 3, 5] if THOROUGH else [5])
@cases.each()
def test_ranks_match_one_rank(case, n):
    (expected,) = unsharded.results(sharded.get(case, case), 1)
    for result in cases.results(case, n):
        assert distance(result, expected) < 1e-9


def test_activation_checkpointing_replays_the_same_numbers():
    both_ways = activation_checkpointing, no_activation_checkpointing
    assert distance(*(unsharded.results(case, 1) for case in both_ways)) < 1e-12
