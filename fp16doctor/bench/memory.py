"""A step's peak memory on a CPU, which has no allocator statistics: the bytes of all live tensors."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fp16doctor.torch_support import private
from fp16doctor.torch_support.trees import tensors_in


class MemoryMeter(private.TorchDispatchMode):
    """Follows the bytes of all live tensors op by op, since a CPU has no allocator statistics."""

    def __init__(self, existing: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak = self._live = 0
        self._known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._count(existing)

    def __torch_dispatch__(self, op: private.Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self._count(tensors_in((args, result)))
        return result

    def _count(self, tensors: Iterable[Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided):
            if storage not in self._known:
                self._known.add(storage)
                self._live += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self._live)

    def _release(self, size: int) -> None:
        self._live -= size
