"""Measures the noise floor: how far a step's results move under changes as small as FP16's rounding."""

import contextlib
import functools
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fp16doctor.analysis.errors_from_fp32 import GradientErrors
from fp16doctor.errors import user_code
from fp16doctor.formats import HALF
from fp16doctor.records.facts import SquaredNorms
from fp16doctor.replay.step import StepSnapshot
from fp16doctor.replay.step_runner import StepRunner
from fp16doctor.torch_support.tensors import has_values
from fp16doctor.torch_support.trees import measurable_in


def noise_floors(runner: StepRunner, snapshot: StepSnapshot, runs: int = 1) -> GradientErrors:
    """The errors of an FP32 run in which each weight moves up or down by one 16-bit step: the worst of `runs`."""
    while len(snapshot.noise_floors) < runs:
        seed = hash((snapshot.step, len(snapshot.noise_floors))) % 2**32
        snapshot.noise_floors.append(_nudged_run(runner, snapshot, seed))
    worst: dict[str, SquaredNorms] = {}
    for norms in snapshot.noise_floors[:runs]:
        worst |= {name: max(new, worst.get(name, new)) for name, new in norms.items()}
    return GradientErrors(worst)


@contextlib.contextmanager
def swapped(weights: list[nn.Parameter], values: list[Tensor]) -> Iterator[None]:
    """Give the weights these values for the length of the block."""
    originals = [weight.data for weight in weights]
    try:
        for weight, value in zip(weights, values, strict=True):
            weight.data = value
        yield
    finally:
        for weight, original in zip(weights, originals, strict=True):
            weight.data = original


def _nudged_run(runner: StepRunner, snapshot: StepSnapshot, seed: int) -> dict[str, SquaredNorms]:
    generator = functools.cache(lambda device: torch.Generator(device).manual_seed(seed))
    shift = random.Random(seed).uniform(1, 2)
    weights = [weight for weight in runner.weights.values() if has_values(weight)]
    with (
        runner.step(snapshot, listeners=[functools.partial(_round_gradients, shift)]) as step,
        swapped(weights, [_nudged(weight.data, generator(weight.device)) for weight in weights]),
        _frozen_outputs_nudged(runner, seed),
        user_code("loss()"),
    ):
        step.run()
    errors = runner.errors_from(snapshot)
    return errors.norms if errors else {}


@contextlib.contextmanager
def _frozen_outputs_nudged(runner: StepRunner, seed: int) -> Iterator[None]:
    """Nudge the outputs of frozen layers, since nudging their weights would take a copy of them.

    An offset that the values share is not nudged: digits that are lost to one are a fault, and no noise.
    """

    def nudge(number: int, module: nn.Module, args: Any, output: Any) -> Any:
        if not has_values(output):
            return output
        # Seeded anew, so that a checkpoint's recomputation is nudged alike.
        generator = torch.Generator(output.device).manual_seed(seed + number)
        values = output.detach()
        sizes = torch.minimum(values.abs(), (values - values.nanmedian()).abs()).nan_to_num(0.0, 0.0)
        return output + (_nudged(sizes, generator) - sizes)

    trained = set(runner.weights.values())
    with contextlib.ExitStack() as undo:
        for number, module in enumerate(runner.tracker.names):
            own = set(module.parameters(recurse=False))
            if own and own.isdisjoint(trained) and not isinstance(module, torch.jit.ScriptModule):
                undo.enter_context(module.register_forward_hook(functools.partial(nudge, number)))
        yield


def _nudged(values: Tensor, generator: torch.Generator) -> Tensor:
    # On a CPU this takes a third of the time of `bernoulli_`.
    factors = torch.empty_like(values).random_(2, generator=generator)
    return factors.mul_(2 * HALF.spacing).add_(1 - HALF.spacing).mul_(values)


def _round_gradients(shift: float, name: str, module: nn.Module, output: Any) -> None:
    """Round the gradient that reaches a layer to FP16's digits, though not to its range.

    A parameter's gradient can be a sum that nearly cancels, as that of a bias before a norm does. Only the rounding
    of its terms disturbs that. `shift` moves the grid, so that each run rounds differently.
    """

    def rounded(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or not has_values(gradient):
            return gradient
        # Veltkamp's splitting: the low bits are lost in a much larger number, which is then taken away again.
        shifted = gradient * shift
        large = shifted * (HALF.spacing / torch.finfo(gradient.dtype).eps + 1)
        return (large - (large - shifted)) / shift

    if next(module.parameters(recurse=False), None) is not None:
        for tensor in measurable_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(rounded)
