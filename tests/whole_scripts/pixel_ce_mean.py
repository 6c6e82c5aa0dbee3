"""Segmentation. The mean cross-entropy over all pixels is taken after the autocast block."""

import torch
import torch.nn as nn
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

model = nn.Conv2d(3, 8, 1).to(device)
palette = torch.randn(8, 3, 1, 1, device=device)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-2)
scaler = torch.amp.GradScaler(device)

for step in range(60):
    images = torch.randn(4, 3, 128, 128, device=device)
    labels = F.conv2d(images, palette).argmax(1)
    with torch.autocast(device, dtype=torch.float16):
        logits = model(images)
    loss = criterion(logits, labels)  # <- fault
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if step % 20 == 0 or step == 59:
        print(f"step {step} loss {loss.item():.4g} scale {scaler.get_scale():g}")
