"""Healthy: two gradients are views of one buffer."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 32) / 4)
        self.q_bias, self.v_bias = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.zeros(4))

    def forward(self, x):
        return nn.functional.linear(x, self.weight, torch.cat((self.q_bias, self.v_bias)))


torch.manual_seed(0)
model = Net().cuda()
optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-4), torch.amp.GradScaler()
for x in torch.randn(40, 32, 32).cuda():
    optimizer.zero_grad()
    with torch.autocast("cuda"):
        y = model(x)
    loss = y.float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
print("loss", loss.item())
