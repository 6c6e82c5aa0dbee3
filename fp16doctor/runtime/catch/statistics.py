"""Normalisation statistics, which a bad forward pass poisons even though its step is skipped."""

import torch
from torch import Tensor, nn

from fp16doctor.torch_support import private


class RunningStatistics:
    def __init__(self, model: nn.Module) -> None:
        self._modules = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
        self._live: list[Tensor] = []
        self._saved: list[Tensor] = []

    def save(self) -> None:
        live = [each for module in self._modules for each in private.own_buffers(module).values() if each is not None]
        # Moving or converting a model replaces its buffers.
        if list(map(id, live)) == list(map(id, self._live)):
            private.copy_all(self._saved, live)
        else:
            self._live, self._saved = live, [each.detach().clone() for each in live]

    @torch.no_grad()
    def restore(self) -> None:
        private.copy_all(self._live, self._saved)
