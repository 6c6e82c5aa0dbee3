"""Fused attention, with dropout, over keys that share a large offset."""

import torch
import torch.nn.functional as F
from torch import nn


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(64, 48)

    def forward(self, x):
        q, k, v = self.qkv(x).float()[None, None].chunk(3, -1)
        return F.scaled_dot_product_attention(q * 12, k * 0.5 + 700, v, dropout_p=0.1)[0, 0]  # <- fault


def build_model():
    return nn.Sequential(nn.Linear(32, 64), Attention(), nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 8))


def batches():
    while True:
        x = torch.randn(64, 32)
        yield x, x[:, :8].argmax(-1)


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])
