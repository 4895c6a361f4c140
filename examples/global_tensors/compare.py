"""Train a model on global tensors beside a copy on one device, and say how far apart they end."""

import torch
import torch.nn.functional as F

import onemesh as om

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train(model, forward, lay_out_inputs, lay_out_targets, steps=10):
    """Fit 16 inputs to 4 outputs, on batches of 13 rows. Every rank makes the same batches."""
    generator = torch.Generator().manual_seed(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(steps):
        x = torch.randn(13, 16, generator=generator, dtype=torch.float64)
        optimizer.zero_grad()
        F.mse_loss(forward(lay_out_inputs(x)), lay_out_targets(x[:, :4].sin())).backward()
        optimizer.step()


def report(model, reference):
    """Train `reference` on this rank alone, and compare the weights."""
    train(reference, reference, lambda x: x, lambda y: y)
    everywhere = om.placement("cpu")
    found = [om.to_global(p.detach(), everywhere, om.sbp.broadcast).to_local() for p in model.parameters()]
    found, expected = (
        torch.cat([p.detach().flatten() for p in each]) for each in (found, reference.parameters())
    )
    distance = ((found - expected).norm() / expected.norm()).item()
    if om.global_tensor.rank() == 0:
        print(f"relative distance from one device: {distance:.1e}")
    om.enforce_lt(distance, 1e-9, "the weights differ from one device's")
