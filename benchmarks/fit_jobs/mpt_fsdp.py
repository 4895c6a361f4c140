"""`mpt_fsdp.py SIZE LENGTH ROWS PASSES RECOMPUTED`: an MPT, set up as in llm-foundry's training benchmarks.

Each block is sharded, with bf16 weights and float32 reductions. The norms and the loss stay in bf16, and the
optimizer takes one tensor at a time.
"""

import os
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

SIZES = {  # width, layers, heads
    "125M": (768, 12, 12),
    "760M": (1536, 24, 12),
    "1B": (2048, 24, 16),
    "3B": (2560, 32, 32),
    "7B": (4096, 32, 32),
    "13B": (5120, 40, 40),
    "30B": (7168, 48, 56),
}
WORDS, (WIDTH, LAYERS, HEADS), (LENGTH, ROWS, PASSES) = 50368, SIZES[sys.argv[1]], map(int, sys.argv[2:5])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.joint = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        up, down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.feed = nn.Sequential(nn.LayerNorm(WIDTH), up, nn.GELU(), down)

    def compute(self, x):
        heads = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in self.joint(x).chunk(3, 2))
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.feed(x)

    def forward(self, x):
        return checkpoint(self.compute, x, use_reentrant=False) if sys.argv[5] == "all" else self.compute(x)


class Mpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks, self.norm = nn.Sequential(*(Block() for _ in range(LAYERS))), nn.LayerNorm(WIDTH)

    def forward(self, tokens):
        x = self.norm(self.blocks(self.words(tokens) + self.places.weight))
        return F.cross_entropy(F.linear(x, self.words.weight).flatten(0, 1), tokens.flatten())


with torch.device("meta"):
    model = Mpt()
mesh = init_device_mesh("cuda", (int(os.environ["WORLD_SIZE"]),))
for unit in (*model.blocks, model):
    fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
optimizer = torch.optim.AdamW(model.to_empty(device="cuda").parameters(), foreach=False)
for batch in torch.randint(WORDS, (2, PASSES, ROWS, LENGTH)):
    optimizer.zero_grad()
    for tokens in batch:
        model(tokens.cuda()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
