"""A healthy model, trained with anomaly detection left on. The scaler's first steps overflow, as they should."""

import torch
import torch.nn as nn
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
torch.autograd.set_detect_anomaly(True)  # <- fault

model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler(device)

for step in range(60):
    x = torch.randn(16, 16, device=device)
    y = 5 * x[:, :3].sum(1, keepdim=True)
    with torch.autocast(device, dtype=torch.float16):
        loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if step % 20 == 0 or step == 59:
        print(f"step {step} loss {loss.item():.4g} scale {scaler.get_scale():g}")
