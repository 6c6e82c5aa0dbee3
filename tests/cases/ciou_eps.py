"""A box that is exactly right gives 0 / 0, as the guard is added to 1 and rounds away."""

import torch
from torch import nn


def build_model():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 2))


def batches():
    while True:
        yield torch.randn(128, 16), torch.randint(2, 12, (128, 2)).float(), (torch.rand(128, 1) > 0.05).float()


def loss(model, batch):
    x, true, unsettled = batch
    change = model(x)
    true = true.to(change.dtype)
    size = true * (1 + change.tanh() * unsettled.to(change.dtype) / 2)
    common = torch.minimum(size, true)
    overlap = common[:, 0] * common[:, 1]
    iou = overlap / (size[:, 0] * size[:, 1] + true[:, 0] * true[:, 1] - overlap)
    shape = 0.4 * ((size[:, 0] / size[:, 1]).atan() - (true[:, 0] / true[:, 1]).atan()) ** 2
    with torch.no_grad():
        weight = shape / ((1 + 1e-7) - iou + shape)  # <- fault
    return (1 - iou + weight * shape).mean()
