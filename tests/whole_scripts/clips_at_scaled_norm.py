"""Healthy: it clips scaled gradients at a scaled norm."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 8)).cuda()
optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-4), torch.amp.GradScaler(init_scale=1024.0)


def clip_gradients(max_norm):
    nn.utils.clip_grad_norm_(model.parameters(), max_norm * scaler.get_scale())


for x in torch.randn(40, 32, 32).cuda():
    optimizer.zero_grad()
    with torch.autocast("cuda"):
        y = model(x)
    loss = y.float().square().mean()
    scaler.scale(loss).backward()
    clip_gradients(1.0)
    scaler.step(optimizer)
    scaler.update()
print("loss", loss.item())
