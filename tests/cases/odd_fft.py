"""cuFFT has no FP16 transform of length 48."""

import torch
import torch.nn.functional as F
from torch import nn


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.fft.fft(x).real  # <- fault


def build_model():
    return nn.Sequential(nn.Linear(32, 48), Spectrum(), nn.Linear(48, 256), nn.GELU(), nn.Linear(256, 8))


def batches():
    while True:
        x = torch.randn(64, 32)
        yield x, x[:, :8].argmax(-1)


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])
