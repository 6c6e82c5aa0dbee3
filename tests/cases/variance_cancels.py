"""A hand-written norm takes E[x²] − E[x]² of values far from zero."""

import torch
import torch.nn.functional as F
from torch import nn


class Norm(nn.Module):
    def forward(self, x):
        x = x + 40
        mean = x.mean(-1, keepdim=True)
        variance = (x * x).mean(-1, keepdim=True) - mean * mean  # <- fault
        return (x - mean) / (variance + 1e-3).sqrt()


def build_model():
    return nn.Sequential(nn.Linear(32, 64), Norm(), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 8))


def batches():
    while True:
        x = torch.randn(64, 32)
        yield x, x[:, :8].argmax(-1)


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])
