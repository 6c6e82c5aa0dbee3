"""Normalisation statistics, which a bad forward pass poisons even though its step is skipped."""

import torch
from torch import Tensor, nn

from fp16doctor.torch_support import private


class RunningStatistics:
    """A copy of every normalisation layer's statistics from the start of the step."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
        self._live: list[Tensor] = []
        self._saved: list[Tensor] = []

    def save(self) -> None:
        live = [
            buffer for module in self._modules for buffer in private.own_buffers(module).values() if buffer is not None
        ]
        # Moving or converting a model replaces its buffers.
        if list(map(id, live)) == list(map(id, self._live)):
            private.copy_all(self._saved, live)
        else:
            self._live, self._saved = live, [buffer.detach().clone() for buffer in live]

    @torch.no_grad()
    def restore(self) -> None:
        private.copy_all(self._live, self._saved)
