"""Normalisation statistics, which a bad forward pass poisons even though its step is skipped."""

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

    def are_poisoned(self) -> bool:
        return not all(bool(buffer.isfinite().all()) for buffer in self._live)

    def restore(self) -> None:
        # Through `.data`, so that a graph that is still to be differentiated stays valid.
        private.copy_all([buffer.data for buffer in self._live], self._saved)
