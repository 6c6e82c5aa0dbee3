"""Decides which code is told of the pretended GPU."""

import sys
from collections.abc import Callable
from types import FrameType

# Given the frame that asks about the GPU, says whether it gets the pretended answer.
Audience = Callable[[FrameType], bool]

# On hearing of a GPU, these call its driver or load kernels for it. fp16doctor itself must know the truth too.
_NEED_A_REAL_GPU = frozenset(
    {
        "apex",
        "bitsandbytes",
        "causal_conv1d",
        "cupy",
        "deepspeed",
        "fbgemm_gpu",
        "fla",
        "flash_attn",
        "fp16doctor",
        "kernels",
        "liger_kernel",
        "mamba_ssm",
        "torch",
        "torchao",
        "transformer_engine",
        "triton",
        "vllm",
        "xformers",
    }
)
# They are libraries even when they are run from a checkout.
_TRAINERS = frozenset({"transformers", "accelerate", "lightning", "pytorch_lightning", "lightning_fabric"})


def whole_script(frame: FrameType) -> bool:
    """The script and its libraries, apart from those that need a real GPU."""
    return _package_of(frame) not in _NEED_A_REAL_GPU


def own_code(frame: FrameType) -> bool:
    """The user's own files, and the package that was started with `-m` even if it is installed.

    It suits a pretence that ends before its process does, as `capture`'s does in a notebook. Libraries cache their
    answer, and would go on to use a GPU that is no longer there.
    """
    package, started = _package_of(frame), getattr(sys.modules["__main__"], "__package__", None) or ""
    if package in _NEED_A_REAL_GPU:
        return False
    is_installed = any(folder in frame.f_code.co_filename for folder in ("site-packages", "dist-packages"))
    return package in ("__main__", started.partition(".")[0]) or not (is_installed or package in _TRAINERS)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
