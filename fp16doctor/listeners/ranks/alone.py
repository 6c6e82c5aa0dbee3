"""Lets a rank replay its steps by itself. Ranks need different replays, so a real collective would wait for ever."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fp16doctor.runtime.parallel import is_distributed
from fp16doctor.torch_support import private

SHARDED = "its weights are sharded among the ranks"
CAVEAT = "Where the step exchanges values among ranks, its replay took every rank's to be like this one's."


class _Count:
    """How many collectives have been answered in this process."""

    calls = 0


def collectives_so_far() -> int:
    """How many collectives `as_if_all_were_alike` has answered in this process."""
    return _Count.calls


@contextlib.contextmanager
def as_if_all_were_alike() -> Iterator[None]:
    """Make each collective return at once, with the result that it would have if every rank had this one's values."""
    if not is_distributed():
        yield
        return
    library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for name, answer in _ANSWERS.items():
            for key in ("CPU", "CUDA"):
                private.replace_kernel(library, name, functools.partial(_answered, name, answer), key)
    try:
        yield
    finally:
        private.unregister(library)


def _answered(name: str, answer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _Count.calls += 1
    with torch.no_grad():
        answer(*args)
    work = private.finished_work()
    return (args[0], work) if private.result_count(getattr(torch.ops.c10d, name).default) == 2 else work


def _reduce(tensors: list[Tensor], group: Any, operation: Any, *_: Any) -> None:
    if operation.op() == dist.ReduceOp.SUM.value:
        for tensor in tensors if tensors[0].dtype != torch.bool else ():
            tensor.mul_(private.process_group(group).size())


def _gather(outputs: list[list[Tensor]], inputs: list[Tensor], *_: Any) -> None:
    for copies, tensor in zip(outputs, inputs, strict=False):
        for copy in copies:
            _fill(copy, tensor)


def _reduce_scatter(outputs: list[Tensor], inputs: list[Any], group: Any, operation: Any, *_: Any) -> None:
    for output, parts in zip(outputs, inputs, strict=True):
        _fill(output, parts[private.process_group(group).rank()])
    _reduce(outputs, group, operation)


def _reduce_scatter_one(output: Tensor, tensor: Tensor, group: Any, operation: Any, *_: Any) -> None:
    _reduce_scatter([output], [tensor.chunk(private.process_group(group).size())], group, operation)


def _scatter(outputs: list[Tensor], inputs: list[list[Tensor]], group: Any, *_: Any) -> None:
    """Take this rank's part if it is the sender. Other ranks have no inputs, and get zeros."""
    for output, parts in itertools.zip_longest(outputs, inputs):
        _fill(output, parts[private.process_group(group).rank()] if parts else output.new_zeros(1))


def _all_to_all(outputs: list[Tensor], inputs: list[Tensor], group: Any, *_: Any) -> None:
    _gather([outputs], [inputs[private.process_group(group).rank()]])


def _fill(output: Tensor, tensor: Tensor, *_: Any) -> None:
    """Repeat `tensor` as often as `output` has room for."""
    if output.numel() and tensor.numel():
        output.copy_(tensor.flatten().repeat(-(-output.numel() // tensor.numel()))[: output.numel()].view_as(output))


def _unchanged(*_: Any) -> None:
    pass


_ANSWERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("allreduce_", "allreduce_coalesced_", "reduce_"), _reduce),
    **dict.fromkeys(("allgather_", "gather_"), _gather),
    **dict.fromkeys(("_allgather_base_", "alltoall_base_"), _fill),
    **dict.fromkeys(("broadcast_", "barrier"), _unchanged),
    "reduce_scatter_": _reduce_scatter,
    "_reduce_scatter_base_": _reduce_scatter_one,
    "scatter_": _scatter,
    "alltoall_": _all_to_all,
}
