"""The eps under a root is lost, and only the backward pass fails."""

import torch
import torch.nn.functional as F
from torch import nn


class Magnitude(nn.Module):
    def forward(self, x):
        x = x.relu()
        return torch.sqrt(x * x + 1e-9)  # <- fault


def build_model():
    return nn.Sequential(nn.Linear(32, 64), Magnitude(), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 8))


def batches():
    while True:
        x = torch.randn(64, 32)
        yield x, x[:, :8].argmax(-1)


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])
