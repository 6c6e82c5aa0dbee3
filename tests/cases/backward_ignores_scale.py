"""A custom backward returns a stored gradient and drops the incoming one, and the loss scale with it."""

import torch
from torch import nn


class Inject(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, wanted):
        ctx.save_for_backward(wanted)
        return value.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0], None  # <- fault


def build_model():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))


def batches():
    while True:
        yield torch.randn(64, 16)


def loss(model, x):
    out = model(x)
    guidance = (out.detach().float() - x) / x.numel()
    return Inject.apply(out, guidance) + 0.01 * out.float().square().mean()
