"""Makes whole models and scalers pickle as if they had no map, so that a script's checkpoints load without us."""

import contextlib
import copyreg
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.runtime import roles
from fp16doctor.runtime.catch.replay import Retainer
from fp16doctor.runtime.scaler import Scaler, reduced_to_stock

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")


def keep_pickles_plain(loop: Loop) -> None:
    """Deep copies become plain too. They get their roles when they are first called."""
    loop.hold(_as_stock_classes())
    loop.on(events.Pickling, _without_ours)


@contextlib.contextmanager
def _as_stock_classes() -> Iterator[None]:
    copyreg.pickle(Scaler, reduced_to_stock)
    roles.pickles_keep_roles = False
    try:
        yield
    finally:
        roles.pickles_keep_roles = True
        del copyreg.dispatch_table[Scaler]


def _without_ours(call: events.Pickling) -> dict[str, Any]:
    state = {name: value for name, value in call.proceed().items() if not name.startswith("_fp16doctor_")}
    for table in filter(state.__contains__, _HOOK_TABLES):
        state[table] = OrderedDict((key, hook) for key, hook in state[table].items() if not isinstance(hook, Retainer))
    return state
