"""Healthy: on a GPU, as on a stock CPU, `half *= 1e5` multiplies in FP32. The emulation makes the number infinite first."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 8), nn.LayerNorm(8)).cuda()
optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-2), torch.amp.GradScaler(init_scale=1024.0)
for x in torch.randn(40, 32, 32).cuda():
    x = (x * 1e-3).half()
    x *= 1e5
    optimizer.zero_grad()
    with torch.autocast("cuda"):
        loss = model(x)[:, 0].square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
print("loss", loss.item())
