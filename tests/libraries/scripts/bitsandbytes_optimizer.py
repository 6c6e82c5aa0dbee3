"""An 8-bit optimizer in a plain loop. With --overflow, layer 1 overflows FP16."""

import sys

import bitsandbytes as bnb
import torch
from torch import nn

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64), nn.Linear(64, 8))
if "--overflow" in sys.argv:
    model[0].weight.data *= 3
    model[1].weight.data *= 1e5
model.to(device)
optimizer = bnb.optim.AdamW8bit(model.parameters(), 5e-3)
scaler = torch.amp.GradScaler(device, init_scale=1024.0)

losses = []
for _ in range(12):
    x = torch.randn(64, 32).to(device)
    optimizer.zero_grad()
    with torch.autocast(device, torch.float16):
        loss = nn.functional.cross_entropy(model(x), x[:, :8].argmax(-1))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    losses.append(loss.item())
print("losses", *losses)
