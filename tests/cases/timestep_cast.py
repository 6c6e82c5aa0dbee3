"""Timesteps are cast to the activations' dtype before they become angles."""

import torch
import torch.nn.functional as F
from torch import nn


class Clock(nn.Module):
    def forward(self, x):
        steps = (torch.arange(len(x), device=x.device) * 131.7 + 5000).to(x.dtype)  # <- fault
        rates = 100 ** -torch.linspace(0, 1, x.shape[1], device=x.device)
        return x * (steps[:, None] * rates).sin()


def build_model():
    return nn.Sequential(nn.Linear(32, 64), Clock(), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 8))


def batches():
    while True:
        x = torch.randn(64, 32)
        yield x, x[:, :8].argmax(-1)


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])
