"""A contrastive two-tower model, as in CLIP: match the top half of a handwritten digit to its bottom half.

Every other row of the batch is a negative, whichever rank holds it.

The data: Alpaydin and Kaynak, Optical Recognition of Handwritten Digits, UCI Machine Learning Repository.
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split

import onemesh as om


def tower():
    return nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 32))


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.bottom, self.log_scale = tower(), tower(), nn.Parameter(torch.tensor(2.0))

    def forward(self, top, bottom):
        return F.normalize(self.top(top)) * self.log_scale.exp(), F.normalize(self.bottom(bottom))


def similarities(batch):
    """Of each top to each bottom of the batch, and the right answers."""
    tops, bottoms = model(*batch)
    return tops @ bottoms.T, torch.arange(len(tops), device=run.device)


parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

run = om.Run(seed=args.seed)
halves = torch.tensor(load_digits().data / 16, dtype=torch.float32).chunk(2, dim=1)
train_set, test_set = random_split(TensorDataset(*halves), [1697, 100])
model = run.model(TwoTowers())
opt = torch.optim.AdamW(model.parameters(), lr=0.005)
data = run.loader(train_set, batch_size=128, shuffle=True)

for epoch in data.epochs(args.epochs):
    for batch in data:
        logits, answers = similarities(batch)
        opt.zero_grad()
        loss = (F.cross_entropy(logits, answers) + F.cross_entropy(logits.T, answers)) / 2
        loss.backward()
        opt.step()
    run.print(f"epoch {epoch}: loss {loss.item():.4f}")

model.eval()
with torch.no_grad():
    for batch in run.loader(test_set, batch_size=100):
        logits, answers = similarities(batch)
        found = (logits.topk(5).indices == answers[:, None]).any(1).float().mean()
        run.print(f"the right bottom is among the best 5 of 100 for {found.item():.0%} of held-out tops")
