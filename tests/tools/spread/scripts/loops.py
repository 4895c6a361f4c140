"""Hand-written loops for one device. Each trains in float64, prints figures, and saves its weights."""

import collections
import copy
import os
import random
import sys
import threading

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_model, save_model
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, random_split

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(8), nn.Linear(8, 24, bias=False)
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))

    def forward(self, x):
        q, k, v = (part.unflatten(2, (2, 4)).transpose(1, 2) for part in self.mix(self.norm(x)).chunk(3, 2))
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.mlp(x)


class Writer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(11, 8), nn.Embedding(16, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Points(Dataset):
    def __init__(self):
        self.x, self.y = torch.randn(23, 6), np.random.randint(3, size=23)

    def __len__(self):
        return 23

    def __getitem__(self, index):
        return {"x": self.x[index], "y": self.y[index], "name": f"point {index}"}


def mlp(*more):
    return nn.Sequential(nn.Linear(6, 8, bias=False), *more, nn.Tanh(), nn.Linear(8, 3))


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print("loss", loss.item())


def with_a_loader():
    """Its optimizer and its list of parameters are older than the move, and one is in no module."""
    model, scale = mlp(nn.BatchNorm1d(8)), nn.Parameter(torch.ones((), device=DEVICE))
    weights = [*model.parameters(), scale]
    optimizer = torch.optim.AdamW(weights, 0.01)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
    model.to(DEVICE)
    train, held = random_split(Points(), [16, 7])
    for workers in 0, 2:
        model.train()
        for batch in DataLoader(train, batch_size=7, shuffle=True, num_workers=workers):
            optimizer.zero_grad()
            F.cross_entropy(model(batch["x"].to(DEVICE)) * scale, batch["y"].to(DEVICE)).backward()
            print(batch["name"], batch["y"], nn.utils.clip_grad_norm_(weights, 0.5).item())
            optimizer.step()
        model.eval()
        with torch.no_grad():
            scores = torch.cat([model(batch["x"].to(DEVICE)) for batch in DataLoader(held, batch_size=3)])
        schedule.step(scores.std())
        print(scores.argmax(1).cpu().numpy(), scores[:2], schedule.get_last_lr(), model[3].bias)
    assert all(old is new for old, new in zip(weights, model.parameters(), strict=False))
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()["state"], "scale": scale}


def without_a_loader():
    """Windows of a text, with accumulation and a loss scale; then samples, and a resume."""
    text, model = torch.randint(11, (200,)), Writer().to(DEVICE)
    optimizer, scaler = torch.optim.AdamW(model.parameters(), 0.01), torch.amp.GradScaler(DEVICE)

    def train():
        for _ in range(2):
            windows = torch.stack([text[at : at + 7] for at in torch.randint(190, (5,))]).to(DEVICE)
            loss = F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
            scaler.scale(loss / 2).backward()
        scaler.unscale_(optimizer)
        print("loss", loss.item(), "norm", nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    train()
    save_model(model, "writer.safetensors")
    torch.save(optimizer.state_dict(), "optimizer.pt")
    train()
    for rows in 1, 4:
        ids = torch.zeros(rows, 1, dtype=torch.long, device=DEVICE)
        with torch.inference_mode():
            for _ in range(3):
                ids = torch.cat([ids, torch.multinomial(model(ids)[:, -1].div(9).softmax(1), 1)], 1)
        print(ids.tolist())
    load_model(model, "writer.safetensors")
    optimizer.load_state_dict(torch.load("optimizer.pt"))
    train()
    return model.state_dict()


def with_noise():
    """A GAN, whose critic adds noise inside, and an average that is kept through `state_dict`."""

    class Critic(nn.Linear):
        def forward(self, x):
            return super().forward(x + torch.randn_like(x) + torch.empty_like(x).uniform_())

    maker, critic = mlp().to(DEVICE), Critic(3, 1).to(DEVICE)
    average = copy.deepcopy(maker)
    makes, judges = (torch.optim.SGD(one.parameters(), 0.1) for one in (maker, critic))
    for (real,) in DataLoader(TensorDataset(torch.randn(9, 3)), batch_size=5):
        fake = maker(torch.randn(len(real), 6, device=DEVICE))
        step(judges, F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(real.to(DEVICE))).mean())
        step(makes, F.softplus(-critic(fake)).mean())
        for mean, weight in zip(average.state_dict().values(), maker.state_dict().values(), strict=True):
            mean.lerp_(weight, 0.5)
        print(average(torch.ones(3, 6, device=DEVICE)).sum().item())
    return [one.state_dict() for one in (maker, critic, average)]


