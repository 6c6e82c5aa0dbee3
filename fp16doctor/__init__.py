"""Find what breaks FP16 training, and keep just that part in FP32."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fp16doctor.api import capture, scan, tune
    from fp16doctor.errors import InputError, TrainingFault
    from fp16doctor.records.map_file import load
    from fp16doctor.records.precision_map import PrecisionMap
    from fp16doctor.runtime.precision import Precision, apply

__version__ = "0.1.0"
__all__ = ["InputError", "Precision", "PrecisionMap", "TrainingFault", "apply", "capture", "load", "scan", "tune"]

# Resolved on first use, so that `--help` needs no torch and `apply` no Optuna.
_HOMES = {
    "InputError": "errors",
    "TrainingFault": "errors",
    "Precision": "runtime.precision",
    "apply": "runtime.precision",
    "PrecisionMap": "records.precision_map",
    "load": "records.map_file",
    "capture": "api",
    "scan": "api",
    "tune": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fp16doctor' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fp16doctor.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
