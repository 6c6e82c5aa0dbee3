"""A hand-written cross entropy takes the log of a softmax that is kept in FP16."""

import torch
import torch.nn.functional as F
from torch import nn


def build_model():
    model = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 8))
    with torch.no_grad():
        model[2].weight *= 30
    return model


def batches():
    while True:
        x = torch.randn(64, 32)
        yield x, F.one_hot(x[:, :8].argmax(-1), 8)


def loss(model, batch):
    logits = model(batch[0])
    p = logits.softmax(-1).type_as(logits)
    return -(batch[1] * p.log()).sum(-1).mean()  # <- fault
