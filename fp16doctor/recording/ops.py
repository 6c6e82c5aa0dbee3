"""The base of every op recorder: which ops are worth a look, and where each one came from."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp16doctor.loop import points
from fp16doctor.recording import replicas
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.records.op_kinds import PRODUCTS
from fp16doctor.records.profile import Site
from fp16doctor.torch_support import private, random_draws
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.tensors import has_values
from fp16doctor.torch_support.trees import tensors_in

# They give memory that nothing has written yet, or only rename a tensor.
_NO_VALUES = ("empty", "new_empty", "resize", "set_", "lift_fresh", "detach", "_local_scalar")
# On a GPU, NaN trips a device assert in these, which ends the CUDA context, and with it any diagnosis.
_ASSERTING = (torch.ops.aten.binary_cross_entropy.default, torch.ops.aten.multinomial.default)


class OpInfo(NamedTuple):
    """What a recorder needs to know of an op, worked out once."""

    # The ATen name, without the underscore of the in-place form.
    name: str
    computes: bool
    is_view: bool
    mutates: bool
    sampler: bool
    # Running it a second time would advance a generator or a running statistic.
    once_only: bool


@functools.cache
def describe(op: Op) -> OpInfo:
    name = op.overloadpacket.__name__
    is_view = op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view"
    is_known = op.namespace == "aten" or (op.namespace == "bitsandbytes" and name in PRODUCTS)
    computes = is_known and not (is_view or name.startswith(_NO_VALUES))
    once_only = torch.Tag.nondeterministic_seeded in op.tags or "batch_norm" in name
    return OpInfo(
        name.removesuffix("_"), computes, is_view, private.mutates(op), name in random_draws.SAMPLERS, once_only
    )


def first_output(result: Any) -> Any:
    return result[0] if isinstance(result, (tuple, list)) and result else result


def float_inputs(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    return [tensor for tensor in tensors_in((args, kwargs)) if has_values(tensor)]


@contextlib.contextmanager
def eager() -> Iterator[None]:
    """Run compiled, scripted and DataParallel code eagerly on this thread, where a recorder can see its ops."""
    with (
        warnings.catch_warnings(),
        torch.compiler.set_stance("force_eager"),
        torch.jit.optimized_execution(False),  # type: ignore[attr-defined]
        replicas.in_turn(),
        # `torch.cond` has no gradient unless it is compiled.
        points.COND.around(lambda _, test, then, otherwise, inputs: (then if test else otherwise)(*inputs)),
    ):
        # The extra hook call that it warns of is for a wrapper that no tracker knows.
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
        yield


def _raise_if_nan(op: Op, probabilities: Tensor) -> None:
    with private.without_modes():
        if probabilities.isnan().any():
            raise RuntimeError(f"{op.overloadpacket.__name__} was given NaN as a probability")


class OpRecorder(private.TorchDispatchMode):
    """Passes every op that computes values to `record`, which must run it."""

    supports_higher_order_operators = True
    draws_in_fp32 = True

    def __init__(self, tracker: ModuleTracker, equal_draws: bool = True) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tracker = tracker
        self.phase = "forward"
        self._equal_draws = equal_draws and self.draws_in_fp32

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _ASSERTING and not types:
            _raise_if_nan(op, args[0])
        # Under `inference_mode` an op such as `linear` or `to` arrives whole, and not as the ops that it is made of.
        if torch.is_inference_mode_enabled() and not types and private.is_operator(op) and private.is_composite(op):
            with self:
                return private.run_as_parts(op, args, kwargs or {})
        # A tensor subclass, such as FSDP's, answers for itself.
        if types or not private.is_operator(op) or not self.wants(op, info := describe(op)):
            return op(*args, **(kwargs or {}))
        return self.record(op, info, args, kwargs or {})

    def wants(self, op: Op, info: OpInfo) -> bool:
        """Whether this op goes to `record`."""
        return info.computes

    def record(self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run the op, note what is of interest, and give its result."""
        return self.run(op, info, args, kwargs)

    def run(self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run the op. Random values are drawn in FP32, so that both precisions get the same ones."""
        if info.sampler and self._equal_draws:
            return random_draws.draw_in_fp32(op, args, kwargs)
        return op(*args, **kwargs)

    @property
    def recomputing(self) -> bool:
        """Whether a checkpoint is running its forward again."""
        return self.phase == "backward" and torch.is_grad_enabled()

    def site(self, info: OpInfo) -> Site:
        return self.tracker.site(info.name)
