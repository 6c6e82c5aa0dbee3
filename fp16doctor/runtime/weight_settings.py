"""Carries an optimizer's settings for single weights over to the FP32 tensors that stand in for those weights."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor


@contextlib.contextmanager
def overrides_following(optimizer: Any, stand_ins: dict[Tensor, Tensor]) -> Iterator[None]:
    """Give the stand-ins the overrides that a bitsandbytes optimizer has for their weights.

    It looks those up by a weight's identity and its position, and a stand-in has neither. Trainer uses one to keep an
    embedding's state in 32 bits.
    """
    if not hasattr(getattr(optimizer, "mng", None), "index2config"):
        yield
        return
    if not optimizer.initialized:
        optimizer.check_overrides()
    manager, own = optimizer.mng, types.SimpleNamespace(index2config={}, pid2config={}, module_weight_config_triple=[])
    for number, group in enumerate(optimizer.param_groups):
        members = ((at, weight) for at, weight in enumerate(group["params"]) if weight in stand_ins)
        for new_at, (at, weight) in enumerate(members):
            by_position = manager.index2config.get((number, at), {})
            own.index2config[number, new_at] = by_position | manager.pid2config.get(id(weight), {})
    optimizer.mng = own
    try:
        yield
    finally:
        optimizer.mng = manager
