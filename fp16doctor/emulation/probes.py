"""Small computations whose results show how a device treats FP16. `fp16doctor check-gpu` runs each on both sides."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

# It is given a function that makes an FP16 tensor of ones, on the device.
Ones = Callable[..., Tensor]
Probe = Callable[[Ones], Tensor]


def _stale_weight(ones: Ones) -> Tensor:
    weight = ones(2, 2).float().requires_grad_()
    F.linear(ones(2), weight)
    weight.data *= 2
    return F.linear(ones(2), weight)


def _gradient_of(compute: Callable[[Tensor], Tensor], weight: Tensor) -> Tensor:
    with torch.autocast(weight.device.type, enabled=False):
        result = compute(weight.requires_grad_())
        return torch.autograd.grad(result, weight, torch.ones_like(result))[0]


PROBES: dict[str, Probe] = {
    "linear narrows": lambda ones: F.linear(ones(4, 8).float(), ones(8, 8).float()),
    "convolution narrows": lambda ones: F.conv2d(ones(1, 8, 4, 4).float(), ones(8, 8, 3, 3).float()),
    "einsum narrows": lambda ones: torch.einsum("ij,jk->ik", ones(4, 8).float(), ones(8, 8).float()),
    "attention narrows": lambda ones: F.scaled_dot_product_attention(q := ones(1, 2, 4, 8).float(), q, q),
    "a product overflows": lambda ones: (300 * ones(8, 8)) @ (300 * ones(8, 8)),
    "a product sums in FP32": lambda ones: ones(8, 8192) @ ones(8192, 8),
    "exp widens": lambda ones: (12 * ones(4)).exp(),
    "pow widens": lambda ones: (300 * ones(4)) ** 2,
    "sum widens": lambda ones: ones(100_000).sum(),
    "mean does not widen": lambda ones: ones(100_000).mean(),
    "softmax widens": lambda ones: ones(4).softmax(0),
    "sigmoid saturates": lambda ones: 1 - (12 * ones(4)).sigmoid(),
    "layer_norm widens": lambda ones: F.layer_norm(ones(4).cumsum(0).half(), [4]).abs(),
    "rms_norm": lambda ones: F.rms_norm(ones(4), [4]),
    "interpolate widens": lambda ones: F.interpolate(ones(1, 1, 2, 2), scale_factor=2),
    "BCE is refused": lambda ones: F.binary_cross_entropy(ones(4) / 2, ones(4)),
    "a weight's cast is cached": _stale_weight,
    "a 0-dim divisor is narrowed": lambda ones: 1000 * ones(4) / (1e5 * ones().float()),
    "where with -1e9": lambda ones: torch.where(ones(4) < 0, ones(4), -1e9),
    "masked_fill with -1e9": lambda ones: ones(4).masked_fill(ones(4) > 0, -1e9),
    "clamp with 1e6": lambda ones: ones(4).clamp(max=1e6),
    "index_add stalls": lambda ones: (0 * ones(1)).index_add(0, (0 * ones(4096)).long(), ones(4096)),
    "scatter_add stalls": lambda ones: (0 * ones(1)).scatter_add(0, (0 * ones(4096)).long(), ones(4096)),
    "embedding's backward": lambda ones: _gradient_of(
        functools.partial(F.embedding, (0 * ones(8192)).long()), ones(1, 8)
    ),
    "layer_norm's backward": lambda ones: _gradient_of(
        lambda bias: F.layer_norm(ones(8192, 8), [8], ones(8), bias), ones(8)
    ),
    "an FFT of 6 values": lambda ones: torch.fft.rfft(ones(6)).real,
}


def outcome(probe: Probe, device: torch.device) -> str:
    """Run a probe under FP16 autocast, and return its result's dtype and largest value as text, or "raises"."""
    try:
        with torch.autocast(device.type, torch.float16):
            result = probe(lambda *shape: torch.ones(shape, dtype=torch.float16, device=device)).detach()
    except (RuntimeError, NotImplementedError):
        return "raises"
    largest = float(result.float().max())
    return f"{str(result.dtype).removeprefix('torch.')} {f'{largest:.3g}' if math.isfinite(largest) else largest}"
