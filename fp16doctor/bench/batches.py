"""The user's batch, at another size."""

import inspect
import statistics
import time
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from fp16doctor.errors import InputError
from fp16doctor.replay.step_runner import StepRunner
from fp16doctor.torch_support.trees import map_tensors, tensors_in

_TIMED_BATCHES = 4


def takes_size(runner: StepRunner) -> bool:
    """Whether the user's `batches()` has a `batch_size` argument."""
    return "batch_size" in inspect.signature(runner.workload.batches).parameters


def size_of(batch: Any) -> int:
    """A batch's size, taken to be the commonest first dimension of its tensors."""
    sizes = Counter(len(tensor) for tensor in tensors_in(batch) if tensor.dim())
    if not sizes:
        raise InputError("The batch has no tensor to resize. Give batches() a batch_size argument.")
    return sizes.most_common(1)[0][0]


def resized(batch: Any, size: int) -> Any:
    """The batch with its samples repeated or cut to `size`. Tensors of another first dimension stay as they are."""
    own = size_of(batch)

    def resize(tensor: Tensor) -> Tensor:
        return tensor[torch.arange(size, device=tensor.device) % own] if tensor.dim() and len(tensor) == own else tensor

    return map_tensors(resize, batch)


def of_size(runner: StepRunner, size: int) -> tuple[Any, float]:
    """A batch, and the milliseconds that it takes to make one."""
    direct = takes_size(runner)
    stream = runner.endless_batches(batch_size=size) if direct else runner.endless_batches()
    batch, times = next(stream), []
    for _ in range(_TIMED_BATCHES):
        started = time.perf_counter()
        next(stream)
        times.append(1000 * (time.perf_counter() - started))
    if direct:
        return batch, statistics.median(times)
    return resized(batch, size), statistics.median(times) * size / size_of(batch)
