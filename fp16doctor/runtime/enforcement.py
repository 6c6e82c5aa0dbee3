"""Puts a precision map into force on a model."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fp16doctor.formats import FORMATS
from fp16doctor.identity import IdentityDict, IdentitySet
from fp16doctor.loop.points import autocast_left_off
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.resolution import modules_in_fp32
from fp16doctor.runtime import guards, regions, roles
from fp16doctor.runtime.arguments import prepare_for_compiling
from fp16doctor.runtime.half_weights import HalfWeights, refuse_if_wrapped, with_tied_owners
from fp16doctor.runtime.hardware import main_device
from fp16doctor.runtime.inference_weights import InferenceWeights
from fp16doctor.runtime.names import first_names, named_modules_for, weighted_children
from fp16doctor.runtime.rescale_entries import factors_by_module
from fp16doctor.runtime.stored_range import checking_loads, modules_past_fp16
from fp16doctor.torch_support.wrappers import is_wrapper


class Enforcement:
    """Gives each module of a model the role that a map asks for, until `remove()`."""

    def __init__(self, model: nn.Module, precision_map: PrecisionMap, is_trial: bool = False) -> None:
        """With `is_trial`, `remove()` gives back every digit of the weights, and their range is not checked."""
        prepare_for_compiling()
        self.named = named_modules_for(model, precision_map)
        self.names = first_names([(name, module) for name, module in self.named if not is_wrapper(module)])
        self.map = precision_map
        self.fp32_modules: IdentitySet[nn.Module] = IdentitySet()
        self.weights: HalfWeights | None = None
        self.on_change: Callable[[], None] | None = None
        self._inference: InferenceWeights | None = None
        # What keeps torch patched for this map.
        self.patches, self._marks_guards = contextlib.ExitStack(), False
        # Moving a model keeps its parameter objects, so these always know the device.
        self._parameters = list(model.parameters())
        self._past_fp16: IdentitySet[nn.Module] = IdentitySet()
        # A trial must show what FP16 does to such values, so that `tune` gives their module an entry.
        if checks_range := precision_map.half_weights and precision_map.dtype == "fp16" and not is_trial:
            listed = self._fp32_modules_under(precision_map)
            halved = IdentityDict(pair for pair in self.names.items() if pair[0] not in listed)
            self._past_fp16 = modules_past_fp16(halved, precision_map.mode)
        factors, kept = factors_by_module(precision_map.rescale, self.named), self._fp32_modules_under(precision_map)
        if precision_map.mode == "inference":
            self._inference = InferenceWeights(list(self.names), kept, FORMATS[precision_map.dtype].dtype, is_trial)
        elif precision_map.half_weights:
            refuse_if_wrapped(model, precision_map.mode)
            # A gradient that needs a factor would flush in an FP16 `.grad`.
            rescaled = IdentitySet(module for module, own in factors.items() if own.keys() & {"gradient", "enclosing"})
            self.weights = HalfWeights([module for module in self.names if module not in kept], rescaled)
        if checks_range:
            self.patches.enter_context(checking_loads(self.names))
        self.change(precision_map)

    @property
    def device(self) -> str:
        """The type of the device that the model computes on."""
        return main_device(self._parameters).type

    def change(self, precision_map: PrecisionMap) -> None:
        """Put another map of the same mode into force. The weights stay stored as they are."""
        self.map, self.fp32_modules = precision_map, self._fp32_modules_under(precision_map)
        if not self._marks_guards and (precision_map.half_weights or self.fp32_modules or self.map.loss == "fp32"):
            self._marks_guards = True
            self.patches.enter_context(guards.marking_without_autocast if self.map.half_weights else guards.marking)
        children = (child for module in self.fp32_modules for child in module.children())
        pinned = (child for child in children if child not in self.fp32_modules)
        inside_fp32 = IdentitySet(inner for child in pinned for inner in child.modules())
        factors = factors_by_module(precision_map.rescale, self.named)
        called_from_fp32 = IdentitySet(child for module in self.fp32_modules for child in weighted_children(module))
        for module in self.names:
            from_fp32 = module in (called_from_fp32 if self._inference else inside_fp32)
            roles.assign(module, self._role(module, from_fp32), precision_map.dtype)
            narrows = (
                self.weights is not None and module in self.weights.left_in_fp32 and module not in self.fp32_modules
            )
            flags = {"narrows": 1.0} if narrows else {} if precision_map.half_weights else {"needs_autocast": 1.0}
            roles.set_factors(module, factors[module] | flags if module in factors else None)
            if self.weights is not None and module in self.fp32_modules:
                self.weights.buffers.restore(module)
        if self.on_change is not None:
            self.on_change()

    def context(self) -> Any:
        """The region that the loss code runs in."""
        if self.map.half_weights:
            return regions.half_region() if self.map.loss == "fp16" else regions.fp32_region("cpu")
        if self.map.loss == "fp32":
            return (regions.fp32_region if torch.compiler.is_compiling() else regions.fp32_loss_region)(self.device)
        return torch.autocast(self.device, dtype=FORMATS[self.map.dtype].dtype)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Run everything in FP32 for a while."""
        before = [(module, roles.role_of(module)) for module in self.names]
        try:
            for module in self.names:
                roles.assign(module, "fp32" if self.weights is None else "fp32-weights")
            with guards.marking, regions.fp32_region(self.device), autocast_left_off():
                yield
        finally:
            for module, role in before:
                roles.assign(module, role)

    def remove(self) -> None:
        """Take the roles off, and give the weights their old dtypes."""
        self.on_change = None
        self.patches.close()
        for module in self.names:
            roles.assign(module, None)
            roles.set_factors(module, None)
        if self._inference is not None:
            self._inference.restore()
        if self.weights is not None:
            self.weights.restore()

    def _fp32_modules_under(self, precision_map: PrecisionMap) -> IdentitySet[nn.Module]:
        fp32_modules = IdentitySet([*modules_in_fp32(precision_map.modules, self.named), *self._past_fp16])
        trains_half_weights = precision_map.half_weights and precision_map.mode != "inference"
        return with_tied_owners(fp32_modules, list(self.names)) if trains_half_weights else fp32_modules

    def _role(self, module: nn.Module, inside_fp32: bool) -> str | None:
        if self._inference is not None:
            is_owner = next(module.parameters(recurse=False), None) is not None
            is_entered = inside_fp32 or (self.map.loss == "fp32" and not self.names[module])
            narrowing = "narrowing-fp32" if self.map.loss == "fp32" else "narrowing"
            return "fp32-weights" if module in self.fp32_modules else narrowing if is_owner or is_entered else None
        if self.weights is not None:
            owner = module in self.weights.owners
            if module in self.fp32_modules:
                return "fp32-weights"
            return "half-weights" if owner else "half"
        if module in self.fp32_modules:
            return "fp32"
        # Only a module that FP32 code can call has to switch autocast back on; the rest cost nothing.
        if inside_fp32 or self.map.loss == "fp32":
            return "fp16"
        return "root-in-bf16" if self.map.dtype == "bf16" and not self.names[module] else None
