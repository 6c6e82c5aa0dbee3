"""Training is healthy; the FP16 copy made for evaluation has an infinite running variance."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

AMP = True
LOW = torch.float16 if AMP else torch.float32
torch.manual_seed(0)
truth = torch.randn(16, 4) / 4
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))


def batch(size=64):
    x = torch.randn(size, 16)
    return x, x @ truth


def amp():
    return torch.autocast("cpu", torch.float16, AMP)


model.insert(1, nn.BatchNorm1d(32, momentum=0.5))
optimizer = torch.optim.SGD(model.parameters(), 0.2)
scaler = torch.amp.GradScaler("cpu", enabled=AMP)
for step in range(60):
    x, y = batch()
    optimizer.zero_grad()
    with amp():
        loss = F.mse_loss(model(x * 1000), y)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if step % 10 == 9:
        served = nn.Sequential(
            *(m if isinstance(m, nn.BatchNorm1d) else m.to(LOW) for m in copy.deepcopy(model))
        ).eval()
        with torch.no_grad():
            error = F.mse_loss(served((x * 1000).to(LOW)).float(), y)
print("train", loss.item(), "validation", error.item())
