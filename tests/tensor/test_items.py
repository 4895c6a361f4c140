"""Draws on atoms, packed tokens and windows, with libraries as their documentation writes them."""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from geometric import Batch, Data, GCNConv, global_mean_pool
from programs import on_world
from ranks import distance
from torch import nn

SIZES = (2, 3, 4, 3, 3, 2, 1, 1, 5, 2, 2, 6, 4, 1, 3, 2, 2, 3, 4, 4)


def fit(run, model, data, loss_of, in_parts=False):
    opt = torch.optim.SGD(run.model(model).parameters(), 0.1)
    for batch in data:
        opt.zero_grad()
        for part in batch if in_parts else [batch]:
            run.backward(loss_of(part))
        opt.step()
    return model


def atoms(run, stated=False):
    model = nn.Sequential(nn.Dropout(0.3), nn.Linear(3, 3))

    def loss_of(positions):
        with run.rows(0) if stated else torch.enable_grad():
            noise = torch.randn(positions.shape)
        return F.mse_loss(model(positions + noise), noise)

    return fit(run, model, run.loader([torch.randn(n, 3) for n in SIZES], 6, collate_fn=torch.cat), loss_of)


def listed(run):
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.3))

    def loss_of(molecules):
        positions = torch.cat([F.dropout(each, 0.2) for each in molecules])
        return (model(positions + torch.randn(positions.shape)) - 1).square().mean()

    return fit(run, model, run.loader([torch.randn(n + 3, 3) for n in SIZES], 6, collate_fn=list), loss_of)


def preferences(run):
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.3))

    def collate(pairs):
        chosen, rejected = map(torch.stack, zip(*pairs, strict=True))
        return torch.cat([chosen, rejected]), torch.ones(2 * len(pairs), 1)

    def loss_of(batch):
        chosen, rejected = (batch[1] * model(batch[0])).sum(1).chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()

    return fit(run, model, run.loader(list(torch.randn(20, 2, 3)), 7, collate_fn=collate), loss_of)


class GCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = GCNConv(3, 4), GCNConv(4, 4), nn.Linear(4, 2)

    def forward(self, x, edge_index, batch):
        x = F.dropout(self.first(x, edge_index).relu(), 0.3, self.training)
        x = global_mean_pool(self.second(x, edge_index), batch)
        return self.head(F.dropout(x, 0.3, self.training))


def graphs(run, microbatch):
    model = GCN()
    data = [
        Data(torch.randn(n, 3), torch.randint(n, (2, n + at % 3)), y=torch.tensor([at % 2]))
        for at, n in enumerate(SIZES)
    ]
    loader = run.loader(data, 9, collate_fn=Batch.from_data_list, microbatch=microbatch)
    return fit(run, model, loader, lambda g: F.cross_entropy(model(g.x, g.edge_index, g.batch), g.y), True)


def packed_llama(run, microbatch):
    sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, attention_dropout=0.2, use_cache=False)
    model = transformers.LlamaForCausalLM(config)
    rows = [{"input_ids": torch.randint(11, (n + 1,)).tolist()} for n in SIZES]
    loader = run.loader(rows, 9, collate_fn=transformers.DataCollatorWithFlattening(), microbatch=microbatch)
    return fit(run, model, loader, lambda b: model(**b).loss, True)


def swin(run):
    sizes = {
        "image_size": 8,
        "patch_size": 2,
        "embed_dim": 8,
        "depths": [2],
        "num_heads": [4],
        "window_size": 2,
    }
    model = transformers.SwinForImageClassification(
        transformers.SwinConfig(**sizes, attention_probs_dropout_prob=0.2)
    )
    data = torch.utils.data.TensorDataset(torch.randn(36, 3, 8, 8), torch.randint(2, (36,)))
    return fit(run, model, run.loader(data, 12), lambda b: model(b[0], labels=b[1]).loss)


def two_loaders(run):
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.3))
    opt = torch.optim.SGD(run.model(model).parameters(), 0.1)
    for a, b in zip(run.loader(torch.randn(18, 3), 6), run.loader(torch.randn(36, 3), 12), strict=False):
        opt.zero_grad()
        first, second = model(torch.cat([a + torch.randn(a.shape), b])).split([len(a), len(b)])
        run.backward((first - a).square().mean() + second.square().mean())
        opt.step()
    return model


# Each as several ranks run it, and as one does, with the precision of the model's arithmetic.
CASES = {
    "atoms": (atoms, atoms, 1e-9),
    "atoms under run.rows": (functools.partial(atoms, stated=True), atoms, 1e-9),
    "a list of molecules": (listed, listed, 1e-9),
    "chosen and then rejected answers": (preferences, preferences, 1e-9),
    "graphs": (functools.partial(graphs, microbatch=2), functools.partial(graphs, microbatch=9), 1e-9),
    "packed llama": (
        functools.partial(packed_llama, microbatch=2),
        functools.partial(packed_llama, microbatch=9),
        1e-6,
    ),
    "swin": (swin, swin, 1e-9),
    "two loaders": (two_loaders, two_loaders, 1e-9),
}
if Batch is None:
    del CASES["graphs"]


@functools.cache
def outcomes(n):
    return dict(zip(CASES, on_world(n, [case[n == 1] for case in CASES.values()]), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_three_ranks_match_one_and_say_nothing(name):
    one, three = outcomes(1)[name], outcomes(3)[name]
    assert three.said == []
    assert distance(three.weights, one.weights) < CASES[name][2]
