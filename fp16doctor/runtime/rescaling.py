"""Runs one module call under its `rescale` entry. A power of two moves values into FP16's range and rounds nothing."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fp16doctor.runtime.arguments import Arguments, Call, call_converted
from fp16doctor.runtime.gradient_factor import scaled
from fp16doctor.runtime.parallel import is_fsdp2_unit
from fp16doctor.runtime.regions import is_mixed
from fp16doctor.runtime.swaps import Runner, Slot, inside_hooks, slots_of, swapped
from fp16doctor.torch_support import private
from fp16doctor.torch_support.quantised import outlier_thresholds_divided
from fp16doctor.torch_support.tensors import narrow, widen
from fp16doctor.torch_support.trees import map_tensors

# A module's "output" and "gradient" factors; "enclosing", the product of its ancestors' gradient factors; "narrows", if
# its weights are stored in FP32 for their gradients' sake and compute in FP16; and "needs_autocast", if its map does.
# Pickled models hold these.
Factors = dict[str, float]
ATTRIBUTE = "_fp16doctor_factors"


def run(factors: Factors, runner: Runner, call: Call, module: nn.Module, arguments: Arguments) -> Any:
    """Make one call under a module's factors. `runner` is that of its role."""
    rescaled = functools.partial(_rescaled, factors, "needs_autocast" not in factors or is_mixed())
    if private.forward_hooks(module):
        # The user's hooks must see true values, and FSDP's must have gathered the weights.
        return runner(
            lambda _, *args, **kwargs: inside_hooks(rescaled, call, module, (args, kwargs)), module, arguments
        )
    return rescaled(lambda _, *args, **kwargs: runner(call, module, (args, kwargs)), module, arguments)


def after_merging(adapters: Factors, own: Factors) -> Factors:
    """The factors of a layer that has taken the place of the adapter layer which held it."""
    merged = {key: adapters.get(key, 1.0) * own.get(key, 1.0) for key in ("output", "gradient")}
    # Its own "enclosing" includes the adapter layer's "gradient", which no longer encloses it.
    merged["enclosing"] = adapters.get("enclosing", 1.0)
    kept = {key: value for key, value in own.items() if key not in merged}
    kept |= {key: value for key, value in adapters.items() if key == "needs_autocast"}
    return kept | {key: value for key, value in merged.items() if value != 1}


def _rescaled(factors: Factors, widens: bool, call: Call, module: nn.Module, arguments: Arguments) -> Any:
    """Make the call with the factors in force. Unless it `widens`, it returns what it would with no entry."""
    if "output" in factors and widens:
        call = functools.partial(_with_smaller_output, factors["output"], call)
    if "gradient" in factors:
        call = functools.partial(_with_larger_gradient, factors["gradient"], widens, call)
    # An ancestor has seen to these weights, unless FSDP has only now gathered them or a checkpoint is recomputing.
    is_late = (
        "enclosing" in factors
        and not torch.compiler.is_compiling()
        and (is_fsdp2_unit(module) or private.running_node() is not None)
    )
    if not is_late:
        return call(module, *arguments[0], **arguments[1])
    with _weights_scaled(module, factors["enclosing"], only_stored=True):
        return call(module, *arguments[0], **arguments[1])


def _with_smaller_output(factor: float, call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    # A LoRA layer has its biases in its children.
    biases = [slot for part in module.modules() for slot in slots_of(private.weight_tables(part)) if slot[1] == "bias"]
    args, kwargs = map_tensors(lambda tensor: tensor / factor if tensor.is_floating_point() else tensor, (args, kwargs))
    with swapped(biases, lambda bias: bias / factor), outlier_thresholds_divided(module.modules(), factor):
        return widen(call(module, *args, **kwargs)) * factor


def _with_larger_gradient(
    factor: float, widens: bool, call: Call, module: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    with (
        _weights_scaled(module, factor, only_stored=False),
        swapped(_computed_weights(module), lambda weight: scaled(weight, 1 / factor)),
    ):
        result = call_converted(call, module, (args, kwargs), lambda tensor: scaled(tensor, 1 / factor))
    return map_tensors(lambda tensor: scaled(widen(tensor) if widens else tensor, factor), result)


def _computed_weights(module: nn.Module) -> list[Slot]:
    """Weight norm, spectral norm and pruning make `weight` in a hook, which runs before the entry begins."""
    tables = private.weight_tables(module)
    stored = {name for _, name, _ in slots_of(tables)}
    return [
        slot
        for slot in (slots_of([vars(module)]) if private.forward_hooks(module) else [])
        if slot[1] not in stored and any(name.startswith(f"{slot[1]}_") for name in stored)
    ]


@contextlib.contextmanager
def _weights_scaled(module: nn.Module, factor: float, only_stored: bool) -> Iterator[None]:
    """Stand-ins for the subtree's trainable weights, which divide their gradients by `factor`."""
    plain: list[Slot] = []
    narrowed: list[Slot] = []
    for owner in _gathered(module):
        slots = [slot for slot in slots_of(private.weight_tables(owner)) if slot[2].requires_grad]
        chosen = narrowed if "narrows" in (getattr(owner, ATTRIBUTE, None) or {}) else plain
        chosen += [slot for slot in slots if not only_stored or isinstance(slot[2], nn.Parameter)]
    with (
        swapped(plain, lambda weight: scaled(weight, 1 / factor, copies=False)),
        swapped(narrowed, lambda weight: narrow(scaled(weight, 1 / factor, copies=False))),
    ):
        yield


def _gathered(module: nn.Module) -> list[nn.Module]:
    """The subtree, apart from units that FSDP has yet to gather."""
    return [module, *(part for child in module.children() if not is_fsdp2_unit(child) for part in _gathered(child))]
