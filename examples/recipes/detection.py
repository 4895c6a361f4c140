"""Find bright squares in images that have different numbers of them, and score that with torchmetrics."""

import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryPrecision, BinaryRecall

import onemesh as om

CELLS, SIDE = 4, 4


def sample():
    """An image, and the row and column of each cell with a square in it."""
    taken = torch.rand(CELLS, CELLS) < 0.3
    image = taken.repeat_interleave(SIDE, 0).repeat_interleave(SIDE, 1) + 0.5 * torch.randn(1, 16, 16)
    return image, taken.nonzero()


def collate(samples):
    images, boxes = zip(*samples, strict=True)
    return torch.stack(images), list(boxes)


def grid(boxes):
    cells = torch.zeros(CELLS, CELLS, device=boxes.device)
    cells[boxes[:, 0], boxes[:, 1]] = 1
    return cells


run = om.Run(seed=0)
stem = nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()
model = run.model(nn.Sequential(*stem, nn.Conv2d(8, 1, SIDE, SIDE), nn.Flatten(1, 2)))
opt = torch.optim.AdamW(model.parameters(), 0.03)
train = run.loader([sample() for _ in range(64)], 16, shuffle=True, collate_fn=collate, name="train")
valid = run.loader([sample() for _ in range(21)], 10, collate_fn=collate, name="valid")
log = run.logger("runs/detection")

for step, (images, boxes) in train.steps(20):
    opt.zero_grad()
    loss = F.binary_cross_entropy_with_logits(model(images), torch.stack([grid(each) for each in boxes]))
    loss.backward()
    opt.step()
    log(step, loss=loss)

scores, found = MetricCollection([BinaryPrecision(), BinaryRecall()]).to(run.device), []
with torch.no_grad():
    for images, boxes in valid:
        odds = model.eval()(images).sigmoid()
        scores.update(odds, torch.stack([grid(each) for each in boxes]))
        found += [(each > 0.5).nonzero() for each in odds]
log(step, **scores.compute())
run.print(f"{sum(map(len, found))} squares in {len(found)} images")
