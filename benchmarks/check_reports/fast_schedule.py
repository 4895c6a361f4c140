"""A prepared scheduler ends after 1/N of the steps.

https://github.com/huggingface/diffusers/issues/3954
Expected: scheduler
"""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

accelerator = Accelerator()
model = nn.Linear(4, 4)
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
loader = DataLoader(torch.randn(64, 4), 4)
model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
for x in loader:
    accelerator.backward(F.mse_loss(model(x), x))
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
