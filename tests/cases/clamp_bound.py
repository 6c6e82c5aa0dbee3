"""The upper bound of the clamp is 1 in FP16."""

import torch
import torch.nn.functional as F
from torch import nn


class Unsquash(nn.Module):
    def forward(self, x):
        action = (x * 4).tanh()
        action = action.clamp(-1 + 1e-4, 1 - 1e-4)  # <- fault
        return torch.log(1 + action) - torch.log(1 - action)


def build_model():
    return nn.Sequential(nn.Linear(32, 64), Unsquash(), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 8))


def batches():
    while True:
        x = torch.randn(64, 32)
        yield x, x[:, :8].argmax(-1)


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])
