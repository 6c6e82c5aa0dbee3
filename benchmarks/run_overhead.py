"""A script under `fp16doctor run`, beside the same script with the same FP32 regions written by hand.

`run` holds a whole process, so each variant is a fork of its own. They take turns step by step on one core, and each
step's CPU time is divided by that of the hand-written step beside it. A second hand-written run shows the noise.

Usage: run_overhead.py [small] [large]
"""

import contextlib
import importlib
import io
import multiprocessing
import os
import random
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
# Each round has new processes, since the speed of one depends a little on where its memory lies.
ROUNDS, STEPS = 5, 100
VARIANTS = ("by hand", "by hand again", "run --map", "run --map --catch")


class ByHand(nn.Linear):
    def forward(self, x):
        with torch.autocast("cuda", enabled=False):
            return super().forward(x.float())


def train(size, by_hand):
    """The script. It finds its end of a pipe in `sys`, the one namespace that it shares with the benchmark."""
    torch.manual_seed(0)
    width, depth = SIZES[size]
    layers = [nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True) for _ in range(depth)]
    model = nn.Sequential(*layers).cuda()
    for name in WIDE if by_hand else ():
        model.get_submodule(name).__class__ = ByHand
    optimizer, scaler = torch.optim.AdamW(model.parameters(), 1e-5), torch.amp.GradScaler("cuda", 1024)
    for x in torch.randn(STEPS, *((4, 32) if size == "large" else (2, 4)), width).cuda():
        sys.turns.recv()
        started = time.process_time()
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = nn.functional.mse_loss(model(x), x)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        torch.cuda.synchronize()
        sys.turns.send(time.process_time() - started)


def be(variant, size, turns):
    sys.turns = turns
    if not variant.startswith("run"):
        with as_on_a_gpu(None):
            train(size, by_hand=True)
        return
    script = Script(__file__, (size, "--train"))
    with contextlib.redirect_stderr(io.StringIO()):
        crash = run(script, MAP, "--catch" in variant, False, None, sys.exit, lambda _: None)
    if crash:
        raise crash


def one_round(size):
    """The CPU time of each variant's steps."""
    context, pipes, processes = multiprocessing.get_context("fork"), {}, []
    for variant in VARIANTS:
        pipes[variant], theirs = context.Pipe()
        processes.append(context.Process(target=be, args=(variant, size, theirs)))
        processes[-1].start()
        theirs.close()
    times = {variant: [] for variant in VARIANTS}
    for _ in range(STEPS):
        for variant in random.sample(VARIANTS, len(VARIANTS)):
            pipes[variant].send(None)
            times[variant].append(pipes[variant].recv())
    for process in processes:
        process.join()
    return times


def report(size):
    rounds = [one_round(size) for _ in range(ROUNDS)]
    for variant in VARIANTS:
        pairs = [zip(one[variant], one["by hand"], strict=True) for one in rounds]
        extra = sorted(statistics.median(mine / theirs for mine, theirs in steps) - 1 for steps in pairs)
        step = 1000 * statistics.median(seconds for one in rounds for seconds in one[variant])
        spread = f"rounds from {extra[0]:+.1%} to {extra[-1]:+.1%}"
        print(f"{size:6} {variant:18} {step:6.1f} ms  {statistics.median(extra):+.1%}  ({spread})")


if __name__ == "__main__" and "--train" in sys.argv:
    train(sys.argv[1], by_hand=False)
elif __name__ == "__main__":
    # Every optimizer imports this, which takes seconds.
    importlib.import_module("torch._dynamo")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for size in sys.argv[1:] or SIZES:
        report(size)
