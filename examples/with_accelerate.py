"""Accelerate, with catch. Pass a map's path as attach's third argument to start from one."""

import itertools

import torch
from accelerate import Accelerator
from quickstart import batches, build_model, loss

from fp16doctor.integrations.accelerate import attach

accelerator, model = Accelerator(), build_model()
precision = attach(accelerator, model, catch=True, emulate_cuda=accelerator.device.type == "cpu")
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-3))

for batch in itertools.islice(batches(), 30):
    optimizer.zero_grad()
    accelerator.backward(loss(model, batch.to(accelerator.device)))
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
print(precision.stats())
