"""A script under `fp16doctor run`, beside the same script with the same FP32 regions written by hand.

`run` holds the whole process, so the variants cannot take turns step by step. They take turns in short rounds.
"""

import contextlib
import io
import itertools
import statistics
import sys
import time

import torch
from torch import nn

from fp16doctor.emulation.switch import as_on_a_gpu
from fp16doctor.launch.script import Script
from fp16doctor.listeners.run.process import run
from fp16doctor.records.map_file import as_map

WIDE = ("1.linear2", "3.linear2")
MAP = as_map({"schema": 1, "modules": dict.fromkeys(WIDE, "fp32"), "scaler": {"init_scale": 1024}})
# Width and depth. With the small one a step waits on Python, as a small step on a GPU does.
SIZES = {"large": (192, 4), "small": (8, 12)}
ROUNDS, STEPS = 24, 16
VARIANTS = ("by hand", "by hand again", "run --map", "run --map --catch")


class ByHand(nn.Linear):
    def forward(self, x):
        with torch.autocast("cuda", enabled=False):
            return super().forward(x.float())


def train(size, by_hand):
    """The script. It leaves its median step in `sys`, the one namespace that it shares with the benchmark."""
    torch.manual_seed(0)
    width, depth = SIZES[size]
    layers = [nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True) for _ in range(depth)]
    model, times = nn.Sequential(*layers).cuda(), []
    for name in WIDE if by_hand else ():
        model.get_submodule(name).__class__ = ByHand
    optimizer, scaler = torch.optim.AdamW(model.parameters(), 1e-5), torch.amp.GradScaler("cuda", 1024)
    for x in torch.randn(STEPS, *((4, 32) if size == "large" else (2, 4)), width).cuda():
        started = time.process_time()
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = nn.functional.mse_loss(model(x), x)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        torch.cuda.synchronize()
        times.append(time.process_time() - started)
    sys.median_step = statistics.median(times)


def measure(size, variant):
    if variant.startswith("run"):
        with contextlib.ExitStack() as undo, contextlib.redirect_stderr(io.StringIO()):
            if crash := run(
                Script(__file__, (size, "--train")), MAP, "--catch" in variant, False, None, sys.exit, undo.callback
            ):
                raise crash
    else:
        with as_on_a_gpu(None):
            train(size, by_hand=True)
    return sys.median_step


if __name__ == "__main__" and "--train" in sys.argv:
    train(sys.argv[1], by_hand=False)
elif __name__ == "__main__":
    for size in sys.argv[1:] or SIZES:
        orders = itertools.islice(itertools.cycle(itertools.permutations(VARIANTS)), 0, 5 * ROUNDS, 5)
        rounds = [{variant: measure(size, variant) for variant in order} for order in orders]
        for variant in VARIANTS:
            ratio = statistics.median(one[variant] / one["by hand"] for one in rounds)
            median = 1000 * statistics.median(one[variant] for one in rounds)
            print(f"{size:6} {variant:18} {median:6.1f} ms  {ratio - 1:+.2%}")
