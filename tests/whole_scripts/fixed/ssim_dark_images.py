"""Denoise objects on a black background with an SSIM loss."""

import torch
import torch.nn as nn
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

model = nn.Sequential(
    nn.Conv2d(1, 8, 3, padding=1, bias=False), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1, bias=False)
).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler(device)
window = torch.full((1, 1, 7, 7), 1 / 49, device=device)


def ssim(a, b, c1=0.01**2, c2=0.03**2):
    mean_a, mean_b = F.conv2d(a, window), F.conv2d(b, window)
    var_a = F.conv2d(a * a, window) - mean_a.pow(2)
    var_b = F.conv2d(b * b, window) - mean_b.pow(2)
    cov = F.conv2d(a * b, window) - mean_a * mean_b
    top = (2 * mean_a * mean_b + c1) * (2 * cov + c2)
    bottom = (mean_a.pow(2) + mean_b.pow(2) + c1) * (var_a + var_b + c2)
    return (top / bottom).mean()


for step in range(60):
    clean = torch.zeros(4, 1, 32, 32, device=device)
    clean[..., 12:20, 12:20] = torch.rand(4, 1, 8, 8, device=device)
    noisy = clean * (1 + 0.1 * torch.randn_like(clean))
    with torch.autocast(device, dtype=torch.float16):
        output = model(noisy)
    loss = 1 - ssim(output.float(), clean)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if step % 20 == 0 or step == 59:
        print(
            f"step {step} loss {loss.item():.4g} error {(output - clean).abs().mean():.4g} scale {scaler.get_scale():g}"
        )
