"""Applies a precision map under the Transformers Trainer.

Call `precision = attach(trainer, "precision_map.json")` before `trainer.train()`.
"""

from typing import Any

from fp16doctor.errors import InputError
from fp16doctor.integrations import accelerate
from fp16doctor.runtime.precision import MapSource, Precision

__all__ = ["attach"]


def attach(trainer: Any, precision_map: MapSource = None, **options: Any) -> Precision:
    """Train in FP16 under the map, whether or not `fp16=True` is set.

    Args:
        trainer: A Trainer, or a subclass of it, that has not trained yet.
        precision_map: A map, its file, or a result of `tune`.
        options: Those of `fp16doctor.apply`, such as `catch`.
    """
    if trainer.model_init is not None:
        raise InputError("Give the Trainer a model, not a model_init: train() would replace the one with the map.")
    return accelerate.attach(trainer.accelerator, trainer.model, precision_map, **options)
