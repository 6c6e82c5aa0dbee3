"""Runs one module call in its precision.

The autocast dtype, with autocast switched off, marks which kind of region is running. Checkpointing saves and
restores that state, and `torch.compile` follows it, so no state of our own is needed.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fp16doctor.runtime import guards
from fp16doctor.runtime.arguments import Arguments, Call, call_converted
from fp16doctor.runtime.half_buffers import has_widened_buffer, noting_writes
from fp16doctor.runtime.swaps import call_widened, weights_widened
from fp16doctor.torch_support import private
from fp16doctor.torch_support.tensors import narrow, widen
from fp16doctor.torch_support.trees import map_tensors, tensors_in

# The one that torch was built for. Asking whether it is present would start its driver, and break a later fork.
_ACCELERATOR = torch.accelerator.current_accelerator()
_DEVICES = ("cpu",) if _ACCELERATOR is None else ("cpu", _ACCELERATOR.type)

# The devices of the `fp32_loss_region`s that are open, on any thread.
_open_loss_regions: list[str] = []
_this_thread = threading.local()


def fp32_region(device: str) -> torch.autocast:
    """A block of FP32 code, inside which `fp16` modules switch autocast back on."""
    return _marked(device, guards.REGION)


def half_region() -> torch.autocast:
    """A block of code with FP16 weights. There is no autocast, so the CPU's slot serves for every device."""
    return _marked("cpu", torch.float16)


def _marked(device: str, mark: torch.dtype) -> torch.autocast:
    # Giving every argument sets it apart from a guard of the user's.
    return torch.autocast(device, mark, enabled=False, cache_enabled=torch.is_autocast_cache_enabled())


def _is_guarded(arguments: Arguments) -> bool:
    """Whether the user's own guard is open, and hands FP32 to a module that has 16-bit weights."""
    is_open = any(torch.get_autocast_dtype(device) == guards.GUARD for device in _DEVICES)
    return is_open and any(tensor.dtype == torch.float32 for tensor in tensors_in(arguments))


def is_mixed() -> bool:
    """Whether the running code is under autocast, or in an FP32 region that a map has opened there."""
    marks = (guards.REGION, guards.GUARD)
    return any(torch.is_autocast_enabled(device) or torch.get_autocast_dtype(device) in marks for device in _DEVICES)


def run_unchanged(call: Call, module: nn.Module, arguments: Arguments) -> Any:
    """For a module with no role."""
    return call(module, *arguments[0], **arguments[1])


def run_fp32(call: Call, module: nn.Module, arguments: Arguments, half: torch.dtype = torch.float16) -> Any:
    """For an `fp32` entry. It acts under autocast to `half`, and inside another FP32 region or a guard."""
    for device in _DEVICES:
        enabled, dtype = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
        if dtype == (half if enabled else guards.REGION):
            guards.keep_marking()
            with fp32_region(device):
                return call_widened(call, module, arguments)
        if dtype == guards.GUARD:
            return call_widened(call, module, arguments)
    return call(module, *arguments[0], **arguments[1])


def run_fp16(call: Call, module: nn.Module, arguments: Arguments, half: torch.dtype = torch.float16) -> Any:
    """For a module that FP32 code calls. It switches autocast back on, unless the user's guard is open."""
    for device in _DEVICES:
        mark = None if torch.is_autocast_enabled(device) else torch.get_autocast_dtype(device)
        if mark == guards.GUARD:
            # The FP32 code around the guard has widened its tensors, and frozen 16-bit weights must match them.
            return call_widened(call, module, arguments)
        if mark == guards.REGION:
            with torch.autocast(device, dtype=half):
                result = call(module, *arguments[0], **arguments[1])
            return map_tensors(widen, result)
    return call(module, *arguments[0], **arguments[1])


def run_fp32_weights(call: Call, module: nn.Module, arguments: Arguments) -> Any:
    """FP32 among 16-bit weights. A module that was promoted mid-run keeps the FP16 storage that DDP knows."""
    with contextlib.nullcontext() if _is_guarded(arguments) else fp32_region("cpu"):
        return call_widened(call, module, arguments)


