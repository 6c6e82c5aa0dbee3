"""Inputs in tiny units flush to zero in the first layer's cast."""

import torch
import torch.nn.functional as F
from torch import nn


class Gain(nn.Module):
    def forward(self, x):
        return x.float() * 1e8


def build_model():
    return nn.Sequential(nn.Linear(32, 32, bias=False), Gain(), nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 8))


def batches():
    while True:
        x = torch.randn(64, 32)
        yield x * 2e-8, x[:, :8].argmax(-1)


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])  # <- fault
