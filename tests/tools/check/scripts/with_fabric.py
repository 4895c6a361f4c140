"""Fabric with a token mean, noise and a contrastive term."""

import lightning
import torch
import torch.nn.functional as F
from common import SEED, rows, tagger
from torch.utils.data import DataLoader

fabric = lightning.Fabric(devices=4)
fabric.launch()
torch.manual_seed(SEED)
net = tagger()
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
model, optimizer = fabric.setup(net, optimizer)
loader = DataLoader(rows(32), 4)
loader = fabric.setup_dataloaders(loader)
torch.manual_seed(SEED + fabric.global_rank)

for x, y in loader:
    x, y = fabric.to_device((x, y))
    with fabric.no_backward_sync(model, enabled=False):
        logits = model(x + 0.1 * torch.randn_like(x))
        count = fabric.all_reduce((y != -100).sum().float())
        loss = F.cross_entropy(logits.transpose(1, 2), y, reduction="sum") / count
        z = fabric.all_gather(logits[:, :2], sync_grads=True).reshape(-1, 2, 3)
        fabric.backward(loss + F.cross_entropy(z[:, 0] @ z[:, 1].T, torch.arange(len(z), device=z.device)))
    optimizer.step()
    optimizer.zero_grad()
