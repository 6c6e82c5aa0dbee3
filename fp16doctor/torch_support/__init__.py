"""Torch helpers that every package shares: private APIs, nested containers, tensor checks and random state."""

import torch

from fp16doctor.errors import InputError

if torch.__version__ < "2.7.0a0":
    raise InputError(
        f"fp16doctor needs torch 2.7 or later, and this is {torch.__version__}. 2.7 still covers the P100."
    )
