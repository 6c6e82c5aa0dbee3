"""Measures whether a planted fault does harm, from plain backward passes. No scan has a say in the label.

A short training run cannot tell: it memorises its few batches even with one layer dead.
"""

import functools
from typing import Literal

import torch
from torch import Tensor

import fp16doctor
from benchmarks.sweep.configuration import Configuration, seed_everything
from benchmarks.sweep.planted import PLANTED_SEED

# A weight's gradient that is this far from FP32's, as a share of its length, is more wrong than right.
RUINED = 0.5
# Rounding alone moves some models' gradients almost as far, so the fault must also multiply the error by this.
WORSE_BY = 3.0
# The first of these at which the gradients are finite is used, as a scaler would find it.
SCALES = [2.0**exponent for exponent in range(16, -17, -4)]


def measure_harm(configuration: Configuration, planted: Configuration) -> Literal["fails", "unproved"]:
    """It fails if the first step is non-finite at every loss scale, or if the fault ruins some weight's gradient.

    Otherwise the harm is unproved: the layer may matter little, or the model's own noise may be as large.
    """
    with_fault, without = _gradient_errors(planted), _healthy_errors(configuration)
    if with_fault is None:
        return "fails"
    ruined = (error > max(RUINED, WORSE_BY * without[name]) for name, error in with_fault.items() if name in without)
    return "fails" if any(ruined) else "unproved"


@functools.lru_cache(maxsize=1)
def _healthy_errors(configuration: Configuration) -> dict[str, float]:
    return _gradient_errors(configuration) or {}


def _gradient_errors(configuration: Configuration) -> dict[str, float] | None:
    """How far each weight matrix's FP16 gradient is from FP32's on the first batch. None if no scale gives one."""
    model, batches = configuration.build(PLANTED_SEED)
    seed_everything(PLANTED_SEED)
    configuration.loss(model, batches[0]).backward()
    wanted = _gradients(model, 1.0)
    for scale in SCALES:
        model, batches = configuration.build(PLANTED_SEED)
        precision = fp16doctor.apply(model, emulate_cuda=True)
        seed_everything(PLANTED_SEED)
        try:
            with precision.autocast():
                loss = configuration.loss(model, batches[0])
            (loss.float() * scale).backward()
        except (AssertionError, RuntimeError, ValueError):
            # Some libraries check their predictions for NaN.
            return None
        finally:
            precision.remove()
        if not loss.isfinite():
            return None
        got = _gradients(model, scale)
        if all(gradient.isfinite().all() for gradient in got.values()):
            return {
                name: float((got.get(name, 0.0) - gradient).norm() / gradient.norm())
                for name, gradient in wanted.items()
                if gradient.any()
            }
    return None


def _gradients(model: torch.nn.Module, scale: float) -> dict[str, Tensor]:
    matrices = ((name, weight) for name, weight in model.named_parameters() if weight.dim() > 1)
    return {name: weight.grad.double() / scale for name, weight in matrices if weight.grad is not None}
