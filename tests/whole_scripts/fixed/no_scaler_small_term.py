"""Two heads under autocast's default dtype, with a GradScaler. The dense head's loss has a small weight."""

import torch
import torch.nn as nn
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.pose, self.points = nn.Conv2d(3, 8, 1), nn.Linear(8, 3), nn.Conv2d(8, 3, 1)

    def forward(self, images):
        features = F.gelu(self.trunk(images))
        return self.pose(features.mean((2, 3))), self.points(features)


model = Net().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
scaler = torch.amp.GradScaler(device)

for step in range(60):
    images = torch.randn(4, 3, 64, 64, device=device) + torch.randn(4, 3, 1, 1, device=device)
    with torch.autocast(device, dtype=torch.float16):
        pose, points = model(images)
        dense = F.l1_loss(points, images)
        loss = F.mse_loss(pose, images.mean((2, 3))) + 1e-3 * dense
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if step % 20 == 0 or step == 59:
        print(f"step {step} loss {loss.item():.4g} dense {dense.item():.4g}")
