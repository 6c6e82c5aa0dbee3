"""`precision = attach(trainer, "precision_map.json")`, before `trainer.train()`."""

from typing import Any

from fp16doctor.errors import InputError
from fp16doctor.integrations import accelerate
from fp16doctor.runtime.precision import MapSource, Precision

__all__ = ["attach"]


def attach(trainer: Any, precision_map: MapSource = None, **options: Any) -> Precision:
    """Train in FP16 under the map, whether or not `fp16=True` is set. `options` are those of `fp16doctor.apply`."""
    if trainer.model_init is not None:
        raise InputError("Give the Trainer a model, not a model_init: train() would replace the one with the map.")
    return accelerate.attach(trainer.accelerator, trainer.model, precision_map, **options)
