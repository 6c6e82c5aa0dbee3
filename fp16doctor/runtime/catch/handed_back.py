"""State that the loop carries, as in `output, hidden = model(x, hidden)`, once a bad step has poisoned it."""

import weakref
from typing import Any

import torch
from torch import Tensor

from fp16doctor.runtime.catch.carried import replacement_for
from fp16doctor.torch_support.tensors import has_values, storage_key
from fp16doctor.torch_support.trees import tensors_in

# The memory of a call's results. Held weakly, it keeps none of them alive, and `detach()` shares it.
Results = list[weakref.ref[torch.UntypedStorage]]


def results_of(output: Any) -> Results:
    """Weak references to the memory of each floating-point tensor in an output."""
    return [weakref.ref(storage_key(tensor)) for tensor in tensors_in(output) if has_values(tensor)]


class HandedBack:
    """Mends the results of a cured step that come back as arguments. `arguments` are those of its first call."""

    def __init__(self, arguments: Any, results: Results) -> None:
        self._before, self._results = list(tensors_in(arguments)), results

    def mend(self, arguments: Any) -> None:
        """Give each such argument, in place, the values that the cured step was given in its position."""
        now, results = list(tensors_in(arguments)), {result() for result in self._results}
        for at, tensor in enumerate(now):
            if has_values(tensor) and storage_key(tensor) in results:
                before: list[Tensor] = self._before[at : at + 1] if len(now) == len(self._before) else []
                good = replacement_for(tensor, [one.to(tensor) for one in before if one.shape == tensor.shape])
                if good is not None and 0 not in tensor.stride():
                    tensor.data.copy_(good.detach())
