"""The models that the benchmarks train. Each function gives a model, a data set and a global batch size."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset


def mlp():
    """Two layers, 0.2M weights."""
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    return model, TensorDataset(torch.randn(4096, 784), torch.randint(10, (4096,))), 128


class Transformer(nn.Module):
    def __init__(self, width, depth, words=1000):
        super().__init__()
        self.embed, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 8, 4 * width, dropout=0.0, batch_first=True)
            for _ in range(depth)
        )

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def tokens(length):
    return TensorDataset(torch.randint(1000, (256, length)), torch.randint(1000, (256, length)))


def transformer():
    """Twelve layers, 10M weights, no dropout."""
    return Transformer(256, 12), tokens(32), 8


def gpt2():
    """Hugging Face's GPT-2 with its default dropout, four layers, 3.4M weights."""
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 1000, "n_positions": 128, "n_embd": 256, "n_layer": 4, "n_head": 4}
    return (
        GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)),
        tokens(128),
        4,
    )


def mobilenet():
    """MobileNetV2 on 32 images of 64 x 64. Its 52 BatchNorm layers span the ranks under onemesh alone."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "global_tensors"))
    from mobilenet_v2 import mobilenet_v2

    return mobilenet_v2(), TensorDataset(torch.randn(64, 3, 64, 64), torch.randint(10, (64,))), 32


def cross_entropy(out, y):
    return F.cross_entropy(getattr(out, "logits", out).flatten(0, -2), y.flatten())


def step(trainer, opt, x, y, loss=cross_entropy):
    opt.zero_grad()
    trainer.backward(loss(trainer.model(x), y))
    opt.step()