def with_odd_data():
    """A collate function that pads and draws, a data set with a memory, one that raises, and a stream."""

    class Counting(Dataset):
        given = 0

        def __len__(self):
            return 8

        def __getitem__(self, index):
            self.given += 1
            return torch.arange(2 + self.given % 4) + index % 5

    class Faulty(Counting):
        def __getitem__(self, index):
            if index == 3:
                raise ValueError("row 3 is damaged")
            return torch.arange(2 + index % 3)

    class Stream(IterableDataset):
        def __iter__(self):
            return (torch.randint(11, (random.randint(2, 5),)) for _ in range(7))

    def pad(rows):
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return ids.masked_fill(torch.rand(ids.shape) < 0.2, 10)

    model = Writer().to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for data in Counting(), Faulty(), Stream():
        batches = iter(DataLoader(data, batch_size=4, collate_fn=pad))
        for _ in range(2):
            try:
                step(optimizer, model(next(batches).to(DEVICE)).square().mean())
            except ValueError as error:
                print(error)
    batches, ahead = iter(DataLoader(Points(), batch_size=4)), []
    thread = threading.Thread(target=lambda: ahead.append(next(batches)["x"].sum().item()))
    thread.start()
    thread.join()
    print(ahead)
    return model.state_dict()


def with_rows_that_change_their_data_set():
    """No such row is the first of its batch. Later rows and the loop depend on the changes at once."""

    class Patchy(Dataset):
        def __init__(self):
            self.bad, self.misses, self.scale = [], collections.Counter(), 1.0
            self.cache, self.visits = [None] * 1000, torch.zeros(1000)

        def __len__(self):
            return 18

        def __getitem__(self, index):
            if index in (2, 3, 5, 16):
                self.bad.append(index)
                self.misses[index % 2] += 1
            if index == 10:
                self.scale *= 2
                self.visits[index] += 1
                self.cache[index] = [self.cache[index]]
            return torch.full((6,), index * self.scale / 50 + len(self.bad))

    model, data = mlp().to(DEVICE), Patchy()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for collate in None, torch.stack:
        for x in DataLoader(data, batch_size=6, collate_fn=collate):
            step(optimizer, model(x.to(DEVICE)).square().mean())
            print(data.bad, data.misses, data.cache[10], data.visits.sum())
            data.bad = data.bad[1:]
    return model.state_dict()


def with_a_changing_model():
    """It is called by its parts, gets a new head, is wrapped, copied, converted and pickled."""
    model, ids = Writer().to(DEVICE), torch.randint(11, (4, 5), device=DEVICE)
    step(torch.optim.SGD(model.parameters(), 0.01), model.forward(ids).square().mean())
    best, model.head = copy.deepcopy(model), nn.Linear(8, 6).to(DEVICE)
    step(torch.optim.SGD(model.parameters(), 0.01), model(ids).square().mean())
    wrapped = nn.Sequential(model, mlp().to(DEVICE))
    optimizer = torch.optim.Adagrad(wrapped.parameters())
    step(optimizer, wrapped(ids).square().mean())
    wrapped.float().double()
    step(optimizer, wrapped(ids).square().mean() + best(ids).mean())
    torch.save(wrapped[1], "head.pt")
    return wrapped.state_dict()


def with_inputs_that_matter():
    """A model that writes to its input, a gradient of the input, a checkpoint, and time on dim 0."""
    model = nn.Sequential(nn.ReLU(inplace=True), *mlp()).to(DEVICE)
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(5, 6).to(DEVICE)
    step(optimizer, model(x).square().mean())
    print(x.min().item())
    x.requires_grad_()
    step(optimizer, model(x - 0.1).square().mean())
    print(x.grad[:, 0].tolist())
    for reentrant in False, True:
        step(optimizer, checkpoint(lambda x: model(x - 0.1), x, use_reentrant=reentrant).square().mean())
    recurrent = nn.GRU(6, 3).to(DEVICE)
    step(torch.optim.SGD(recurrent.parameters(), 0.1), recurrent(torch.randn(4, 3, 6).to(DEVICE))[0].mean())
    return model.state_dict(), recurrent.state_dict()


def with_dropout_and_augmentation():
    class Noisy(Points):
        def __getitem__(self, index):
            return self.x[index] + torch.randn(6) + np.random.rand() + random.random(), self.y[index]

    model = nn.Sequential(
        *mlp(nn.Dropout(0.3)), nn.Unflatten(1, (1, 3)), nn.TransformerEncoderLayer(3, 1, 4, batch_first=True)
    )
    optimizer, data = torch.optim.SGD(model.to(DEVICE).parameters(), 0.1), Noisy()
    for workers in 0, 2:
        for x, y in DataLoader(data, batch_size=7, shuffle=True, num_workers=workers):
            step(optimizer, F.cross_entropy(model(x.to(DEVICE))[:, 0], y.to(DEVICE)))
    sums = [x.sum().item() for _ in range(2) for x, _ in DataLoader(data, 23, generator=torch.Generator())]
    assert sums[0] != sums[1] and not torch.equal(model(x.to(DEVICE)), model(x.to(DEVICE)))
    return model.state_dict()


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    for name in sys.argv[1:]:
        for seed in torch.manual_seed, np.random.seed, random.seed:
            seed(1)
        print(name, os.environ.get("RANK"), torch.distributed.is_initialized())
        torch.save(globals()[name](), f"{name}.pt")
