"""A training step, however the user described it."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class Workload:
    """How to build the model, draw batches and compute the loss. `source` names it in reports."""

    source: str
    build_model: Callable[[], nn.Module]
    batches: Callable[..., Iterable[Any]]
    loss: Callable[[Any, Any], torch.Tensor]
    build_optimizer: Callable[[Any], torch.optim.Optimizer] | None = None
    # What was made up, in words for the report.
    caveats: tuple[str, ...] = ()
    # A study is tied to these.
    files: tuple[Path, ...] = ()
    # The caller keeps the model, so its weights must be put back.
    borrowed: bool = False
    # In inference mode it takes the place of `loss`, and returns the tensors to compare.
    infer: Callable[[Any, Any], Any] | None = None
    # The rest is for steps captured from a loop, which run only on the loop's own device and in its surroundings.
    is_captured: bool = False
    device: str | None = None
    surroundings: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    # False for a weight that asks for a gradient and never gets one, as those of a reference model do.
    trains: Callable[[torch.Tensor], bool] = lambda _: True
    # What trains and belongs to no model, such as a soft prompt or a temperature.
    loose_weights: tuple[Any, ...] = ()
    needs_amp: bool = False
    # Whether `loss` gives outputs to compare, whatever the mode in which the weights are stored.
    is_inference: bool = False
    # The modules that the script itself keeps in FP32, among others in FP16.
    kept_in_fp32: tuple[str, ...] = ()
    # Gives the model the weights that it had when it met this batch.
    go_to: Callable[[Any], None] = lambda _: None
    # Where the script's own scaler starts, which is 1 if it has none.
    starting_scale: float | None = None
    # A script with its arguments, as a shell takes them.
    script: str | None = None
