"""A loop that trains without an error, and hardly learns. `fp16doctor watch examples/clips_too_early.py` says why."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 8)).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.5)
scaler = torch.amp.GradScaler(device)

for step in range(100):
    x = torch.randn(64, 32, device=device)
    optimizer.zero_grad()
    with torch.autocast(device, torch.float16):
        loss = nn.functional.cross_entropy(model(x), x[:, :8].argmax(-1))
    scaler.scale(loss).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    if step % 10 == 0:
        print(f"step {step:2}  loss {loss.item():.3f}")
