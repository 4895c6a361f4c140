"""How far the weights of three ranks end from one device's: float64, batches of 24, three epochs of SGD."""

import harness
import peers
import torch
import torch.nn.functional as F
import workloads
from torch import nn
from torch.utils.data import TensorDataset

import onemesh as om

CASES = [
    "96 rows, plain mean",
    "101 rows, so a short last batch",
    "Token mean, ragged labels",
    "Dropout",
    "BatchNorm",
    "In-batch negatives",
    "Balancing loss",
]
RUNTIMES = [peers.onemesh, peers.ddp, peers.accelerate, peers.fabric]


def with_negatives(out, y):
    halves = out.chunk(2, 1)
    return F.cross_entropy(halves[0] @ halves[1].T, torch.arange(len(out), device=out.device))


def with_balance(out, y):
    """As a router's over four experts: how often each is chosen, times its mean chance."""
    chances = out.softmax(1)
    shares = F.one_hot(chances.argmax(1), 4).to(out.dtype).mean(0)
    return F.cross_entropy(out, y) + 4 * (shares * chances.mean(0)).sum()


LOSSES = {"In-batch negatives": with_negatives, "Balancing loss": with_balance}


def train(runtime, case):
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    shape = (101 if "101" in case else 96, *([6] if "Token" in case else []))
    x, y = torch.randn(*shape, 8), torch.randint(4, shape)
    if "Token" in case:
        y[torch.arange(6) >= torch.randint(1, 7, (96, 1))] = -100
    extra = {"Dropout": [nn.Dropout(0.2)], "BatchNorm": [nn.BatchNorm1d(16)]}.get(case, [])
    model = nn.Sequential(nn.Linear(8, 16), *extra, nn.Tanh(), nn.Linear(16, 4))
    with runtime(model, TensorDataset(x, y), 24) as trainer:
        torch.manual_seed(0)
        opt = torch.optim.SGD(trainer.model.parameters(), lr=0.5)
        for _ in range(3):
            for x, y in trainer.loader:
                workloads.step(trainer, opt, x, y, LOSSES.get(case, workloads.cross_entropy))
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


def train_all(runtimes):
    return [[train(runtime, case) for runtime in runtimes] for case in CASES]


def measure():
    (one,) = om.launch(train_all, 1, [peers.onemesh, peers.plain])
    three = om.launch(train_all, 3, RUNTIMES)[0]
    results = []
    for case, (keyed, plain), (ours, *others) in zip(CASES, one, three, strict=True):
        # With dropout, each runtime is held against its own numbers on one device.
        reference = keyed if case == "Dropout" else plain
        mine = [((ours - reference).norm() / reference.norm()).item()]
        for peer, theirs in zip(RUNTIMES[1:], others, strict=True):
            distance = [((theirs - plain).norm() / plain.norm()).item()]
            results.append(harness.Result(case, peers.NAMES[peer], mine, distance, unit="distance"))
    return results


if __name__ == "__main__":
    harness.main(measure)
