"""What the sweep needs to know about one model."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

# One for each step of a default scan.
BATCH_COUNT = 8


@dataclass(frozen=True)
class Configuration:
    """A randomly initialised model, its synthetic data and its loss.

    `build_model` and `make_batch` draw from the global random generators, which `build` seeds. `learning_rate` is
    AdamW's in the training runs that give the label; a scan does not use it.
    """

    name: str
    build_model: Callable[[], nn.Module]
    make_batch: Callable[[], Any]
    loss: Callable[[Any, Any], torch.Tensor]
    learning_rate: float = 1e-3

    def make_batches(self) -> list[Any]:
        return [self.make_batch() for _ in range(BATCH_COUNT)]

    def build(self, seed: int) -> tuple[nn.Module, list[Any]]:
        """A new model in train mode, and new batches. The same seed gives the same values."""
        seed_everything(seed)
        return self.build_model().train(), self.make_batches()


def seed_everything(seed: int) -> None:
    """Seed Python and NumPy as well as PyTorch: SpecAugment and timm's Mixup draw from NumPy."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
