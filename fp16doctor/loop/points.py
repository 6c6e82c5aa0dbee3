import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fp16doctor.loop.patching import wrapped


@contextlib.contextmanager
def autocast_left_off() -> Iterator[None]:
    """Make every `with autocast(...)` inside this do nothing."""

    def stay_off(original: Callable[..., None], *device_and_enabled: Any) -> None:
        original(*device_and_enabled[:-1], False)

    with wrapped(torch, "set_autocast_enabled", stay_off):
        yield
