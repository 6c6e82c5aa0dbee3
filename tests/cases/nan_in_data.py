"""One batch in three has a missing value."""

import torch
import torch.nn.functional as F
from torch import nn


def build_model():
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8))


def batches():
    for index in range(100):
        x = torch.randn(64, 32)
        x[3, 3] = torch.nan if index % 3 == 2 else 0
        yield x


def loss(model, x):
    return F.mse_loss(model(x), x[:, 8:16])  # <- fault
