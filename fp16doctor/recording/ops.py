"""The base of every op recorder: which ops are worth a look, and where each one came from."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.records.profile import Site
from fp16doctor.torch_support import private, random_draws
from fp16doctor.torch_support.private import Op

CASTS = frozenset({"_to_copy", "copy"})
PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "convolution"})
# They give memory that nothing has written yet, or only rename a tensor.
_NO_VALUES = ("empty", "new_empty", "_unsafe_view", "resize", "set_", "lift_fresh", "detach", "_local_scalar")


class OpInfo(NamedTuple):
    # Without the underscore of the in-place form.
    name: str
    computes: bool
    mutates: bool
    sampler: bool
    # Running it a second time would advance a generator or a running statistic.
    once_only: bool


@functools.cache
def describe(op: Op) -> OpInfo:
    name = op.overloadpacket.__name__
    in_place_view = torch.Tag.inplace_view in op.tags
    computes = op.namespace == "aten" and not (op.is_view or in_place_view or name.startswith(_NO_VALUES))
    once_only = torch.Tag.nondeterministic_seeded in op.tags or "batch_norm" in name
    return OpInfo(name.removesuffix("_"), computes, private.mutates(op), name in random_draws.SAMPLERS, once_only)


def has_values(value: Any) -> bool:
    """Whether this is an ordinary floating-point tensor that statistics can be taken of."""
    return (
        type(value) in (Tensor, torch.nn.Parameter)
        and value.is_floating_point()
        and value.layout == torch.strided
        and not (value.is_nested or value.is_meta)
        and value.numel() > 0
    )


def first_output(result: Any) -> Any:
    return result[0] if isinstance(result, (tuple, list)) and result else result


def storage_key(tensor: Tensor) -> torch.UntypedStorage:
    """The same for a tensor and all its views. As a weak key, it keeps no activation alive."""
    return tensor.untyped_storage()


def in_memory_order(tensor: Tensor) -> Tensor:
    """Reducing or flattening a transposed tensor would otherwise copy it first."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def extremes(tensor: Tensor) -> tuple[Tensor, Tensor]:
    low, high = torch.aminmax(in_memory_order(tensor))
    return low, high


def eager() -> Any:
    """Compiled code hides its ops from a recorder."""
    return torch.compiler.set_stance("force_eager")


class OpRecorder(private.TorchDispatchMode):
    """Passes every op that computes values to `record`, which must run it."""

    def __init__(self, tracker: ModuleTracker, equal_draws: bool = True) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tracker = tracker
        self.phase = "forward"
        self._equal_draws = equal_draws

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        info = describe(op)
        # A tensor subclass, such as FSDP's, answers for itself.
        if types or not info.computes:
            return op(*args, **(kwargs or {}))
        return self.record(op, info, args, kwargs or {})

    def record(self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.run(op, info, args, kwargs)

    def run(self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        if info.sampler and self._equal_draws:
            return random_draws.draw_in_fp32(op, args, kwargs)
        return op(*args, **kwargs)

    @property
    def recomputing(self) -> bool:
        """Whether a checkpoint is running its forward again."""
        return self.phase == "backward" and torch.is_grad_enabled()

    def site(self, info: OpInfo) -> Site:
        return self.tracker.site(info.name)
