"""How `export`'s time grows with a model's depth, and how much memory it takes beside the model.

python benchmarks/export_cost.py time
python benchmarks/export_cost.py memory
"""

import itertools
import resource
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import torch
from transformers import Gemma3ForCausalLM, Gemma3TextConfig

from fp16doctor.export import exporter
from fp16doctor.replay.step_runner import Settings
from fp16doctor.workload.workload import Workload


def gemma(layers, width):
    """With random weights, and a residual stream that overflows from the second layer on."""
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = Gemma3ForCausalLM(Gemma3TextConfig(vocab_size=512, initializer_range=0.1, **sizes, **heads))
    model.model.layers[1].post_feedforward_layernorm.weight.data.fill_(50_000.0)
    return model


def seconds_by_stage(build, steps=8):
    def batches():
        while True:
            yield torch.randint(3, 512, (2, 16))

    marks = []
    workload = Workload("gemma", build, batches, None, infer=lambda model, tokens: model(input_ids=tokens).logits)
    with tempfile.TemporaryDirectory() as out:
        result = exporter.export(
            workload, Settings(steps), Path(out), lambda stage, *_: marks.append((stage, time.process_time()))
        )
    if not result.exponents:
        raise SystemExit(f"Nothing was folded: {result.obstacle}")
    seconds = Counter()
    for (stage, start), (_, end) in itertools.pairwise([*marks, ("", time.process_time())]):
        seconds[stage] += end - start
    return seconds


def times():
    seconds_by_stage(lambda: gemma(2, 64), steps=1)
    print("layers  solving  tracing and solving  the whole export  (CPU seconds, and times those of 8 layers)")
    first = None
    for layers in (8, 32, 80):
        seconds = seconds_by_stage(lambda layers=layers: gemma(layers, 64))
        row = [seconds["Solving"], seconds["Solving"] + seconds["Tracing"], seconds.total()]
        first = first or row
        print(f"{layers:6}", *(f"{one:7.2f} ({one / base:4.1f}×)" for one, base in zip(row, first, strict=True)))


def memory():
    seconds_by_stage(lambda: gemma(2, 64), steps=1)
    before, sizes = psutil.Process().memory_info().rss, []

    def build():
        model = gemma(24, 1280)
        sizes.append(sum(weight.nbytes for weight in model.parameters()))
        return model

    seconds_by_stage(build, steps=1)
    grown = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(f"A model of {sizes[0] / 1e6:,.0f} MB: the process grew by {grown / sizes[0]:.2f}× that at its peak.")


if __name__ == "__main__":
    {"time": times, "memory": memory}[sys.argv[1]]()
