"""Keys and values are summed over 4,096 positions in one FP16 product."""

import torch
import torch.nn.functional as F
from torch import nn


class LinearAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 24)

    def forward(self, x):
        q, k, v = (F.elu(self.project(x)) + 6).chunk(3, -1)
        memory = torch.einsum("bnd,bne->bde", k, v)  # <- fault
        return (q @ memory) / (q * k.sum(1, keepdim=True)).sum(-1, keepdim=True) + x


def build_model():
    return nn.Sequential(nn.Linear(8, 8), LinearAttention(), nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 8))


def batches():
    while True:
        yield torch.randn(1, 4096, 8)


def loss(model, x):
    return F.mse_loss(model(x), x)
