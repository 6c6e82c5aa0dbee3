"""Sixteen layers each write -1e9 into FP16 scores."""

import torch
import torch.nn.functional as F
from torch import nn


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(32, 32)

    def forward(self, x):
        return x + self.score(x).masked_fill(x > 2, -1e9).softmax(-1)  # <- fault


def build_model():
    return nn.Sequential(*(Gate() for _ in range(16)), nn.Linear(32, 8))


def batches():
    while True:
        x = torch.randn(64, 32)
        yield x, x[:, :8].argmax(-1)


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])
