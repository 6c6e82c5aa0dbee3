"""A base-size nn.Transformer (44 million weights), for `fp16doctor bench examples/transformer_base.py`."""

import torch
import torch.nn.functional as F
from torch import nn

LENGTH = 16


def build_model():
    return nn.Transformer(d_model=512, nhead=8, num_encoder_layers=6, num_decoder_layers=6, batch_first=True)


def batches(batch_size=8):
    while True:
        yield torch.randn(batch_size, LENGTH, 512), torch.randn(batch_size, LENGTH, 512)


def loss(model, batch):
    source, target = batch
    return F.mse_loss(model(source, target), target)


def build_optimizer(model):
    return torch.optim.Adam(model.parameters(), 1e-4)
