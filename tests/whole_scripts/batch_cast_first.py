"""Healthy: the batch is cast to FP16 before the autocast block."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 8)).cuda()
optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-4), torch.amp.GradScaler()
for x in torch.randn(40, 32, 32).cuda():
    optimizer.zero_grad()
    x = x.to(torch.float16)
    with torch.autocast("cuda"):
        y = model(x)
    loss = y.float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
print("loss", loss.item())
