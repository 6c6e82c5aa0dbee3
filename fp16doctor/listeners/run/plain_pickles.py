"""Makes whole models and scalers pickle as if they had no map, so that a script's checkpoints load without us."""

import contextlib
import copyreg
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fp16doctor.loop.patching import wrapped
from fp16doctor.runtime import roles
from fp16doctor.runtime.catch.replay import Retainer
from fp16doctor.runtime.scaler import Scaler

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")


@contextlib.contextmanager
def plain_pickles() -> Iterator[None]:
    """Deep copies become plain too. They get their roles when they are first called."""
    copyreg.pickle(Scaler, _stock_scaler)
    try:
        with wrapped(nn.Module, "__getstate__", _without_ours), wrapped(roles, "reduced", _as_its_own_class):
            yield
    finally:
        del copyreg.dispatch_table[Scaler]


def _without_ours(original: Callable[..., dict[str, Any]], module: nn.Module) -> dict[str, Any]:
    state = {name: value for name, value in original(module).items() if not name.startswith("_fp16doctor_")}
    for table in filter(state.__contains__, _HOOK_TABLES):
        state[table] = OrderedDict((key, hook) for key, hook in state[table].items() if not isinstance(hook, Retainer))
    return state


def _as_its_own_class(_: Any, base: type, state: Any) -> tuple[Any, ...]:
    # What `object.__reduce_ex__` gives for an instance of `base`.
    return copyreg._reconstructor, (base, object, None), state  # type: ignore[attr-defined]


def _stock_scaler(scaler: Scaler) -> tuple[Any, ...]:
    plain = (bool, int, float, str, dict, type(None))
    state = {
        name: value for name, value in scaler.__getstate__().items() if type(value) in plain or name.startswith("_per_")
    }
    return _as_its_own_class(None, torch.amp.GradScaler, state)
