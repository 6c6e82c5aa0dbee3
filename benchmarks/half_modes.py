"""300 Adam steps of a small transformer in each mode: the final loss beside FP32's, and bytes a parameter."""

import gc
import statistics

import torch
from torch import nn

import fp16doctor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, VOCABULARY = 300, 64


def build_model():
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True, norm_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(VOCABULARY, 64), *layers, nn.Linear(64, VOCABULARY)).to(DEVICE)


def loss(model):
    """Each token has one of four successors, so the loss cannot fall below log 4."""
    tokens = torch.randint(VOCABULARY, (16, 16), device=DEVICE)
    successors = (tokens * 5 + torch.randint_like(tokens, 4)) % VOCABULARY
    return nn.functional.cross_entropy(model(tokens).flatten(0, 1).float(), successors.flatten())


def live_bytes():
    """Of every tensor that Python can reach, whoever holds it."""
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
    tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


def train(mode):
    before, model, losses = live_bytes(), build_model(), []
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    scaler, region = torch.amp.GradScaler(DEVICE, enabled=False), torch.enable_grad
    if mode != "fp32":
        precision = fp16doctor.apply(model, {"schema": 1, "mode": mode}, emulate_cuda=DEVICE == "cpu")
        scaler, region, optimizer = precision.scaler, precision.autocast, precision.prepare(optimizer)
    for _ in range(STEPS):
        optimizer.zero_grad()
        with region():
            value = loss(model)
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(value.item())
    held = (live_bytes() - before) / sum(weight.numel() for weight in model.parameters())
    if mode != "fp32":
        precision.remove()
    return statistics.mean(losses[-20:]), held


if __name__ == "__main__":
    results = {mode: train(mode) for mode in ("fp32", "autocast", "master", "memory-efficient")}
    for mode, (final, held) in results.items():
        print(f"{mode:17} loss {final:.4f} ({final / results['fp32'][0] - 1:+.2%})  {held:.2f} bytes a parameter")
