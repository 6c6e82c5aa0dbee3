"""Keeps a run in FP32 whatever its code casts to, and notes where it could not."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fp16doctor.recording.ops import OpInfo, OpRecorder
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.records.op_kinds import PRODUCTS
from fp16doctor.records.profile import Site
from fp16doctor.torch_support import private
from fp16doctor.torch_support.full_precision import allows_tf32, without_tf32
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.tensors import HALF_DTYPES, is_plain, storage_key, widen
from fp16doctor.torch_support.trees import map_tensors, tensors_in
from fp16doctor.torch_support.wide_products import product_by_slices

# They pick a few rows of a table, which is cheaper to widen after than before.
_LOOKUPS = ("embedding", "index_select")


class Fp32Guard(OpRecorder):
    """Turns each cast to half precision into a copy, and widens half-precision operands one op at a time.

    It works below autograd, so the graph saves a frozen FP16 weight as it is, and no FP32 copy outlives its op.
    Without `widens` it only notes `half_sites`. `before_write` hears of each of `weights` that an op will overwrite.
    """

    def __init__(
        self,
        tracker: ModuleTracker,
        widens: bool,
        weights: Iterable[Tensor],
        before_write: Callable[[Tensor, Site], None],
    ) -> None:
        super().__init__(tracker)
        # The ops that gave a half-precision result all the same.
        self.half_sites: list[Site] = []
        self.saw_product = False
        self._widens, self._before_write = widens, before_write
        self._weights = {storage_key(weight): weight for weight in weights if is_plain(weight)}

    def wants(self, op: Op, info: OpInfo) -> bool:
        return not info.is_view

    def record(self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        self.saw_product = self.saw_product or info.name in PRODUCTS
        if info.mutates:
            self._warn_of_write(kwargs.get("out", args[0] if args else None), info)
        elif self._widens:
            if kwargs.get("dtype") in HALF_DTYPES:
                kwargs = kwargs | {"dtype": torch.float32}
            if _has_half(args):
                with private.without_modes():
                    if info.name in _LOOKUPS:
                        return widen(op(*args, **kwargs))
                    if (product := product_by_slices(info.name, args, kwargs)) is not None:
                        return product
                    args = map_tensors(widen, args)
        # The step's own code may have switched TF32 back on, as `cudnn.flags()` does by default.
        is_tf32 = getattr(next(iter(args), None), "is_cuda", False) and allows_tf32()
        with without_tf32(args[0].device) if is_tf32 else contextlib.nullcontext():
            result = op(*args, **kwargs)
        if info.computes and _has_half((result,)):
            self.half_sites.append(self.site(info))
        return result

    def _warn_of_write(self, target: Any, info: OpInfo) -> None:
        for tensor in filter(is_plain, tensors_in(target)):
            if (weight := self._weights.get(storage_key(tensor))) is not None:
                with private.without_modes():
                    self._before_write(weight, self.site(info))


def _has_half(values: Iterable[Any]) -> bool:
    """An op's arguments nest no deeper than a list, and this runs for every op."""
    return any(
        _has_half(value) if isinstance(value, (list, tuple)) else getattr(value, "dtype", None) in HALF_DTYPES
        for value in values
    )
