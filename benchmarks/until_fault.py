"""A script's step while `scan --until-fault` waits for a fault, beside the same step with no scan.

Both sides have the same emulation, and take turns in short rounds. The figures are CPU time.
"""

import contextlib
import statistics
import sys
import time

import torch
from torch import nn

from fp16doctor.emulation.switch import as_on_a_gpu
from fp16doctor.launch.script import Script
from fp16doctor.listeners.scan.listener import ScanListener
from fp16doctor.loop.loop import Loop
from fp16doctor.records.request import Request

ROUNDS, STEPS = 6, 16


def transformer(width, depth):
    layers = [nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True) for _ in range(depth)]
    return nn.Sequential(*layers), (4, 32, width)


def convnet():
    blocks = [(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(8)]
    return nn.Sequential(*(layer for block in blocks for layer in block)), (8, 32, 16, 16)


MODELS = {
    "transformer, 4 layers of width 192": lambda: transformer(192, 4),
    "convnet, 8 layers with BatchNorm": convnet,
    "transformer, 12 layers of width 8": lambda: transformer(8, 12),
    "MLP, 2 layers of width 256": lambda: (
        nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256)),
        (64, 256),
    ),
}


def median_step(build):
    """The script. A scan traces its first step, which is left out with the second."""
    torch.manual_seed(0)
    (model, shape), times = build(), []
    optimizer, scaler = torch.optim.AdamW(model.cuda().parameters(), 1e-5), torch.amp.GradScaler("cuda", 1024)
    for x in torch.randn(STEPS, *shape).cuda():
        started = time.process_time()
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = nn.functional.mse_loss(model(x), x)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        torch.cuda.synchronize()
        times.append(time.process_time() - started)
    return statistics.median(times[2:])


def plain(build):
    with as_on_a_gpu(None):
        return median_step(build)


def waiting(build):
    with contextlib.closing(Loop(stop=lambda: sys.exit("The scan found a fault."))) as loop:
        ScanListener(loop, Script(__file__), Request(steps=1, until_fault=True), None)
        return median_step(build)


if __name__ == "__main__":
    for name, build in MODELS.items():
        rounds = [{one: one(build) for one in (plain, waiting)[:: (-1) ** turn]} for turn in range(ROUNDS)]
        ratio = statistics.median(one[waiting] / one[plain] for one in rounds)
        print(f"{name:36} {1000 * statistics.median(one[plain] for one in rounds):6.1f} ms  {ratio:.2f}×", flush=True)
