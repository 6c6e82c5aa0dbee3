"""A static map, and catch, beside the same FP32 regions written by hand under a stock GradScaler.

The variants take turns step by step on equal models. A second hand-written run shows the noise.
"""

import statistics
import sys
import time

import torch
from torch import nn

import fp16doctor
from fp16doctor.emulation.switch import cuda_numerics

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# On a CPU, other processes would count in the wall time.
CLOCK = time.perf_counter if DEVICE == "cuda" else time.process_time
WIDE = ("1.linear2", "3.linear2")
# One more than the interval between catch's recorded steps, so that their cost is in the mean.
STEPS = int(sys.argv[1]) if sys.argv[1:] else 1001


class ByHand(nn.Linear):
    def forward(self, x):
        with torch.autocast(DEVICE, enabled=False):
            return super().forward(x.float())


def stepper(variant):
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(192, 4, 768, dropout=0.0, batch_first=True) for _ in range(4)]
    model = nn.Sequential(*layers, nn.BatchNorm1d(32)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    if variant.startswith("by hand"):
        for name in WIDE:
            model.get_submodule(name).__class__ = ByHand
        scaler, region = torch.amp.GradScaler(DEVICE, 1024), lambda: torch.autocast(DEVICE, torch.float16)
    else:
        given = {"schema": 1, "modules": dict.fromkeys(WIDE, "fp32"), "scaler": {"init_scale": 1024}}
        precision = fp16doctor.apply(model, given, catch=variant == "catch", emulate_cuda=DEVICE == "cpu")
        scaler, region = precision.scaler, precision.autocast

    def step(x):
        started = CLOCK()
        optimizer.zero_grad()
        with region():
            loss = nn.functional.mse_loss(model(x), x)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return CLOCK() - started

    return step


if __name__ == "__main__":
    with cuda_numerics(DEVICE):
        steppers = {name: stepper(name) for name in ("by hand", "by hand again", "static map", "catch")}
        times = {name: [] for name in steppers}
        for index in range(STEPS):
            batch, order = torch.randn(4, 32, 192, device=DEVICE), list(steppers)
            for name in order[index % 4 :] + order[: index % 4]:
                times[name].append(steppers[name](batch))
    # The first step pays for every variant's warm-up.
    baseline = times["by hand"][1:]
    for name, own in times.items():
        typical = statistics.median(mine / theirs for mine, theirs in zip(own[1:], baseline, strict=True))
        overall = sum(own[1:]) / sum(baseline)
        print(f"{name:14} {1000 * statistics.median(own):6.1f} ms  median {typical - 1:+.2%}  total {overall - 1:+.2%}")
