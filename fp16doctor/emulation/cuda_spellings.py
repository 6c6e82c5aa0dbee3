"""Makes mixed-precision code that names CUDA act on the CPU, as libraries are written that way.

Torch keeps one autocast state for each device type. Here the CPU's and CUDA's move together, so that
`autocast("cuda", enabled=False)` guards CPU tensors and a bare `is_autocast_enabled()` sees the CPU's autocast.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fp16doctor.loop import points
from fp16doctor.loop.patching import wrapped
from fp16doctor.torch_support import private

Original = Callable[..., Any]

_TWIN = {"cpu": "cuda", "cuda": "cpu"}
_SAVED = "_fp16doctor_twin_states"


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """Redirect autocast, GradScaler and `custom_fwd` from CUDA to the CPU, inside the block."""
    with (
        points.AUTOCAST_INIT.around(_init_autocast),
        points.AUTOCAST_ENTER.around(_enter_autocast),
        points.AUTOCAST_EXIT.around(_exit_autocast),
        points.SCALER_INIT.around(_init_scaler),
        wrapped(*private.CUSTOM_FWD_CAST, _cast_inputs),
    ):
        yield


def devices_of(autocast: torch.autocast) -> tuple[str, ...]:
    """The device types whose state this open block has set, and will put back."""
    return (autocast.device, _TWIN[autocast.device]) if vars(autocast).get(_SAVED) else (autocast.device,)


def _init_autocast(
    original: Original,
    autocast: torch.autocast,
    device_type: str,
    dtype: torch.dtype | None = None,
    enabled: bool = True,
    cache_enabled: bool | None = None,
) -> None:
    # With no GPU, torch would warn and switch a CUDA autocast off.
    original(autocast, device_type, dtype, enabled and device_type != "cuda", cache_enabled)
    if device_type == "cuda":
        private.set_enabled(autocast, enabled)


def _enter_autocast(original: Original, autocast: torch.autocast) -> Any:
    result = original(autocast)
    if (twin := _TWIN.get(autocast.device)) is not None:
        vars(autocast).setdefault(_SAVED, []).append((torch.is_autocast_enabled(twin), torch.get_autocast_dtype(twin)))
        enabled = torch.is_autocast_enabled(autocast.device)
        torch.set_autocast_enabled(twin, enabled)
        # With autocast off, the dtype marks a precision map's regions, and is not the twin's to change.
        if enabled:
            torch.set_autocast_dtype(twin, autocast.fast_dtype)
    return result


def _exit_autocast(original: Original, autocast: torch.autocast, *error: Any) -> Any:
    if saved := vars(autocast).get(_SAVED):
        enabled, dtype = saved.pop()
        torch.set_autocast_enabled(_TWIN[autocast.device], enabled)
        torch.set_autocast_dtype(_TWIN[autocast.device], dtype)
    return original(autocast, *error)


def _init_scaler(original: Original, scaler: Any, device: Any = "cuda", *args: Any, **kwargs: Any) -> None:
    original(scaler, "cpu" if device == "cuda" else device, *args, **kwargs)


def _cast_inputs(original: Original, value: Any, device_type: str, dtype: torch.dtype) -> Any:
    return original(value, "cpu" if device_type == "cuda" else device_type, dtype)
