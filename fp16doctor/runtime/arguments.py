"""Converts a call's tensors to another dtype, and passes what the call does to them back to the caller."""

import functools
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from fp16doctor.runtime import gradient_factor, guards
from fp16doctor.torch_support import private
from fp16doctor.torch_support.trees import map_tensors

Call = Callable[..., Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def call_converted(call: Call, module: nn.Module, arguments: Arguments, convert: Callable[[Tensor], Tensor]) -> Any:
    """Make the call with `convert` applied to its tensors, and pass its in-place changes back to the caller."""
    compiling, (args, kwargs) = torch.compiler.is_compiling(), arguments
    if len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and not compiling:
        # Most layers take one tensor, and need no walk through containers.
        given = _once_each(convert)(args[0])
        result = call(module, given)
        if given is not args[0]:
            _copy_back_if_changed(args[0], given)
        return result
    copies: list[tuple[Any, Any]] = []
    args, kwargs = map_tensors(convert if compiling else _once_each(convert), arguments, copies)
    containers = [(old, new, _contents(new)) for old, new in copies if not isinstance(new, (Tensor, tuple))]
    result = call(module, *args, **kwargs)
    # An in-place change to a converted argument must reach the caller.
    for old, new in copies:
        if isinstance(new, Tensor):
            _copy_back_if_changed(old, new)
    for old, new, before in containers:
        # Dynamo cannot ask whether most objects are the same, and writing back what has not changed does no harm.
        if (compiling and type(old) in (list, dict)) or _has_changed(before, _contents(new)):
            _write_back(old, new, copies)
    return result


@functools.cache
def prepare_for_compiling() -> None:
    """Tell Dynamo which of our functions it must not trace. Called on first use, since importing Dynamo is slow."""
    torch.compiler.assume_constant_result(guards.keep_marking)
    torch.compiler.allow_in_graph(gradient_factor.with_node)
    torch.compiler.allow_in_graph(_copy_back_if_changed)


def _copy_back_if_changed(original: Tensor, copy: Tensor) -> None:
    """Pass an in-place change of a converted argument back to the caller's tensor.

    Dynamo cannot branch on a tensor's version, so it passes this call on whole to a stage that can.
    """
    if private.version(copy):
        original.copy_(copy)


def _once_each(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Make `convert` give the same result for the same tensor, so that `attention(x, x, x)` still sees only one."""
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
    return any(_differs(old, new) for (_, old), (_, new) in zip(before, after, strict=True))


def _differs(old: Any, new: Any) -> bool:
    """Whether an item has been replaced. Dynamo can compare only tensors by identity, and the rest by type or value."""
    if not torch.compiler.is_compiling() or isinstance(old, Tensor):
        return old is not new
    return type(old) is not type(new) or (isinstance(old, (int, float, str)) and old != new)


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
