"""`FP16DOCTOR=off`, which makes `apply` and `run` do nothing. Asking does not import torch."""

import os


def is_switched_off() -> bool:
    """Whether the environment switches fp16doctor off."""
    return os.environ.get("FP16DOCTOR", "").strip().lower() in ("off", "0", "false")
