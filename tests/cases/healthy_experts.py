"""Healthy: top-k routing that rounding can flip, and adapters that start at zero."""

import torch
import torch.nn.functional as F
from torch import nn


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(64, 8)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(64, 16), nn.Linear(16, 64)) for _ in range(8))
        nn.init.zeros_(self.experts[0][1].weight)

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        out = x.float()
        for index, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == index)
            out = out.index_add(0, rows, expert(x[rows]) * weights[rows, slots, None])
        return out


def build_model():
    return nn.Sequential(nn.Linear(32, 64), Experts(), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 8))


def batches():
    while True:
        x = torch.randn(64, 32)
        yield x, x[:, :8].argmax(-1)


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])
