"""Detects FP16 weights that lose an update which the loop computes by hand in FP32 and rounds back into them."""

from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from fp16doctor.analysis.thresholds import FEW_VALUES
from fp16doctor.recording.ops import OpInfo
from fp16doctor.torch_support.tensors import has_values, storage_key
from fp16doctor.torch_support.trees import measurable_in

# Each gives its first argument's values, or some of them, perhaps with an update added.
_CARRIES = frozenset({"embedding", "index", "index_select", "_to_copy", "clone", "add", "sub", "addcmul", "addcdiv"})


class RoundTripProbe:
    """Follows an FP16 weight's values through FP32 and back into that weight, within one step.

    A master copy outlives the step in which it was read, so it does not count as a round trip.
    """

    def __init__(self) -> None:
        # For a tensor that carries an FP16 weight's values: that weight's storage, and the FP32 tensor last narrowed.
        self._carried: WeakKeyDictionary[torch.UntypedStorage, tuple[torch.UntypedStorage, Tensor | None]]
        self._carried = WeakKeyDictionary()
        # Tensors made from random numbers. Adding one makes the rounding stochastic, which loses nothing on average.
        self._random: WeakSet[torch.UntypedStorage] = WeakSet()
        # Master copies are made before the first step.
        self._is_first_step = True

    def forget_step(self) -> None:
        self._carried.clear()
        self._is_first_step = False

    def after_backward(self) -> None:
        """Forget the random tensors so far, such as the batch or a dropout mask, which are no part of the update."""
        self._random.clear()

    def after_op(self, info: OpInfo, args: Any, result: Any) -> None:
        if self._is_first_step or not has_values(result):
            return
        if self._carried and (info.sampler or any(storage_key(one) in self._random for one in measurable_in(args))):
            self._random.add(storage_key(result))
        if info.name in _CARRIES and has_values(args[0]):
            self._carry(args[0], result)

    def _carry(self, first: Tensor, result: Tensor) -> None:
        is_weight = isinstance(first, nn.Parameter) and first.dtype == torch.float16
        if is_weight or storage_key(first) in self._carried:
            weight = storage_key(first) if is_weight else self._carried[storage_key(first)][0]
            is_narrowed = first.dtype == torch.float32 and result.dtype == torch.float16
            self._carried[storage_key(result)] = weight, first.detach() if is_narrowed else None

    def lost_share(self, info: OpInfo, args: Any) -> float | None:
        """For a write about to end a round trip, the share of changed values that rounding undoes. Otherwise None."""
        given: Any = args[2] if info.name == "index_put" else args[1] if info.name == "copy" else None
        if not self._carried or not has_values(given) or not has_values(args[0]) or args[0].dtype != torch.float16:
            return None
        weight, exact = self._carried.get(storage_key(given)) or (None, None)
        exact = given if given.dtype == torch.float32 else exact
        if weight is not storage_key(args[0]) or exact is None or storage_key(given) in self._random:
            return None
        now = torch.ops.aten.index(args[0], args[1]) if info.name == "index_put" else args[0]
        if now.shape != exact.shape or int((moved := exact != now).sum()) <= FEW_VALUES:
            return None
        return float((exact.half() == now)[moved].float().mean())
