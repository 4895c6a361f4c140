"""A diffusion model of points on a ring, with an average of its weights for sampling."""

import torch
import torch.nn.functional as F
from torch import nn

import onemesh as om

TIMES = 20


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("signal", torch.linspace(0.99, 0.02, TIMES))
        self.time, self.first = nn.Embedding(TIMES, 64), nn.Linear(2, 64)
        self.rest = nn.Sequential(nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 2))

    def forward(self, x, times):
        return self.rest(self.first(x) + self.time(times))


@torch.no_grad()
def sample(x):
    for time in reversed(range(TIMES)):
        noise, signal = model(x, torch.full((len(x),), time, device=x.device)), model.signal[time]
        clean = (x - (1 - signal).sqrt() * noise) / signal.sqrt()
        x = model.signal[time - 1].sqrt() * clean + (1 - model.signal[time - 1]).sqrt() * noise
    return clean


run = om.Run(seed=0)
model = run.model(Denoiser())
opt, ema = torch.optim.AdamW(model.parameters(), 0.01), om.EMA(model, decay=0.9)
log = run.logger("runs/diffusion")

for step, points in run.loader(F.normalize(torch.randn(512, 2)), 64, shuffle=True).steps(60):
    times, noise = torch.randint(TIMES, (len(points),), device=run.device), torch.randn_like(points)
    signal = model.signal[times, None]
    opt.zero_grad()
    loss = F.mse_loss(model(signal.sqrt() * points + (1 - signal).sqrt() * noise, times), noise)
    loss.backward()
    opt.step()
    ema.update()
    log(step, loss=loss)

with ema.applied():
    samples = sample(run.split(torch.randn(100, 2)))
run.print(f"median radius of the samples: {samples.norm(dim=1).median():.2f}")
