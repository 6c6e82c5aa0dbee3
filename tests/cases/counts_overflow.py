"""Counts are accumulated in the activations' dtype."""

import torch
import torch.nn.functional as F
from torch import nn


class Pool(nn.Module):
    def forward(self, x):
        weights = x.abs() * 4000
        totals = torch.zeros_like(x[:1]).index_add(0, torch.zeros(len(x), dtype=torch.long, device=x.device), weights)  # <- fault
        return x + totals / 1e5


def build_model():
    return nn.Sequential(nn.Linear(32, 64), Pool(), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 8))


def batches():
    while True:
        x = torch.randn(64, 32)
        yield x, x[:, :8].argmax(-1)


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])
