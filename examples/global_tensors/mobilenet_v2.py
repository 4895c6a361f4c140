"""MobileNetV2, made data parallel by two calls of `to_global`.

    onemesh run -n 3 examples/global_tensors/mobilenet_v2.py

The loop is that of one device. BatchNorm sees the whole batch, and dropout's masks do not depend on the
number of ranks.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

import onemesh as om

# Expansion, channels, repeats and first stride of each stage.
STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


def conv_norm(inputs, outputs, kernel=1, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


class InvertedResidual(nn.Sequential):
    def __init__(self, inputs, outputs, stride, expansion):
        hidden = inputs * expansion
        expand = [*conv_norm(inputs, hidden), nn.ReLU6(inplace=True)] if expansion > 1 else []
        depthwise = [*conv_norm(hidden, hidden, 3, stride, groups=hidden), nn.ReLU6(inplace=True)]
        super().__init__(*expand, *depthwise, *conv_norm(hidden, outputs))
        self.has_shortcut = stride == 1 and inputs == outputs

    def forward(self, x):
        return x + super().forward(x) if self.has_shortcut else super().forward(x)


def mobilenet_v2(classes=10, width=1.0, dropout=0.2):
    def scaled(channels):
        return max(8, round(channels * width / 8) * 8)

    channels = scaled(32)
    layers = [*conv_norm(3, channels, 3, 2), nn.ReLU6(inplace=True)]
    for expansion, outputs, repeats, stride in STAGES:
        for repeat in range(repeats):
            layers.append(InvertedResidual(channels, scaled(outputs), 1 if repeat else stride, expansion))
            channels = scaled(outputs)
    layers += [
        *conv_norm(channels, scaled(1280)),
        nn.ReLU6(inplace=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    ]
    return nn.Sequential(*layers, nn.Dropout(dropout), nn.Linear(scaled(1280), classes))


def batches(rows, size, count):
    """Noisy images whose mean colour tells their class."""
    generator = torch.Generator().manual_seed(0)
    colours = torch.randn(10, 3, 1, 1, generator=generator)
    for _ in range(count):
        labels = torch.randint(10, (rows,), generator=generator)
        yield colours[labels] + 0.3 * torch.randn(rows, 3, size, size, generator=generator), labels


def train_step(model, optimizer, images, labels, placement):
    """One step on this rank's rows of a batch."""
    images = images.to_global(placement, om.sbp.split(0))
    labels = labels.to_global(placement, om.sbp.split(0))
    optimizer.zero_grad()
    loss = F.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    return loss


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch-size", type=int, default=31)
    args = parser.parse_args()

    om.add_methods()
    torch.manual_seed(0)
    placement = om.placement("cuda" if torch.cuda.is_available() else "cpu")
    model = mobilenet_v2(width=0.25).to_global(placement, om.sbp.broadcast)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    rank, ranks = om.global_tensor.rank(), len(placement.ranks)
    for step, batch in enumerate(batches(args.batch_size, 32, args.steps)):
        images, labels = (part.tensor_split(ranks)[rank] for part in batch)
        loss = train_step(model, optimizer, images, labels, placement)
        if rank == 0 and (step % 10 == 0 or step == args.steps - 1):
            print(f"step {step}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
