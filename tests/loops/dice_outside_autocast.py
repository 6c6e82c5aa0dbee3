"""The Dice loss is called after the autocast block, so its sum over pixels stays FP16."""

import torch
from torch import nn

AMP = True
torch.manual_seed(0)
truth = torch.randn(16, 4) / 4
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))


def batch(size=64):
    x = torch.randn(size, 16)
    return x, x @ truth


def amp():
    return torch.autocast("cpu", torch.float16, AMP)


model = nn.Conv2d(1, 1, 1)
optimizer = torch.optim.Adam(model.parameters(), 0.2)
scaler = torch.amp.GradScaler("cpu", enabled=AMP)
for step in range(35):
    image = torch.randn(1, 1, 320, 320)
    optimizer.zero_grad()
    with amp():
        p = model(image).sigmoid()
    mask = (image > 0).to(p.dtype)
    loss = 1 - 2 * ((p * mask).sum() / (p + mask).sum())  # <- fault
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
print("loss", loss.item())
