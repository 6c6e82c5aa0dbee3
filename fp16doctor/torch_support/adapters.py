"""Recognises PEFT's adapter layers, each of which wraps one layer of a network and takes its place."""

import sys

from torch import nn


def is_adapter_layer(module: nn.Module) -> bool:
    """Whether it is a LoRA layer or the like. PEFT is never imported for this."""
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    return tuners is not None and isinstance(module, tuners.BaseTunerLayer)
