"""Running statistics, which a bad forward pass poisons even though its step is skipped."""

import torch
from torch import Tensor, nn

from fp16doctor.torch_support import private
from fp16doctor.torch_support.tensors import is_plain

# A larger buffer is a mask or a table, and would be dear to copy at every step.
MOST_VALUES = 2**16


class RunningStatistics:
    """Copies of the norm layers' statistics and of other small buffers, from the start of the last two steps.

    Two, since a call under `no_grad` may have poisoned them before the step is seen to start.
    """

    def __init__(self, model: nn.Module) -> None:
        self.places = [
            (module, name)
            for module in model.modules()
            for name, buffer in private.own_buffers(module).items()
            if _is_norm(module) or (is_plain(buffer) and buffer.is_floating_point() and buffer.numel() <= MOST_VALUES)
        ]
        self._latest: list[Tensor] = []
        self._earlier: list[Tensor] = []

    def save(self) -> None:
        """Copy the buffers with which a step begins."""
        if not self.places:
            return
        live = [buffer for _, buffer in self._live()]
        self._earlier, self._latest = self._latest, self._earlier
        with torch.no_grad(), private.without_modes():
            if _are_alike(live, self._latest):
                private.copy_all(self._latest, live)
            else:
                self._latest = [buffer.clone() for buffer in live]

    def restore(self, norms_too: bool) -> None:
        """Put back each value that has become non-finite, and with `norms_too` all that the norm layers hold."""
        live = self._live()
        if not _are_alike([buffer for _, buffer in live], self._latest):
            return
        earlier = self._earlier if _are_alike(self._earlier, self._latest) else self._latest
        for (module, buffer), latest, fallback in zip(live, self._latest, earlier, strict=True):
            saved = torch.where(latest.isfinite(), latest, fallback)
            if (norms_too and _is_norm(module)) or (saved.isfinite() & ~buffer.isfinite()).any():
                # Through `.data`, so that a graph that is still to be differentiated stays valid.
                buffer.data.copy_(saved)

    def _live(self) -> list[tuple[nn.Module, Tensor]]:
        buffers = ((module, getattr(module, name, None)) for module, name in self.places)
        return [
            (module, buffer) for module, buffer in buffers if buffer is not None and not nn.parameter.is_lazy(buffer)
        ]


def _is_norm(module: nn.Module) -> bool:
    return bool(getattr(module, "track_running_stats", False))


def _are_alike(first: list[Tensor], second: list[Tensor]) -> bool:
    """Whether the tensors match in shape, dtype and device. A model may be moved or cast, and a cache may grow."""
    return len(first) == len(second) and all(
        one.shape == other.shape and one.dtype == other.dtype and one.device == other.device
        for one, other in zip(first, second, strict=True)
    )
