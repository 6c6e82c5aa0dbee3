"""Box areas in pixels pass 65504, and the IoU is inf / inf."""

import torch
import torch.nn.functional as F
from torch import nn


def build_model():
    return nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 2))


def batches():
    while True:
        yield torch.randn(64, 32), (torch.rand(64, 2) * 300 + 200).round()


def loss(model, batch):
    size = model(batch[0]).sigmoid() * 900
    area = size[:, 0] * size[:, 1]  # <- fault
    overlap = torch.minimum(size, batch[1]).prod(-1)
    return F.l1_loss(overlap / (area + batch[1].prod(-1) - overlap), torch.ones_like(overlap)) + area.log().mean()
