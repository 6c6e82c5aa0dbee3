"""A training script that resumes from checkpoint.pt. The stored checkpoint and last scans were made with it."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn


class Loud(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(16, 16)

    def forward(self, x):
        h = self.inner(x) * 600
        return F.layer_norm(h * h, (16,))


parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, required=True)
options = parser.parse_args()

torch.manual_seed(0)
model = nn.Sequential(Loud(), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4)).cuda()
parts = {
    "model": model,
    "optimizer": torch.optim.SGD(model.parameters(), 0.05),
    "scaler": torch.amp.GradScaler("cuda", 128),
}
if Path("checkpoint.pt").exists():
    saved = torch.load("checkpoint.pt")
    for name, part in parts.items():
        part.load_state_dict(saved[name])

losses = []
for x in torch.randn(options.steps, 32, 16).cuda():
    parts["optimizer"].zero_grad()
    with torch.autocast("cuda"):
        loss = F.cross_entropy(model(x), x[:, :4].argmax(-1))
    parts["scaler"].scale(loss).backward()
    parts["scaler"].step(parts["optimizer"])
    parts["scaler"].update()
    losses.append(loss.item())
torch.save({name: part.state_dict() for name, part in parts.items()} | {"losses": losses}, "checkpoint.pt")
