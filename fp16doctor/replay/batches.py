"""Moves and copies a batch, whatever holds its tensors."""

import copy
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fp16doctor.torch_support.trees import parts_of, tensors_in


def on_device(batch: Any, device: torch.device, left: Container[int] = ()) -> Any:
    """Move a batch to the device, apart from its tensors at the positions `left`.

    A batch that is partly on the device already was placed by the user, and stays as it is.
    """
    tensors = list(tensors_in(batch))
    if any(tensor.device.type == device.type != "cpu" for tensor in tensors):
        return batch
    staying = {id(tensor) for position, tensor in enumerate(tensors) if position in left}
    return _map_movable(lambda movable: movable if id(movable) in staying else movable.to(device), batch)


def fresh(batch: Any) -> Any:
    """Copy a batch, since it is used many times and the loss may pop its keys or work in place."""

    def copied(movable: Any) -> Any:
        if isinstance(movable, Tensor):
            return movable.detach().clone().requires_grad_(movable.requires_grad)
        return copy.deepcopy(movable)

    return _map_movable(copied, batch)


def _map_movable(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply `change` to each tensor, and to each object that moves its own, as a graph of PyG's does."""
    # A PackedSequence is a tuple, but one of its tensors must stay on the CPU.
    if not isinstance(value, PackedSequence) and (parts := parts_of(value)) is not None:
        items, rebuild = parts
        changed = [_map_movable(change, item) for item in items]
        return value if all(new is old for new, old in zip(changed, items, strict=True)) else rebuild(changed)
    return change(value) if hasattr(type(value), "to") and not isinstance(value, nn.Module) else value
