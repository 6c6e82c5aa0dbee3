"""A temperature forecaster trains on standardised fields. Validation turns them back into kelvin, and widens them afterwards."""

import torch
import torch.nn as nn
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

MEAN, STD = 291.0, 1.5
model = nn.Conv2d(1, 1, 3, padding=1).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=5e-2, betas=(0.7, 0.99))
scaler = torch.amp.GradScaler(device)


def load_batch():
    today = torch.randn(4, 1, 16, 16, device=device)
    return today, F.avg_pool2d(today, 3, 1, 1) + 0.5 * today + 0.01 * torch.randn_like(today)


@torch.no_grad()
def validate():
    today, tomorrow = load_batch()
    with torch.autocast(device, dtype=torch.float16):
        forecast = model(today)
    kelvin = (forecast * STD + MEAN).float()  # <- fault
    return (kelvin - (tomorrow * STD + MEAN)).pow(2).mean().sqrt()


for step in range(60):
    today, tomorrow = load_batch()
    with torch.autocast(device, dtype=torch.float16):
        loss = F.mse_loss(model(today), tomorrow)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if step % 5 == 4:
        print(f"step {step} loss {loss.item():.4g} error_mK {1000 * validate():.4g} scale {scaler.get_scale():g}")
