"""A training step, however the user described it."""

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
