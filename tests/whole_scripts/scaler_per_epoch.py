"""Regression on a small data set, with the usual train_one_epoch function."""

import torch
import torch.nn as nn
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
x = torch.randn(192, 16, device=device)
y = 20 + 5 * x[:, :3].sum(1, keepdim=True)


def train_one_epoch():
    scaler = torch.amp.GradScaler(device)  # <- fault
    for xb, yb in zip(x.split(32), y.split(32)):
        optimizer.zero_grad()
        with torch.autocast(device, dtype=torch.float16):
            loss = F.mse_loss(model(xb), yb)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return loss.item()


for epoch in range(15):
    print(f"epoch {epoch} loss {train_one_epoch():.4g}")
