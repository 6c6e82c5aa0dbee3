"""Healthy: an FP16 reference model that is in no optimizer."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 8)).cuda()
optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-4), torch.amp.GradScaler()
reference = nn.Sequential(nn.Linear(32, 8)).half().cuda().eval()
for x in torch.randn(40, 32, 32).cuda():
    optimizer.zero_grad()
    with torch.autocast("cuda"):
        y = model(x)
        with torch.no_grad():
            target = reference(x)
        loss = nn.functional.mse_loss(y, target)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
print("loss", loss.item())
