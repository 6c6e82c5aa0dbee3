"""Makes a Workload of tapes, so that `scan` and `tune` run a script's steps like any others."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp16doctor.identity import IdentitySet
from fp16doctor.launch.script import Script
from fp16doctor.listeners.capture.tape import Tape
from fp16doctor.loop.models import Models, as_one_model
from fp16doctor.runtime import roles
from fp16doctor.torch_support.tensors import has_values
from fp16doctor.workload import model_file
from fp16doctor.workload.workload import Workload

# Frozen weights may still change, as an EMA teacher's do. Above this size they are taken for a fixed pretrained base.
_MOST_FROZEN_BYTES = 2**26

Surroundings = Callable[[], contextlib.AbstractContextManager[None]]


def models_of(tapes: Sequence[Tape]) -> list[nn.Module]:
    return list(IdentitySet(model for tape in tapes for model in tape.models))


def device_of(tapes: Sequence[Tape]) -> torch.device:
    """The device of the tapes' weights, preferring trainable ones and then those on a GPU."""
    weights = [weight for tape in tapes for weight in tape.weights]
    return max(weights, key=lambda weight: (weight.requires_grad, weight.device.type == "cuda")).device


def weights_that_move(model: nn.Module) -> list[Tensor]:
    """The weights that may change between steps: the trainable ones, and the frozen ones if they are small."""
    weights: list[Tensor] = [weight for weight in model.parameters() if has_values(weight) or weight.is_complex()]
    frozen = sum(weight.nbytes for weight in weights if not weight.requires_grad)
    return [weight for weight in weights if weight.requires_grad or frozen <= _MOST_FROZEN_BYTES]


def has_fp16_weights(model: nn.Module) -> bool:
    return any(weight.dtype == torch.float16 for weight in model.parameters())


def has_precision_map(tapes: Sequence[Tape]) -> bool:
    """Whether a precision map is in force on any model that these tapes call."""
    return any(roles.is_governed(module) for model in models_of(tapes) for module in model.modules())


def first_failure(tapes: Sequence[Tape]) -> str | None:
    """The first reason why one of these tapes cannot be replayed, or None if all can."""
    return next((tape.failure for tape in tapes if tape.failure), None)


def workload_of(
    tapes: Sequence[Tape],
    models: Models,
    surroundings: Surroundings,
    honours_blocks: bool,
    trained: IdentitySet[Tensor] | None = None,
) -> Workload:
    """A Workload whose batches are the tapes, and whose loss function replays one.

    Args:
        honours_blocks: Whether autocast is on only where the script had an FP16 block open.
        trained: The weights that get gradients. None for inference, where tapes give outputs and no loss.
    """
    model = as_one_model({models.prefix_of(model): model for model in models_of(tapes)})
    device = device_of(tapes)
    for tape in tapes:
        tape.settle()

    def build_model() -> nn.Module:
        # A GAN may have been stopped with one of its models frozen.
        for weight in trained or ():
            weight.requires_grad_()
        return model

    def replay(_: nn.Module, tape: Tape) -> Any:
        return tape.replay(device.type, honours_blocks)

    workload = Workload("", build_model, lambda: tapes, replay, device=str(device), surroundings=surroundings)
    trains = workload.trains if trained is None else trained.__contains__
    inside = IdentitySet[Tensor](model.parameters())
    loose = tuple(weight for weight in trained or () if weight not in inside)
    return dataclasses.replace(
        workload, is_captured=True, is_inference=trained is None, trains=trains, loose_weights=loose
    )


def of_script(workload: Workload, script: Script) -> Workload:
    """A copy of the workload with the script's name, command and source files."""
    path = script.path()
    files = tuple(sorted({path, *model_file.local_files(path.parent)}))
    return dataclasses.replace(workload, source=str(script), files=files, script=script.command())
