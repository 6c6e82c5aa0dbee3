"""Hands a step's gradients to a real scaler, which refuses some that are perfectly finite."""

import torch
from torch import Tensor

from fp16doctor.analysis.exceptions import one_line
from fp16doctor.errors import reraise_if_not_numerical
from fp16doctor.records.profile import Signal, Site
from fp16doctor.replay.step_runner import StepRunner


class _IdleOptimizer(torch.optim.Optimizer):
    """Gives a scaler the gradients, and leaves the weights alone."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__(weights, {})

    def step(self) -> None:  # type: ignore[override]
        pass


def refused_by_stock_scaler(runner: StepRunner) -> list[Signal]:
    """Unscale and check the gradients that the model holds, as `GradScaler.step` does. At a scale of 1 they stay."""
    if _scaler_error(list(runner.weights.values()), runner.device) is not None:
        for name, weight in runner.weights.items():
            if (refusal := _scaler_error([weight], runner.device)) is not None:
                values = {"parameter": name, "dtype": str(weight.dtype), "exception": one_line(refusal)}
                return [Signal("scaler-refuses", Site(module=name.rpartition(".")[0]), values, "optimizer")]
    return _refused_before_widening(runner)


def bfloat16_refusal(error: Exception | None, weights: list[Tensor], site: Site) -> list[Signal]:
    """The signal for a scaler's exception, if it is the one that CUDA raises for these weights' bfloat16 gradients."""
    count = sum(weight.dtype == torch.bfloat16 for weight in weights)
    is_refusal = count and "unscale" in str(error) and "BFloat16" in str(error)
    return [Signal("bfloat16-parameters", site, {"count": count}, "optimizer")] if is_refusal else []


def _refused_before_widening(runner: StepRunner) -> list[Signal]:
    """Try the scaler on a stand-in for trainable bfloat16 weights, which the runner has widened."""
    names = [name for name, dtype in runner.trainable_in_half.items() if dtype == torch.bfloat16]
    if not names:
        return []
    stand_in = torch.zeros(1, dtype=torch.bfloat16, device=runner.device)
    stand_in.grad = torch.zeros_like(stand_in)
    error = _scaler_error([stand_in], runner.device)
    return bfloat16_refusal(error, [stand_in] * len(names), Site(module=names[0].rpartition(".")[0]))


def _scaler_error(weights: list[Tensor], device: torch.device) -> Exception | None:
    if all(weight.grad is None for weight in weights):
        return None
    scaler = torch.amp.GradScaler(device.type, init_scale=1.0)
    scaler.scale(torch.ones((), device=device))
    try:
        scaler.step(_IdleOptimizer(weights))
        scaler.update()
    except (RuntimeError, ValueError) as error:
        reraise_if_not_numerical(error)
        return error
    return None
