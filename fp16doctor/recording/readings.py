"""Reads many numbers from the device at once, since each read makes the host wait for a GPU."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fp16doctor.torch_support import private

# A script that never ends a step, as in generation, must not queue for ever.
_MOST_WAITING = 50_000


def read(tensors: Sequence[Tensor]) -> list[float]:
    """The values of 0-dim tensors of any dtype, fetched with one read."""
    if not tensors:
        return []
    groups: dict[tuple[torch.dtype, torch.device], list[int]] = defaultdict(list)
    for position, tensor in enumerate(tensors):
        groups[tensor.dtype, tensor.device].append(position)
    with private.without_modes():
        stacks = [torch.stack([tensors[at].detach() for at in group]).double() for group in groups.values()]
        numbers = torch.cat([stack.to(stacks[0].device) for stack in stacks]).tolist()
    by_position = dict(zip((at for group in groups.values() for at in group), numbers, strict=True))
    return [by_position[position] for position in range(len(tensors))]


class Readings:
    """A queue of 0-dim tensors, each group with what to do once its values are known."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Sequence[Tensor], Callable[[list[float]], object]]] = []

    def later(self, tensors: Sequence[Tensor], then: Callable[[list[float]], object]) -> None:
        """Call `then` with the values of these tensors at the next `flush`."""
        self._waiting.append((tensors, then))
        if len(self._waiting) > _MOST_WAITING:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        numbers = iter(read([tensor for tensors, _ in waiting for tensor in tensors]))
        for tensors, then in waiting:
            then([next(numbers) for _ in tensors])
