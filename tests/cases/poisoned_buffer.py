"""A running statistic overflows in FP16; the next step reads it, and the model stops learning."""

import torch
from torch import nn


class RunningScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("power", torch.tensor(1e5))

    def forward(self, x):
        out = x.float() * self.power.rsqrt()
        with torch.no_grad():
            self.power = 0.99 * self.power + 0.01 * (x * x).float().mean()  # <- fault
        return out


def build_model():
    return nn.Sequential(nn.Linear(8, 16), RunningScale(), nn.Linear(16, 1))


def batches():
    while True:
        x = torch.randn(32, 8)
        yield x * 500, x[:, :1]


def loss(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])
