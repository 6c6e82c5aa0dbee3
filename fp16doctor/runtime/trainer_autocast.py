"""The autocast that Accelerate puts inside a model's `forward`, where the root's own entry in a map cannot reach it."""

import contextlib
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

from torch import nn

from fp16doctor.torch_support.tensors import widen
from fp16doctor.torch_support.trees import map_tensors

_ORIGINAL = "_original_forward"


def has_accelerates_autocast(model: nn.Module) -> bool:
    """Whether `accelerator.prepare` has wrapped this module's `forward`."""
    return _ORIGINAL in vars(model)


def lacks_accelerates_autocast(model: nn.Module) -> bool:
    """Whether the model was prepared for FP16 by an Accelerator that saw no GPU, and so gave it no autocast."""
    is_prepared = vars(model).get("_is_accelerate_prepared") and not has_accelerates_autocast(model)
    return bool(is_prepared) and accelerates_precision() == "fp16"


def accelerates_precision() -> str:
    """Accelerate's `mixed_precision`, such as "fp16", or "no" if it is not in use."""
    state = sys.modules["accelerate"].state
    return str(state.AcceleratorState().mixed_precision) if state.is_initialized() else "no"


def add_accelerates_autocast(model: nn.Module) -> None:
    """Do for the model what `accelerator.prepare` does under FP16."""
    from accelerate.utils import convert_outputs_to_fp32, get_mixed_precision_context_manager

    vars(model)[_ORIGINAL] = model.forward
    vars(model)["forward"] = convert_outputs_to_fp32(get_mixed_precision_context_manager(True)(model.forward))


def remove_accelerates_autocast(model: nn.Module) -> None:
    """Give the model back the `forward` that it had before `accelerator.prepare`."""
    attributes = vars(model)
    if (original := attributes.pop(_ORIGINAL, None)) is not None:
        if not inspect.ismethod(original):
            # A `device_map` hook is a partial.
            attributes["forward"] = original
        elif (function := _before_any_prepare(original.__func__)) is type(model).forward:
            del attributes["forward"]
        else:
            attributes["forward"] = types.MethodType(function, original.__self__)


def _before_any_prepare(function: Any) -> Any:
    """Take off the two layers that each `prepare` has put on a `forward`, and leave anyone else's."""
    while type(converter := getattr(function, "__wrapped__", None)).__name__ == "ConvertOutputsToFp32":
        function = converter.model_forward.__wrapped__  # type: ignore[union-attr]
    return function


@contextlib.contextmanager
def accelerates_autocast_removed(model: nn.Module) -> Iterator[None]:
    """Remove it for the length of a block."""
    wrapped = {name: vars(model)[name] for name in ("forward", _ORIGINAL) if name in vars(model)}
    remove_accelerates_autocast(model)
    try:
        yield
    finally:
        vars(model).update(wrapped)


def call_without_accelerates_autocast(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call the model in the caller's precision. Like Accelerate, it returns FP32."""
    with accelerates_autocast_removed(model):
        return map_tensors(widen, model(*args, **kwargs))
