"""The least DDP script that evaluates, and acts on the result."""

import math
import os

import torch
import torch.distributed as dist
from common import SEED
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(SEED)
train, valid = torch.randn(32, 4), torch.randn(16, 4)
sampler = DistributedSampler(train)
loader = DataLoader(train, 4, sampler=sampler)
valid_loader = DataLoader(valid, 4, sampler=DistributedSampler(valid, shuffle=False))
net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)).cuda()
model = DistributedDataParallel(net)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
torch.manual_seed(SEED + rank)
start, best, waited = (0, 0), math.inf, 0
for epoch in range(start[0], 2):
    sampler.set_epoch(epoch)
    for i, x in enumerate(loader):
        if (epoch, i) < start:
            continue
        optimizer.zero_grad()
        loss = model(x.cuda()).square().mean()
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        own = torch.cat([net(x.cuda()) for x in valid_loader]).square().mean()
    dist.all_reduce(total := own.clone())
    error = math.sqrt(total.item() / world)
    plateau.step(error)
    if error < best - 1e-4:
        best, waited = error, 0
    elif (waited := waited + 1) > 50:
        break
    if rank == 0:
        print(f"error {error:.5f}")
