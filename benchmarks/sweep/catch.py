"""Trains each configuration of the sweep from too high a loss scale, with catch and without, and compares the runs.

    python -m benchmarks.sweep.catch [FILTER...]

The exit status is 1 if catch promotes anything, or changes a scale, a skip or a weight, in a model that trains.
"""

import sys
import warnings

import torch

import fp16doctor
from benchmarks.sweep.__main__ import all_configurations
from benchmarks.sweep.configuration import Configuration, seed_everything
from benchmarks.sweep.labels import load_labels

STEPS = 24
# It overflows in the first steps, and then again after every few good ones.
SCALER = {"init_scale": 2**22, "growth_interval": 4}


def train(configuration: Configuration, catch: bool) -> tuple[dict[str, float], list[torch.Tensor]]:
    model, batches = configuration.build(0)
    optimizer = torch.optim.AdamW(model.parameters(), configuration.learning_rate)
    precision = fp16doctor.apply(model, {"schema": 1, "scaler": SCALER}, catch=catch, emulate_cuda=True)
    seed_everything(1)
    for step in range(STEPS):
        optimizer.zero_grad()
        with precision.autocast():
            loss = configuration.loss(model, batches[step % len(batches)])
        precision.scaler.scale(loss).backward()
        precision.scaler.step(optimizer)
        precision.scaler.update()
    precision.remove()
    return precision.stats(), [*model.parameters(), *model.buffers(), torch.get_rng_state()]


def main(filters: list[str]) -> int:
    warnings.simplefilter("ignore")
    labels, count, differing = load_labels(), 0, 0
    for configuration in all_configurations():
        if labels[configuration.name].label == "trains" and any(text in configuration.name for text in filters):
            (wanted, wanted_tensors), (stats, tensors) = train(configuration, False), train(configuration, True)
            is_same = stats == wanted and all(map(torch.equal, tensors, wanted_tensors))
            count, differing = count + 1, differing + (not is_same)
            print(f"{configuration.name:<40} {'same' if is_same else f'DIFFERS from {wanted}:'} {stats}", flush=True)
    print(f"{differing} of {count} differ")
    return int(differing > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or [""]))
