"""A Llama, set up as in torchtitan's benchmarks; by default as in those of December 2024.

FSDP2 with bf16 weights and float32 reductions, 2 x 8192 tokens on each GPU, and checkpoints that keep
attention and every other matrix product. With `--run`, onemesh shards it.
"""

import argparse
import os

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import onemesh as om

os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
MODELS = {
    "Llama3 8B": (128256, 4096, 14336, 4, 32),
    "Llama3 70B": (128256, 8192, 28672, 8, 80),
    "Llama2 7B": (32000, 4096, 11008, 1, 32),
    "Llama2 13B": (32000, 5120, 13824, 1, 40),
}
parser = argparse.ArgumentParser()
parser.add_argument("--model", choices=MODELS, default="Llama3 8B")
parser.add_argument("--length", type=int, default=8192)
parser.add_argument("--rows", type=int, default=2, help="on each GPU")
parser.add_argument("--recomputed", choices=["none", "some", "all"], default="some")
parser.add_argument("--hybrid", action="store_true", help="shard within each machine")
parser.add_argument("--run", action="store_true")
args = parser.parse_args()
(WORDS, WIDTH, HIDDEN, SHARED, LAYERS), HEAD, LENGTH = MODELS[args.model], 128, args.length


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def rotate(x, angles):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * angles).flatten(3).type_as(x)


def contexts():
    products = [0, 0]

    def policy(context, operator, *args, **kwargs):
        keep = "scaled_dot_product" in str(operator)
        if operator is torch.ops.aten.mm.default:
            products[context.is_recompute] += 1
            keep = products[context.is_recompute] % 2
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def reset_parameters(self):
        nn.init.ones_(self.weight)

    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).type_as(x) * self.weight


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.out = linear(WIDTH, WIDTH), linear(WIDTH, WIDTH)
        self.key, self.value = linear(WIDTH, WIDTH // SHARED), linear(WIDTH, WIDTH // SHARED)
        self.gate, self.up, self.down = linear(WIDTH, HIDDEN), linear(WIDTH, HIDDEN), linear(HIDDEN, WIDTH)
        self.first_norm, self.second_norm = Norm(), Norm()

    def attend(self, x, angles):
        q, k, v = (layer(x).unflatten(-1, (-1, HEAD)) for layer in (self.query, self.key, self.value))
        q, k = rotate(q, angles), rotate(k, angles)
        if SHARED > 1:
            k, v = k.repeat_interleave(SHARED, 2), v.repeat_interleave(SHARED, 2)
        y = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))

    def compute(self, x, angles):
        x = x + self.attend(self.first_norm(x), angles)
        y = self.second_norm(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))

    def forward(self, x, angles):
        if args.recomputed == "none":
            return self.compute(x, angles)
        selective = {"context_fn": contexts} if args.recomputed == "some" else {}
        return checkpoint(self.compute, x, angles, use_reentrant=False, **selective)


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(WORDS, WIDTH), Norm(), linear(WIDTH, WORDS)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.register_buffer("angles", torch.ones(LENGTH, 1, HEAD // 2, dtype=torch.complex64, device="cpu"))

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, self.angles)
        return self.head(self.norm(x))


def loss_of(model, tokens):
    return F.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten())


with torch.device("meta"):
    model = Llama()
ranks = int(os.environ["WORLD_SIZE"])
if args.run:
    run = om.Run(precision="bf16")
    batches = run.loader(torch.randint(WORDS, (2 * args.rows * ranks, LENGTH)), args.rows * ranks)
    model, backward = run.model(model, shard=True), run.backward
else:
    axes = {"replicate": ranks // 8, "shard": 8} if args.hybrid else {"shard": ranks}
    mesh = init_device_mesh("cuda", tuple(axes.values()), mesh_dim_names=tuple(axes))
    precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for unit in (*model.blocks, model):
        last = unit is model or unit is model.blocks[-1]
        fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=not last)
    batches = (tokens.cuda() for tokens in torch.randint(WORDS, (2, args.rows, LENGTH)))
    model, backward = model.to_empty(device="cuda"), torch.Tensor.backward
optimizer = torch.optim.AdamW(model.parameters())
for tokens in batches:
    optimizer.zero_grad()
    backward(loss_of(model, tokens))
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
