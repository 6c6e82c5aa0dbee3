"""What a scanned batch costs beside a plain FP32 step and two other debuggers, on distilgpt2 with 4 × 128 tokens.

Each row runs in a fresh process, so that its peak memory is its own.
"""

import contextlib
import itertools
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import nn

from fp16doctor.replay.step_runner import Settings
from fp16doctor.scanning.scan import profile
from fp16doctor.workload.workload import Workload


def gpt2():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokens = [torch.randint(50257, (4, 128)) for _ in range(32)]
    return Workload("distilgpt2", lambda: model, lambda: tokens, lambda model, x: model(x, labels=x).loss)


def encoder(layers):
    model = nn.Sequential(*(nn.TransformerEncoderLayer(128, 4, 512, norm_first=True) for _ in range(layers)))
    batches = list(torch.randn(8, 32, 4, 128))
    return Workload("encoder", lambda: model, lambda: batches, lambda model, x: (model(x) - x).square().mean())


def plain_steps(workload, steps, tool):
    model = workload.build_model()
    if tool == "DebugUnderflowOverflow":
        from transformers.debug_utils import DebugUnderflowOverflow

        DebugUnderflowOverflow(model)
    with torch.autograd.set_detect_anomaly(True) if tool == "detect_anomaly" else contextlib.nullcontext():
        for batch in itertools.islice(workload.batches(), steps):
            model.zero_grad()
            workload.loss(model, batch).backward()
    if tool == "DebugUnderflowOverflow":
        # It has no way of its own to take its hooks off.
        for module in model.modules():
            module._forward_hooks.clear()


def seconds_a_batch(workload, steps, tool):
    started = time.process_time()
    if tool == "scan":
        profile(workload, Settings(steps, device="cpu"), None, "autocast")
    else:
        plain_steps(workload, steps, tool)
    return (time.process_time() - started) / steps


def measure(tool, steps, layers=None):
    """Seconds a batch, those of plain steps just before and after, and the process's peak megabytes."""
    torch.manual_seed(0)
    workload = encoder(layers) if layers else gpt2()
    plain_steps(workload, 1, "warm-up")
    plain = (max(steps // 2, 2), "plain")
    before, seconds, after = (seconds_a_batch(workload, *run) for run in (plain, (steps, tool), plain))
    return seconds, (before + after) / 2, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def isolated(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *arguments).result()


if __name__ == "__main__":
    rows = [("FP32 step", 2), ("detect_anomaly", 3), ("DebugUnderflowOverflow", 3), ("scan", 4)]
    # The headline figure is taken three times, since a machine's speed drifts.
    rows += [("scan", 16)] * 3
    results = [isolated(*row) for row in rows]
    for (tool, steps), (seconds, plain, megabytes) in zip(rows, results, strict=True):
        memory = f"{megabytes:6.0f} MB {megabytes / results[0][2]:5.2f}×"
        print(f"{tool:24} {steps:2} steps  {seconds:5.2f} s {seconds / plain:5.2f}×  {memory}")
    few, many = (isolated("scan", 8, layers)[0] for layers in (10, 100))
    print(f"10 layers {few:.2f} s, 100 layers {many:.2f} s: {many / few:.1f}×")
