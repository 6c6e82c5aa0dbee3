"""Tells the user's own `autocast(enabled=False)` from the FP32 regions that a map opens.

A region is marked by autocast being off with dtype float32. A guard inside it would inherit that very state, and an
`fp16` module would switch autocast back on. So a guard is given a mark of its own as it opens. Being autocast state,
that mark is saved by checkpointing and followed by `torch.compile`.

With 16-bit weights there is no autocast to switch off. A guard inside a model gets the mark there too, and the layers
under it then take FP32 arguments as they come.
"""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fp16doctor.emulation.cuda_spellings import devices_of
from fp16doctor.loop import points
from fp16doctor.loop.holders import variables_of
from fp16doctor.torch_support import frames, private

# The autocast dtypes, with autocast off, that mark a map's FP32 region and a user's guard inside one.
REGION, GUARD = torch.float32, torch.float64

_SETS_WHOLE_STATE = "_fp16doctor_sets_whole_state"


@contextlib.contextmanager
def _marking() -> Iterator[None]:
    # Outermost, to see the state that the emulation and the listeners leave.
    with points.AUTOCAST_INIT.around(_init), points.AUTOCAST_ENTER.around(_enter, is_outermost=True):
        yield


# While anyone is inside this context, guards are marked on every thread.
marking = points.shared(_marking)
# The same for a model with 16-bit weights, whose guards lie in no region.
marking_without_autocast = points.shared(lambda: marking)


def keep_marking() -> None:
    """Mark guards from now on, for a copied or unpickled model that has a map and no `Enforcement` to do so."""
    if not marking.users:
        marking.__enter__()


def _init(
    original: Callable[..., None],
    block: torch.autocast,
    device_type: str,
    dtype: torch.dtype | None = None,
    enabled: bool = True,
    cache_enabled: bool | None = None,
) -> None:
    original(block, device_type, dtype, enabled, cache_enabled)
    # Our regions give every argument, and so does a checkpoint when it restores one. A guard leaves some out.
    vars(block)[_SETS_WHOLE_STATE] = dtype is not None and cache_enabled is not None


def _enter(original: Callable[..., Any], block: torch.autocast) -> Any:
    if vars(block).get(_SETS_WHOLE_STATE):
        return original(block)
    # Outside any autocast, the region's state is being restored for a backward pass, as `custom_bwd` does.
    is_inside = torch.is_autocast_enabled(block.device) or torch.get_autocast_dtype(block.device) in (REGION, GUARD)
    guards_weights = marking_without_autocast.users and not torch.is_autocast_enabled(block.device) and _is_in_a_model()
    result = original(block)
    for device in devices_of(block):
        enabled, dtype = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
        if not enabled and (guards_weights or (dtype == REGION and (is_inside or device != block.device))):
            torch.set_autocast_dtype(device, GUARD)
        elif enabled and dtype == GUARD:
            # A block that names no dtype has inherited the mark, and must not compute in it.
            torch.set_autocast_dtype(device, REGION)
    return result


def _is_in_a_model() -> bool:
    """Whether a module's code is running. A block that is off around the model only says that the script's AMP is."""
    if torch.compiler.is_compiling() or private.running_node() is not None:
        return True
    if any(frame.f_code.co_name == "_call_impl" for frame, _ in traceback.walk_stack(inspect.currentframe())):
        return True
    caller = next(frames.users_frames(), None)
    return caller is not None and isinstance(variables_of(caller).get("self"), torch.nn.Module)
