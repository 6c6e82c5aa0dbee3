"""A loop under Lightning Fabric. With --overflow, the hidden layer overflows FP16."""

import sys
from collections import OrderedDict

import lightning
import torch
from torch import nn

fabric = lightning.Fabric(precision="16-mixed")
fabric.launch()
fabric.seed_everything(0)
layers = {"stem": nn.Linear(16, 32), "hidden": nn.Linear(32, 32), "norm": nn.LayerNorm(32), "head": nn.Linear(32, 4)}
network = nn.Sequential(OrderedDict(layers))
if "--overflow" in sys.argv:
    network.stem.weight.data *= 100
    network.hidden.weight.data *= 2000
model, optimizer = fabric.setup(network, torch.optim.AdamW(network.parameters(), 1e-2))
rows = torch.randn(128, 16)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(rows, rows[:, :4].argmax(1)), batch_size=16)

losses = []
for x, label in fabric.setup_dataloaders(loader):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), label)
    fabric.backward(loss)
    fabric.clip_gradients(model, optimizer, max_norm=1.0, error_if_nonfinite=False)
    optimizer.step()
    losses.append(loss.item())
print("losses", *losses)
