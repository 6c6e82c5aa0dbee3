"""Links each op's inputs to the ops that wrote them."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fp16doctor.formats import HALF
from fp16doctor.records.facts import Operand, TensorId
from fp16doctor.torch_support.tensors import has_values, storage_key


class TensorProvenance:
    """Gives each recorded result a TensorId. Views share their base's, and an in-place op replaces it."""

    def __init__(self) -> None:
        self._ids: WeakKeyDictionary[torch.UntypedStorage, TensorId] = WeakKeyDictionary()

    def id_of(self, tensor: Tensor) -> TensorId | None:
        return self._ids.get(storage_key(tensor)) if has_values(tensor) else None

    def operands(self, tensors: list[Tensor]) -> tuple[Operand, ...]:
        """Describe an op's inputs, each with the id of the result that it came from."""
        return tuple(
            Operand(
                source=self._ids.get(storage_key(tensor)),
                is_half=tensor.dtype == HALF.dtype,
                is_parameter=isinstance(tensor, nn.Parameter),
                shape=tensor.shape,
            )
            for tensor in tensors
        )

    def written(self, tensor: Tensor) -> TensorId:
        """Give a new id to a tensor that an op has just written."""
        self._ids[storage_key(tensor)] = new = TensorId()
        return new