def run_half(call: Call, module: nn.Module, arguments: Arguments) -> Any:
    """For a module with no weights of its own, among FP16 ones. Code outside the model gets FP32 back."""
    if torch.get_autocast_dtype("cpu") == torch.float16 or _is_guarded(arguments):
        return call(module, *arguments[0], **arguments[1])
    with half_region():
        result = call(module, *arguments[0], **arguments[1])
    return map_tensors(widen, result)


def run_half_weights(call: Call, module: nn.Module, arguments: Arguments) -> Any:
    """For a module with FP16 weights, whose arguments are narrowed to match."""
    if _is_guarded(arguments):
        return call_widened(call, module, arguments)
    # A norm's statistics stay in FP32, and its kernel then wants FP32 weights beside its FP16 input.
    has_fp32_statistics = getattr(getattr(module, "running_mean", None), "dtype", None) == torch.float32
    has_buffers = not torch.compiler.is_compiling() and private.own_buffers(module)
    if has_widened_buffer(module):
        # The module's own code must match it, as spectral norm's product with its weight does.
        from_half = torch.get_autocast_dtype("cpu") == torch.float16
        return map_tensors(narrow if from_half else widen, run_fp32_weights(call, module, arguments))
    with (
        weights_widened(module) if has_fp32_statistics else contextlib.nullcontext(),
        noting_writes(module) if has_buffers else contextlib.nullcontext(),
    ):
        return run_half(lambda *_: call_converted(call, module, arguments, narrow), module, ((), {}))


def run_narrowing(
    call: Call, module: nn.Module, arguments: Arguments, half: torch.dtype = torch.float16, from_fp32: bool = False
) -> Any:
    """For a module with 16-bit weights in inference. Only FP32 code gets FP32 back, and not the model's caller.

    With `from_fp32`, the code outside the model is FP32 code, though it opens no region to say so.
    """
    (args, kwargs), marked = arguments, torch.get_autocast_dtype("cpu")
    is_from_fp32 = marked in (guards.REGION, guards.GUARD) or (from_fp32 and marked != torch.float16)
    # Generation makes thousands of calls a second, nearly all with one tensor that needs nothing.
    if not (is_from_fp32 or kwargs) and len(args) == 1 and getattr(args[0], "dtype", None) in (half, torch.int64):
        return call(module, *args)
    if _is_guarded(arguments):
        return call_widened(call, module, arguments)
    convert = functools.partial(narrow, dtype=half)
    if is_from_fp32:
        with half_region():
            return map_tensors(widen, call_converted(call, module, arguments, convert))
    return call_converted(call, module, arguments, convert)


@contextlib.contextmanager
def fp32_loss_region(device: str) -> Iterator[None]:
    """`fp32_region` around a whole step, noted for the threads that DataParallel starts inside it."""
    _open_loss_regions.append(device)
    try:
        with fp32_region(device):
            yield
    finally:
        _open_loss_regions.remove(device)


def is_on_replica_thread() -> bool:
    """Whether this thread is running one of DataParallel's replicas."""
    return bool(getattr(_this_thread, "is_in_replica", False))


@contextlib.contextmanager
def on_replica_thread(half: torch.dtype) -> Iterator[None]:
    """Give a thread of DataParallel's the caller's autocast, whose 16-bit dtype is `half`.

    Those threads inherit only whether autocast is on. They get neither its dtype nor the one that marks a region.
    """
    if is_on_replica_thread():
        yield
        return
    _this_thread.is_in_replica = True
    try:
        with contextlib.ExitStack() as undo:
            if not torch.is_autocast_enabled("cpu"):
                # The CPU's dtype says whether FP16 weights are running, and on this thread none are yet.
                undo.enter_context(_marked("cpu", torch.bfloat16))
            if half != torch.float16 and torch.is_autocast_enabled("cuda"):
                undo.enter_context(torch.autocast("cuda", half))
            for device in _open_loss_regions[-1:]:
                if not torch.is_autocast_enabled(device):
                    undo.enter_context(fp32_region(device))
            yield
    finally:
        _this_thread.is_in_replica = False
