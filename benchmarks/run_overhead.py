"""A script under `fp16doctor run`, beside the same script with the same FP32 regions written by hand.

`run` holds the whole process, so the variants cannot take turns step by step. They take turns in short rounds.
"""

import contextlib
import itertools
import statistics
import sys
import time

import torch
from torch import nn

from fp16doctor.emulation.switch import as_on_a_gpu
from fp16doctor.launch.script import Script
from fp16doctor.listeners.run.runner import run
from fp16doctor.records.map_file import as_map

WIDE = ("1.linear2", "3.linear2")
MAP = as_map({"schema": 1, "modules": dict.fromkeys(WIDE, "fp32"), "scaler": {"init_scale": 1024}})
ROUNDS, STEPS = 32, 10
VARIANTS = ("by hand", "by hand again", "run --map", "run --map --catch")


class ByHand(nn.Linear):
    def forward(self, x):
        with torch.autocast("cuda", enabled=False):
            return super().forward(x.float())


def train(by_hand):
    """The script. It leaves its median step in `sys`, the one namespace that it shares with the benchmark."""
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(192, 4, 768, dropout=0.0, batch_first=True) for _ in range(4)]
    model, times = nn.Sequential(*layers).cuda(), []
    for name in WIDE if by_hand else ():
        model.get_submodule(name).__class__ = ByHand
    optimizer, scaler = torch.optim.AdamW(model.parameters(), 1e-5), torch.amp.GradScaler("cuda", 1024)
    for x in torch.randn(STEPS, 4, 32, 192).cuda():
        started = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = nn.functional.mse_loss(model(x), x)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    sys.median_step = statistics.median(times)


def measure(variant):
    if variant.startswith("run"):
        with contextlib.ExitStack() as undo:
            if crash := run(
                Script(__file__, ("--train",)), MAP, "--catch" in variant, False, None, sys.exit, undo.callback
            ):
                raise crash
    else:
        with as_on_a_gpu(None, None):
            train(by_hand=True)
    return sys.median_step


if __name__ == "__main__" and "--train" in sys.argv:
    train(by_hand=False)
elif __name__ == "__main__":
    orders = itertools.islice(itertools.cycle(itertools.permutations(VARIANTS)), 0, 5 * ROUNDS, 5)
    rounds = [{variant: measure(variant) for variant in order} for order in orders]
    for variant in VARIANTS:
        ratio = statistics.median(one[variant] / one["by hand"] for one in rounds)
        print(f"{variant:18} {1000 * statistics.median(one[variant] for one in rounds):6.1f} ms  {ratio - 1:+.2%}")
