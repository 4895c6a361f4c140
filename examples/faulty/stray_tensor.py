"""Runs on a CPU, and fails on a GPU. See why without one: onemesh rehearse examples/faulty/stray_tensor.py"""

import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, 16)
        self.positions = torch.randn(32, 16)

    def forward(self, tokens):
        return self.embedding(tokens) + self.positions[: tokens.shape[1]]


device = "cuda" if torch.cuda.is_available() else "cpu"
model = Encoder().to(device)
print(model(torch.randint(100, (4, 12), device=device)).shape)
