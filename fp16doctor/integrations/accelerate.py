"""`precision = attach(accelerator, model, "precision_map.json")`, before `accelerator.prepare`."""

from typing import Any

from torch import nn

from fp16doctor.errors import InputError
from fp16doctor.runtime.precision import MapSource, Precision, apply, autocast_every_call

__all__ = ["attach"]

# They scale the loss themselves.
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

    _check(accelerator)
    precision = apply(model, precision_map, **options)
    autocast_every_call(precision, model)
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

    # Accelerate's own autocast would start inside the model's forward, and only on a GPU. Without it Accelerate
    # no longer unscales before clipping, so that is ours too.
    accelerator.native_amp = False
    accelerator.scaler = precision.scaler
    accelerator.autocast = lambda autocast_handler=None: precision.autocast()
    accelerator.unscale_gradients = unscale_gradients
    accelerator.prepare_optimizer = prepare
    return precision


def _check(accelerator: Any) -> None:
    if accelerator._optimizers or accelerator._models:
        raise InputError("Call attach() before accelerator.prepare(), or before trainer.train().")
    if accelerator.mixed_precision not in ("no", "fp16"):
        raise InputError(f"Mixed precision is set to {accelerator.mixed_precision}, and a precision map is for FP16.")
    if accelerator.distributed_type.name in _OWN_SCALING:
        raise InputError(f"{accelerator.distributed_type.name} has its own loss scaling, and is not supported.")
