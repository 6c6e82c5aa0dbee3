"""Distil a ranker. Some queries have only padding for candidates, so their scores tie."""

import torch
import torch.nn as nn
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

student = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)).to(device)
optimizer = torch.optim.Adam(student.parameters(), lr=3e-3)
scaler = torch.amp.GradScaler(device)


def to_unit_range(scores):
    scores = scores.float()
    low, high = scores.amin(1, keepdim=True), scores.amax(1, keepdim=True)
    return (scores - low) / (high - low).clamp(min=1e-3)


for step in range(60):
    queries, docs = torch.randn(32, 16, device=device), torch.randn(32, 4, 16, device=device)
    docs[0] = 0  # nothing was retrieved for this query
    teacher = (docs * queries[:, None]).sum(-1).softmax(-1)
    with torch.autocast(device, dtype=torch.float16):
        scores = torch.einsum("bd,bkd->bk", student(queries), docs)
        loss = F.kl_div(to_unit_range(scores).log_softmax(-1), teacher, reduction="batchmean")
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if step % 20 == 0 or step == 59:
        print(f"step {step} loss {loss.item():.4g} scale {scaler.get_scale():g}")
