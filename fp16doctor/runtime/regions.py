"""Runs one module call in its precision.

The autocast dtype, with autocast switched off, marks which kind of region is running. Checkpointing saves and
restores that state, and `torch.compile` follows it, so no state of our own is needed.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from fp16doctor.torch_support import private
from fp16doctor.torch_support.tensors import narrow, widen
from fp16doctor.torch_support.trees import map_tensors

Call = Callable[..., Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# The one that torch was built for. Asking whether it is present would start its driver, and break a later fork.
_ACCELERATOR = torch.accelerator.current_accelerator()
_DEVICES = ("cpu",) if _ACCELERATOR is None else ("cpu", _ACCELERATOR.type)


def fp32_region(device: str) -> torch.autocast:
    return torch.autocast(device, dtype=torch.float32, enabled=False)


def half_region() -> torch.autocast:
    """With FP16 weights there is no autocast, so the CPU's slot serves for every device."""
    return torch.autocast("cpu", dtype=torch.float16, enabled=False)


def run_unchanged(call: Call, module: nn.Module, arguments: Arguments) -> Any:
    return call(module, *arguments[0], **arguments[1])


def run_fp32(call: Call, module: nn.Module, arguments: Arguments) -> Any:
    for device in _DEVICES:
        enabled, dtype = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
        if dtype == (torch.float16 if enabled else torch.float32):
            with fp32_region(device):
                return _call_converted(call, module, arguments, widen)
    return call(module, *arguments[0], **arguments[1])


def run_fp16(call: Call, module: nn.Module, arguments: Arguments) -> Any:
    for device in _DEVICES:
        if not torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float32:
            with torch.autocast(device, dtype=torch.float16):
                result = call(module, *arguments[0], **arguments[1])
            return map_tensors(widen, result)
    return call(module, *arguments[0], **arguments[1])


def run_fp32_weights(call: Call, module: nn.Module, arguments: Arguments) -> Any:
    with fp32_region("cpu"):
        return _call_converted(call, module, arguments, widen)


def run_widened_weights(call: Call, module: nn.Module, arguments: Arguments) -> Any:
    """For a module promoted mid-run. Its stored weights stay FP16, as DDP and the optimizer know them."""
    with _weights_widened(module):
        return run_fp32_weights(call, module, arguments)


def run_half(call: Call, module: nn.Module, arguments: Arguments) -> Any:
    if torch.get_autocast_dtype("cpu") == torch.float16:
        return call(module, *arguments[0], **arguments[1])
    with half_region():
        result = call(module, *arguments[0], **arguments[1])
    return map_tensors(widen, result)


def run_half_weights(call: Call, module: nn.Module, arguments: Arguments) -> Any:
    return run_half(lambda *_: _call_converted(call, module, arguments, narrow), module, ((), {}))


@contextlib.contextmanager
def _weights_widened(module: nn.Module) -> Iterator[None]:
    # These children's weights are used without a call to the child.
    uncalled = (nn.ParameterList, nn.ParameterDict, nn.modules.linear.NonDynamicallyQuantizableLinear)
    owners = [module, *(child for child in module.children() if isinstance(child, uncalled))]
    stored = [(table, dict(table)) for table in map(private.own_parameters, owners)]
    try:
        for table, weights in stored:
            table.update(map_tensors(widen, weights))
        yield
    finally:
        for table, weights in stored:
            table.update(weights)


def _call_converted(call: Call, module: nn.Module, arguments: Arguments, convert: Callable[[Tensor], Tensor]) -> Any:
    copies: list[tuple[Any, Any]] = []
    compiling = torch.compiler.is_compiling()
    args, kwargs = map_tensors(convert if compiling else _once_each(convert), arguments, copies)
    containers = [(old, new, _contents(new)) for old, new in copies if not isinstance(new, (Tensor, tuple))]
    result = call(module, *args, **kwargs)
    # An in-place change to a converted argument must reach the caller.
    for old, new in copies:
        if isinstance(new, Tensor):
            _copy_back_if_changed(old, new)
    for old, new, before in containers:
        if _has_changed(before, _contents(new)):
            _write_back(old, new, copies)
    return result


@functools.cache
def prepare_for_compiling() -> None:
    """Not on import, since this loads Dynamo."""
    torch.compiler.allow_in_graph(_copy_back_if_changed)


def _copy_back_if_changed(original: Tensor, copy: Tensor) -> None:
    """Dynamo cannot branch on a tensor's version, so it passes this call on whole to a stage that can."""
    if private.version(copy):
        original.copy_(copy)


def _once_each(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """`attention(x, x, x)` must still see one tensor three times."""
    done: dict[int, Tensor] = {}

    def once(tensor: Tensor) -> Tensor:
        if id(tensor) not in done:
            if torch.is_inference_mode_enabled():
                # Tensors made in inference mode keep no count of their changes.
                with torch.inference_mode(False), torch.no_grad():
                    done[id(tensor)] = convert(tensor)
            else:
                done[id(tensor)] = convert(tensor)
        return done[id(tensor)]

    return once


def _contents(container: Any) -> list[tuple[Any, Any]]:
    if isinstance(container, list):
        return list(enumerate(container))
    return list((container if isinstance(container, MutableMapping) else vars(container)).items())


def _has_changed(before: list[tuple[Any, Any]], after: list[tuple[Any, Any]]) -> bool:
    if [key for key, _ in before] != [key for key, _ in after]:
        return True
    # Dynamo can tell only tensors apart by identity.
    compiling = torch.compiler.is_compiling()
    pairs = [(old, new) for (_, old), (_, new) in zip(before, after, strict=True)]
    return any(old is not new for old, new in pairs if not compiling or isinstance(old, Tensor))


def _write_back(original: Any, copy: Any, copies: list[tuple[Any, Any]]) -> None:
    source = {id(new): old for old, new in copies}
    if isinstance(original, list):
        original[:] = [source.get(id(item), item) for item in copy]
    else:
        old, new = (original, copy) if isinstance(original, MutableMapping) else (vars(original), vars(copy))
        for key in old.keys() - new.keys():
            del old[key]
        for key, item in new.items():
            old[key] = source.get(id(item), item)
