"""A logging line before a loss that overflows FP16."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 8)).cuda()
optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-4), torch.amp.GradScaler()
for x in torch.randn(40, 32, 32).cuda():
    optimizer.zero_grad()
    with torch.autocast("cuda"):
        y = model(x)
    seen = y.float().mean().item()
    loss = (y * 40).square().sum() / 1e5  # <- fault
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
print("loss", loss.item())
