"""Finds the modules whose weights or buffers would turn to infinity if they were stored in FP16."""

import contextlib
import copy
import itertools
import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fp16doctor.errors import InputError
from fp16doctor.formats import FP16
from fp16doctor.identity import IdentityDict, IdentitySet
from fp16doctor.loop import points
from fp16doctor.runtime.half_buffers import stays_fp32
from fp16doctor.runtime.swaps import UNCALLED
from fp16doctor.torch_support import private
from fp16doctor.torch_support.quantised import is_quantised
from fp16doctor.torch_support.tensors import has_values, min_and_max

log = logging.getLogger("fp16doctor")

# Masks are filled with -1e9 or less, and any number far below the scores does as well. Bfloat16 rounds -1e9 to this.
_MASKED = -998_244_352.0


def modules_past_fp16(names: IdentityDict[nn.Module, str], mode: str) -> IdentitySet[nn.Module]:
    """Those of these modules that hold a finite value beyond FP16's range, other than a mask's. Each is logged."""
    stored = [(module, key, tensor) for module in names for key, tensor in _converted(module, mode)]
    found: IdentitySet[nn.Module] = IdentitySet()
    for (module, key, tensor), may_overflow in zip(stored, _may_overflow([one[2] for one in stored]), strict=True):
        if may_overflow and module not in found and (peak := _peak(module, tensor.detach(), key)) > FP16.largest:
            message = "%s stays in FP32: its %s reaches %s, and FP16 ends at %s."
            log.warning(message, names[module] or "(root)", key, f"{peak:,.0f}", f"{FP16.largest:,.0f}")
            found.add(module)
    # A parameter list's weights are used by the code of its parent.
    users = [
        module for module in names if any(isinstance(part, UNCALLED) and part in found for part in module.children())
    ]
    return IdentitySet([*found, *users])


def checking_loads(modules: Iterable[nn.Module]) -> contextlib.ExitStack:
    """Until the result is closed, refuse to load a value into these modules that their FP16 tensors cannot hold."""
    undo, token = contextlib.ExitStack(), object()
    _checked.update((module, token) for module in modules)
    undo.callback(lambda: [_checked.pop(module) for module, one in list(_checked.items()) if one is token])
    undo.enter_context(_loads_checked)
    return undo


def _load(original: Callable[..., Any], model: nn.Module, /, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    incoming = [
        (module, key, name, state_dict[name])
        for prefix, module in model.named_modules(remove_duplicate=False)
        if module in _checked
        for key, stored in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        if stored.dtype == torch.float16 and has_values(state_dict.get(name := f"{prefix}.{key}".lstrip(".")))
    ]
    for module, key, name, given in itertools.compress(incoming, _may_overflow([one[3] for one in incoming])):
        if (peak := _peak(module, given.detach(), key)) > FP16.largest:
            raise InputError(
                f"The checkpoint's {name} reaches {peak:,.0f}, and the map has stored it in FP16, which ends at "
                f"{FP16.largest:,.0f}. Nothing was loaded. Load it before the map acts, or list its module as fp32."
            )
        state_dict = copy.copy(state_dict)
        state_dict[name] = saturated(given, torch.float16)
    return original(model, state_dict, *args, **kwargs)


_checked = WeakIdKeyDictionary()
_loads_checked = points.shared(lambda: points.MODULE_LOADING.around(_load))


def saturated(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A buffer in a 16-bit dtype, with finite values kept finite, so that a row that is all masked gives no NaN."""
    narrowed, limits = tensor.to(dtype), torch.finfo(dtype)
    return torch.where(tensor.isfinite(), narrowed.clamp(limits.min, limits.max), narrowed)


def _converted(module: nn.Module, mode: str) -> list[tuple[str, Tensor]]:
    """The module's own tensors that this mode would store in FP16, by name."""
    buffers = [
        (key, buffer)
        for key, buffer in private.own_buffers(module).items()
        if has_values(buffer) and (mode == "inference" or not stays_fp32(module, buffer))
    ]
    weights = [] if is_quantised(module) else list(module.named_parameters(recurse=False))
    return [(key, one) for key, one in (*weights, *buffers) if has_values(one) and one.dtype != torch.float16]


def _may_overflow(tensors: list[Tensor]) -> list[bool]:
    """For each tensor, whether it may hold a value past FP16's range. This takes one read from the device."""
    ends = [torch.stack(min_and_max(tensor.detach())).float().to(tensors[0].device) for tensor in tensors]
    return (~(torch.stack(ends).abs().amax(1) <= FP16.largest)).tolist() if ends else []


def _peak(module: nn.Module, tensor: Tensor, key: str) -> float:
    counts = tensor.isfinite()
    if key in private.own_buffers(module) and not getattr(module, "track_running_stats", False):
        counts &= tensor > _MASKED
    return float(torch.where(counts, tensor, 0).abs().max())
