"""Makes an FP32 run and an FP16 run on a GPU take the same attention kernel."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fp16doctor.loop import points

_HEAD_ALIGNMENT = 8


@contextlib.contextmanager
def one_attention_kernel(device: torch.device) -> Iterator[None]:
    """Allow only the attention kernels that both precisions can take, since each kernel draws its own dropout.

    Flash attention takes no FP32. Memory-efficient attention takes head sizes in FP32 that it refuses in 16 bits.
    """

    def attend(original: Callable[..., Any], query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        is_aligned = not (query.shape[-1] % _HEAD_ALIGNMENT or value.shape[-1] % _HEAD_ALIGNMENT)
        dropout = args[1] if len(args) > 1 else kwargs.get("dropout_p")
        # Inside the call, since a model may choose kernels of its own around it.
        with sdpa_kernel([SDPBackend.MATH] + [SDPBackend.EFFICIENT_ATTENTION] * (is_aligned or not dropout)):
            return original(query, key, value, *args, **kwargs)

    with contextlib.ExitStack() as undo:
        if device.type == "cuda":
            # This covers code that imported the function by name.
            undo.enter_context(sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]))
            undo.enter_context(points.ATTENTION.around(attend))
        yield
