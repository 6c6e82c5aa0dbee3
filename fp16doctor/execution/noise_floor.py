"""How far the step's results move under changes that are as small as FP16's own rounding."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fp16doctor.analysis.errors_from_fp32 import GradientErrors
from fp16doctor.analysis.thresholds import FEW_VALUES
from fp16doctor.errors import user_code
from fp16doctor.execution.step import StepSnapshot
from fp16doctor.execution.step_runner import StepRunner
from fp16doctor.formats import FP16
from fp16doctor.records.facts import SquaredNorms
from fp16doctor.torch_support.tensors import has_values
from fp16doctor.torch_support.trees import measurable_in


def noise_floors(runner: StepRunner, snapshot: StepSnapshot, runs: int = 1) -> GradientErrors:
    """The errors of an FP32 run in which each weight moves by one FP16 step, up or down: the worst of `runs`."""
    while len(snapshot.noise_floors) < runs:
        seed = hash((snapshot.step, len(snapshot.noise_floors))) % 2**32
        snapshot.noise_floors.append(_nudged_run(runner, snapshot, seed))
    worst: dict[str, SquaredNorms] = {}
    for norms in snapshot.noise_floors[:runs]:
        worst |= {name: max(new, worst.get(name, new)) for name, new in norms.items()}
    return GradientErrors(worst)


@contextlib.contextmanager
def swapped(weights: list[nn.Parameter], values: list[Tensor]) -> Iterator[None]:
    originals = [weight.data for weight in weights]
    try:
        for weight, value in zip(weights, values, strict=True):
            weight.data = value
        yield
    finally:
        for weight, original in zip(weights, originals, strict=True):
            weight.data = original


def _nudged_run(runner: StepRunner, snapshot: StepSnapshot, seed: int) -> dict[str, SquaredNorms]:
    generator = torch.Generator(runner.device).manual_seed(seed)
    weights = [weight for weight in runner.model.parameters() if has_values(weight)]
    with (
        runner.step(snapshot, listeners=[functools.partial(_blur_gradients, generator)]) as step,
        swapped(weights, [_nudged(weight.data, generator) for weight in weights]),
        user_code("loss()"),
    ):
        step.run()
    errors = runner.errors_from(snapshot)
    return errors.norms if errors else {}


def _nudged(values: Tensor, generator: torch.Generator) -> Tensor:
    factors = torch.empty_like(values).bernoulli_(0.5, generator=generator)
    return factors.mul_(2 * FP16.spacing).add_(1 - FP16.spacing).mul_(values)


def _blur_gradients(generator: torch.Generator, name: str, module: nn.Module, output: Any) -> None:
    """A small parameter's gradient can be a sum that nearly cancels, which only the terms' own rounding disturbs."""

    def blurred(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or not has_values(gradient) or gradient.device.type != generator.device.type:
            return gradient
        return gradient * torch.empty_like(gradient).uniform_(
            1 - FP16.spacing / 2, 1 + FP16.spacing / 2, generator=generator
        )

    weights = list(module.parameters(recurse=False))
    if weights and min(weight.numel() for weight in weights) <= FEW_VALUES:
        for tensor in measurable_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(blurred)
