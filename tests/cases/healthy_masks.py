"""Healthy: finfo.min masks, a guarded NaN, a gradient penalty, spectral norm and reentrant checkpointing."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        scores = self.query(x) @ self.key(x).T / 6
        future = torch.ones_like(scores, dtype=torch.bool).triu(1)
        scores = scores + future.to(scores.dtype) * torch.finfo(scores.dtype).min
        return x + F.dropout(scores.masked_fill(future, -6e4).softmax(-1), 0.1) @ self.value(x)


def build_model():
    critic = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(32, 64)), nn.Softplus(), nn.Linear(64, 1))
    return nn.ModuleDict({"stem": nn.Linear(32, 32), "attention": Attention(), "critic": critic})


def batches():
    while True:
        yield torch.randn(48, 32)


def loss(model, x):
    h = checkpoint(model["attention"], model["stem"](x), use_reentrant=True)
    weights = torch.nan_to_num(h.detach().relu() / h.detach().relu())
    mixed = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model["critic"](mixed).sum(), mixed, create_graph=True)
    return F.mse_loss(h * weights, x) + model["critic"](h).mean() + (slope.norm(dim=-1) - 1).square().mean()
