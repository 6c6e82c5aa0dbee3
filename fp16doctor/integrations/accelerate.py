"""Applies a precision map under Accelerate.

Call `precision = attach(accelerator, model, "precision_map.json")` before `accelerator.prepare`.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fp16doctor.errors import InputError
from fp16doctor.records.map_file import as_map
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.scaling import ScalerSettings
from fp16doctor.runtime.precision import (
    MapSource,
    Precision,
    apply,
    autocast_every_call,
    on_remove,
    save_state_of,
    without_weight_cache,
)

__all__ = ["attach"]

# The distributed types that scale the loss themselves, and so cannot use our scaler.
_OWN_SCALING = ("DEEPSPEED", "MEGATRON_LM", "XLA")


def attach(accelerator: Any, model: nn.Module, precision_map: MapSource = None, **options: Any) -> Precision:
    """Train `model` in FP16 under the map.

    Args:
        accelerator: An Accelerator that has prepared nothing yet.
        model: The model, before `accelerator.prepare`.
        precision_map: A map, its file, or a result of `tune`.
        options: Those of `fp16doctor.apply`, such as `catch`.
    """
    from accelerate.optimizer import AcceleratedOptimizer

    wanted = _with_scaler_kwargs(accelerator) if precision_map is None else as_map(precision_map)
    _check(accelerator, wanted.dtype)
    precision = apply(model, wanted, **options)
    precision._let_checkpoints_decide(precision_map is None)

    @contextlib.contextmanager
    def autocast(autocast_handler: Any = None) -> Iterator[None]:
        handler = autocast_handler or accelerator.autocast_handler
        if handler is not None and not handler.enabled:
            with torch.autocast(accelerator.device.type, enabled=False):
                yield
        else:
            keeps_cache = handler is None or handler.cache_enabled is not False
            with contextlib.nullcontext() if keeps_cache else without_weight_cache(), precision.autocast():
                yield

    autocast_every_call(precision, model, autocast if accelerator.autocast_handler else None)
    prepare_optimizer = accelerator.prepare_optimizer

    def prepare(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        fresh = not isinstance(optimizer, AcceleratedOptimizer)
        return prepare_optimizer(precision.prepare(optimizer) if fresh else optimizer, *args, **kwargs)

    def unscale_gradients(optimizer: Any = None) -> None:
        chosen = accelerator._optimizers if optimizer is None else optimizer
        for wrapped in chosen if isinstance(chosen, (list, tuple)) else [chosen]:
            while isinstance(wrapped, AcceleratedOptimizer):
                wrapped = wrapped.optimizer
            precision.scaler.unscale_(wrapped)

    # Accelerate's own autocast would start inside the model's forward, and only on a GPU. With `native_amp` off,
    # Accelerate does not unscale before clipping, so `unscale_gradients` is replaced too.
    replacements = {
        "native_amp": False,
        "scaler": precision.scaler,
        "autocast": autocast,
        "unscale_gradients": unscale_gradients,
        "prepare_optimizer": prepare,
    }
    _Attachments.of(accelerator, list(replacements)).add(precision, replacements)
    return precision


class _Attachments:
    """The maps that are attached to one Accelerator. The latest that has not been removed supplies the scaler."""

    _KEY = "_fp16doctor_attachments"

    def __init__(self, attributes: dict[str, Any], names: list[str]) -> None:
        self._attributes, self._names = attributes, [*names, self._KEY]
        self._originals = {name: attributes[name] for name in names if name in attributes}
        self._attached: dict[Precision, dict[str, Any]] = {}

    @classmethod
    def of(cls, accelerator: Any, names: list[str]) -> "_Attachments":
        attachments: _Attachments = vars(accelerator).get(cls._KEY) or cls(vars(accelerator), names)
        return attachments

    def add(self, precision: Precision, replacements: dict[str, Any]) -> None:
        if self._attached:
            save_state_of(next(reversed(self._attached)), inside=precision)
        self._attached[precision] = replacements | {self._KEY: self}
        self._attributes.update(self._attached[precision])
        on_remove(precision, lambda: self._remove(precision))

    def _remove(self, precision: Precision) -> None:
        del self._attached[precision]
        for name in self._names:
            del self._attributes[name]
        self._attributes.update(next(reversed(self._attached.values()), self._originals))


def _with_scaler_kwargs(accelerator: Any) -> PrecisionMap:
    """An empty map with the scaler settings of the user's GradScalerKwargs, for an `attach` that is given no map."""
    given = accelerator.scaler_handler.to_kwargs() if accelerator.scaler_handler else {}
    if not given.pop("enabled", True):
        raise InputError("GradScalerKwargs switches the scaler off, and FP16 needs one.")
    return PrecisionMap(scaler=ScalerSettings(**given))


def _check(accelerator: Any, dtype: str) -> None:
    if accelerator._optimizers or accelerator._models:
        raise InputError("Call attach() before accelerator.prepare(), or before trainer.train().")
    if accelerator.mixed_precision not in ("no", "fp16", dtype):
        raise InputError(
            f"Mixed precision is set to {accelerator.mixed_precision}, and this precision map is for FP16."
        )
    if accelerator.distributed_type.name in _OWN_SCALING:
        raise InputError(f"{accelerator.distributed_type.name} has its own loss scaling, and is not supported.")
